"""What LoRA costs: eight streams on four adapters, and a photo that another adapter has seen.

The adapters are random, of rank 16 in float32, on every linear map of the decoder.
"""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import numpy as np
import peft
import torch
import uvloop
from serving import foveal_serve, split_model
from transformers import AutoModelForImageTextToText
from verdicts import Target

from foveal.models.download import find_model
from foveal.runtime.tasks import gather_in_order
from foveal.tools.bench.client import Client, Endpoint, connect
from foveal.tools.bench.pictures import image_part, new_photo

_NAMES, _RANK = ["a", "b", "c", "d"], 16
_STREAMS, _TOKENS, _ROUNDS = 8, 96, 7
_random = np.random.default_rng()


def measure_adapters(flags: Sequence[str]) -> list[Target]:
    with tempfile.TemporaryDirectory() as folder:
        _save_adapters(find_model(split_model(flags)[0]), Path(folder))
        modules = (f"{name}={folder}/{name}" for name in _NAMES)
        with foveal_serve(*flags, "--lora-modules", *modules) as server:
            return uvloop.run(_measure(server.url))


def _save_adapters(base: Path, folder: Path) -> None:
    model = AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    decoder = set(model.get_decoder().modules())
    linear = [name for name, m in model.named_modules() if m in decoder and isinstance(m, torch.nn.Linear)]
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules=linear))
    for name in _NAMES:
        for path, weight in adapted.named_parameters():
            if "lora_B" in path:
                weight.data.normal_(std=0.01)
        adapted.save_pretrained(str(folder / name))


async def _measure(url: str) -> list[Target]:
    async with connect(Endpoint(url)) as client:
        sides = [client.model] * _STREAMS, _NAMES * (_STREAMS // len(_NAMES))
        await _rate(client, sides[1])
        rates = [[await _rate(client, models) for models in sides] for _ in range(_ROUNDS)]
        base, adapted = map(median, zip(*rates, strict=True))
        print(f"{_STREAMS} streams: {base:.0f} tokens/s on the base, {adapted:.0f} on {len(_NAMES)} adapters")
        photo = image_part(new_photo())
        await _first_token(client, photo, _NAMES[0])
        times = [[await _first_token(client, photo, name) for name in _NAMES[:2]] for _ in range(_ROUNDS)]
        moved = [await _first_token(client, photo, client.model) for _ in range(_ROUNDS)]
    same, other = map(median, zip(*times, strict=True))
    print(f"moved: {median(moved):.3f} s on the base, {same:.3f} s on its adapter, {other:.3f} s on another")
    return [
        ("8 streams on 4 adapters / on the base", median(b / a for a, b in rates), "at least", 0.85),
        ("a photo that another adapter saw / moved", other / median(moved), "at most", 1),
    ]


def _text(rest: str) -> dict[str, object]:
    return {"type": "text", "text": f"{_random.integers(10**6):06d}. {rest}"}


async def _rate(client: Client, models: Sequence[str]) -> float:
    began = time.perf_counter()
    story = "Write a long story about a lighthouse."
    timings = await gather_in_order(client.ask([_text(story)], _TOKENS, model=model) for model in models)
    return sum(timing.tokens for timing in timings) / (time.perf_counter() - began)


async def _first_token(client: Client, photo: dict[str, object], model: str) -> float:
    parts: list[dict[str, object]] = [
        _text("Look at this."),
        photo,
        {"type": "text", "text": "Describe this image."},
    ]
    return (await client.ask(parts, model=model)).first_token
