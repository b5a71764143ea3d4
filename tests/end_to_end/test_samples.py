"""What a release has stored opens whole in this one."""

import shutil

import pytest
from msgspec.structs import replace

from foveal_engine.scheduler.request import Request
from foveal_shared.keys import digest
from foveal_shared.messages import Grid
from foveal_shared.store.entry import VERSION
from tests.support.clips import video
from tests.support.oracle import Oracle, listed
from tests.support.pictures import image, user
from tests.support.sample import FILE, FRAMES, OBJECT, SAMPLES, TEXT
from tests.support.servers import agrees, serving
from tests.support.simulation import submission, unit
from tests.support.stores import InFolder, counted


@pytest.mark.parametrize("version", range(1, VERSION + 1))
async def test_every_entry_of_the_sample_is_found_and_gives_transformers_answer(version, place):
    sample = SAMPLES / f"store-{version}"
    oracle, entries = Oracle(sample / "model"), InFolder(sample / "store").entries()
    if isinstance(place, InFolder):
        shutil.copytree(sample / "store", place.path)
    else:
        for name, data in entries.items():
            place.put(name, data)
    cases = [
        ([image(None, uuid="file"), TEXT], [FILE, TEXT], {}),
        (["Moved: ", image(None, uuid="file")], ["Moved: ", FILE], {}),
        ([image(None, uuid="object")], [OBJECT], {}),
        ([video(None, uuid="frames")], [video(FRAMES)], listed(FRAMES)),
    ]
    async with serving(sample / "model", store=place.address) as server:
        for named, parts, theirs in cases:
            expected = oracle.chat([user(*parts)], 4, True, **theirs)
            reused = await agrees(server, [user(*named)], expected)
            assert reused.encoded_tokens == 0
            assert TEXT not in named or len(expected.prompt) - reused.cached_tokens <= 16
        assert await counted(server, "store_entries", direction="read") == len(entries) + 1  # one name twice
        assert await counted(server, "store_faults") == 0


def test_the_key_of_a_block_with_a_grid_is_the_documented_one():
    """The sample's family has no grids."""
    submit = submission([5] * 4, unit("key", 12), tenant=b"t")
    submit = replace(submit, spans=(replace(submit.spans[0], grid=Grid(3, 7, continues=True)),))
    tokens = b"".join(token.to_bytes(8, "little") for token in submit.tokens)
    assert Request("", submit, 0).block_key(0) == digest(b"tenant:t", tokens, b"key", b"4 12 0 3 7 1")
