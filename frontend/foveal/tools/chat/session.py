"""One conversation: send each question with all that came before, and print the answer as it comes."""

import json
import re
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import httpx

from foveal.errors import ChatError, quoted
from foveal.tools.chat.connection import Connection
from foveal.tools.chat.files import Attachment
from foveal.tools.events import EventSplitter

_PART = re.compile(r"messages\[(\d+)\]\.content\[(\d+)\]\.\w+")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would interpret them
_UNDECODED = re.compile("[\udc80-\udcff]")  # Python's surrogates for bytes that are not UTF-8
_MAX_TOKENS = 1024  # the default limit, since a small model can repeat itself for ever
_JSON = {"content-type": "application/json"}

Json = dict[str, Any]


class BadFile(ChatError):
    """The server refused one of the files."""

    def __init__(self, message: str, attachment: Attachment) -> None:
        super().__init__(message)
        self.attachment = attachment


class Session:
    def __init__(self, connection: Connection, system: str | None, fields: Json) -> None:
        """`fields` go into each request."""
        self._http, self._fields = connection.http, {"model": connection.model, **fields}
        self._opening: list[Json] = [{"role": "system", "content": system}] if system else []
        self._messages = self._opening

    @property
    def turns(self) -> int:
        return len(self._messages)

    def clear(self) -> None:
        self._messages = self._opening

    def ask(self, attachments: Sequence[Attachment], question: str) -> None:
        """Ask and print the answer, or raise `ChatError`. The history grows only if an answer began."""
        if _UNDECODED.search(question):
            raise ChatError(f"the question {quoted(question)} is not UTF-8 text")
        content = [*(attachment.part for attachment in attachments), {"type": "text", "text": question}]
        messages = [*self._messages, {"role": "user", "content": content}]
        answer, usage, first = "", None, None
        try:
            body = self._with_max_tokens({**self._fields, "messages": messages})
            began = time.perf_counter()
            for event in self._events(body, attachments):
                first, usage = first or time.perf_counter() - began, event.get("usage") or usage
                for warning in event.get("warnings", ()):
                    print(f"warning: {for_terminal(warning)}", file=sys.stderr)
                for choice in event["choices"]:
                    reasoning = choice["delta"].get("reasoning") or ""
                    print(for_terminal(reasoning), end="", file=sys.stderr, flush=True)
                    text = choice["delta"].get("content") or ""
                    print(for_terminal(text if answer.strip() else text.lstrip()), end="", flush=True)
                    answer += text
        except httpx.HTTPError as error:
            raise ChatError(f"the connection to the server was lost: {error!r}") from error
        finally:
            if first:
                print(flush=True)
                # The template adds a space before an answer. A second one would miss the prefix cache.
                self._messages = [*messages, {"role": "assistant", "content": answer.lstrip()}]
        if first and usage:
            print(_summary(first, usage, body["max_tokens"]), file=sys.stderr)

    def _with_max_tokens(self, body: Json) -> Json:
        """Default `max_tokens` to what fits the context. If `/tokenize` fails, the chat will say why."""
        if body.get("max_tokens"):
            return body
        reply = self._http.post("/tokenize", content=json.dumps(body), headers=_JSON)
        room = reply.json()["max_model_len"] - reply.json()["count"] if reply.is_success else _MAX_TOKENS
        return body | {"max_tokens": max(min(room, _MAX_TOKENS), 1)}

    def _events(self, body: Json, attachments: Sequence[Attachment]) -> Iterator[Json]:
        content = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
        with self._http.stream("POST", "/v1/chat/completions", content=content, headers=_JSON) as reply:
            if reply.is_error:
                raise _refusal(reply, len(body["messages"]) - 1, attachments)
            events = EventSplitter()
            for chunk in reply.iter_bytes():
                for data in events.feed(chunk):
                    if data == b"[DONE]":
                        return
                    if "error" in (event := json.loads(data)):
                        raise ChatError(for_terminal(event["error"]["message"]))
                    if not event.get("keep_alive"):
                        yield event
        raise ChatError("the server closed the connection before the answer had ended")


def _refusal(reply: httpx.Response, turn: int, attachments: Sequence[Attachment]) -> ChatError:
    """Turn an error reply into an exception that names the file instead of the request field."""
    try:
        message = for_terminal(json.loads(reply.read())["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return ChatError(f"the server answered with status {reply.status_code}")
    message = message.replace("mm_processor_kwargs.pages", "--pages")
    if (place := _PART.match(message)) and int(place[1]) == turn and int(place[2]) < len(attachments):
        attachment = attachments[int(place[2])]
        return BadFile(quoted(attachment.name, 300) + message[place.end() :], attachment)
    return ChatError(message)


def for_terminal(text: str) -> str:
    """Drop control characters, and replace those that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding
    return _CONTROL.sub("", text).encode(encoding, "replace").decode(encoding)


def _summary(first: float, usage: Json, max_tokens: int) -> str:
    details = usage.get("prompt_tokens_details") or {}
    facts = [f"first token after {first:.2f} s"]
    facts.append(f"{details.get('cached_tokens') or 0} of {usage['prompt_tokens']} prompt tokens reused")
    if (rows := details.get("multimodal_tokens")) and details.get("encoded_tokens") is not None:
        facts.append(
            f"{details['encoded_tokens']} of {sum(rows.values())} {' and '.join(rows)} tokens encoded"
        )
    if usage["completion_tokens"] == max_tokens:
        facts.append(f"cut off at {max_tokens} tokens")
    return f"[{'; '.join(facts)}]"
