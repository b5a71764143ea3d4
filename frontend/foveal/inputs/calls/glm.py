"""Calls as GLM-4.5 and its successors write them, some with a new line between the parts:

<tool_call>get_weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>
"""

import re
from collections.abc import Mapping
from typing import Any

from foveal.inputs.calls.base import CallFormat
from foveal.inputs.calls.reader import CallReader, Malformed, Reading
from foveal.inputs.calls.rules import Rules
from foveal.inputs.calls.tagged import read_value, value_rule

_KEY, _END_KEY, _VALUE, _END_VALUE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
_NAME = re.compile(r"[^<\n]*")


class GlmCalls(CallFormat):
    sign = r"<tool_call>Q3\s*<arg_key>Q6"
    inner_tags = (_KEY, _END_KEY, _VALUE, _END_VALUE)
    stops = ("<|user|>", "<|observation|>")
    # The first pair is around a whole answer, and the second around its final result.
    wrappers = ("<answer>", "</answer>", "<|begin_of_box|>", "<|end_of_box|>")

    def read(self, reader: CallReader) -> Reading[None]:
        reader.begin((yield from reader.run(_NAME)).strip())
        while (yield from reader.accept(_KEY)):
            parameter = reader.write_key((yield from reader.until(_END_KEY)).strip())
            yield from reader.expect(_VALUE)
            yield from read_value(reader, parameter, _END_VALUE)
        if not (yield from reader.is_over()):
            raise Malformed
        reader.end()

    def call_rule(self, rules: Rules, name: str, schema: Mapping[str, Any]) -> str:
        def member(key: str, value: object) -> str:
            head = rf'{rules.tag(_KEY)} {rules.closed(key, _END_KEY)} "\n"? {rules.tag(_VALUE)}'
            return rf'{head} {value_rule(rules, value, _END_VALUE)} "\n"?'

        return rf'{rules.name(name)} "\n"? {rules.members(rules.arguments(schema), member)}'
