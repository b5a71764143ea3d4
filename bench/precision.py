"""`python bench/precision.py PHOTO...`: how far each dtype's logits are from transformers' in float32.

Each photo is one tile. Both sides score the same tokens, transformers' own greedy answer, so an early
difference does not spread. Foveal computes them as it serves: a prefill, then one token a step.
"""

import sys
from pathlib import Path
from typing import Any, get_args

import torch
import transformers
from PIL import Image

from foveal.cli.serve import DEFAULT_MODEL
from foveal.download import find_model
from foveal_engine.batch import Chunk
from foveal_engine.cache.blocks import blocks_for
from foveal_engine.kernels.attention import PagedAttention
from foveal_engine.kernels.device import Placement, choose_placement
from foveal_engine.models import load_model
from foveal_engine.models.base import Model
from foveal_shared.config import DType

TOKENS = 32
MESSAGES = [
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this image."}]}
]


def transformers_answers(folder: Path, photos: list[str]) -> list[dict[str, Any]]:
    library: Any = transformers
    processor = library.AutoProcessor.from_pretrained(folder)
    model = library.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    text = processor.apply_chat_template(MESSAGES, add_generation_prompt=True)
    options = {"do_sample": False, "use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    answers = []
    for photo in photos:
        inputs = processor(
            text=text, images=[[Image.open(photo)]], do_image_splitting=False, return_tensors="pt"
        )
        out = model.generate(**inputs, **options, max_new_tokens=TOKENS)
        answers.append(
            {
                "pixels": inputs["pixel_values"][0, 0],
                "is_image": inputs["input_ids"][0] == processor.image_token_id,
                "tokens": out.sequences[0, :-1],
                "logits": torch.cat(out.logits),
            }
        )
    return answers


def foveal_logits(model: Model, placement: Placement, answer: dict[str, Any]) -> torch.Tensor:
    assert model.encoder is not None
    rows = answer["pixels"].to(placement.device, placement.dtype)
    for stage in range(model.encoder.stages):
        rows = model.encoder.run(stage, rows[None])[0]
    tokens, prompt = answer["tokens"], len(answer["is_image"])
    hidden = model.decoder.embed(tokens.to(placement.device))
    hidden[:prompt][answer["is_image"]] = rows
    blocks = list(range(blocks_for(len(tokens))))
    cache, logits, start = model.kv_shape.allocate(len(blocks), placement), [], 0
    for end in range(prompt, len(tokens) + 1):
        attention = PagedAttention(cache, [Chunk("", start, tokens[start:end].tolist(), blocks, [], None)])
        logits.append(model.decoder.forward(hidden[start:end], attention, torch.tensor([-1])))
        start = end
    return torch.cat(logits).float().cpu()


@torch.inference_mode()
def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    folder = find_model(DEFAULT_MODEL)
    answers = transformers_answers(folder, sys.argv[1:])
    expected = torch.cat([answer["logits"] for answer in answers])
    print(
        f"{len(answers)} photos, {len(expected)} positions, logits' standard deviation {expected.std():.2f}"
    )
    for dtype in get_args(DType)[1:]:
        placement = choose_placement("auto", dtype)
        model = load_model(folder, placement, "auto")
        logits = torch.cat([foveal_logits(model, placement, answer) for answer in answers])
        error, same = (logits - expected).abs(), int((logits.argmax(1) == expected.argmax(1)).sum())
        print(f"{placement}: mean error {error.mean():.2g}, largest {error.max():.2g}, same top token {same}")


if __name__ == "__main__":
    main()
