import pytest

from foveal_shared.keys import digest
from foveal_shared.messages import Pixels, Span, Submit, Unit
from foveal_shared.sampling import SamplingParams
from foveal_shared.wire import pack_command, unpack_command

UNIT = Unit(b"key", 2)
PIXELS = Pixels(UNIT, (3, 40, 40), (1.0,) * 3, (2.0,) * 3, memoryview(bytes(range(200)) * 24))
SUBMIT = Submit(
    tokens=[1, 2, 3],
    sampling=SamplingParams(seed=2**64 - 1, logit_bias={5: 1.5}),
    units=(UNIT,),
    spans=(Span(1, 2, 0),),
    pixels=(PIXELS,),
)


def test_the_id_and_the_pixels_travel_in_frames_of_their_own():
    request_id, body, data = pack_command("7", SUBMIT)
    assert (request_id, data) == (b"7", PIXELS.data)
    assert len(body) < 400
    assert unpack_command([memoryview(body), data]) == SUBMIT


def test_a_pixel_frame_that_is_absent_is_noticed():
    with pytest.raises(ValueError, match="announces 1 pixel frames, but has 0"):
        unpack_command([memoryview(pack_command("7", SUBMIT)[1])])


def test_moving_the_boundary_between_parts_changes_a_key():
    assert len({digest(b"ab", b"c"), digest(b"a", b"bc"), digest(b"abc"), digest(b"abc", b"")}) == 4
