"""The encoder of a model that has a tuned tower for pictures, and transformers' own for sounds."""

from collections.abc import Callable, Sequence
from typing import Any

from foveal_engine.layers.lora import LoadedAdapter
from foveal_engine.models.base import Encoder, Tower


class AudioVisualEncoder:
    """The scheduler knows only a unit's rows, so it paces a sound as it would a picture."""

    shares_passes = True

    def __init__(self, tower: Tower, pictures: Encoder, sounds: Encoder) -> None:
        self._tower, self._pictures, self._sounds = tower, pictures, sounds

    def flops(self, rows: int) -> float:
        return self._pictures.flops(rows)

    def stages(self, rows: int) -> int:
        return self._pictures.stages(rows)

    def run(
        self,
        values: Sequence[Any],
        start: float,
        stop: float,
        progress: Callable[[], None],
        adapter: LoadedAdapter | None = None,
    ) -> list[Any]:
        """The value of a paused unit is a pair: its encoder, and that encoder's value."""
        if start or stop < 1:
            (given,) = values
            if start:
                encoder, value = given
            else:
                encoder, value = self._sounds if self._tower.is_sound(given) else self._pictures, given
            (value,) = encoder.run([value], start, stop, progress, adapter)
            return [value if stop == 1 else (encoder, value)]
        pictures = [pixels for pixels in values if not self._tower.is_sound(pixels)]
        seen = iter(self._pictures.run(pictures, 0, 1, progress, adapter) if pictures else ())
        return [
            self._sounds.run([pixels], 0, 1, progress)[0] if self._tower.is_sound(pixels) else next(seen)
            for pixels in values
        ]
