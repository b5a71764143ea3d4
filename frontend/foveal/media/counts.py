"""`--limit-mm-per-prompt`: how many items of each modality one prompt may have."""

from collections import Counter
from collections.abc import Iterable, Mapping

from foveal.errors import StartError, bad_request, quoted
from foveal.media.item import MediaPart

_DEFAULT = 1024
_MODALITIES = ("image", "video", "audio")


class ItemLimits:
    def __init__(self, given: Mapping[str, object] | None) -> None:
        """As in vLLM, a limit is a number, or a dict whose `count` is."""
        self._limits: dict[str, int] = {}
        for modality, value in (given or {}).items():
            limit = value.get("count", _DEFAULT) if isinstance(value, Mapping) else value
            if modality not in _MODALITIES:
                raise StartError(f"limit_mm_per_prompt has {quoted(modality)}; use {', '.join(_MODALITIES)}")
            if type(limit) is not int or limit < 0:
                raise StartError(f"limit_mm_per_prompt.{modality} must be a count, but is {quoted(limit)}")
            self._limits[modality] = limit

    def of(self, modality: str) -> int:
        return self._limits.get(modality, _DEFAULT)

    def check(self, parts: Iterable[MediaPart], param: str) -> None:
        for modality, count in Counter(part.modality for part in parts).items():
            if count > (limit := self.of(modality)):
                raise bad_request(
                    param, f"has {count} {modality}s, above the limit of {limit} (--limit-mm-per-prompt)"
                )
