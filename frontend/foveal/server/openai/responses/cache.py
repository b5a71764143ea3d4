"""Keep finished responses with their conversations, so that `previous_response_id` can continue them."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from foveal.errors import RequestError, quoted
from foveal.inputs.conversation import Conversation, Message, least_characters
from foveal.inputs.prompt import tenant_of
from foveal.media.content import Content, FrameList, MediaFile
from foveal.media.item import MediaPart
from foveal.runtime.admission import Reservation
from foveal.runtime.metrics import CacheUse
from foveal.server.openai.responses.reply import Response, response_id_of

_PART_BYTES = 1024  # the objects around a message or one of its parts
_CHARACTER_BYTES = 4


class Entry(NamedTuple):
    response: bytes  # as JSON
    messages: Sequence[Message]
    size: int


def history_of(messages: Sequence[Message], contents: Mapping[str, Content]) -> list[Message]:
    """Replace each media part's source with its content, so that no URL or uuid can change it later."""

    def settled(part: str | MediaPart) -> str | MediaPart:
        return part if isinstance(part, str) else replace(part, source=contents[part.param], uuid=None)

    return [replace(message, parts=tuple(map(settled, message.parts))) for message in messages]


class ResponseCache:
    """Bounded in bytes. When it is full, it evicts by LRU from the API key that holds the most."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: defaultdict[bytes, OrderedDict[tuple[bytes, str], Entry]] = defaultdict(OrderedDict)
        self._bytes: Counter[bytes] = Counter()
        self.use = CacheUse(lambda: capacity, self._bytes.total)

    def add(self, owner: bytes, salt: str | None, response: Response, messages: Sequence[Message]) -> bool:
        """Store a response, and return whether it fitted."""
        data, key = msgspec.json.encode(response), (tenant_of(owner, salt), response.id)
        if (size := len(data) + _size_of(messages)) > self._capacity:
            return False
        entries = self._entries[owner]
        entries[key] = Entry(data, messages, size)
        self._bytes[owner] += size
        while self._bytes.total() > self._capacity:
            ((largest, _),) = self._bytes.most_common(1)
            self._bytes[largest] -= self._entries[largest].popitem(last=False)[1].size
        return key in entries

    def find(self, owner: bytes, salt: str | None, name: str, param: str) -> Entry:
        entries, key = self._entries[owner], (tenant_of(owner, salt), name)
        self.use.count(key in entries)
        if key not in entries:
            raise _unknown(param, f"the response {quoted(name)}")
        entries.move_to_end(key)
        return entries[key]

    def item_finder(
        self, owner: bytes, salt: str | None, reservation: Reservation
    ) -> Callable[[str, str], object]:
        """Return a function that finds a stored output item. It takes the id, and its path for errors."""
        items: dict[str, tuple[object, int]] = {}
        searched: set[str] = set()

        def find(item_id: str, param: str) -> object:
            entries, name = self._entries[owner], response_id_of(item_id)
            if name not in searched and (tenant_of(owner, salt), name) in entries:
                searched.add(name)
                output = msgspec.json.decode(self.find(owner, salt, name, param).response)["output"]
                items.update({item["id"]: (item, least_characters(item)) for item in output})
            if item_id not in items:
                raise _unknown(param, f"the item {quoted(item_id)}")
            item, size = items[item_id]
            reservation.hold(size)
            return item

        return find

    def remove(self, owner: bytes, salt: str | None, name: str) -> None:
        self._bytes[owner] -= self._entries[owner].pop((tenant_of(owner, salt), name)).size


def _unknown(param: str, what: str) -> RequestError:
    problem = "which is unknown or has been evicted (--response-cache-mb); send the whole conversation"
    return RequestError(f"{param} names {what}, {problem}", param, 404)


def _size_of(messages: Sequence[Message]) -> int:
    chat = Conversation(tuple(messages))
    contents = {
        id(p.source): p.source.nbytes for p in chat.media if isinstance(p.source, MediaFile | FrameList)
    }
    parts = sum(1 + len(message.parts) for message in messages)
    return sum(contents.values()) + chat.characters * _CHARACTER_BYTES + parts * _PART_BYTES
