"""How the tools read a stream of server-sent events."""

import httpx
import msgspec
import pytest

from foveal.tools.drill.load import ask
from foveal.tools.events import EventSplitter


@pytest.mark.parametrize("size", [1, 7, 100])
def test_events_may_come_in_any_pieces_and_other_lines_are_skipped(size):
    stream, events = b": comment\n\nevent: a\ndata: 1\n\ndata:2\r\n\r\ndata: cut", EventSplitter()
    chunks = (stream[start : start + size] for start in range(0, len(stream), size))
    assert [data for chunk in chunks for data in events.feed(chunk)] == [b"1", b"2"]


async def test_the_drill_reads_a_token_that_is_a_unicode_line_separator():
    text = "a\u2028b\x85c"
    event = msgspec.json.encode({"choices": [{"token_ids": [5], "text": text}]})
    reply = httpx.Response(200, content=b"data: %b\n\ndata: [DONE]\n\n" % event)
    transport = httpx.MockTransport(lambda request: reply)
    async with httpx.AsyncClient(transport=transport, base_url="http://foveal.test") as http:
        assert await ask(http, {"prompt": "Once"}, 60) == [([5], text)]
