import pytest

from foveal_engine.worker.sizing import MIB, choose_sizes, within_utilization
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


def test_a_share_of_the_gpu_counts_the_weights_and_never_exceeds_what_is_free():
    def usable(share, free):
        config = EngineConfig(model="", gpu_memory_utilization=share)
        return within_utilization(config, free * MIB, held=100 * MIB, total=1000 * MIB) / MIB

    assert [usable(None, 850), usable(0.5, 850), usable(0.5, 300)] == [850, 400, 300]
    with pytest.raises(ValueError, match=r"0\.05 allows 50 MiB, but the model takes 100 MiB"):
        usable(0.05, 850)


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


def hybrid_sizes(state_mib, free_mib=1000, **flags):
    config = EngineConfig(model="", **flags)
    return choose_sizes(config, "cpu", free_mib * MIB, MIB, 1600, state_bytes=int(state_mib * MIB))


def test_large_states_take_half_of_the_kv_cache_and_small_ones_only_what_they_can_use():
    large, small = hybrid_sizes(10, kv_cache_mb=400), hybrid_sizes(1 / 16, kv_cache_mb=400)
    assert (large.state_slots, large.blocks) == (20, 200)
    assert (small.state_slots, small.blocks) == (8 * 64 + 400 // 4, 361)


def test_states_leave_what_a_stated_context_needs_down_to_those_of_one_request():
    tight = hybrid_sizes(10, kv_cache_mb=150, max_model_len=1600)
    assert (tight.state_slots, tight.blocks) == (5, 100)
    with pytest.raises(ValueError, match="raise --kv-cache-mb to 140 or more"):
        hybrid_sizes(10, kv_cache_mb=139, max_model_len=1600)


@pytest.mark.parametrize("free_mib", [130, 333, 1000, 10_000])
def test_a_restart_with_the_first_engine_s_sizes_serves_the_same_context(free_mib):
    first = hybrid_sizes(10, free_mib)
    total = first.blocks + 10 * first.state_slots
    again = hybrid_sizes(10, free_mib, kv_cache_mb=total, max_model_len=first.max_model_len)
    assert again.max_model_len == first.max_model_len
    assert again.blocks + 10 * again.state_slots <= total <= 0.35 * free_mib
