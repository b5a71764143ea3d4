"""Open a file with FFmpeg, through PyAV, in no other way than is allowed. This runs in the media workers."""

import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import av
from av.container import InputContainer

from foveal.media.content import FileData, open_bytes
from foveal.media.display import orientation_of_matrix


@contextmanager
def open_container(data: FileData, formats: str, **options: str) -> Iterator[InputContainer | None]:
    """Open a file that is in one of these formats, or else give `None`.

    No other format and no protocol is allowed, since some of FFmpeg's readers open the URLs in a playlist.
    """
    options |= {"format_whitelist": formats, "protocol_whitelist": "none"}
    with open_bytes(data) as file, ExitStack() as stack:
        container = None
        with suppress(av.FFmpegError, OSError, ValueError):
            container = stack.enter_context(av.open(file, "r", options=options, metadata_errors="ignore"))
        yield container


def orientation_of(frame: av.VideoFrame) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return orientation_of_matrix(*struct.unpack_from("2i4x2i", bytes(matrix))) if matrix else 1


def profile_of(frame: av.VideoFrame) -> bytes:
    return bytes(frame.side_data.get("ICC_PROFILE") or b"")
