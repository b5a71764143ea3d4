"""Take out of a JSON schema what a grammar cannot enforce, so that the rest is enforced."""

import re
from typing import Any

_UNENFORCEABLE = (
    *("$dynamicRef", "contains", "dependencies", "dependentRequired", "dependentSchemas", "else", "if"),
    *("maxContains", "minContains", "not", "propertyNames", "then", "unevaluatedItems"),
    *("unevaluatedProperties", "uniqueItems"),
)
_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")
_SCHEMAS = ("additionalItems", "additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems")
_SCHEMAS_BY_NAME = ("$defs", "definitions", "patternProperties", "properties")
_MOST_DEPTH = 64
_PIECE = re.compile(r"\\.|\[(?:\\.|[^]\\]){0,256}]|\(\?<?[=!]|\(\?P=|.", re.DOTALL)  # of a pattern
_LOOKS_AROUND, _REFERS_BACK = re.compile(r"\(\?<?[=!]"), re.compile(r"\\[1-9k]|\(\?P=")
_REPLACED = {r"\b": "", r"\B": "", r"\Z": "$"}
_LONGEST_PATTERN = 4096


def relaxed(schema: Any, loosened: dict[str, None], depth: int = 0) -> Any:
    """Return a schema that allows all that this one does. The keywords it weakens go into `loosened`."""
    if isinstance(schema, list) and depth < _MOST_DEPTH:
        return [relaxed(entry, loosened, depth + 1) for entry in schema]
    if not isinstance(schema, dict) or depth >= _MOST_DEPTH:
        return schema
    kept = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMAS:
            value = relaxed(value, loosened, depth + 1)
        elif keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            value = {name: relaxed(entry, loosened, depth + 1) for name, entry in value.items()}
        if keyword == "oneOf" and "anyOf" not in schema and not _are_disjoint(schema):
            loosened[keyword], kept["anyOf"] = None, value
        elif keyword == "pattern" and isinstance(value, str) and (wider := _widened(value)) != value:
            loosened[keyword], kept[keyword] = None, wider
        elif _is_enforceable(keyword, schema):
            kept[keyword] = value
        elif (keyword, value) != ("uniqueItems", False):
            loosened[keyword] = None
    return kept


def _is_enforceable(keyword: str, schema: dict[str, Any]) -> bool:
    if keyword == "format":
        return schema[keyword] in _FORMATS or schema.get("type") in ("integer", "number")
    if keyword in ("minProperties", "maxProperties"):
        listed, required = schema.get("properties"), schema.get("required")
        count = len(required) if isinstance(required, list) else 0
        return not isinstance(listed, dict) or len(listed) == count  # no listed property is optional
    return keyword not in _UNENFORCEABLE


def _are_disjoint(schema: dict[str, Any]) -> bool:
    """Whether a value plainly fits at most one case of a `oneOf`: each has its own constant or type."""
    cases = schema["oneOf"]
    if not (isinstance(cases, list) and all(isinstance(case, dict) for case in cases)):
        return True  # the compiler says what is wrong
    constants = {repr(case["const"]) for case in cases if "const" in case}
    types = {case["type"].replace("integer", "number") for case in cases if isinstance(case.get("type"), str)}
    return "discriminator" in schema or len(cases) in (1, len(constants), len(types))


def _widened(pattern: str) -> str:
    """The pattern without its look-around and word boundaries. With a back-reference, nothing is left."""
    kept, depth = [], 0  # of the brackets that are open, from that of a look-around on
    for piece in _PIECE.findall(pattern) if len(pattern) <= _LONGEST_PATTERN else [pattern]:
        if _REFERS_BACK.fullmatch(piece):
            return ""
        if depth or _LOOKS_AROUND.fullmatch(piece):
            depth += piece.startswith("(") - (piece == ")")
        else:
            kept.append(_REPLACED.get(piece, piece))
    return pattern if depth else "".join(kept)
