"""The length of a caller's value as text. Writing a huge one out to measure it would hold up every stream."""

from collections.abc import Mapping


def least_characters(value: object) -> int:
    """Of a JSON value. Whatever is not a string counts as two characters."""
    total, pending, seen = 0, [value], set()
    while pending:
        if isinstance(part := pending.pop(), str):
            total += len(part)
            continue
        total += 2
        if isinstance(part, list | tuple | Mapping) and id(part) not in seen:  # Python's may hold itself
            seen.add(id(part))
            pending += [*part, *part.values()] if isinstance(part, Mapping) else part
    return total
