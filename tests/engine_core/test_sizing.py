import pytest

from foveal_engine.worker.sizing import MIB, choose_sizes
from foveal_shared.config import EngineConfig


def sizes(free_mib=1000, **flags):
    return choose_sizes(EngineConfig(model="", **flags), "cpu", free_mib * MIB, MIB, model_context=1600)


def test_the_caches_grow_with_the_free_memory_and_leave_most_of_it():
    small, large = sizes(1000), sizes(10_000)
    assert (large.blocks, large.encoder_bytes) == (10 * small.blocks, 10 * small.encoder_bytes)
    assert small.blocks * MIB + small.encoder_bytes < 500 * MIB


def test_engines_on_a_cpu_share_the_default_sizes_and_a_stated_size_is_for_each():
    assert sizes(1000, engines=2) == sizes(500)
    assert sizes(1000, engines=2, kv_cache_mb=800).blocks == 800


def test_flags_set_the_caches():
    chosen = sizes(kv_cache_mb=300, encoder_cache_mb=0)
    assert (chosen.blocks, chosen.encoder_bytes, chosen.max_model_len) == (300, 0, 1600)


def test_the_default_context_shrinks_to_the_kv_cache():
    assert sizes(kv_cache_mb=10).max_model_len == 160


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            {"kv_cache_mb": 10, "max_model_len": 161},
            "raise --kv-cache-mb to 11 or more, or lower --max-model-len",
        ),
        ({"kv_cache_mb": 0}, "holds 0 tokens"),
        ({"kv_cache_mb": 2000}, "only 1000 MiB are free"),
        ({"max_model_len": 1601}, "--max-model-len is 1601"),
    ],
)
def test_sizes_that_cannot_work_are_refused_with_what_would(flags, message):
    with pytest.raises(ValueError, match=message):
        sizes(**flags)


def test_the_encoder_cache_grows_to_hold_the_largest_item_that_the_context_admits():
    def encoder_mb(item_rows, **flags):
        config = EngineConfig(model="", **flags)
        return choose_sizes(config, "cpu", 1000 * MIB, MIB, 1600, item_rows, MIB // 8).encoder_bytes / MIB

    assert [encoder_mb(rows) for rows in (8, 800, 10**6)] == [50, 100, 200]
    assert encoder_mb(10**6, max_model_len=640) == 80
    assert encoder_mb(800, encoder_cache_mb=3) == 3
