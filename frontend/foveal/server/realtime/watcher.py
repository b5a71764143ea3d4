"""Do a live conversation's work: prefill it after each change, and answer its questions.

Both are ordinary requests, so a question finds the frames in the prefix cache, and either goes on after a
restart of the engine.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from msgspec.structs import replace

from foveal.errors import ContextExceeded, EngineError, RequestError
from foveal.inputs.conversation import least_characters
from foveal.inputs.prompt import tenant_of
from foveal.media.item import MediaPart
from foveal.outputs.generation import Generation
from foveal.pipeline.live.frames import FrameReader
from foveal.pipeline.live.window import Entry, bytes_of, messages_of, older_half
from foveal.runtime.admission import Reservation
from foveal.runtime.tasks import abandon, first_of
from foveal.server.exchange import failure_of
from foveal.server.realtime.answer import AnswerWriter
from foveal.server.realtime.items import Items
from foveal.server.realtime.link import Link
from foveal.server.realtime.settings import Settings
from foveal.server.writing import Failure
from foveal_shared.sampling import SamplingParams

_ANSWER_SHARE, _USUAL_ANSWER_TOKENS = 1 / 4, 1024  # the room that the window leaves
_PASSING = (429, 503)  # statuses that say nothing against a frame


@dataclass
class Question:
    writer: AnswerWriter
    settings: Settings
    entries: list[Entry]  # as they were when it was asked
    is_kept: bool  # whether its answer joins the conversation
    may_slide: bool
    event_id: str | None
    is_cancelled: asyncio.Event = field(default_factory=asyncio.Event)
    warnings: list[str] = field(default_factory=list)


class Watcher:
    def __init__(self, link: Link, items: Items, settings: Settings) -> None:
        self.settings = settings
        self.question: Question | None = None
        self._link, self._pipeline, self._items = link, link.pipeline, items
        self._frames = FrameReader(link.pipeline)
        self._last_frame: Entry | None = None
        self._prefilling: asyncio.Task[None] | None = None
        self._is_stale = False  # the conversation has changed since its last prefill began
        self._has_work = asyncio.Event()

    def wake(self) -> None:
        """Say that the items or the settings have changed."""
        self._items.slide(self.settings.max_frames, self.settings.drops_unchanged)
        self._is_stale = True
        self._has_work.set()

    def ask(self, question: Question) -> None:
        self.hold([*self._items.entries, *question.entries])
        for entry in question.entries:
            entry.is_claimed = True
        self.question = question
        self._has_work.set()

    def hold(self, entries: Sequence[Entry] | None = None, settings: Settings | None = None) -> None:
        """Claim the connection's bytes, as they are or as they would be. Raises `RequestError`."""
        asked = self.question.entries if self.question else []
        kept = list(dict.fromkeys([*(self._items.entries if entries is None else entries), *asked]))
        self._link.hold(
            bytes_of(kept) + self._frames.nbytes + least_characters((settings or self.settings).given)
        )

    async def run(self) -> NoReturn:
        try:
            while True:
                await self._has_work.wait()
                self._has_work.clear()
                if self.question:
                    await self._answer(self.question)
                elif self._is_stale and not self._prefilling:
                    self._is_stale, entries = False, list(self._items.entries)
                    await self._read_frames(entries)
                    self._items.slide(self.settings.max_frames, self.settings.drops_unchanged)
                    entries = [entry for entry in entries if entry in self._items.entries]
                    if any(entry.pictures for entry in entries) and not self.question:
                        self._prefilling = asyncio.create_task(self._prefill(entries))
                        self._prefilling.add_done_callback(self._prefilled)
                with contextlib.suppress(RequestError):  # the next item is refused instead
                    self.hold()
        finally:
            self._stop_prefilling()

    async def _read_frames(self, entries: Sequence[Entry], question: Question | None = None) -> None:
        """Read the new frames. One that is refused leaves the conversation, and fails a question about it."""
        unread = [entry for entry in entries if entry.is_unread]
        for entry in unread:
            entry.is_claimed = True
        for entry in unread:
            try:
                await self._read(entry)
            except (RequestError, EngineError) as error:
                self._link.report(error, entry.event_id)
                self._items.remove([entry], "refused")
                if question:
                    raise
                continue
            is_repeat = entry.is_frame and all(frame.is_unchanged for frame in entry.frames)
            if is_repeat and self.settings.drops_unchanged and self._last_frame in self._items.entries:
                self._items.remove([entry], "unchanged")
                if question and self._last_frame in question.entries:
                    question.entries.remove(entry)
            else:
                self._last_frame = entry

    async def _read(self, entry: Entry) -> None:
        tenant = tenant_of(self._link.owner, self.settings.opening.cache_salt)
        pictures = (part for part in entry.message.parts if isinstance(part, MediaPart))
        with self._pipeline.admission.reserve(self._link.owner) as reservation:
            entry.frames = [await self._frames.read(part, tenant, reservation) for part in pictures]
        frames = iter(entry.frames)
        parts = (part if isinstance(part, str) else next(frames).part for part in entry.message.parts)
        entry.message, entry.size = replace(entry.message, parts=tuple(parts)), least_characters(entry.shown)
        entry.tokens += sum(frame.tokens for frame in entry.frames)

    async def _prefill(self, entries: list[Entry]) -> None:
        params = SamplingParams(max_tokens=self._pipeline.backend.least_max_tokens)
        try:
            with self._pipeline.admission.reserve(self._link.owner) as reservation:
                async with self._generating(reservation, self.settings, entries, params, True) as generation:
                    async for _ in generation:
                        pass
            self._items.finish(entries, generation.usage.prompt_tokens_details)
        except Exception as error:
            failure = failure_of(error, {}, "a live prefill")
            self._link.report(failure)
            if failure.status in _PASSING:  # a question will read them
                self._items.finish(entries)
            else:
                self._items.remove([entry for entry in entries if not entry.is_done], "refused")

    def _prefilled(self, task: asyncio.Task[None]) -> None:
        if self._prefilling is task:
            self._prefilling = None
        self._has_work.set()

    def _stop_prefilling(self) -> None:
        if self._prefilling:
            abandon(self._prefilling)

    async def _answer(self, question: Question) -> None:
        writer, error = question.writer, None
        try:
            with self._link.request(writer.id) as reservation:
                await self._read_frames(list(question.entries), question)
                await first_of(self._write(question, reservation), _until(question.is_cancelled))
        except (RequestError, EngineError) as failure:
            error = failure
        writer.end_item(is_cut_off=True)
        if question.is_kept:
            self._keep_answer(question)
        self._end(question, error)

    async def _write(self, question: Question, reservation: Reservation) -> None:
        settings, entries = question.settings, question.entries

        def take_over() -> None:
            """Until now the prefill held a half-encoded frame for this question, and took no step from it."""
            self._stop_prefilling()
            self._items.finish(entries)

        generating = self._generating(
            reservation, settings, entries, settings.params, False, question.may_slide
        )
        async with generating as generation:
            (choice,) = generation.choices
            if settings.params.max_tokens not in (None, room := choice.sampling.max_tokens):
                question.warnings.append(f"max_output_tokens was lowered to {room}, to fit the context")
            await question.writer.write(generation, take_over)

    def _keep_answer(self, question: Question) -> None:
        """Put the answer after its question, and before the items that have come since."""
        entries, asked = self._items.entries, set(question.entries)
        place = max((n + 1 for n, entry in enumerate(entries) if entry in asked), default=0)
        place = place if question.may_slide else len(entries)
        for offset, (shown, message) in enumerate(question.writer.messages):
            size = least_characters(shown)
            self._items.add(Entry(shown["id"], message, shown, size // 4, size), place + offset)

    def _end(self, question: Question, error: Failure | None) -> None:
        if error:
            self._link.report(error, question.event_id)
        question.writer.end(question.is_cancelled.is_set(), error, question.warnings or None)
        self.question = None
        self.wake()

    @contextlib.asynccontextmanager
    async def _generating(
        self,
        reservation: Reservation,
        settings: Settings,
        entries: Sequence[Entry],
        params: SamplingParams,
        is_background: bool,
        may_slide: bool = True,
    ) -> AsyncIterator[Generation]:
        """Run these items, without the oldest if they leave no room. None is dropped unless that helps."""
        context, kept = self._pipeline.backend.max_model_len, list(entries)
        room = min(settings.params.max_tokens or _USUAL_ANSWER_TOKENS, int(context * _ANSWER_SHARE))
        async with contextlib.AsyncExitStack() as stack:
            while True:
                older = set(older_half(kept) if may_slide else ())
                prompt = replace(
                    settings.prompt(messages_of(kept)),
                    least_room=room if older else 0,
                    is_background=is_background,
                    adapter=self._link.adapter,
                )
                try:
                    generation = await stack.enter_async_context(
                        self._pipeline.generate(reservation, [prompt], params)
                    )
                    break
                except ContextExceeded:
                    if not older:
                        raise
                    kept = [entry for entry in kept if entry not in older]
            self._items.remove([entry for entry in entries if entry not in kept], "context")
            yield generation


async def _until(event: asyncio.Event) -> None:
    await event.wait()
