"""The plans of Gemma 4 and LFM2-VL, whose budgets count tokens, against their own processors."""

import functools

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata

from foveal.errors import RequestError
from foveal.media.content import Clip, Size, Sound
from foveal.media.item import MediaError
from foveal.media.resolver import OptionResolver
from foveal.models.checkpoint import load_checkpoint
from foveal_shared.config import Budget
from tests.support.sounds import RATE, melody

SIDES = st.integers(1, 40) | st.integers(41, 1500)
SIZES = st.builds(Size, SIDES, SIDES)
SOFT_TOKENS = st.sampled_from([70, 140, 280, 560, 1120])
PIXELS = {"resample": st.sampled_from([2, 3]), "image_mean": st.just([0.1, 0.5, 0.7])}
WINDOW = 30 * RATE


class Family:
    def __init__(self, folder):
        self.checkpoint, self.processor = load_checkpoint(folder), AutoProcessor.from_pretrained(folder)
        self.planners = self.checkpoint.family.planners

    def options(self, modality, kwargs, server=None):
        resolver, unknown = OptionResolver(self.planners, server, None), []
        levels = resolver.read(kwargs, "mm_processor_kwargs", unknown)
        assert not unknown
        return resolver.resolve(modality, levels, "")

    def plan(self, modality, facts, kwargs=None, server=None):
        """Plan an item, which must be within the budget."""
        planner, options = self.planners[modality], self.options(modality, kwargs, server)
        plan, budget = planner.plan(facts, options), planner.budget(options)
        assert (sum(plan.unit_rows) <= budget.tokens, max(plan.unit_rows) <= budget.unit_rows) == (True, True)
        return plan

    def process(self, modality, plan, count=1, **inputs):
        """Run the processor, whose tokens must be the plan's."""
        text = self.checkpoint.family.placeholders[modality] * count
        out = self.processor(text=text, return_tensors="pt", **inputs)
        assert [*self.checkpoint.tokenizer.encode(plan.before), *plan.tokens] == out["input_ids"][0].tolist()
        return out


@pytest.fixture(scope="module")
def family(tiny):
    return functools.cache(lambda name: Family(tiny(name)))


def pictures(size, count=1):
    return np.random.default_rng(0).integers(0, 256, (count, size.height, size.width, 3), np.uint8)


def assert_same_patches(plan, taken, expected):
    """Compare every value of every unit. The processors pad a unit's list of patches."""
    mean, std = torch.tensor([plan.transform.mean, plan.transform.std])[..., None, None]
    units = [unit for picture in taken for unit in plan.transform.apply(picture.transpose(2, 0, 1))]
    assert sum(unit.nbytes for unit in units) == plan.pixel_bytes
    for unit, padded in zip(units, expected, strict=True):
        values = (torch.tensor(unit) - mean) / std
        patches = values.unfold(1, 16, 16).unfold(2, 16, 16).permute(1, 2, 3, 4, 0).reshape(-1, 768)
        torch.testing.assert_close(patches, padded[: len(patches)], atol=1e-5, rtol=0)
        assert not padded[len(patches) :].any()


def process_image(family, plan, size, **kwargs):
    taken = pictures(size)
    out = family.process("image", plan, images=[[torch.from_numpy(taken[0]).permute(2, 0, 1)]], **kwargs)
    assert_same_patches(plan, taken, out["pixel_values"])


@settings(max_examples=25)
@given(
    size=SIZES,
    options=st.fixed_dictionaries(
        {}, optional={"max_soft_tokens": SOFT_TOKENS, "do_normalize": st.booleans(), **PIXELS}
    ),
    scoped=st.booleans(),
)
@example(size=Size(8, 3000), options={}, scoped=False)
@example(size=Size(700, 7), options={"max_soft_tokens": 70}, scoped=True)
def test_gemma_s_image_has_the_processor_s_tokens_and_pixels(family, size, options, scoped):
    decoy = {"videos_kwargs": {"max_soft_tokens": 560}}
    plan = family("gemma4").plan("image", size, ({"images_kwargs": options} if scoped else options) | decoy)
    process_image(
        family("gemma4"), plan, size, images_kwargs=options | {"input_data_format": "channels_first"}
    )


@settings(max_examples=12)
@given(
    size=st.builds(Size, st.integers(8, 200), st.integers(8, 200)),
    frames=st.integers(6, 45),
    rate=st.sampled_from([0.1, 2, 12.5, 29.97]),
    options=st.fixed_dictionaries(
        {"num_frames": st.integers(1, 6)}, optional={"max_soft_tokens": st.sampled_from([70, 140]), **PIXELS}
    ),
    scoped=st.booleans(),
)
@example(size=Size(30, 40), frames=64, rate=0.5, options={}, scoped=False)
def test_gemma_s_clip_has_the_processor_s_frames_times_and_pixels(
    family, size, frames, rate, options, scoped
):
    kwargs = ({"videos_kwargs": options} if scoped else options) | {"images_kwargs": {"max_soft_tokens": 560}}
    plan, clip = (
        family("gemma4").plan("video", Clip(frames=frames, rate=rate, size=size), kwargs),
        pictures(size, frames),
    )
    metadata = {"video_metadata": [[VideoMetadata(frames, rate, duration=frames / rate)]]}
    out = family("gemma4").process("video", plan, videos=[[clip]], videos_kwargs=options | metadata)
    assert_same_patches(plan, clip[list(plan.frames)], out["pixel_values_videos"])


@pytest.mark.parametrize(
    ("server", "kwargs", "image", "frame"),
    [
        (None, None, 280, 70),
        (None, {"max_soft_tokens": 140}, 140, 140),
        (None, {"max_soft_tokens": 140, "videos_kwargs": {"max_soft_tokens": 1120}}, 140, 1120),
        ({"images_kwargs": {"max_soft_tokens": 560}}, None, 560, 70),
        (None, {"max_pixels": 140 * 48**2}, 140, 70),
        (None, {"max_pixels": 140 * 48**2 - 1}, 70, 70),
        (None, {"max_pixels": 1}, 70, 70),
        (None, {"max_pixels": 10**400}, 280, 70),
        (None, {"max_pixels": 600 * 48**2, "max_soft_tokens": 1120}, 560, 560),
        (None, {"detail": "low"}, 70, 70),
        ({"max_pixels": 1}, {"max_soft_tokens": 560}, 560, 560),
    ],
    ids=lambda value: str(value)[:60],
)
def test_gemma_s_budgets_follow_the_strongest_level(family, server, kwargs, image, frame):
    gemma = family("gemma4")
    budgets = [
        gemma.planners[kind].budget(gemma.options(kind, kwargs, server)) for kind in ("image", "video")
    ]
    assert budgets == [Budget(image, image), Budget(32 * frame, frame, 32)]


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("gemma4", {"max_soft_tokens": 100}, "kwargs.max_soft_tokens must be 70, 140, 280, 560 or 1120"),
        ("gemma4", {"videos_kwargs": {"max_soft_tokens": "70"}}, "videos_kwargs.max_soft_tokens must be 70"),
        ("gemma4", {"pooling_kernel_size": 2}, "pooling_kernel_size must be 3"),
        ("gemma4_moe", {"load_audio_from_video": True}, "this checkpoint has no audio tower"),
        ("lfm2_vl", {"max_tiles": 1}, "max_tiles leaves min_tiles at 2, above max_tiles at 1"),
        ("lfm2_vl", {"tile_size": 256}, "tile_size must be 512"),
    ],
)
def test_a_value_that_the_model_does_not_take_is_refused_by_name(family, name, kwargs, message):
    with pytest.raises(RequestError, match=message):
        family(name).options("image", kwargs)


@pytest.mark.parametrize(
    "samples", [161, 800, 801, 1440, 1441, 24_048, WINDOW, WINDOW + 160, WINDOW + 161, 2 * WINDOW + 5000]
)
def test_gemma_s_sound_has_the_processor_s_tokens_and_features_in_each_window(family, samples):
    wave = np.resize(melody(3.1), samples)
    windows = [part for part in np.split(wave, range(WINDOW, samples, WINDOW)) if len(part) > 160]
    plan = family("gemma4").plan("audio", Sound(samples / RATE))
    out = family("gemma4").process("audio", plan, len(windows), audio=windows)
    units = [
        safetensors.numpy.load(unit.tobytes())["input_features"][0] for unit in plan.transform.apply(wave)
    ]
    assert sum(unit.nbytes for unit in units) == plan.pixel_bytes
    for unit, features, mask in zip(units, out["input_features"], out["input_features_mask"], strict=True):
        np.testing.assert_allclose(unit, features[mask], atol=1e-6)


def test_gemma_cuts_a_sound_only_when_asked_to(family):
    gemma = family("gemma4")
    assert gemma.plan("audio", Sound(600)).unit_rows == (750,) * 20
    assert gemma.plan("audio", Sound(601), {"audio_kwargs": {"truncation": True}}).unit_rows == (750,)
    for seconds, message in ((600.1, "more than the 600 s of sound"), (0.01, "too short for one token")):
        with pytest.raises(MediaError, match=message):
            gemma.plan("audio", Sound(seconds))


LFM2_OPTIONS = {
    **dict.fromkeys(("do_image_splitting", "use_thumbnail"), st.booleans()),
    "min_tiles": st.integers(2, 3),
    "max_tiles": st.integers(3, 12),
    "min_image_tokens": st.integers(1, 64),
    "max_image_tokens": st.integers(140, 400),
    "max_pixels_tolerance": st.floats(0.1, 3),
    **PIXELS,
}


@settings(max_examples=25)
@given(
    size=SIZES,
    options=st.fixed_dictionaries({}, optional=LFM2_OPTIONS),
    marked=st.booleans(),
    scoped=st.booleans(),
)
@example(size=Size(1200, 1600), options={}, marked=True, scoped=False)
@example(size=Size(800, 1000), options={"max_tiles": 2}, marked=True, scoped=True)  # both grids are as near
@example(size=Size(1000, 1000), options={"use_thumbnail": False}, marked=False, scoped=False)
def test_lfm2_s_image_has_the_processor_s_tokens_and_pixels(family, size, options, marked, scoped):
    assume(max(size.height, size.width) < 100 * min(size.height, size.width))  # transformers fails on some
    marks = {"use_image_special_tokens": marked}
    plan = family("lfm2_vl").plan("image", size, ({"images_kwargs": options} if scoped else options) | marks)
    theirs = options | {"input_data_format": "channels_first"}
    process_image(family("lfm2_vl"), plan, size, images_kwargs=theirs, **marks)


def test_lfm2_settles_every_tie_between_grids_as_its_processor_does(family):
    lfm2 = family("lfm2_vl")
    for least, most in ((2, 2), (2, 3), (3, 3), (1, 10), (2, 10), (6, 6), (5, 12), (12, 12)):
        for width in range(1000, 9001, 125):
            plan = lfm2.plan("image", Size(3000, width), {"min_tiles": least, "max_tiles": most})
            columns, lines, *_ = lfm2.processor.image_processor._get_grid_layout(
                3000, width, least, most, 512
            )
            assert columns * lines == 1 or plan.transform.views[0] == (Size(512 * lines, 512 * columns),)


@pytest.mark.parametrize(
    ("pixels", "theirs"),
    [
        (10**9, {}),
        (5 * 512**2, {"max_tiles": 5}),
        (2 * 512**2 - 1, {"do_image_splitting": False}),
        (40 * 32**2, {"do_image_splitting": False, "min_image_tokens": 40, "max_image_tokens": 40}),
    ],
)
def test_max_pixels_lowers_lfm2_s_tiles_and_then_its_whole_image(family, pixels, theirs):
    size = Size(1100, 1650)
    plan = family("lfm2_vl").plan("image", size, {"max_pixels": pixels})
    process_image(family("lfm2_vl"), plan, size, images_kwargs=theirs)


@given(
    size=st.builds(Size, *[st.integers(1, 40) | st.integers(1, 14_000)] * 2), pixels=st.integers(1, 500_000)
)
def test_lfm2_keeps_any_shape_within_max_pixels(family, size, pixels):
    (rows,) = family("lfm2_vl").plan("image", size, {"max_pixels": pixels}).unit_rows
    assert 1 <= rows <= max(pixels // 32**2, 1)
