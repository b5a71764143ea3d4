"""The limits agree with a parser, however the text is cut into pieces."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.errors import RequestError
from foveal.server.reading import json_body

texts = st.text('\\"[]{},:aé', max_size=6)
trees = st.recursive(
    st.integers() | st.none() | texts,
    lambda inner: st.lists(inner) | st.dictionaries(texts, inner),
    max_leaves=12,
)


def shape(tree):
    """Its depth, its strings and containers, and its commas."""
    if not isinstance(tree, list | dict):
        return 0, isinstance(tree, str), 0
    inner = list(map(shape, tree.values() if isinstance(tree, dict) else tree))
    depths, nodes, commas = zip((0, 0, 0), *inner, strict=True)
    keys = len(tree) * isinstance(tree, dict)
    return 1 + max(depths), 1 + keys + sum(nodes), max(len(tree) - 1, 0) + sum(commas)


@settings(max_examples=500)
@given(tree=trees, cuts=st.lists(st.integers(0, 80)), tight=st.sampled_from(["DEPTH", "NODES", "VALUES"]))
def test_each_limit_holds_exactly(tree, cuts, tight):
    text, (depth, nodes, commas) = json.dumps([tree], ensure_ascii=False).encode(), shape([tree])

    def measure():
        checker = json_body.JsonLimits()
        for start, end in pairwise([0, *sorted(cuts), None]):
            checker.feed(text[start:end])

    limits = {"DEPTH": depth, "NODES": nodes, "VALUES": commas + 1}
    with pytest.MonkeyPatch.context() as patch:
        for name, limit in limits.items():
            patch.setattr(json_body, f"MAX_{name}", limit)
        measure()
        patch.setattr(json_body, f"MAX_{tight}", limits[tight] - 1)
        with pytest.raises(RequestError, match="limit"):
            measure()
