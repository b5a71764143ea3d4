"""Decide from an engine's beats whether it has frozen or stalled. Free of sockets and clocks."""

from foveal_shared.config import EngineConfig
from foveal_shared.messages import Beat, Event, Ready

_LOADING_FACTOR = 6  # setting up a device can hold the interpreter, and so the beat, for seconds


class Watchdog:
    """Time is counted in ticks and beats, so a frontend that was itself held up blames no engine."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._silence_allowed = config.engine_timeout * _LOADING_FACTOR
        self._silent = self._stalled = self._layers = 0

    def hear(self, event: Event) -> None:
        self._silent = 0
        if isinstance(event, Ready):
            self._silence_allowed = self._config.engine_timeout
        elif isinstance(event, Beat):
            self._stalled = self._stalled + 1 if event.working and event.layers == self._layers else 0
            self._layers = event.layers

    def tick(self) -> str | None:
        """Call it every `heartbeat_seconds`. It says what is wrong with the engine, if anything is."""
        self._silent += 1
        period, stall = self._config.heartbeat_seconds, self._config.stall_timeout
        if self._silent * period > self._silence_allowed:
            return f"was silent for {self._silence_allowed:g} s (see --engine-timeout)"
        if self._stalled * period >= stall:
            return f"finished no layer for {stall:g} s (see --stall-timeout)"
        return None
