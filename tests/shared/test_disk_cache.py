from itertools import count

import pytest

from foveal_shared.disk_cache import cached_by_files


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_value_is_read_again_only_when_a_file_or_a_library_differs(tmp_path, cache, monkeypatch):
    file, read = tmp_path / "config.json", count().__next__
    values = []
    for content in "aaba":
        file.write_text(content)
        values.append(cached_by_files(int, [file], read))
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0")
    assert [*values, cached_by_files(int, [file], read)] == [0, 0, 1, 0, 2]


@pytest.mark.parametrize("damage", [b"", b"\xc1", b"\xa1x"])
def test_a_damaged_entry_is_replaced(cache, damage):
    read = count().__next__
    cached_by_files(int, [], read)
    (entry,) = cache.iterdir()
    entry.write_bytes(damage)
    assert [cached_by_files(int, [], read), cached_by_files(int, [], read)] == [1, 1]


def test_a_cache_that_cannot_be_written_only_costs_a_reading(cache):
    cache.write_text("not a folder")
    read = count().__next__
    assert [cached_by_files(int, [], read), cached_by_files(int, [], read)] == [0, 1]
