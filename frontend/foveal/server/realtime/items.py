"""A live conversation's items. Every change to them is an event for the client."""

from collections.abc import Iterable, Sequence
from typing import Literal

from foveal.errors import bad_request, quoted
from foveal.outputs.generation import PromptTokensDetails
from foveal.pipeline.live.window import MAX_ITEMS, Entry, beyond_frames, older_half
from foveal.server.realtime.link import Link

Reason = Literal["client", "superseded", "unchanged", "refused", "max_frames", "context"]


class Items:
    def __init__(self, link: Link) -> None:
        self.entries: list[Entry] = []
        self._link, self._frames = link, link.pipeline.metrics.live_frames

    def find(self, item_id: str, param: str) -> Entry:
        if entry := next((entry for entry in self.entries if entry.id == item_id), None):
            return entry
        raise bad_request(param, f"is {quoted(item_id)}, which is not in the conversation")

    def place_after(self, item_id: str | None) -> int:
        if item_id is None:
            return len(self.entries)
        return 0 if item_id == "root" else self.entries.index(self.find(item_id, "previous_item_id")) + 1

    def superseded_by(self, entry: Entry, place: int) -> list[Entry]:
        """The frame before this one, if nothing has begun to read it."""
        before = self.entries[place - 1 : place] if entry.is_frame and place else []
        return [frame for frame in before if frame.is_frame and not frame.is_claimed]

    def add(self, entry: Entry, place: int, warnings: list[str] | None = None) -> None:
        """An item with pictures is done only once the engine has read them."""
        self.entries.insert(place, entry)
        self._tell("added", entry, warnings=warnings)
        if not entry.pictures:
            entry.is_done = True
            self._tell("done", entry)

    def finish(self, entries: Iterable[Entry], details: PromptTokensDetails | None = None) -> None:
        """Say of these items that their frames have been read."""
        for entry in (entry for entry in entries if not entry.is_done and entry in self.entries):
            entry.is_done = True
            self._frames.labels("read").inc(entry.pictures)
            frames = [
                {"tiles": [{"box": region, "changed": changed} for region, changed in frame.tiles]}
                for frame in entry.frames
            ]
            warnings = [frame.warning for frame in entry.frames if frame.warning] or None
            self._tell("done", entry, frames=frames, prompt_tokens_details=details, warnings=warnings)

    def remove(self, entries: Sequence[Entry], reason: Reason) -> None:
        for entry in (entry for entry in entries if entry in self.entries):
            self.entries.remove(entry)
            if not entry.is_done:
                self._frames.labels("unchanged" if reason == "unchanged" else "dropped").inc(entry.pictures)
            self._link.emit("conversation.item.deleted", item_id=entry.id, reason=reason)

    def slide(self, max_frames: int, last_may_go: bool = False) -> None:
        """Bound the items as they come. Whether their prompt fits is known only when it is rendered.

        If the last frame may yet be dropped as unchanged, it pushes out no other until it has been read.
        """
        is_waiting = any(last.is_frame and last.is_unread for last in self.entries[-1:])
        counted = self.entries[:-1] if last_may_go and is_waiting else self.entries
        self.remove(beyond_frames(counted, max_frames), "max_frames")
        tokens = sum(entry.tokens for entry in self.entries)
        if len(self.entries) >= MAX_ITEMS or tokens > self._link.pipeline.backend.max_model_len:
            self.remove(older_half(self.entries), "context")

    def _tell(self, change: str, entry: Entry, **fields: object) -> None:
        place = self.entries.index(entry)
        previous = self.entries[place - 1].id if place else None
        self._link.emit(f"conversation.item.{change}", item=entry.shown, previous_item_id=previous, **fields)
