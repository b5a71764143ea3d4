"""`/v1/realtime`: a WebSocket with the events of OpenAI's Realtime API."""

from collections.abc import Sequence
from dataclasses import dataclass

from starlette.types import Receive, Scope, Send

from foveal.errors import RequestError
from foveal.models.families.whisper import Whisper
from foveal.pipeline.pipeline import Pipeline
from foveal.server.exchange import Exchange, adapter_named, evictable
from foveal.server.realtime.chat import ChatSession
from foveal.server.realtime.link import Link
from foveal.server.realtime.transcription import TranscriptionSession
from foveal.server.writing import error_response


@dataclass
class RealtimeEndpoint:
    """Admits a connection, or refuses it with the status and the body that a request would get."""

    pipeline: Pipeline
    names: Sequence[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pipeline, link = self.pipeline, Link(self.pipeline, self.names, scope, receive, send)
        try:
            link.adapter = adapter_named(pipeline, self.names, link.query.get("model"))
            if isinstance(family := pipeline.checkpoint.family, Whisper):
                session: ChatSession | TranscriptionSession = TranscriptionSession(link, family)
            elif link.query.get("intent") == "transcription":
                raise RequestError("intent is transcription, which needs a Whisper model", "intent")
            else:
                session = ChatSession(link)
            with pipeline.admission.reserve(link.owner) as reservation:
                async with evictable(reservation):
                    await link.serve(session, reservation)
        except RequestError as error:
            if link.is_open:
                await link.close(error)
            else:
                await error_response(error, scope["path"])(scope, receive, send)


async def needs_upgrade(exchange: Exchange) -> None:
    raise RequestError("this route is a WebSocket; connect with `client.realtime.connect`", status=426)
