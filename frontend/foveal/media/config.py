"""The server's settings for media."""

from typing import Any

from msgspec import Struct

from foveal_shared.config import Mebibytes


class MediaConfig(Struct, frozen=True, kw_only=True):
    """Each field is the `foveal serve` flag of the same name."""

    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None
    limit_mm_per_prompt: dict[str, Any] | None = None
    allowed_local_media_path: str | None = None
    allowed_media_domains: list[str] | None = None
    uuid_cache_mb: Mebibytes = 1024
