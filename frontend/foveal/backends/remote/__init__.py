"""Run requests on workers of vLLM, SGLang and TensorRT-LLM, over gRPC."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from foveal.backends.remote.address import read_addresses
from foveal.errors import StartError

if TYPE_CHECKING:
    from foveal.backends.base import Backend
    from foveal.models.checkpoint import Checkpoint
    from foveal.runtime.metrics import Metrics
    from foveal_shared.config import EngineConfig


def remote_backend(urls: Sequence[str]) -> "Callable[[EngineConfig, Checkpoint, Metrics], Backend] | None":
    """None without URLs. A wrong one, or a missing extra, is a `StartError` before anything has loaded."""
    if not read_addresses(urls):
        return None
    try:
        from foveal.backends.remote.backend import RemoteBackend
    except ModuleNotFoundError as error:
        raise StartError(f"--backend needs the grpc extra ({error}): pip install 'foveal[grpc]'") from error
    return RemoteBackend
