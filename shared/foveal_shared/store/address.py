"""Parse `--store`, which names a folder or a Redis server."""

import os
import re

from foveal_shared.store.folder import Folder
from foveal_shared.store.medium import Medium, OnUnfinished

_SCHEME = re.compile(r"([a-z][\w+.-]*):/", re.IGNORECASE)  # one slash is enough: `Path` collapses two
_REDIS = ("redis://", "rediss://", "unix://")


def absolute_address(address: str) -> str:
    """Make the address independent of the working directory. Raises `ValueError`."""
    if address.startswith(_REDIS):
        return address
    if not address.strip() or _SCHEME.match(address):
        raise ValueError(f"it must be a folder, or a URL that starts with one of {', '.join(_REDIS)}")
    return os.path.abspath(os.path.expanduser(address))


def without_password(address: str) -> str:
    """The address for logs, without the login and the query, either of which may hold a password."""
    return re.sub(r"(?<=/)[^/].*@|\?.*", "", address, flags=re.DOTALL) if _SCHEME.match(address) else address


def open_medium(address: str, max_bytes: int, on_unfinished: OnUnfinished) -> Medium:
    """Create the medium for an address, without any I/O. Raises `ValueError`."""
    if not address.startswith(_REDIS):
        return Folder(address, max_bytes, on_unfinished)
    try:
        from foveal_shared.store.redis import Redis
    except ImportError as error:
        raise ValueError("it needs the redis extra: pip install 'foveal[redis]'") from error
    return Redis(address, max_bytes)
