"""Calls as LFM2 writes them, in one Python list:

<|tool_call_start|>[get_weather(city="Oslo"), get_time()]<|tool_call_end|>
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from foveal.inputs.calls.base import CallFormat
from foveal.inputs.calls.literals import LiteralReader
from foveal.inputs.calls.reader import CallReader, Reading, as_json
from foveal.inputs.calls.rules import Rules
from foveal.inputs.calls.schemas import Inexpressible


class Lfm2Calls(CallFormat):
    # Its first templates list the tools, and print no calls.
    sign = r"<\|tool_call_start\|>\[Q3\(Q6=|List of tools: (<\|tool_list_start\|>)?\["
    opening, closing = "<|tool_call_start|>", "<|tool_call_end|>"
    result_tags = ("<|tool_response_start|>", "<|tool_response_end|>")

    def read(self, reader: CallReader) -> Reading[None]:
        yield from reader.accept("[")
        while True:
            reader.begin((yield from reader.until("(")).strip())
            yield from LiteralReader(reader).arguments(")")
            has_comma = yield from reader.accept(",")
            if (yield from reader.accept("]")) or not has_comma:
                return

    def call_rule(self, rules: Rules, name: str, schema: Mapping[str, Any]) -> str:
        def member(key: str, value: object) -> str:
            """A value is JSON, which reads as Python. A whole one may also be `True`, `False` or `None`."""
            forms = [rules.json(value)]
            with suppress(Inexpressible):
                words = [case for case in rules.cases(value) if case.type in ("boolean", "null")]
                forms += [f"({rules.scalar(case)})" for case in words]
            return f"{rules.closed(key, '=')} ({' | '.join(forms)})"

        members = rules.members(rules.arguments(schema), member, '", "')
        return f'{rules.name(name)} "(" {members} ")"'

    def block_rule(self, call: str, several: bool) -> str:
        return f'"[" {call} (", " {call})* "]"' if several else f'"[" {call} "]"'

    def write(self, name: str, arguments: object) -> str | None:
        if not isinstance(arguments, dict):
            return None
        listed = ", ".join(
            f"{key}={value if value is None or isinstance(value, bool) else as_json(value)}"
            for key, value in arguments.items()
        )
        return f"{self.opening}[{name}({listed})]{self.closing}"
