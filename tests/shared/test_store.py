"""The store by itself, in a folder and in a real Redis."""

import asyncio
import hashlib
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from foveal_shared.keys import digest
from foveal_shared.messages import StoreFault
from foveal_shared.store import Store
from foveal_shared.store.address import absolute_address, without_password

KIB = 2**-20  # in GiB
KEYS = [digest(b"%d" % number) for number in range(40)]
only_folder = pytest.mark.parametrize("place", ["folder"], indirect=True)
only_redis = pytest.mark.parametrize("place", ["redis"], indirect=True)


@pytest.fixture
def faults():
    return []


@pytest.fixture
async def store(place, faults):
    def note(news):
        if isinstance(news, StoreFault):
            faults.append(news)

    with closing(Store(place.address, 100 * KIB, note)) as opened:
        await opened.check()
        yield opened


async def read(store, key, size=None):
    reading = await store.read("rows", {key: size})
    return bytes(reading[key]) if reading else None


def entry(key, body, version=1):
    """Build an entry's bytes as docs/store.md specifies them."""
    lead = b"FOVEAL" + version.to_bytes(2, "little")
    parts = b"".join(len(part).to_bytes(8, "little") + part for part in (lead, key, body))
    return lead + hashlib.sha256(parts).digest() + body


async def test_an_entry_has_the_documented_bytes(store, place, faults):
    assert await store.write("rows", {KEYS[0]: b"body"})
    assert place.entries() == {KEYS[0].hex(): entry(KEYS[0], b"body")}
    assert [await read(store, key) for key in KEYS[:2]] == [b"body", None]
    assert (await store.touch(KEYS), faults) == ({KEYS[0]}, [])


async def test_no_cut_changed_or_misplaced_entry_is_read_and_each_is_deleted(store, place, faults):
    key, whole = KEYS[0], entry(KEYS[0], b"body")
    wrong = [whole[:cut] for cut in range(len(whole))]
    wrong += [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    wrong += [whole + b"\0", entry(KEYS[1], b"body"), entry(key, b"another size")]
    for data in wrong:
        place.put(key.hex(), data)
        assert (await read(store, key, 4), place.entries()) == (None, {})
    assert [note.fault for note in faults] == ["damaged"] * len(wrong)


async def test_an_entry_of_a_later_version_is_neither_read_nor_deleted(store, place, faults):
    place.put(KEYS[0].hex(), entry(KEYS[0], b"body", version=2))
    assert (await read(store, KEYS[0]), len(place.entries())) == (None, 1)
    assert "has format version 2" in faults[0].message


async def test_the_bound_holds_and_the_least_recently_used_go_first(store, place, faults):
    for key in KEYS:
        assert await store.write("rows", {key: bytes(8000)})
        assert sum(map(len, place.entries().values())) <= 100 * 1024
        assert await read(store, KEYS[0])
        assert key == KEYS[0] or await store.touch([KEYS[1]])
        await asyncio.sleep(0.01)  # a file's times are coarse
    assert {key.hex() for key in KEYS[:2] + KEYS[-8:]} <= place.entries().keys()
    assert not faults
    assert not await store.write("rows", {KEYS[2]: bytes(101 * 1024)})
    assert [(note.fault, "--store-max-gb" in note.message) for note in faults] == [("refused", True)]
    assert len(place.entries()) >= 10


WRITER = """
import asyncio, random, sys
from foveal_shared.keys import digest
from foveal_shared.store import Store

async def main():
    notes, rng = [], random.Random(sys.argv[2])
    store = Store(sys.argv[1], 100 * 2**-20, notes.append)
    for _ in range(300):
        key, other = (digest(b"%d" % rng.randrange(40)) for _ in range(2))
        assert await store.write("rows", {key: key * rng.randrange(1, 200)}), notes[-1]
        reading = await store.read("rows", {other: None})
        assert all(body[:32] == other for body in reading.values()), notes[-1]
    assert not any(hasattr(note, "fault") for note in notes), notes

asyncio.run(main())
"""


def test_processes_share_the_bound_and_never_see_a_part_of_an_entry(place):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, place.address, str(n)]) for n in range(3)]
    assert [writer.wait() for writer in writers] == [0] * 3
    assert 20 * 1024 < sum(map(len, place.entries().values())) <= 100 * 1024


async def test_it_may_be_emptied_while_it_is_in_use(store, place, faults):
    await store.write("rows", {KEYS[0]: b"old"})
    place.clear()
    assert await store.write("rows", {KEYS[1]: b"new"})
    assert ([await read(store, key) for key in KEYS[:2]], faults) == ([None, b"new"], [])


@only_folder
async def test_other_files_in_the_folder_are_left_alone_and_entries_are_private(store, place):
    await store.write("rows", {KEYS[0]: b"body"})
    assert not any(path.stat().st_mode & 0o077 for path in place.path.rglob("*"))
    others = [place.path / name for name in ("a", "drafts/a", f"entries/{KEYS[0][:1].hex()}/a", "entries/ab")]
    for other in others:
        other.write_bytes(bytes(200 * 1024))
        os.utime(other, (0, 0))
    for key in KEYS:
        assert await store.write("rows", {key: bytes(8000)})
    assert all(other.exists() for other in others)


@only_folder
@pytest.mark.parametrize("count", [b"", bytes(4), bytes(2052), b"\xff" * 3000], ids=len)
async def test_a_damaged_ledger_is_counted_anew(store, place, count):
    for key in KEYS:
        assert await store.write("rows", {key: bytes(8000)})
        assert sum(map(len, place.entries().values())) <= 100 * 1024
        (place.path / "foveal.ledger").write_bytes(count)


@only_folder
async def test_a_large_folder_evicts_old_entries_from_samples_and_keeps_its_bound(place, monkeypatch):
    monkeypatch.setattr("foveal_shared.store.folder._SAMPLE_ENTRIES", 64)
    keys = [digest(b"%d" % number) for number in range(1500)]
    with closing(Store(place.address, 500 * 4 * KIB, lambda note: None)) as store:
        for _ in range(400):  # each is booked, and none takes more room
            await store.write("name", {keys[0]: b"rebound"})
        assert await store.write("rows", dict.fromkeys(keys, b"body"))
        assert 450 < len(place.entries()) <= 500
        assert await store.touch(keys[-100:] + keys[:100]) == set(keys[-100:])
        assert await store.write("media", {KEYS[0]: bytes(400 * 4096 - 40)})
        assert len(place.entries()) <= 101


@only_redis
@pytest.mark.parametrize("index", ["foveal:uses", "foveal:sizes"])
async def test_redis_may_evict_the_index_and_its_other_keys_stay(store, place, index):
    place.client.set("theirs", "kept")
    for number, key in enumerate(KEYS):
        assert await store.write("rows", {key: bytes(8000)})
        if number % 15 == 0:
            place.client.delete(index)
    assert (len(await read(store, KEYS[-1])), place.client.get("theirs")) == (8000, b"kept")


@only_redis
async def test_a_full_redis_refuses_writes_and_still_serves_reads_and_deletions(store, place, faults):
    await store.write("rows", {KEYS[0]: b"body"})
    place.client.config_set("maxmemory", 1)
    assert not await store.write("rows", {KEYS[1]: b"a secret"})
    assert (await read(store, KEYS[0]), await store.delete(KEYS[0])) == (b"body", True)
    ((fault, message),) = [(note.fault, note.message) for note in faults]
    assert (fault, "maxmemory" in message, "secret" in message) == ("refused", True, False)
    assert not place.entries()


@only_folder
@pytest.mark.parametrize("call", ["write_bytes", "replace", "glob"])
async def test_a_heartbeat_is_written_though_the_folder_is_emptied_during_it(store, place, monkeypatch, call):
    def emptied_first(*arguments):
        monkeypatch.undo()
        place.clear()
        raise FileNotFoundError

    await store.heartbeat("ab", b"first", [])
    monkeypatch.setattr(Path, call, emptied_first)
    reply = await store.heartbeat("ab", b"second", [])
    assert (reply.records, reply.was_written, reply.is_new) == ({"ab": b"second"}, True, True)


@pytest.mark.parametrize("address", ["", " ", "s3://bucket", "redis:/host", "http://host"])
def test_an_address_of_another_kind_is_no_folder(address):
    with pytest.raises(ValueError, match="must be a folder, or a URL"):
        absolute_address(address)


def test_a_password_is_never_shown():
    for address in ("redis://:pw@host:1/2", "redis://me:p@/?w@host:1/2", "redis://host:1/2?password=pw"):
        assert without_password(address) == "redis://host:1/2"
    assert without_password("/a@b?") == "/a@b?"
