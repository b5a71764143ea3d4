"""`LoRARequest`: the adapter of one call."""

import os
from dataclasses import dataclass
from functools import cache

from foveal.errors import StartError, bad_request, quoted
from foveal.models.download import find_adapter
from foveal.pipeline.adapters import Adapters
from foveal_shared.adapters import Adapter
from foveal_shared.config import LoraModule


@dataclass(frozen=True)
class LoRARequest:
    """`lora_path` is a PEFT folder or a name on the hub. Without it, the name is one of `lora_modules`.

    An adapter is identified by its contents, so `lora_int_id` is ignored.
    """

    lora_name: str
    lora_int_id: int = 1
    lora_path: str | os.PathLike[str] = ""


class LoraReader:
    def __init__(self, is_remote: bool) -> None:
        self._is_remote, self._find_on_the_hub = is_remote, cache(find_adapter)

    def read(self, adapters: Adapters, given: object) -> Adapter | None:
        """Return the adapter that a `lora_request` names. It blocks, since it may download and read files."""
        if given is None:
            return None
        if not isinstance(given, LoRARequest):
            raise bad_request("lora_request", f"must be a LoRARequest, but is {quoted(given)}")
        if not (path := os.fspath(given.lora_path)):
            if given.lora_name not in adapters.named:
                raise bad_request(
                    "lora_request", f"has no lora_path, and lora_modules has no {quoted(given.lora_name)}"
                )
            return adapters.named[given.lora_name]
        try:
            if not self._is_remote:
                is_local = os.path.exists(os.path.expanduser(path))
                path = str(find_adapter(path) if is_local else self._find_on_the_hub(path))
            return adapters.open(LoraModule(given.lora_name, path))
        except (StartError, ValueError) as error:
            raise bad_request("lora_request", f"cannot be used: {error}") from error
