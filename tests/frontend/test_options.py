"""The merge of processor options, with no engine and no socket."""

import copy
import itertools

import numpy as np
import pytest
from PIL import Image

from foveal.errors import RequestError
from foveal.media.content import Size
from foveal.media.resolver import OptionResolver
from foveal.models.checkpoint import load_checkpoint

LEVELS = ["server flat", "server scoped", "request flat", "request scoped", "part flat", "part scoped"]


@pytest.fixture(scope="module")
def planners(tiny_vision):
    return load_checkpoint(tiny_vision).family.planners


@pytest.fixture(scope="module")
def resolve(planners):
    def resolve(given, modality="image", media_io=None, unknown=None):
        server, request, part = (
            given.get(f"{who} flat", {}) | {f"{modality}s_kwargs": given.get(f"{who} scoped")}
            for who in ("server", "request", "part")
        )
        before, unknown = copy.deepcopy((server, request, part)), [] if unknown is None else unknown
        resolver = OptionResolver(planners, server, None)
        levels = resolver.read(request, "mm_processor_kwargs", unknown, media_io=media_io)
        options = resolver.resolve(
            modality, levels + resolver.read(part, "part", unknown, only=modality), "part"
        )
        assert (server, request, part) == before
        return options

    return resolve


SPELLINGS = {
    "image": [
        {"size": {"longest_edge": 64}},
        {"size": {"height": 32, "width": 96}},
        {"max_pixels": 1024},
        {"detail": "low"},
    ],
    "video": [{"fps": 2}, {"num_frames": 3}],
}


@pytest.mark.parametrize(("weak", "strong"), list(itertools.combinations(LEVELS, 2)))
@pytest.mark.parametrize("modality", SPELLINGS)
def test_the_stronger_level_wins_whichever_spelling_it_uses(resolve, modality, weak, strong):
    for loser, winner in itertools.permutations(SPELLINGS[modality], 2):
        alone = resolve({"request flat": winner}, modality)
        assert resolve({weak: loser, strong: winner}, modality) == alone != resolve({weak: loser}, modality)


def test_dicts_merge_key_by_key_and_other_keys_stay(resolve):
    server = {"size": {"height": 32, "width": 96}, "resample": 3}
    tiling = resolve({"server flat": server, "part flat": {"size": {"height": 64, "width": None}}}).tiling
    assert (tiling.size, tiling.resize.resample) == (Size(64, 96), Image.Resampling.BICUBIC)


def test_two_spellings_on_one_level_both_hold(resolve):
    options = resolve({"request flat": {"fps": 2}}, "video", media_io={"video": {"num_frames": 3, "fps": 9}})
    assert (options.sampling.fps, options.sampling.num_frames) == (2, 3)
    options = resolve({"server flat": {"fps": 2}}, "video", media_io={"video": {"num_frames": -1}})
    assert (options.sampling.fps, options.sampling.num_frames) == (2, None)


def test_python_s_other_numbers_are_taken(resolve):
    plain = {"max_pixels": 2000, "resample": 3, "image_mean": [0.25, 0.5, 1]}
    other = {"max_pixels": np.int64(2000), "resample": Image.Resampling.BICUBIC, "image_mean": (0.25, 0.5, 1)}
    assert resolve({"part flat": other}) == resolve({"part flat": plain | {"max_pixels": 2e3}})
    for wrong in (float("nan"), float("inf")):
        with pytest.raises(RequestError, match="rescale_factor"):
            resolve({"part flat": {"rescale_factor": wrong}})


def test_an_unknown_key_changes_nothing_and_is_named(resolve):
    given = {
        "request flat": {"device": "cuda", "size": {"shortest_edge": 3}, "fps": 2},
        "request scoped": {"fps": 2},
        "part flat": {"num_frames": 2},
    }
    unknown = []
    assert resolve(given, unknown=unknown) == resolve({})
    assert unknown == [
        "mm_processor_kwargs.device",
        "mm_processor_kwargs.size.shortest_edge",
        "mm_processor_kwargs.images_kwargs.fps",
        "part.num_frames",
    ]
