"""Read a local file: one that a `file:` URL names inside the allowed folder, or a Python caller's path."""

import os
import secrets
import stat
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit

from foveal.errors import RequestError, StartError
from foveal.media.item import MediaError
from foveal.media.sources.fetch import ReadLimit
from foveal.runtime.admission import Reservation
from foveal_shared.keys import file_status


def allowed_folder(path: str | None) -> Path | None:
    if not path:
        return None
    if not os.path.isdir(folder := os.path.expanduser(path)):
        raise StartError(f"allowed_local_media_path must be a folder, but {path} is not one")
    return Path(folder).resolve()


def path_of(url: str, folder: Path | None) -> Path:
    """Resolve a `file:` URL and its links. Any path outside the folder gets one error, existing or not."""
    if folder is None:
        raise MediaError("file: URLs need --allowed-local-media-path")
    try:
        parts = urlsplit(url)
        if parts.netloc.lower() not in ("", "localhost") or not parts.path.startswith("/"):
            raise MediaError("it must be file:// and then an absolute path")
        path = Path(os.path.realpath(os.fsdecode(unquote_to_bytes(parts.path))))
    except ValueError as error:
        raise MediaError(str(error)) from error
    if not path.is_relative_to(folder):
        raise MediaError("it is outside --allowed-local-media-path")
    return path


def status_of(path: Path) -> bytes | None:
    """Return a hash that changes whenever the file does, or `None` if there is no file."""
    try:
        return file_status(os.stat(path)) or secrets.token_bytes(32)
    except (OSError, ValueError):
        return None


def read_file(path: Path, limit: ReadLimit, reservation: Reservation) -> bytes:
    try:
        # Opening a named pipe would otherwise wait for a writer.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise MediaError("it is not a regular file")
            limit.check(status.st_size)
            reservation.hold(status.st_size)
            return file.read(status.st_size)
    except RequestError:
        raise
    except OSError as error:
        raise MediaError(error.strerror) from error
    except ValueError as error:
        raise MediaError(str(error)) from error
