"""Embed 256 new JPEGs with SigLIP-base, in turns with transformers in the same dtype.

Both sides begin at the files' bytes. transformers gets the batch size at which it is fastest.
"""

import base64
import io
import re
import time
from collections.abc import Sequence
from statistics import median
from typing import Any, cast

import httpx
import torch
from PIL import Image
from serving import foveal_serve, split_model
from transformers import AutoImageProcessor, AutoModel
from verdicts import Target

from foveal.errors import BenchError
from foveal.models.download import find_model
from foveal.tools.bench.pictures import image_part, new_photo

MODEL = "google/siglip-base-patch16-224"
_PHOTOS, _ROUNDS, _BATCHES = 256, 2, (1, 4, 16, 32)
_LEAST_COSINE = 0.99


class _Transformers:
    def __init__(self, dtype: str, device: str) -> None:
        self._model = AutoModel.from_pretrained(folder := find_model(MODEL), dtype=dtype).to(device)
        self._processor = cast(Any, AutoImageProcessor).from_pretrained(folder)

    @torch.inference_mode()
    def embed(self, urls: Sequence[str], batch: int) -> tuple[float, torch.Tensor]:
        files, vectors = [base64.b64decode(url.partition(",")[2]) for url in urls], []
        began = time.perf_counter()
        for start in range(0, len(files), batch):
            photos = [Image.open(io.BytesIO(file)) for file in files[start : start + batch]]
            pixels = self._processor(photos, return_tensors="pt")["pixel_values"].to(self._model.device)
            vectors.append(self._model.get_image_features(pixels).pooler_output.float().cpu())
        return time.perf_counter() - began, torch.cat(vectors)


def measure_embedding(flags: Sequence[str]) -> list[Target]:
    with (
        foveal_serve(MODEL, *split_model(flags)[1]) as server,
        httpx.Client(base_url=server.url, timeout=900, trust_env=False) as http,
    ):
        placement = re.search(r"(\w*float\d+) on (the CPU)?", server.log)
        assert placement, "the engine logs it as it starts"
        theirs = _Transformers(placement[1], "cpu" if placement[2] else "cuda")
        trial = _new_photos(max(_BATCHES))
        _embed(http, trial)
        theirs.embed(trial[:4], 4)
        batch, times = min(_BATCHES, key=lambda size: theirs.embed(trial, size)[0]), []
        for _ in range(_ROUNDS):
            ours, other = _embed(http, urls := _new_photos(_PHOTOS)), theirs.embed(urls, batch)
            if (cosine := torch.cosine_similarity(ours[1], other[1]).min()) < _LEAST_COSINE:
                raise BenchError(f"a vector has the cosine {cosine:.3f} with transformers'")
            times.append((ours[0], other[0]))
    foveal, peer = map(median, zip(*times, strict=True))
    print(
        f"{_PHOTOS} photos in {placement[1]}: {foveal:.1f} s; transformers {peer:.1f} s in batches of {batch}"
    )
    return [("photos embedded a second / transformers'", median(b / a for a, b in times), "at least", 1.3)]


def _new_photos(count: int) -> list[str]:
    return [cast(dict[str, str], image_part(new_photo())["image_url"])["url"] for _ in range(count)]


def _embed(http: httpx.Client, urls: Sequence[str]) -> tuple[float, torch.Tensor]:
    inputs = [{"content": [{"type": "image_url", "image_url": {"url": url}}]} for url in urls]
    request = http.build_request("POST", "/v1/embeddings", json={"input": inputs})
    began = time.perf_counter()
    data = http.send(request).raise_for_status().json()["data"]
    return time.perf_counter() - began, torch.tensor([entry["embedding"] for entry in data])
