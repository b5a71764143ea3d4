"""A multipart body, as the audio routes read it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.errors import RequestError
from foveal.server.reading.forms import FormBody
from tests.support.mutations import CASES, damaged


def form(*fields):
    head = b'--edge\r\nContent-Disposition: form-data; name="%s"; filename="../a"\r\n\r\n%s\r\n'
    return b"".join(head % field for field in fields) + b"--edge--\r\n"


def read(data, step=2**16, kind=b'multipart/form-data; boundary="edge"'):
    body = FormBody(kind)
    for start in range(0, len(data), step):
        body.feed(data[start : start + step])
    return body.value()


SOUND = b"\xff\r\n--edg\r\n"
WHOLE = form(
    *[
        (b"file", SOUND),
        (b"prompt", b"12"),
        (b"language", b""),
        (b"temperature", b"0.5"),
        (b"stream", b"True"),
    ],
    *[(b"a[b][]", b"1"), (b"a[b][]", "é".encode()), (b"a[c]", b"true"), (b"d", b'{"e": null}')],
)


@pytest.mark.parametrize("step", [1, 7, 2**16])
def test_a_form_gives_the_values_that_json_would(step):
    texts = {"file": SOUND, "prompt": "12", "language": None}
    assert read(WHOLE, step) == texts | {
        "temperature": 0.5,
        "stream": True,
        "a": {"b": [1, "é"], "c": True},
        "d": {"e": None},
    }


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (WHOLE[:-30], "ends before"),
        (b"{}", "not a valid form"),
        (form((b"file", b"a"), (b"file", b"b")), "file is given twice"),
        (form((b"a", b"1"), (b"a[b][c]", b"1")), "a is given twice"),
        (form((b"audio", SOUND)), "goes in the field file"),
        (form((b"a", b"1" * 2**21)), "above the limit"),
        (form(*[(b"a[]", b"1")] * 300), "256 fields"),
        (form((b"a" + b"[b]" * 100, b"1")), "a field is named"),
        (form((b"a", b"[" * 100)), "nested deeper"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_form_is_refused_with_the_cause(data, cause):
    with pytest.raises(RequestError, match=cause):
        read(data)


@settings(max_examples=CASES)
@given(
    damaged(WHOLE),
    st.sampled_from([b"", b"; boundary=edge", b"; boundary=edge", b"; boundary=" + b"e" * 999]),
)
def test_a_damaged_form_gives_fields_or_a_refusal(data, boundary):
    try:
        outcome = read(data, kind=b"multipart/form-data" + boundary)
    except RequestError as error:
        outcome = error.status
    assert isinstance(outcome, dict) or outcome in (400, 413)
