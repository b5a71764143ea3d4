"""Each checkpoint in the folder that `FOVEAL_TEST_CHECKPOINTS` names, through a server, against transformers.

This is for published files. Without the variable it takes one tiny checkpoint. transformers runs in float32,
so a checkpoint needs four bytes of memory for each weight.
"""

import gc
import os
from pathlib import Path

import pytest

from foveal.models.checkpoint import load_checkpoint
from tests.support.clips import video
from tests.support.oracle import Oracle, listed
from tests.support.pictures import noise, turn, user
from tests.support.servers import agrees, serving

NAMED = os.environ.get("FOVEAL_TEST_CHECKPOINTS")
FOLDERS = sorted(config.parent for config in Path(NAMED).glob("*/config.json")) if NAMED else [None]
PICTURE, FRAMES = noise(1, 300, 200), [noise(seed, 128, 96) for seed in range(2, 4)]
TOKENS = 4


def test_the_folder_has_checkpoints():
    assert FOLDERS, f"no folder in {NAMED} has a config.json"


def cases_for(folder):
    """Messages and transformers' answers. The second and third begin as the first does."""
    oracle, family = Oracle(folder), load_checkpoint(folder).family
    first = user(PICTURE, "What is this?")
    chats = [[first], [user(PICTURE, "Who made it?")], [first, turn("assistant", "Noise."), user("Why?")]]
    cases = [(messages, oracle.chat(messages, TOKENS, ignore_eos=True)) for messages in chats]
    if "video" in family.planners:
        messages = [user(video(FRAMES), "What happens?")]
        cases.append((messages, oracle.chat(messages, TOKENS, ignore_eos=True, **listed(FRAMES))))
    return cases


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name if folder else "tiny")
async def test_a_checkpoint_answers_as_transformers_does_and_looks_once(folder, tiny):
    folder = folder or tiny("qwen3_5")
    cases = cases_for(folder)
    gc.collect()  # transformers' copy of the weights
    async with serving(folder, max_model_len=8192) as server:
        cold, *later = [await agrees(server, *case) for case in cases]
        await server.audit()
    assert cold.encoded_tokens == cold.multimodal_tokens["image"] > 0
    for (_, answer), hit in zip(cases[1:3], later, strict=False):
        assert hit.encoded_tokens == 0
        assert len(answer.prompt) - hit.cached_tokens <= 48
