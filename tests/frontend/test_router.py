from foveal.backends.router import Router, prefix_hashes
from tests.support.simulation import submission, unit


def hashes(*parts, tenant=b""):
    submit = submission(*parts)
    return prefix_hashes(tenant, submit.tokens, submit.spans, submit.units)


def after(first, slots=64):
    router = Router(slots)
    assert router.choose(first, {"a": 0, "b": 0}) == "a"
    return router


def test_a_photo_outweighs_a_queue_but_not_a_full_engine():
    photo = unit("photo", 832)
    assert after(hashes(photo)).choose(hashes([1], photo), {"a": 63, "b": 0}) == "a"
    assert after(hashes(photo)).choose(hashes([1], photo), {"a": 64, "b": 63}) == "b"


def test_a_system_prompt_that_all_share_does_not_leave_an_engine_idle():
    router, loads = Router(64), {"a": 0, "b": 0}
    for number in range(32):
        loads[router.choose(hashes([7] * 300, [number]), loads)] += 1
    assert loads == {"a": 16, "b": 16}


def test_a_prefix_counts_only_with_its_tenant_and_its_pictures():
    first, loads = hashes(unit("a", 1), [7] * 300), {"a": 1, "b": 0}
    assert after(first).choose(hashes(unit("a", 1), [7] * 400), loads) == "a"
    assert after(first).choose(hashes(unit("b", 1), [7] * 300), loads) == "b"
    assert after(hashes([7] * 300)).choose(hashes([7] * 300, tenant=b"other"), loads) == "b"


def test_an_engine_that_was_lost_has_seen_nothing():
    router = after(hashes([7] * 300))
    router.forget("a")
    assert router.choose(hashes([7] * 300), {"a": 1, "b": 0}) == "b"
