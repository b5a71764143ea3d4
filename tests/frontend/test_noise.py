"""Noise and compression are not change, and a small real change is, on real photos and screenshots."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from foveal.media.content import Region, Size
from foveal.media.noise import USUAL_TOLERANCE, Sketch, has_changed
from tests.support.cameras import CONTRAST, marked, noisy, scene, scenes, through_h264, through_jpeg

SIDE = 4
TILES = (*(Region().part(*divmod(n, SIDE), Size(1, 1), Size(SIDE, SIDE)) for n in range(SIDE**2)), Region())
CODECS = {"none": list, "JPEG": through_jpeg, "H.264": through_h264}


def changes(frames, tolerance=USUAL_TOLERANCE):
    """For each frame after the first, the tiles that differ from the last that was kept."""
    first, *sketches = (Sketch.of(frame.transpose(2, 0, 1), TILES) for frame in frames)
    kept, found = [first] * len(TILES), []
    for sketch in sketches:
        found.append(
            {n for n, old in enumerate(kept) if has_changed(old.cells(n), sketch.cells(n), tolerance)}
        )
        kept = [sketch if n in found[-1] else old for n, old in enumerate(kept)]
    return found


def tile_at(picture, top, left):
    return top * SIDE // len(picture) * SIDE + left * SIDE // picture.shape[1]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("number", range(len(scenes())))
def test_a_still_scene_keeps_its_tiles(number, codec):
    """Fourteen frames include a second keyframe."""
    found = changes(CODECS[codec]([noisy(scenes()[number], seed) for seed in range(14)]))
    assert sum(map(len, found)) <= 0.05 * len(found) * len(TILES)


@pytest.mark.parametrize("codec", CODECS)
@settings(max_examples=12 * len(scenes()))
@given(data=st.data())
def test_a_change_of_six_pixels_is_found_in_its_tile_and_in_the_overview(codec, data):
    whole = scenes()[data.draw(st.integers(0, len(scenes()) - 1))]
    random = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    down, across = (random.integers(max(side - 320, 1)) for side in whole.shape[:2])
    picture = whole[down : down + 320, across : across + 320]
    top, left = (random.integers(side - 5) for side in picture.shape[:2])
    changed = marked(picture, top, left, contrast=data.draw(st.integers(CONTRAST, 128)))
    assume(np.abs(changed.astype(int) - picture).sum() >= CONTRAST * 36 * 3)  # it was not clipped
    frames = [noisy(frame, random) for frame in (picture, picture, changed)]
    assert changes(CODECS[codec](frames))[-1] >= {tile_at(picture, top + 3, left + 3), len(TILES) - 1}


@pytest.mark.parametrize("codec", CODECS)
def test_a_caret_and_a_change_of_colour_alone_are_found(codec):
    page = np.full((128, 192, 3), 250, np.uint8)
    caret, lamp = marked(page, 40, 61, height=14, width=1, contrast=230), page.copy()
    lamp[110:118, 20:28] = 200, 60, 60
    other_lamp = lamp.copy()
    other_lamp[110:118, 20:28] = 60, 132, 60  # as bright as the red one
    assert changes(CODECS[codec]([page, page, caret])) == [set(), {5, 16}]
    assert changes(CODECS[codec]([lamp, lamp, other_lamp])) == [set(), {12, 16}]


def test_a_slow_drift_adds_up():
    found = changes([noisy(scene(0) + np.uint8(level), level) for level in range(20)])
    steps = [number for number, tiles in enumerate(found, 1) if 16 in tiles]
    assert len(steps) == 2
    assert 5 <= steps[0] <= 8


def test_the_tolerance_is_the_noise_s_standard_deviation():
    grainy = [noisy(scene(0), seed, 24) for seed in range(4)]
    assert [any(changes(grainy, tolerance)) for tolerance in (USUAL_TOLERANCE, 24)] == [True, False]
    assert changes([grainy[0], marked(grainy[1], 10, 10, contrast=96)], 24) == [{0, 16}]
    faint = [scene(0), marked(scene(0), 10, 10, contrast=8)]
    assert [any(changes(faint, tolerance)) for tolerance in (USUAL_TOLERANCE, 0.5)] == [False, True]
