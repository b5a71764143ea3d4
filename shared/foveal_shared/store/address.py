"""What `--store` names: a folder, or a Redis."""

import os
import re

from foveal_shared.store.folder import Folder
from foveal_shared.store.medium import Medium, OnUnfinished

_SCHEME = re.compile(r"([a-z][\w+.-]*):/", re.IGNORECASE)  # a `Path` would have kept one slash
_REDIS = ("redis://", "rediss://", "unix://")


def absolute_address(address: str) -> str:
    """The same in any process, whatever its working folder. Raises `ValueError`."""
    if address.startswith(_REDIS):
        return address
    if not address.strip() or _SCHEME.match(address):
        raise ValueError(f"it must be a folder, or a URL that starts with one of {', '.join(_REDIS)}")
    return os.path.abspath(os.path.expanduser(address))


def without_password(address: str) -> str:
    """Without a password, which may stand before the host or in the query."""
    return re.sub(r"(?<=/)[^/].*@|\?.*", "", address, flags=re.DOTALL) if _SCHEME.match(address) else address


def open_medium(address: str, most_bytes: int, on_unfinished: OnUnfinished) -> Medium:
    """It touches nothing yet. Raises `ValueError`."""
    if not address.startswith(_REDIS):
        return Folder(address, most_bytes, on_unfinished)
    try:
        from foveal_shared.store.redis import Redis
    except ImportError as error:
        raise ValueError("it needs the redis extra: pip install 'foveal[redis]'") from error
    return Redis(address, most_bytes)
