"""Parse an upload as it arrives, into a request's fields. It is a multipart form or a bare sound file."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from foveal.errors import RequestError, bad_request, quoted
from foveal.server.reading.json_body import MAX_DEPTH, JsonLimits

_MAX_FIELDS = 256
_MAX_FIELD_BYTES = 2**20
_FILE = "file"
# A form has no types. These fields are text; any other is JSON if it can be read so.
_TEXTS = frozenset({"cache_salt", "file_url", "language", "model", "prompt", "response_format", "uuid"})
_NAME = re.compile(r"([^][]+)((?:\[[^][]+\])*)(\[\])?")


class FileBody:
    """A body that is nothing but a sound file, as SageMaker's clients send it."""

    def __init__(self) -> None:
        self._data = bytearray()

    def feed(self, chunk: bytes) -> None:
        self._data += chunk

    def value(self) -> dict[str, Any]:
        return {_FILE: self._data}


class FormBody:
    """A multipart form. An object is one field of JSON, or fields named `a[b]`, as OpenAI's clients send."""

    def __init__(self, content_type: bytes) -> None:
        self._fields: dict[str, Any] = {}
        self._limits, self._count, self._ended = JsonLimits(), 0, False
        self._header, self._data, self._name = bytearray(), bytearray(), ""
        if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
            raise RequestError("the form's Content-Type names no boundary")
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._on_header,
                    "on_header_value": self._on_header,
                    "on_header_end": self._on_header_end,
                    "on_part_data": self._on_data,
                    "on_part_end": self._on_part_end,
                    "on_end": self._on_end,
                },
            )
        except FormParserError as error:
            raise _not_a_form(error) from error

    def feed(self, chunk: bytes) -> None:
        try:
            self._parser.write(chunk)
        except FormParserError as error:
            raise _not_a_form(error) from error

    def value(self) -> dict[str, Any]:
        if not self._ended:
            raise _not_a_form("it ends before its last boundary")
        return self._fields

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        """Collect a header's name, and then its value, in one buffer."""
        self._header += data[start:end]

    def _on_header_end(self) -> None:
        if self._header.lower().startswith(b"content-disposition"):
            self._name = (
                parse_options_header(bytes(self._header))[1].get(b"name", b"").decode(errors="replace")
            )
        self._header.clear()

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        self._data += memoryview(data)[start:end]
        if self._name != _FILE and len(self._data) > _MAX_FIELD_BYTES:
            problem = f"is above the limit of {_MAX_FIELD_BYTES} bytes; a sound goes in the field {_FILE}"
            raise RequestError(f"the form's field {quoted(self._name)} {problem}", status=413)

    def _on_part_end(self) -> None:
        name, data = self._name, self._data
        self._name, self._data, self._count = "", bytearray(), self._count + 1
        if self._count > _MAX_FIELDS:
            raise RequestError(f"the form is above the limit of {_MAX_FIELDS} fields", status=413)
        self._put(name, data if name == _FILE else self._read(name, data))

    def _on_end(self) -> None:
        self._ended = True

    def _read(self, name: str, data: bytearray) -> object:
        try:
            text = data.decode()
        except UnicodeError as error:
            problem = f"is not UTF-8 text; a sound goes in the field {_FILE}"
            raise RequestError(f"the form's field {quoted(name)} {problem}") from error
        if name not in _TEXTS:
            self._limits.feed_text(text)
            with suppress(ValueError):
                return msgspec.json.decode({"True": "true", "False": "false"}.get(text, text))
        return text or None

    def _put(self, name: str, value: object) -> None:
        if not (parsed := _NAME.fullmatch(name)) or name.count("[") > MAX_DEPTH:
            raise _not_a_form(f"a field is named {quoted(name)}")
        *outer, last = parsed[1], *re.findall(r"[^][]+", parsed[2])
        into: Any = self._fields
        for key in outer:
            into = into.setdefault(key, {}) if isinstance(into, dict) else None
        if isinstance(into, dict) and last not in into:
            into[last] = [value] if parsed[3] else value
        elif isinstance(into, dict) and parsed[3] and isinstance(into[last], list):
            into[last].append(value)
        else:
            raise bad_request(parsed[1], "is given twice")


def upload_for(content_type: bytes) -> FileBody | FormBody | None:
    kind = content_type.lower().partition(b"/")[0]
    if kind == b"multipart":
        return FormBody(content_type)
    return FileBody() if kind in (b"audio", b"video") else None


def _not_a_form(cause: object) -> RequestError:
    return RequestError(f"the body is not a valid form: {cause}")
