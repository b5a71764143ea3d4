"""The grammar of a whole chat answer: optional reasoning, then tool calls or text in the requested format."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from foveal.errors import bad_request
from foveal.inputs.calls.base import CallFormat
from foveal.inputs.calls.json_calls import around_arguments
from foveal.inputs.calls.rules import Rules
from foveal.inputs.calls.schemas import Inexpressible
from foveal.inputs.conversation import Conversation, Tool, Tools
from foveal.inputs.grammars.rules import ANY_ARGUMENTS, literal, of_schema, tag_term
from foveal.inputs.grammars.tags import tag_of
from foveal.inputs.markup import Markup
from foveal_shared.constraints import Grammar, PortableGrammar

_NO_ARGUMENTS = {"additionalProperties": False}


def _is_enforced(tools: Tools, tool: Tool) -> bool:
    return tool.strict or tools.choice != "auto"


def _schema(tools: Tools, tool: Tool) -> dict[str, Any]:
    """The schema that a tool's arguments are held to."""
    given = tool.function.get("parameters", _NO_ARGUMENTS) if _is_enforced(tools, tool) else {}
    return {**(given if tool.relaxed is None else tool.relaxed), "type": "object"}


def _json_arguments(tools: Tools | None) -> dict[str, Grammar]:
    """The enforced schemas as grammars for JSON, by tool name."""
    if tools is None:
        return {}
    enforced = (tool for tool in tools.allowed if _is_enforced(tools, tool))
    return {tool.name: of_schema(_schema(tools, tool), tool.param) for tool in enforced}


def _native_calls(tools: Tools, call_format: CallFormat, tokens: Mapping[str, int]) -> dict[str, Grammar]:
    """Each tool's call in the model's own format, by name. A tool that it cannot express is left out."""
    calls, rules = {}, Rules(tokens)
    for tool in tools.allowed:
        rules.begin(schema := _schema(tools, tool))
        with suppress(Inexpressible, RecursionError):
            start = call_format.call_rule(rules, tool.name, schema)
            calls[tool.name] = Grammar(start, tool.param, "\n".join(rules.lines))
    return calls


def _portable(
    answer: Grammar | None, tools: Tools | None, schemas: Mapping[str, Grammar], markup: Markup
) -> PortableGrammar:
    if answer and not tools and markup.thinking == "no":
        return answer.form
    portable = {name: grammar.form for name, grammar in schemas.items()}
    return tag_of(answer.form if answer else None, tools, portable, markup)


class ChatGrammar:
    """Builds one model's chat grammars. `invites_thought` says that the model is known to reason."""

    def __init__(self, added_tokens: Mapping[str, int], invites_thought: bool) -> None:
        self._added, self._invites_thought = added_tokens, invites_thought

    def parts(self, chat: Conversation, markup: Markup) -> list[Grammar]:
        """The grammars that come from the tools' schemas. Each must pass its check before `of` is called."""
        if not (chat.tools and (schemas := _json_arguments(chat.tools))):
            return []
        calls = _native_calls(chat.tools, markup.call_format, {})  # the check has no tokenizer
        return [*schemas.values(), *(call for name, call in calls.items() if name in schemas)]

    def of(self, chat: Conversation, markup: Markup, answer: Grammar | None) -> Grammar | None:
        """The grammar for a chat's answer, or None if nothing constrains it."""
        tools = chat.tools if markup.tools else None
        budget = chat.thinking_budget if markup.thinking != "no" else None
        schemas, thought = _json_arguments(tools), markup.thought
        limits_calls = tools and (not tools.parallel or schemas)
        if not (field := answer.field if answer else "tools" if limits_calls else budget and budget.param):
            return None
        wrappers = " | ".join(
            self._tag(wrapper) for wrapper in markup.wrappers if wrapper not in markup.stops
        )
        rules = [
            "TEXT: /(?s:.*)/",
            f"text: TEXT (({wrappers}) TEXT)*" if wrappers else "text: TEXT",
            r"GAP: /[\x20\x0A]{1,4}/",
            f"answer: {answer.start if answer else 'text'}",
            answer.rules if answer else "",
            *(self._calls(tools, schemas, markup.call_format) if tools else ()),
        ]
        start = self._body(tools, answer, markup.call_format) if tools else "answer"
        if budget:
            if thought.closing not in self._added:
                problem = f"cannot be kept, since this model has no token for {thought.closing}"
                raise bad_request(budget.param, problem)
            within = f"within[max_tokens={budget.tokens}]: TEXT"
            rules += [f"thought: within {self._tag(thought.closing)}", within]
        else:
            rules.append(self._through("thought", thought.closing))
        if markup.thinking == "open":
            start = f"thought GAP? ({start})"
        elif markup.thinking == "possible" and (self._invites_thought or not answer):
            gap = "" if answer else "GAP?"  # GLM writes a new line first
            label = literal(thought.label) if thought.label else ""
            start = f"({gap} {self._tag(thought.opening)} {label} thought GAP?)? ({start})"
        else:
            markup = replace(markup, thinking="no")
        form = PortableGrammar("none", budget.param) if budget else _portable(answer, tools, schemas, markup)
        return Grammar(start, field, "\n".join(rules), form)

    def _body(self, tools: Tools, answer: Grammar | None, call_format: CallFormat) -> str:
        calls = f"{self._tag(call_format.opening)} call"
        calls += f' ("\\n"? {calls})*' if tools.several else ""
        if tools.choice != "auto":
            return calls
        if answer:
            return f"{calls} | answer"
        return "(lead call)* text" if tools.several else "lead call | text"

    def _calls(self, tools: Tools, schemas: Mapping[str, Grammar], call_format: CallFormat) -> list[str]:
        """The rules for what follows an opening tag. A call is JSON unless the format can express it."""
        native, alternatives = _native_calls(tools, call_format, self._added), []
        rules = [self._through("lead", call_format.opening), f"anything: {ANY_ARGUMENTS.start}"]
        for number, tool in enumerate(tools.allowed):
            if tool.name in native:
                rules.append(native[tool.name].rules)
                continue
            arguments, (before, after) = "anything", around_arguments(tool.name)
            if tool.name in schemas:
                arguments = f"arguments_{number}"
                rules.append(f"{arguments}: {schemas[tool.name].start}")
            alternatives.append(f"{literal(before)} {arguments} {literal(after)}")
        if native:
            rules.append(f"native: {' | '.join(call.start for call in native.values())}")
            alternatives.append(call_format.block_rule("native", tools.several))
        return [*rules, f"call: ({' | '.join(alternatives)}) {self._tag(call_format.closing)}"]

    def _tag(self, tag: str) -> str:
        return tag_term(tag, self._added)

    def _through(self, name: str, tag: str) -> str:
        """A rule that matches any text up to and including a tag."""
        return f"{name}{': text' if tag in self._added else '[lazy]: TEXT'} {self._tag(tag)}"
