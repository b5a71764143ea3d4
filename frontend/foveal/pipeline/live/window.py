"""The part of a live conversation that is kept.

Dropping its oldest item changes every later position, so all that stays must be prefilled again. The window
therefore grows until it is full, and then gives up half at once.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from foveal.inputs.conversation import Message
from foveal.inputs.turns import merge_repeats
from foveal.media.content import MediaFile
from foveal.media.item import MediaPart
from foveal.pipeline.live.frames import Frame

MAX_ITEMS = 2048
_ENTRY_BYTES = 2048  # of the Python objects around one


@dataclass(eq=False)
class Entry:
    """One item of the conversation."""

    id: str
    message: Message
    shown: dict[str, Any]  # as the client is told of it, without its pictures
    tokens: int  # of its text, and of its frames once they are read
    size: int  # the bytes of its text, and of its frames until they are read
    event_id: str | None = None  # of the event that brought it
    frames: list[Frame] = field(default_factory=list)
    is_claimed: bool = False  # its frames are being read, or an answer waits for them
    is_done: bool = False  # the client has been told that it is complete

    def __post_init__(self) -> None:
        self.pictures = sum(isinstance(part, MediaPart) for part in self.message.parts)

    @property
    def is_frame(self) -> bool:
        """Whether it has only pictures, so that a newer frame can stand for it."""
        return 0 < self.pictures == len(self.message.parts)

    @property
    def is_unread(self) -> bool:
        return self.pictures > len(self.frames)


def bytes_of(entries: Sequence[Entry]) -> int:
    """A frame also keeps the files that its unchanged tiles are cut from."""
    parts = [frame.part for entry in entries for frame in entry.frames]
    sources = (picture.file for part in parts for picture in part.tile_sources)
    files = {id(file): file for file in (*(part.source for part in parts), *sources)}
    held = sum(file.nbytes for file in files.values() if isinstance(file, MediaFile))
    return held + sum(entry.size + _ENTRY_BYTES for entry in entries)


def messages_of(entries: Iterable[Entry]) -> list[Message]:
    """Frames and the question after them make one turn, as they would in a chat."""
    return merge_repeats([entry.message for entry in entries], lambda role: False)


def beyond_frames(entries: Sequence[Entry], max_frames: int) -> list[Entry]:
    """The items with pictures to drop: none while they fit, and else all but the newer half of the limit."""
    pictured = [entry for entry in entries if entry.pictures]
    count, dropped = sum(entry.pictures for entry in pictured), list[Entry]()
    for entry in pictured[:-1] if count > max_frames else ():
        if count > (max_frames + 1) // 2:
            count -= entry.pictures
            dropped.append(entry)
    return dropped


def older_half(entries: Sequence[Entry]) -> list[Entry]:
    """The oldest items that take half the tokens. System messages, the last item and the last frame stay."""
    last_frame = next((entry for entry in reversed(entries) if entry.pictures), None)
    free = [entry for entry in entries[:-1] if entry.message.role != "system" and entry is not last_frame]
    wanted, dropped = sum(entry.tokens + 1 for entry in entries) / 2, list[Entry]()
    for entry in free:
        if wanted <= 0 and entry.message.role != "tool":  # a result goes with its call
            break
        wanted -= entry.tokens + 1
        dropped.append(entry)
    return dropped
