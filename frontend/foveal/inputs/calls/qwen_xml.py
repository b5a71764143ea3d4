"""Calls as XML, as Qwen3.5 and Qwen3-Coder write them. Each tag and each value has a line of its own:

<tool_call> <function=get_weather> <parameter=city> Oslo </parameter> </function> </tool_call>
"""

from collections.abc import Mapping
from typing import Any

from foveal.inputs.calls.base import CallFormat
from foveal.inputs.calls.reader import CallReader, Malformed, Reading
from foveal.inputs.calls.rules import Rules
from foveal.inputs.calls.tagged import read_value, value_rule


class QwenXmlCalls(CallFormat):
    sign = r"<tool_call>\s*<function=Q3>\s*<parameter=Q6>"
    stops = ("<|im_end|>",)

    def read(self, reader: CallReader) -> Reading[None]:
        yield from reader.expect("<function=")
        while True:
            reader.begin((yield from reader.until(">")).strip())
            while (yield from reader.accept("<parameter=")):
                parameter = reader.write_key((yield from reader.until(">")).strip())
                yield from read_value(reader, parameter, "</parameter>", "\n")
            if not ((yield from reader.accept("</function>")) or (yield from reader.is_over())):
                raise Malformed
            reader.end()
            if not (yield from reader.accept("<function=")):
                return

    def call_rule(self, rules: Rules, name: str, schema: Mapping[str, Any]) -> str:
        def member(key: str, value: object) -> str:
            head, body = rules.closed(key, ">\n"), value_rule(rules, value, "</parameter>", "\n")
            return rf'"<parameter=" {head} {body} "\n"'

        members = rules.members(rules.arguments(schema), member)
        return rf'"\n<function=" {rules.name(name)} ">\n" {members} "</function>\n"'
