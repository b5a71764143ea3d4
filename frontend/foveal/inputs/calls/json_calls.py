"""Calls as JSON, as Qwen2.5, Qwen3 and Qwen3-VL write them:

    <tool_call>\\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\\n</tool_call>

Such an object is also read between any other format's tags. A grammar asks for it where that format cannot
express a schema.
"""

import re
from collections.abc import Mapping
from typing import Any

from foveal.inputs.calls.base import CallFormat
from foveal.inputs.calls.reader import CallReader, Malformed, Reading, as_json, parsed
from foveal.inputs.calls.rules import Rules
from foveal.inputs.calls.schemas import Inexpressible

_HEAD = re.compile(r'\s*{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"arguments"\s*:\s*(?={)')
_TAIL = re.compile(r"[} \t\r\n]*")


class JsonCalls(CallFormat):
    sign = r'<tool_call>\s*{"name": "Q3"'

    def read(self, reader: CallReader) -> Reading[None]:
        """A call with its name first is streamed, and any other is read when it is whole."""
        while not ((head := _HEAD.match(reader.held)) and parsed(head[1]) in reader.tools):
            if reader.closing in reader.held or reader.ended:
                _read_whole(reader)
                return
            yield
        reader.begin(parsed(head[1]))
        reader.take(head.end())
        yield from _copy_object(reader)
        yield from reader.run(_TAIL)

    def call_rule(self, rules: Rules, name: str, schema: Mapping[str, Any]) -> str:
        raise Inexpressible  # it has no syntax of its own, and what is then asked for is JSON

    def write(self, name: str, arguments: object) -> str:
        before, after = around_arguments(name)
        text = arguments if isinstance(arguments, str) else as_json(arguments)
        return f"{self.opening}{before}{text}{after}{self.closing}"


def around_arguments(name: str) -> tuple[str, str]:
    """The text before and after a call's arguments, inside its tags."""
    return f'\n{{"name": {as_json(name)}, "arguments": ', "}\n"


def _read_whole(reader: CallReader) -> None:
    body, closing, _ = reader.held.partition(reader.closing)
    reader.take(len(body + closing))
    if not isinstance(call := parsed(body), dict):
        raise Malformed
    arguments = call.get("arguments", call.get("parameters", {}))
    if not isinstance(arguments := parsed(arguments) if isinstance(arguments, str) else arguments, dict):
        raise Malformed
    reader.begin(call.get("name"))
    reader.write(as_json(arguments))


def _copy_object(reader: CallReader) -> Reading[None]:
    depth, in_string, escaped = 0, False, False
    while True:
        for index, char in enumerate(reader.held):
            if in_string:
                in_string, escaped = escaped or char != '"', char == "\\" and not escaped
                continue
            in_string = char == '"'
            depth += (char in "{[") - (char in "}]")
            if not depth or char == "<":  # at "<", the closing tag has come before the last bracket
                reader.write(reader.take(index + (char != "<")))
                return
        reader.write(reader.take(len(reader.held)))
        if reader.ended:
            return
        yield
