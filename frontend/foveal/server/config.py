"""The settings that only a server has."""

from msgspec import Struct

from foveal.runtime.admission import MIB, Admission


class ServerConfig(Struct, frozen=True, kw_only=True):
    """Each field is the `foveal serve` flag of the same name."""

    served_model_name: tuple[str, ...]  # replies carry the first
    root_path: str = ""
    api_key: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    response_cache_mb: float = 256
    max_body_mb: float = 1536  # holds the largest video that a URL may name, in base64
    max_num_queued_reqs: int = 2048
    max_queued_mb: float = 4096
    shutdown_timeout: float | None = None
    disable_access_log: bool = False

    def admission(self) -> Admission:
        return Admission(self.max_num_queued_reqs, self.max_queued_mb * MIB)
