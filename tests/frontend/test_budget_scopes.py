"""The budgets that a server derives from its options."""

import functools
import logging

import pytest

from foveal.media.resolver import OptionResolver
from foveal.models.checkpoint import load_checkpoint
from foveal.pipeline.planning import derive_budgets
from foveal_shared.config import Budget
from tests.support.families import FAMILIES, KINDS

RESIZE_FRAMES = (
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "glm4v",
    "glm_ocr",
)
LOW = {"max_pixels": 6272}
FEW = {"num_frames": 4}


@pytest.fixture(scope="module")
def budgets(tiny):
    planners = functools.cache(lambda name: load_checkpoint(tiny(name)).family.planners)
    return lambda name, **kwargs: derive_budgets(planners(name), OptionResolver(planners(name), kwargs, None))


def scanning(name):
    """Without it, Gemma has no count to lower."""
    return {"do_pan_and_scan": True} if name == "gemma3" else {}


@pytest.mark.parametrize("name", [name for name in KINDS if name != "qwen2_audio"])
def test_videos_kwargs_leave_the_image_budget_alone(budgets, name):
    usual, scoped = budgets(name, **scanning(name)), budgets(name, **scanning(name), videos_kwargs=LOW | FEW)
    assert scoped["image"] == usual["image"]
    assert ("video" in usual) == (KINDS[name].sampling is not None)
    if "video" in usual:
        assert (scoped["video"].frames, scoped["video"].tokens < usual["video"].tokens) == (4, True)


@pytest.mark.parametrize("name", [name for name in KINDS if name != "qwen2_audio"])
def test_images_kwargs_leave_the_video_s_tokens_frames_and_size_alone(budgets, name):
    usual = budgets(name, **scanning(name))
    scoped = budgets(name, **scanning(name), images_kwargs=LOW | FEW)
    assert scoped.get("video") == usual.get("video")
    assert (scoped["image"].tokens < usual["image"].tokens) == (name != "llava")


@pytest.mark.parametrize("name", [name for name, kind in FAMILIES.items() if kind.sampling is not None])
def test_a_flat_key_moves_both_where_frames_are_resized(budgets, name):
    usual, flat = budgets(name), budgets(name, **LOW)
    assert flat == budgets(name, images_kwargs=LOW, videos_kwargs=LOW)
    assert flat["image"].tokens < usual["image"].tokens
    assert (flat["video"].tokens < usual["video"].tokens) == (name in RESIZE_FRAMES)
    assert flat["video"].frames == usual["video"].frames


@pytest.mark.parametrize("name", RESIZE_FRAMES)
def test_a_scoped_size_bounds_its_own_modality_alone(budgets, name):
    size = {"size": {"longest_edge": 500_000}}
    usual, flat = budgets(name), budgets(name, **size)
    assert all(flat[modality].unit_rows < usual[modality].unit_rows for modality in usual)
    assert budgets(name, images_kwargs=size) == {"image": flat["image"], "video": usual["video"]}
    assert budgets(name, videos_kwargs=size) == {"image": usual["image"], "video": flat["video"]}


@pytest.mark.parametrize(
    ("name", "modality", "budget"),
    [
        ("qwen2_vl", "image", Budget(12845056 // 28**2, 12845056 // 28**2)),
        ("qwen3_vl", "image", Budget(16777216 // 32**2, 16777216 // 32**2)),
        ("glm4v", "image", Budget(9633792 // 2 // 28**2, 9633792 // 2 // 28**2)),
        ("llava", "image", Budget(576, 576)),
        ("llava_onevision", "video", Budget(32 * 196 + 1, 196, 32)),
        ("internvl", "image", Budget(13 * 256, 256)),
        ("gemma3", "image", Budget(256, 256)),
        ("smolvlm", "image", Budget(17 * 64, 64)),
        ("smolvlm", "video", Budget(64 * 64, 64, 64)),
        ("qwen2_audio", "audio", Budget(750, 750)),
    ],
)
def test_the_published_settings_give_the_known_budgets_and_they_are_logged(
    budgets, caplog, name, modality, budget
):
    with caplog.at_level(logging.INFO):
        assert budgets(name)[modality] == budget
    assert f"{modality} budget: {budget.tokens} tokens" in caplog.text
