"""Ways to damage a good input. FOVEAL_TEST_CASES sets how many cases the tests that use them run."""

import os

from hypothesis import strategies as st

CASES = int(os.environ.get("FOVEAL_TEST_CASES", 300))
NOT_DICTS = [None, True, False, 0, 7, 1.5, "", "text", '{"do_remote_decode": true}', [], [{}], [["a", 1]]]


@st.composite
def damaged(draw, data):
    """Overwrite, insert or delete a few runs of bytes, most often near the start."""
    for _ in range(draw(st.integers(1, 3))):
        place = draw(st.integers(0, 64) | st.integers(0, len(data)))
        new = draw(st.binary(max_size=4) | st.sampled_from([b"\0" * 4, b"\xff" * 4, b"\x7f\xff"]))
        removed = draw(st.sampled_from([len(new)] * 5 + [0, 40, len(data)]))
        data = data[:place] + new + data[place + removed :]
    return data


@st.composite
def mutated(draw, tree, values):
    """A copy of nested dicts and lists with one or two nodes replaced."""

    def paths(node):
        children = (
            node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
        )
        return [(key, *rest) for key, child in children for rest in [(), *paths(child)]]

    def replaced(node, path):
        if not path:
            return draw(values)
        copy = node.copy()
        copy[path[0]] = replaced(node[path[0]], path[1:])
        return copy

    for _ in range(draw(st.integers(1, 2))):
        tree = replaced(tree, draw(st.sampled_from(paths(tree))))
    return tree
