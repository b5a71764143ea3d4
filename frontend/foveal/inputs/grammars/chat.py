"""The grammar of a whole chat answer: optional reasoning, then tool calls or text in the requested format."""

from collections.abc import Mapping

from foveal.errors import bad_request
from foveal.inputs.conversation import Conversation, Tool, Tools
from foveal.inputs.grammars.rules import ANY_ARGUMENTS, literal, of_schema
from foveal.inputs.grammars.tags import tag_of
from foveal.inputs.markup import CALL, END_CALL, END_THINK, THINK, Markup, around_arguments
from foveal_shared.constraints import Grammar, PortableGrammar

_NO_ARGUMENTS = {"additionalProperties": False}


def enforced_schemas(tools: Tools | None) -> dict[str, Grammar]:
    """The argument grammars to enforce, by tool name. With `tool_choice` auto, only strict tools have one."""
    if tools is None:
        return {}
    return {tool.name: _arguments(tool) for tool in tools.allowed if tool.strict or tools.choice != "auto"}


def _arguments(tool: Tool) -> Grammar:
    schema = tool.function.get("parameters")
    return of_schema({**(_NO_ARGUMENTS if schema is None else schema), "type": "object"}, tool.param)


def _portable(
    answer: Grammar | None, tools: Tools | None, schemas: Mapping[str, Grammar], thought: str | None
) -> PortableGrammar:
    if answer and not (tools or thought):
        return answer.form
    portable = {name: grammar.form for name, grammar in schemas.items()}
    return tag_of(answer.form if answer else None, tools, portable, thought)


class ChatGrammar:
    """Builds one model's chat grammars. `invites_thought` says that the model is known to reason."""

    def __init__(self, added_tokens: Mapping[str, int], invites_thought: bool) -> None:
        self._added, self._invites_thought = added_tokens, invites_thought

    def parts(self, chat: Conversation, markup: Markup) -> list[Grammar]:
        """The grammars that come from the tools' schemas. Each must pass its check before `of` is called."""
        return list(enforced_schemas(chat.tools).values())

    def of(self, chat: Conversation, markup: Markup, answer: Grammar | None) -> Grammar | None:
        """The grammar for a chat's answer, or None if nothing constrains it."""
        tools = chat.tools if markup.tools else None
        budget = chat.thinking_budget if markup.thinking != "no" else None
        schemas = enforced_schemas(tools)
        limits_calls = tools and (not tools.parallel or schemas)
        if not (field := answer.field if answer else "tools" if limits_calls else budget and budget.param):
            return None
        rules = [
            "TEXT: /(?s:.*)/",
            r"GAP: /[\x20\x0A]{1,4}/",
            f"answer: {answer.start if answer else 'TEXT'}",
        ]
        rules += [answer.rules if answer else "", *(self._calls(tools, schemas) if tools else ())]
        start = self._body(tools, answer) if tools else "answer"
        if budget:
            if END_THINK not in self._added:
                raise bad_request(
                    budget.param, f"cannot be kept, since this model has no token for {END_THINK}"
                )
            rules += [f"thought: within {self._tag(END_THINK)}", f"within[max_tokens={budget.tokens}]: TEXT"]
        else:
            rules.append(self._through("thought", END_THINK))
        may_think = markup.thinking == "possible" and (self._invites_thought or not answer)
        thought = markup.thinking if markup.thinking == "open" or may_think else None
        if thought == "open":
            start = f"thought GAP? ({start})"
        elif thought:
            start = f"({self._tag(THINK)} thought GAP?)? ({start})"
        form = PortableGrammar("none", budget.param) if budget else _portable(answer, tools, schemas, thought)
        return Grammar(start, field, "\n".join(rules), form)

    def _body(self, tools: Tools, answer: Grammar | None) -> str:
        calls = f"{self._tag(CALL)} call" + (f' ("\\n" {self._tag(CALL)} call)*' if tools.several else "")
        if tools.choice != "auto":
            return calls
        if answer:
            return f"{calls} | answer"
        return "(lead call)* TEXT" if tools.several else "lead call | TEXT"

    def _calls(self, tools: Tools, schemas: Mapping[str, Grammar]) -> list[str]:
        alternatives = []
        rules = [self._through("lead", CALL), f"anything: {ANY_ARGUMENTS.start}"]
        for number, tool in enumerate(tools.allowed):
            arguments, (before, after) = "anything", around_arguments(tool.name)
            if tool.name in schemas:
                arguments = f"arguments_{number}"
                rules.append(f"{arguments}: {schemas[tool.name].start}")
            alternatives.append(f"{literal(before)} {arguments} {literal(after)}")
        return [*rules, f"call: ({' | '.join(alternatives)}) {self._tag(END_CALL)}"]

    def _tag(self, tag: str) -> str:
        """The grammar term for a tag. llguidance matches an added token only by its id, never as text."""
        return f"<[{self._added[tag]}]>" if tag in self._added else literal(tag)

    def _through(self, name: str, tag: str) -> str:
        """A rule that matches any text up to and including a tag."""
        return f"{name}{'' if tag in self._added else '[lazy]'}: TEXT {self._tag(tag)}"
