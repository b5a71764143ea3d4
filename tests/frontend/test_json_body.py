"""A body that is parsed piece by piece equals one that is parsed whole."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveal.errors import RequestError
from foveal.server.reading import json_body

texts = st.text(st.sampled_from('ab"\\/:, \n{é日🙂'), max_size=30)
values = st.recursive(
    texts | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.none(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=12,
)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(json_body, "_WHOLE_BYTES", 4)


def parse(data, step):
    body = json_body.JsonBody()
    for start in range(0, len(data), step):
        body.feed(data[start : start + step])
    return body.value()


@given(values, st.integers(1, 20), st.booleans(), st.sampled_from([(",", ":"), (" , ", "  :  ")]))
def test_any_value_is_read_alike_however_it_is_cut(value, step, in_ascii, separators):
    assert parse(json.dumps(value, ensure_ascii=in_ascii, separators=separators).encode(), step) == value


@given(
    values, st.integers(1, 20), st.integers(0, 200), st.sampled_from([b"", b'"', b"\\", b"\xff", b"\n", b"1"])
)
def test_what_is_no_json_is_refused(value, step, place, insert):
    data = json.dumps(value).encode()
    data = data[: place % len(data)] + insert + data[place % len(data) + 1 :]
    try:
        whole = json.dumps(json.loads(data.decode()), ensure_ascii=False)  # it takes half a character
        expected = msgspec.json.decode(whole.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    except ValueError:
        with pytest.raises(RequestError, match="JSON"):
            parse(data, step)
    else:
        assert parse(data, step) == expected


def test_no_call_of_the_parser_gets_the_whole_of_a_long_string():
    body = json_body.JsonBody()
    for piece in (b'{"url": "', *[b"a" * 1000] * 100, b'"}'):
        body.feed(piece)
    assert len(body._data) < 100
    assert body.value() == {"url": "a" * 100_000}


@given(
    st.lists(st.sampled_from(["a", "\\", '"', "u", "🙂", "\ud83c", "\udf89"]), max_size=12).map("".join),
    st.integers(1, 30),
)
def test_half_a_character_is_replaced_wherever_the_body_is_cut(text, step):
    text += "\\ud83c"
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert parse(json.dumps({text: [text]}).encode(), step) == {expected: [expected]}
