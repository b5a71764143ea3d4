"""A live conversation through the `openai` SDK's Realtime client."""

import asyncio
from contextlib import asynccontextmanager

from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from tests.support.pictures import data_url, encoded

_EVENTS = TypeAdapter(RealtimeServerEvent)
GREEDY = {"type": "realtime", "temperature": 0, "max_output_tokens": 6, "ignore_eos": True}


def message(*parts, role="user", **fields):
    """An item of texts, pictures and files' bytes."""
    kind = "output_text" if role == "assistant" else "input_text"
    files = (part if isinstance(part, str | bytes) else encoded(part) for part in parts)
    content = [
        {"type": kind, "text": part}
        if isinstance(part, str)
        else {"type": "input_image", "image_url": data_url(part)}
        for part in files
    ]
    return {"type": "message", "role": role, "content": content, **fields}


class Live:
    """Holds every event to the SDK's type for it, and keeps it in `events`."""

    def __init__(self, connection):
        self.connection, self.events = connection, []

    async def next(self):
        async with asyncio.timeout(60):
            self.events.append(event := _EVENTS.validate_json(await self.connection.recv_bytes()))
        return event

    async def until(self, *kinds, where=lambda event: True):
        """The next event of one of these kinds. An error that is not among them fails the test."""
        while not ((event := await self.next()).type in kinds and where(event)):
            assert event.type != "error", event.error
        return event

    def seen(self, kind):
        return [event for event in self.events if event.type == kind]

    async def update(self, **session):
        await self.connection.session.update(session=session)
        return (await self.until("session.updated")).session

    async def send(self, *parts, **fields):
        await self.connection.conversation.item.create(item=message(*parts, **fields))

    async def add(self, *parts, **fields):
        """Send an item, and return the event that says that it is done or dropped."""
        await self.send(*parts, **fields)
        name = (await self.until("conversation.item.added")).item.id
        ends = "conversation.item.done", "conversation.item.deleted"
        return await self.until(
            *ends, where=lambda event: name == (getattr(event, "item_id", None) or event.item.id)
        )

    async def ask(self, *parts, **fields):
        if parts:
            await self.send(*parts)
        await self.connection.response.create(response=fields)
        return (await self.until("response.done")).response

    async def refusal(self, event):
        await self.connection.send_raw(event) if isinstance(
            event, str | bytes
        ) else await self.connection.send(event)
        return (await self.until("error")).error


@asynccontextmanager
async def connected(server, session=GREEDY, key="none", **options):
    client = server.openai.with_options(api_key=key, websocket_base_url=f"ws{server.url[4:]}/v1")
    async with client.realtime.connect(**{"model": "model"} | options) as connection:
        live = Live(connection)
        await live.until("session.created")
        if session:
            await live.update(**session)
        yield live


def text_of(response):
    return "".join(part.text for item in response.output if item.type == "message" for part in item.content)


def reuse_of(event):
    return (event.usage if hasattr(event, "usage") else event).prompt_tokens_details
