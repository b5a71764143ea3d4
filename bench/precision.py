"""`python bench/precision.py PHOTO...`: how far each precision is from transformers in float32.

Each photo is one tile, and is asked every question. Both sides score the same tokens, transformers' own
greedy answer, so an early difference does not spread. Foveal computes them as it serves: a prefill, then
one token a step. Where all the top tokens agree, Foveal's own greedy answer is the same.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from foveal.cli.model_flags import DEFAULT_MODEL
from foveal.models.download import find_model
from foveal_engine.kernels.attention import PagedAttention
from foveal_engine.kernels.device import Placement, choose_placement
from foveal_engine.kernels.kv_cache import KVCache
from foveal_engine.models.base import Extras, Model
from foveal_engine.models.loader import load_model
from foveal_engine.scheduler.batch import Chunk
from foveal_shared.keys import UnitKey
from foveal_shared.messages import Pixels, Unit

TOKENS = 32
QUESTIONS = (
    "Describe this image.",
    "What is the main subject? Answer in a few words.",
    "Which colours stand out?",
    "Is there a person in this picture?",
    "How many objects can you count?",
)


@dataclass(frozen=True)
class Answer:
    tokens: Tensor  # the prompt, and all of the answer but its last token
    is_image: Tensor  # [prompt]
    logits: Tensor  # [answer, vocabulary]


@dataclass(frozen=True)
class Photo:
    pixels: Pixels
    answers: list[Answer]


def ask_transformers(folder: Path, paths: list[str]) -> list[Photo]:
    library: Any = transformers
    processor = library.AutoProcessor.from_pretrained(folder)
    model = library.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    options = {"do_sample": False, "use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    photos = []
    for path in paths:
        image, answers = Image.open(path).convert("RGB"), []
        for question in QUESTIONS:
            messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
            text = processor.apply_chat_template(messages, add_generation_prompt=True)
            inputs = processor(text=text, images=[[image]], do_image_splitting=False, return_tensors="pt")
            out = model.generate(**inputs, **options, max_new_tokens=TOKENS)
            is_image = inputs["input_ids"][0] == processor.image_token_id
            answers.append(Answer(out.sequences[0, :-1], is_image, torch.cat(out.logits)))
        tile, half = inputs["pixel_values"][0, 0].add(1).mul(127.5).round().byte(), (127.5,) * 3
        unit, data = Unit(UnitKey(b""), int(is_image.sum())), memoryview(tile.numpy().tobytes())
        photos.append(Photo(Pixels(unit, tuple(tile.shape), half, half, data), answers))
    return photos


def score(model: Model, placement: Placement, photo: Photo) -> list[Tensor]:
    """Foveal's logits along each answer."""
    assert model.encoder is not None
    (rows,) = model.encoder.run([photo.pixels], 0, 1, lambda: None)
    return [decode(model, placement, rows, answer) for answer in photo.answers]


def decode(model: Model, placement: Placement, rows: Tensor, answer: Answer) -> Tensor:
    tokens, prompt = answer.tokens, len(answer.is_image)
    hidden = model.decoder.embed(tokens.to(placement.device))
    hidden[:prompt][answer.is_image] = rows.to(hidden.dtype)
    cache, tables = KVCache.for_one_request(model.kv_shape, len(tokens), placement)
    logits, start = [], 0
    for end in range(prompt, len(tokens) + 1):
        attention = PagedAttention(cache, [Chunk("", start, tokens[start:end].tolist(), tables)])
        extras = Extras(media=None if start or not hidden.is_cpu else answer.is_image)
        logits.append(model.decoder.logits(model.decoder.forward(hidden[start:end], attention, extras)[-1:]))
        start = end
    return torch.cat(logits).float().cpu()


@torch.inference_mode()
def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    folder = find_model(DEFAULT_MODEL)
    photos = ask_transformers(folder, sys.argv[1:])
    expected = [answer.logits for photo in photos for answer in photo.answers]
    spread = torch.cat(expected).std()
    print(f"{len(expected)} questions, {sum(map(len, expected))} positions, logits' deviation {spread:.2f}")
    placements = [choose_placement("auto", dtype) for dtype in ("float32", "float16", "bfloat16")]
    for placement in (*placements, choose_placement("cpu", "auto", "int8")):
        model = load_model(folder, placement, "auto")
        logits = [ours for photo in photos for ours in score(model, placement, photo)]
        error = (torch.cat(logits) - torch.cat(expected)).abs()
        same = [ours.argmax(1) == theirs.argmax(1) for ours, theirs in zip(logits, expected, strict=True)]
        print(
            f"{placement}: mean error {error.mean():.2g}, largest {error.max():.2g}, "
            f"same top token {torch.cat(same).sum()}, same first token {sum(int(s[0]) for s in same)}, "
            f"same answer {sum(int(s.all()) for s in same)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
