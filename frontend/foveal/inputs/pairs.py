"""Render a query and a document with a reranker's template, which knows them by those two roles."""

from collections.abc import Mapping
from typing import Any

from foveal.errors import RequestError
from foveal.inputs.conversation import Conversation, Message
from foveal.inputs.template import Escape, as_list, escaped, render_source
from foveal.media.item import Modality

QUERY, DOCUMENT = "query", "document"


class PairTemplate:
    """`items` is what stands for an item in a template that takes only strings."""

    def __init__(self, source: str, special_tokens: Mapping[str, Any], items: Mapping[Modality, str]) -> None:
        self._source, self._special_tokens, self._items = source, special_tokens, items
        self._takes_parts = self._prints(as_list(["Q1"]), as_list(["Q2"]))

    @property
    def prints_pairs(self) -> bool:
        return self._takes_parts or self._prints("Q1", "Q2")

    @property
    def is_only_for_pairs(self) -> bool:
        """Many chat templates print any role, and so would print a pair too."""
        first, second = (as_list([text]) if self._takes_parts else text for text in ("Q1", "Q2"))
        return self._prints(first, second) and not self._prints(first, second, ("user", "assistant"))

    def render(self, pair: Conversation, escape: Escape, param: str) -> str:
        messages = [{"role": m.role, "content": self._content(m, escape)} for m in pair.messages]
        variables = {**self._special_tokens, **escaped(pair.variables, escape)}
        try:
            return render_source(
                self._source, messages, variables | {"add_generation_prompt": pair.add_generation_prompt}
            )
        except Exception as error:  # a template is a program, which a caller's values can break in any way
            raise RequestError(
                f"{param}: the model's template refuses it: {str(error)[:500]}", param
            ) from error

    def _content(self, message: Message, escape: Escape) -> object:
        parts = [escape(part) if isinstance(part, str) else part for part in message.parts]
        if self._takes_parts:
            return as_list(parts)
        return "".join(part if isinstance(part, str) else self._items[part.modality] for part in parts)

    def _prints(self, first: object, second: object, roles: tuple[str, str] = (QUERY, DOCUMENT)) -> bool:
        messages = [{"role": roles[0], "content": first}, {"role": roles[1], "content": second}]
        try:
            text = render_source(self._source, messages, self._special_tokens)
        except Exception:
            return False
        return "Q1" in text and "Q2" in text and "'Q1'" not in text
