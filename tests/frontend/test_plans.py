"""Every family's plans against its own processor, under options at each level and in each form."""

import functools
import math
import re
from unittest.mock import patch

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from PIL import Image
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata

from foveal.media.content import Clip, Size
from foveal.media.item import MediaError
from foveal.media.resolver import OptionResolver
from foveal.models.checkpoint import load_checkpoint
from tests.support.families import FAMILIES, OTHERS
from tests.support.families.parts import edges

# The copies of an image that `size` counts.
GRIDS = dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "paddleocr_vl"], 1)
GRIDS |= {"glm4v": 2, "glm_ocr": 2}
WITH_VIDEO = [*(name for name in GRIDS if name != "paddleocr_vl"), "llava_onevision", "internvl", "smolvlm"]
ELSEWHERE = re.compile("qwen.*_moe|gemma4|lfm2")  # as their dense kin, or in test_token_budgets.py
AREAS = st.integers(1000, 900_000)
SIDES = st.integers(1, 40) | st.integers(41, 900)
PLACES = st.tuples(
    st.sampled_from(["server", "request"]), st.booleans()
)  # the second is whether it is scoped


@pytest.fixture(scope="module")
def loaded(tiny):
    return functools.cache(
        lambda name: (load_checkpoint(tiny(name)), AutoProcessor.from_pretrained(tiny(name)))
    )


def same(**options):
    """Pairs of Foveal's options and the processor's, where they are spelled alike."""
    return st.fixed_dictionaries({}, optional=options).map(lambda drawn: (drawn, drawn))


def capped(theirs, areas=AREAS, **ours):
    return areas.map(lambda area: ({"max_pixels": area, **ours}, theirs(area) | ours))


def image_options(name, images):
    pixels = {"resample": st.sampled_from([2, 3]), "image_mean": st.just([0.1, 0.5, 0.7])}
    if name in (*GRIDS, "glm4v_moe"):
        bounds = st.builds(edges, st.integers(1, 200_000), AREAS).map(lambda options: options["size"])
        if name not in GRIDS:
            return same(size=bounds)
        least, most, copies = images.size["shortest_edge"], images.size["longest_edge"], GRIDS[name]
        return st.one_of(
            same(size=bounds, **pixels),
            capped(lambda area: edges(least, area * copies)),
            AREAS.map(lambda area: ({"min_pixels": area}, edges(area * copies, most))),
            AREAS.map(lambda area: ({"size": {"longest_edge": area}}, edges(least, area))),
        )
    if name == "llava_onevision":
        pinpoints = images.image_grid_pinpoints

        def within(area):
            return {
                "image_grid_pinpoints": [pair for pair in pinpoints if math.prod(pair) <= max(area, 384**2)]
            }

        return same(**pixels, image_grid_pinpoints=st.lists(st.sampled_from(pinpoints), min_size=1)) | capped(
            within
        )
    if name == "internvl":
        tiles = {"min_patches": st.integers(1, 3), "max_patches": st.integers(3, 14)}
        return same(**pixels, **tiles, crop_to_patches=st.booleans()) | capped(
            lambda area: {"max_patches": max(area // 448**2, 1)}
        )
    if name == "gemma3":
        scanning = same(
            pan_and_scan_min_crop_size=st.integers(10, 300),
            pan_and_scan_max_num_crops=st.integers(1, 5),
            pan_and_scan_min_ratio_to_activate=st.floats(1, 3),
        ).map(lambda pair: (pair[0] | {"do_pan_and_scan": True},) * 2)
        return (
            scanning
            | same(**pixels)
            | capped(
                lambda area: {"pan_and_scan_max_num_crops": area // 896**2},
                st.integers(2 * 896**2, 5 * 896**2 - 1),
                do_pan_and_scan=True,
                pan_and_scan_min_crop_size=20,
            )
        )
    if name == "llava":
        sizes = st.fixed_dictionaries({"shortest_edge": st.integers(200, 400)})
        return same(**pixels, size=sizes | st.just({"height": 300, "width": 401}), do_resize=st.booleans())
    longest = st.fixed_dictionaries({"longest_edge": st.integers(100, 1200)})
    by_family = {"llava_next": {}, "mistral3": {"size": longest}}
    return same(**pixels, **by_family.get(name, {"size": longest, "do_image_splitting": st.booleans()}))


def video_options(name, videos, frames, rate):
    """Frame counts stay between 2 and the clip's length. Outside that, transformers fails or repeats."""
    counts = st.integers(1, frames // 2).map(lambda pairs: {"num_frames": 2 * pairs})
    rates = st.floats(2 * rate / frames + 0.01, rate).map(lambda fps: {"fps": fps})
    sampling = rates if name in ("glm4v", "smolvlm") else rates | counts
    pairs = sampling.map(lambda options: (options, options))
    if name == "glm_ocr":  # its processor reads neither
        pairs = st.just(({}, {}))
    if usual := FAMILIES[name].sampling:
        pairs |= st.just(({}, usual | ({"num_frames": min(32, frames)} if "num_frames" in usual else {})))
    sizing = st.just(({}, {})) if name not in GRIDS else image_options("glm4v_moe", videos)
    if name in ("qwen2_vl", "qwen2_5_vl"):
        sizing = image_options(name, videos)
        pairs |= same(min_frames=st.integers(2, 9), max_frames=st.integers(9, 20)).map(
            lambda p: (p[0], p[1] | usual)
        )
    if name.startswith("qwen"):
        sizing |= same(cap_pixels_per_frame=st.booleans(), max_video_tokens=st.integers(1, 99))
    if name == "internvl":
        sizing = same(initial_shift=st.booleans())
    return st.tuples(pairs, sizing).map(
        lambda both: tuple(first | second for first, second in zip(*both, strict=True))
    )


def effective(checkpoint, modality, options, place):
    """Resolve the options, with decoys in the other modality's scope that must change nothing."""
    level, scoped = place
    other = {"videos_kwargs" if modality == "image" else "images_kwargs": {"max_pixels": 1234}}
    kwargs = ({f"{modality}s_kwargs": options} if scoped else options) | other
    resolver = OptionResolver(checkpoint.family.planners, kwargs if level == "server" else None, None)
    unknown = []
    levels = resolver.read(kwargs if level == "request" else None, "", unknown)
    assert all("_kwargs.max_pixels" in path for path in unknown + resolver.unknown)
    return resolver.resolve(modality, levels, "")


def plan_of(planner, facts, options):
    question = planner.question(facts, options)
    return planner.plan(question.answer() if question else facts, options)


def written(checkpoint, plan):
    return (
        checkpoint.tokenizer.encode(plan.before) + list(plan.tokens) + checkpoint.tokenizer.encode(plan.after)
    )


def assert_same_pixels(plan, pictures, expected):
    """Compare two moments, which change if one pixel is off by one. The logit tests check the layout."""
    transform, pieces = plan.transform, []
    for piece in (piece for picture in pictures for piece in transform.apply(picture.transpose(2, 0, 1))):
        if piece.ndim == 1:
            pieces.append(safetensors.torch.load(piece.tobytes())["pixel_values"].flatten())
        else:
            mean, std = torch.tensor([transform.mean, transform.std])[..., None, None]
            pieces.append(((torch.tensor(piece) - mean) / std).flatten())
    ours, theirs = torch.cat(pieces).double(), expected.flatten().double()
    assert len(theirs) in (len(ours), 2 * len(ours))  # Qwen's and GLM's repeat an image
    for power in (1, 2):
        assert (ours**power).mean().item() == pytest.approx((theirs**power).mean().item(), abs=1e-6)


@pytest.mark.parametrize("name", [name for name in FAMILIES | OTHERS if not ELSEWHERE.match(name)])
@settings(max_examples=20)
@given(data=st.data(), height=SIDES, width=SIDES, place=PLACES)
def test_an_image_has_the_processor_s_tokens_and_pixels_within_the_budget(
    loaded, name, data, height, width, place
):
    checkpoint, processor = loaded(name)
    ours, theirs = data.draw(image_options(name, processor.image_processor))
    planner, options = checkpoint.family.planners["image"], effective(checkpoint, "image", ours, place)
    picture = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)

    def process():
        # OneVision's processor cuts by the call's pinpoints, and counts by its own.
        pinpoints = theirs.get("image_grid_pinpoints") or getattr(
            processor.image_processor, "image_grid_pinpoints", None
        )
        with patch.object(processor.image_processor, "image_grid_pinpoints", pinpoints, create=True):
            text, kwargs = checkpoint.family.placeholders["image"], {"images_kwargs": dict(theirs)}
            return processor(
                text=text,
                images=[[Image.fromarray(picture)]],
                **kwargs,
                add_special_tokens=False,
                return_tensors="pt",
            )

    try:
        plan = plan_of(planner, Size(height, width), options)
    except MediaError as error:
        refusal = str(error)
    else:
        expected = process()
        assert written(checkpoint, plan) == expected["input_ids"][0].tolist()
        assert_same_pixels(plan, [picture], expected["pixel_values"])
        assert name in OTHERS or sum(plan.unit_rows) <= planner.budget(options).tokens
        return
    if "token count of 1," not in refusal:
        with pytest.raises((ValueError, RuntimeError)):
            process()


@pytest.mark.parametrize("name", WITH_VIDEO)
@settings(max_examples=20)
@given(
    data=st.data(),
    size=st.builds(Size, st.integers(8, 200), st.integers(8, 200)),
    frames=st.integers(4, 45),
    rate=st.sampled_from([2, 10, 12.5, 29.97]),
    place=PLACES,
)
def test_a_clip_has_the_processor_s_frames_and_tokens_within_the_budget(
    loaded, name, data, size, frames, rate, place
):
    checkpoint, processor = loaded(name)
    frames = frames if name in GRIDS else frames // 4 + 3  # their frames are large, whatever the clip's size
    ours, theirs = data.draw(video_options(name, processor.video_processor, frames, rate))
    planner, options = checkpoint.family.planners["video"], effective(checkpoint, "video", ours, place)
    plan = planner.plan(Clip(frames=frames, rate=rate, size=size), options)

    clip = np.random.default_rng(0).integers(0, 256, (frames, size.height, size.width, 3), np.uint8)
    metadata = VideoMetadata(frames, rate, duration=frames / rate)
    kwargs = (
        ({"fps": None} if "num_frames" in theirs else {})
        | theirs
        | {"do_sample_frames": True, "video_metadata": [[metadata]]}
    )
    text = checkpoint.family.placeholders["video"]
    try:
        expected = processor(text=text, videos=[[clip]], videos_kwargs=kwargs, return_tensors="pt")
    except IndexError:  # its steps are floats, and the last may land past the clip
        reject()
    assert written(checkpoint, plan) == expected["input_ids"][0].tolist()
    taken = [*plan.frames, *plan.frames[-1:] * (-len(plan.frames) % plan.stack)]
    assert_same_pixels(plan, clip[taken], expected.get("pixel_values_videos", expected.get("pixel_values")))
    budget = planner.budget(options)
    assert (sum(plan.unit_rows) <= budget.tokens, len(plan.frames) <= budget.frames) == (True, True)


def test_glm_spreads_its_frames_over_a_clip_above_max_duration(loaded):
    checkpoint, processor = loaded("glm4v")
    planner = checkpoint.family.planners["video"]
    clip = Clip(frames=30_000, rate=25, size=Size(56, 56))
    expected = processor.video_processor.sample_frames(VideoMetadata(30_000, 25, duration=1200))
    assert list(planner.plan(clip, planner.resolve({})).frames) == expected.tolist()


@settings(max_examples=100)
@given(
    seconds=st.floats(0.4, 40) | st.floats(40, 3000) | st.sampled_from([2, 30, 300, 640]),
    rate=st.sampled_from([0.5, 1, 2, 6, 10, 12.5, 24, 29.97]),
)
def test_glm_ocr_samples_a_clip_of_any_length_as_its_processor_does(loaded, seconds, rate):
    checkpoint, processor = loaded("glm_ocr")
    planner, frames = checkpoint.family.planners["video"], math.ceil(seconds * rate)
    taken = planner.plan(Clip(frames=frames, rate=rate, size=Size(56, 56)), planner.resolve({})).frames
    expected = processor.video_processor.sample_frames(VideoMetadata(frames, rate, duration=frames / rate))
    assert [*taken, *taken[-1:] * (len(taken) % 2)] == expected.tolist()


@pytest.mark.parametrize(
    ("options", "frames"), [({"fps": 2}, range(0, 80, 4)), ({"num_frames": 4}, range(0, 80, 20))]
)
def test_glm_ocr_takes_a_rate_or_a_count_though_its_processor_does_not(loaded, options, frames):
    checkpoint, _ = loaded("glm_ocr")
    resolved = effective(checkpoint, "video", options, ("request", True))
    plan = checkpoint.family.planners["video"].plan(Clip(frames=80, rate=8, size=Size(56, 56)), resolved)
    assert plan.frames == tuple(frames)
