"""A live conversation's events: check each one, and change the settings or the items."""

from typing import Any, Literal, NoReturn

from foveal.errors import RequestError, bad_request, quoted
from foveal.inputs.conversation import Message, least_characters
from foveal.pipeline.live.window import MAX_ITEMS, Entry
from foveal.server.exchange import adapter_named
from foveal.server.reading.fields import Fields, Reader
from foveal.server.realtime.answer import AnswerWriter
from foveal.server.realtime.items import Items
from foveal.server.realtime.link import ClientEvent, CodedError, Link, check_id
from foveal.server.realtime.settings import Settings, read_item, read_settings
from foveal.server.realtime.watcher import Question, Watcher
from foveal.server.writing import Json, new_id


class _Update(Fields, frozen=True):
    session: dict[str, Any]


class _Create(Fields, frozen=True):
    item: Any
    previous_item_id: str | None = None


class _Named(Fields, frozen=True):
    item_id: str


class _Ask(Fields, frozen=True):
    response: dict[str, Any] | None = None


class _Cancel(Fields, frozen=True):
    response_id: str | None = None


class _Response(Fields, frozen=True):
    """What only a response has. Its other fields override the session's."""

    conversation: Literal["auto", "none"] = "auto"
    input: tuple[Any, ...] | None = None
    metadata: dict[str, str] | None = None


class ChatSession:
    def __init__(self, link: Link) -> None:
        self._link, self._pipeline, self._items = link, link.pipeline, Items(link)
        self._id, self._conversation_id = new_id("sess_"), new_id("conv_")
        self._watcher = Watcher(link, self._items, read_settings(Reader(), link.pipeline, {}, "session"))
        self.handlers = {
            "session.update": self._update,
            "conversation.item.create": self._create,
            "conversation.item.retrieve": self._retrieve,
            "conversation.item.delete": self._delete,
            "response.create": self._ask,
            "response.cancel": self._cancel,
        }

    def describe(self) -> Json:
        model = self._link.adapter.name if self._link.adapter else self._link.names[0]
        names = {"id": self._id, "object": "realtime.session", "model": model}
        return self._watcher.settings.describe() | names

    async def run(self) -> NoReturn:
        await self._watcher.run()

    async def _update(self, event: ClientEvent) -> None:
        given = event.reader.read(_Update, event.fields).session
        settings = await self._settings_with(event, given, "session")
        self._watcher.hold(settings=settings)
        self._watcher.settings = settings
        self._link.emit("session.updated", session=self.describe(), warnings=event.reader.warnings)
        self._watcher.wake()

    async def _create(self, event: ClientEvent) -> None:
        given, items = event.reader.read(_Create, event.fields), self._items
        entry = await self._entry_of(event, self._watcher.settings, given.item, "item")
        if any(other.id == entry.id for other in items.entries):
            raise bad_request("item.id", f"is {quoted(entry.id)}, which is in the conversation already")
        if len(items.entries) > MAX_ITEMS:
            raise bad_request("item", f"is above the limit of {MAX_ITEMS} items; delete some system messages")
        place = items.place_after(given.previous_item_id)
        superseded = items.superseded_by(entry, place)
        self._watcher.hold([*(other for other in items.entries if other not in superseded), entry])
        items.remove(superseded, "superseded")
        items.add(entry, place - len(superseded), event.reader.warnings)
        self._watcher.wake()

    async def _retrieve(self, event: ClientEvent) -> None:
        entry = self._items.find(event.reader.read(_Named, event.fields).item_id, "item_id")
        self._link.emit("conversation.item.retrieved", item=entry.shown)

    async def _delete(self, event: ClientEvent) -> None:
        entry = self._items.find(event.reader.read(_Named, event.fields).item_id, "item_id")
        self._items.remove([entry], "client")
        self._watcher.wake()

    async def _ask(self, event: ClientEvent) -> None:
        if running := self._watcher.question:
            problem = f"{running.writer.id} is in progress; wait for response.done, or send response.cancel"
            raise CodedError(problem, "conversation_already_has_active_response")
        fields = event.reader.read(_Ask, event.fields).response or {}
        own = {name: fields.pop(name) for name in _Response.__struct_fields__ if name in fields}
        given = event.reader.read(_Response, own, "response")
        settings = await self._settings_with(event, fields, "response") if fields else self._watcher.settings
        if given.input is None:
            self._items.slide(self._watcher.settings.max_frames)
        entries = (
            list(self._items.entries)
            if given.input is None
            else await self._input(event, settings, given.input)
        )
        if not (entries or settings.given.get("instructions")):
            raise RequestError("the conversation is empty; send conversation.item.create first")
        is_kept = given.conversation == "auto"
        stated = {
            "conversation_id": self._conversation_id if is_kept else None,
            "metadata": given.metadata,
            "max_output_tokens": settings.describe()["max_output_tokens"],
        }
        writer = AnswerWriter(self._link, stated)
        question = Question(writer, settings, entries, is_kept, given.input is None, event.id)
        self._watcher.ask(question)
        writer.begin(event.reader.warnings)

    async def _cancel(self, event: ClientEvent) -> None:
        named, question = event.reader.read(_Cancel, event.fields).response_id, self._watcher.question
        if not question or named not in (None, question.writer.id):
            raise CodedError("no such response is in progress", "response_cancel_not_active")
        question.is_cancelled.set()

    async def _settings_with(self, event: ClientEvent, given: Json, path: str) -> Settings:
        present = self._watcher.settings
        merged, size = present.given | given, event.size + least_characters(present.given)
        settings: Settings = await self._link.run(
            size, read_settings, event.reader, self._pipeline, merged, path
        )
        adapter = adapter_named(self._pipeline, self._link.names, settings.model)
        if settings.model and adapter != self._link.adapter:
            raise bad_request(f"{path}.model", "cannot change on a connection; name it in the URL")
        if settings.opening.cache_salt != present.opening.cache_salt and (
            self._items.entries or path != "session"
        ):
            raise bad_request(f"{path}.cache_salt", "can be set only on a session that has no items")
        for name in event.reader.unknown:  # they are named once, and not kept
            merged.pop(name, None)
        return settings

    async def _input(self, event: ClientEvent, settings: Settings, given: tuple[Any, ...]) -> list[Entry]:
        if len(given) > MAX_ITEMS:
            raise bad_request("response.input", f"has {len(given)} items, above the limit of {MAX_ITEMS}")
        entries = []
        for index, item in enumerate(given):
            path = f"response.input[{index}]"
            if isinstance(item, dict) and item.get("type") == "item_reference":
                entries.append(self._items.find(check_id(item.get("id"), f"{path}.id") or "", f"{path}.id"))
            else:
                entries.append(await self._entry_of(event, settings, item, path))
        return entries

    async def _entry_of(self, event: ClientEvent, settings: Settings, item: object, path: str) -> Entry:
        size = least_characters(item)
        message, shown = await self._link.run(
            size, read_item, event.reader, self._pipeline, settings, item, path
        )
        shown["id"] = check_id(shown.get("id"), f"{path}.id") or new_id("item_")
        shown["status"] = "completed"
        entry = Entry(shown["id"], message, shown, await self._count(message, path), size, event.id)
        if entry.pictures > settings.max_frames:
            raise bad_request(path, f"has {entry.pictures} images, but max_frames is {settings.max_frames}")
        return entry

    async def _count(self, message: Message, path: str) -> int:
        """Count an item's text. One that can never fit is refused now, before it pushes the others out."""
        text = "".join(part for part in message.parts if isinstance(part, str)) + str(message.extras or "")
        tokenizer, context = self._pipeline.checkpoint.tokenizer, self._pipeline.backend.max_model_len

        def count() -> int:
            return context if tokenizer.surely_exceeds(text, context) else len(tokenizer.encode(text))

        tokens: int = await self._link.run(8 * len(text), count)
        if tokens >= context:
            raise bad_request(path, f"is too long. This model's maximum context length is {context} tokens")
        return tokens
