"""The sample of a store format version: a very small checkpoint, and what a server stored for it.

`python -m tests.support.sample` writes the current version's. A released sample is never rewritten.
"""

import shutil
from pathlib import Path

import transformers
from PIL import Image

from foveal import LLM, SamplingParams
from foveal_shared.store.entry import VERSION
from tests.support.checkpoints import DECODER, SPECIAL, TILE, randomize, tiny_tokenizer, vision_processor
from tests.support.clips import video
from tests.support.pictures import image, user

SAMPLES = Path(__file__).parents[1] / "samples"
TEXT = "What is in it, and where does it come from?"


def drawn(step):
    """A picture the size of a tile, so that it is never resized."""
    return Image.frombytes("RGB", (TILE, TILE), bytes(n * step % 251 for n in range(3 * TILE * TILE)))


FILE, OBJECT, FRAMES = drawn(1), drawn(2), [drawn(3), drawn(4)]


def save_checkpoint(folder):
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = DECODER | small | {"model_type": "llama", "num_key_value_heads": 1}
    config = transformers.SmolVLMConfig(
        vision_config=small | {"image_size": TILE, "patch_size": 4},
        text_config=text | {"vocab_size": len(tiny_tokenizer())},
        scale_factor=2,
        image_token_id=SPECIAL.index("<image>"),
        pad_token_id=None,
        tie_word_embeddings=False,
    )
    model = randomize(transformers.SmolVLMForConditionalGeneration(config), exact_in_bf16=True)
    model.bfloat16().save_pretrained(folder)
    vision_processor(size={"longest_edge": TILE}).save_pretrained(folder)


def write(folder):
    folder.mkdir(parents=True)
    save_checkpoint(folder / "model")
    prefill = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": {"do_remote_decode": True}})
    with LLM(folder / "model", dtype="float32", store=folder / "store") as llm:
        llm.chat([user(image(FILE, uuid="file"), TEXT)], prefill)
        llm.chat([user(video(FRAMES, uuid="frames"))])
        media = {"multi_modal_data": {"image": OBJECT}, "multi_modal_uuids": {"image": "object"}}
        llm.generate({"prompt": "<image>"} | media)
    shutil.rmtree(folder / "store" / "drafts")


if __name__ == "__main__":
    write(SAMPLES / f"store-{VERSION}")
