"""The random numbers that make requests new. No seed decides them, or a second run would be cached."""

import secrets
from collections import Counter
from collections.abc import Mapping

from foveal.tools.bench.client import Target


def new_salts(targets: Mapping[str, Target]) -> dict[str, int]:
    """By name. All get the same one, and so the same requests, except a server that is named again."""
    first, visits, salts = secrets.randbits(64), Counter[str](), {}
    for name, target in targets.items():
        salts[name] = first + visits[target.base]
        visits[target.base] += 1
    return salts
