"""The supervisor's decisions: when an engine is lost, and which request is to blame."""

from foveal.backends.local.process import Watchdog
from foveal.backends.quarantine import Quarantine
from foveal_shared.config import EngineConfig
from foveal_shared.messages import Beat, Ready

CONFIG = EngineConfig(model="any")


def seconds_until_lost(beat_at, ready=True):
    """`beat_at` gives the beat of each period, if there is one. `None` for an engine that lasts an hour."""
    watchdog = Watchdog(CONFIG)
    if ready:
        watchdog.handle(Ready(1, 1, 1, 1, 1))
    for period in range(3600):
        if beat := beat_at(period):
            watchdog.handle(beat)
        if watchdog.tick():
            return (period + 1) * CONFIG.heartbeat_seconds
    return None


def test_a_silent_engine_is_lost_within_15_seconds_and_one_that_loads_has_longer():
    assert 10 <= seconds_until_lost(lambda _: None) <= 15
    assert 60 <= seconds_until_lost(lambda _: None, ready=False) <= 65


def test_a_step_may_take_any_time_while_its_layers_finish():
    assert seconds_until_lost(lambda period: Beat(period // 59, working=True)) is None
    assert 60 <= seconds_until_lost(lambda _: Beat(7, working=True)) <= 62


def test_an_idle_engine_has_not_stalled():
    assert seconds_until_lost(lambda period: Beat(7, working=period % 100 == 0)) is None


def test_requests_that_advance_between_crashes_are_never_tried():
    quarantine = Quarantine()
    for _ in range(50):
        assert quarantine.crashed(["a"]) is None
        assert quarantine.isolated is None
        quarantine.clear("a")


def test_a_culprit_is_found_though_others_advance_and_fails_on_its_second_crash_alone():
    quarantine, everyone = Quarantine(), ["advancing", "innocent", "culprit", "queued"]
    quarantine.crashed(everyone)
    quarantine.clear("advancing")
    assert quarantine.crashed(everyone) is None
    assert quarantine.isolated == "innocent"
    assert quarantine.clear("innocent")
    assert [quarantine.crashed(["culprit"]) for _ in range(2)] == [None, "culprit"]
    assert quarantine.isolated is None


def test_a_token_wipes_out_a_strike_and_a_crash_with_nothing_in_flight_gives_none():
    quarantine = Quarantine()
    for _ in range(3):
        assert [quarantine.crashed(in_flight) for in_flight in (["a"], ["a"], [], ["a"], [])] == [None] * 5
        assert quarantine.clear("a")
