"""What real clients send beyond the protocols' first examples."""

import asyncio
import json
import re
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from foveal import LLM, SamplingParams
from foveal.server import exchange
from tests.support.checkpoints import CONTEXT
from tests.support.clips import film, moving, video
from tests.support.pictures import data_url, encoded, image, noise, user
from tests.support.protocols import CHAT, COMPLETIONS, MESSAGES, RESPONSES, prompt_tokens, question, reuse
from tests.support.servers import tokens_of

HELLO = [user("hello")]
OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAAAAIAAAAA\r\n"


@pytest.mark.parametrize("step", [1, 50, 10_000])
async def test_requests_that_offer_an_upgrade_are_answered_on_one_connection(server, step):
    body, start = b'{"prompt": "a fox"}', b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\n"
    requests = [
        start + OFFER + b"Content-Length: %d\r\n\r\n%b" % (len(body), body),
        start + OFFER + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(body), body),
        start + b"Connection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body),
    ]
    reader, writer = await server.send(b"")
    for first in range(0, len(data := b"".join(requests)), step):
        writer.write(data[first : first + step])
        await asyncio.sleep(0)
    replies = await asyncio.wait_for(reader.read(), 20)
    writer.close()
    assert (
        replies.count(b"HTTP/1.1 200")
        == replies.count((await server.http.post("/tokenize", content=body)).content)
        == 3
    )


@pytest.mark.parametrize(
    ("route", "field"),
    [
        (CHAT, "max_completion_tokens"),
        (COMPLETIONS, "max_tokens"),
        (RESPONSES, "max_output_tokens"),
        (MESSAGES, "max_tokens"),
    ],
)
async def test_a_max_tokens_above_the_room_is_clipped_with_a_warning(server, route, field):
    body = question(route, text="a " * 10) | {"ignore_eos": True}
    spare = CONTEXT - prompt_tokens(await server.http.post(route, json=body))
    body = question(route, text="a " * (10 + spare - 5)) | {"ignore_eos": True, field: CONTEXT}
    reply = await server.http.post(route, json=body)
    usage, room = reply.json()["usage"], CONTEXT - prompt_tokens(reply)
    assert (usage.get("completion_tokens") or usage["output_tokens"]) == room
    (warning,) = reply.json()["warnings"]
    assert warning.startswith(f"{field} was lowered from {CONTEXT} to {room}")


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
async def test_a_prompt_that_is_too_long_has_the_words_that_clients_look_for(server, route):
    message = (await server.http.post(route, json=question(route, text="a " * CONTEXT))).json()["error"][
        "message"
    ]
    assert f"This model's maximum context length is {CONTEXT} tokens" in message
    assert "prompt is too long" in message


async def test_a_billing_line_before_the_system_prompt_is_left_out(server):
    line, rules = "x-anthropic-billing-header: cc_version=2.1; cch=4f2;", "be quick " * 20
    first = await server.post(HELLO, MESSAGES, system=rules)
    replies = [
        await server.post(HELLO, MESSAGES, system=[{"type": "text", "text": text} for text in (line, rules)]),
        await server.post(HELLO, MESSAGES, system=f"{line}\n{rules}"),
        await server.post([user(line, rules) | {"role": "system"}, *HELLO]),
    ]
    for reply in replies:
        assert prompt_tokens(reply) == prompt_tokens(first) <= reuse(reply)["cached_tokens"] + 16
    assert prompt_tokens(await server.post(HELLO, MESSAGES, system=line)) == await server.count(HELLO)
    assert await server.count([user(line)]) > await server.count(HELLO)


async def test_an_item_reference_is_the_stored_item_of_its_own_tenant(server):
    ask, fields = (
        {"role": "user", "content": "a fruit?"},
        {"max_tokens": 4, "temperature": 0, "ignore_eos": True},
    )
    (item,) = (await server.http.post(RESPONSES, json={"input": [ask], **fields})).json()["output"]

    async def going_on(said, **more):
        return await server.http.post(RESPONSES, json={"input": [ask, said, ask], **fields, **more})

    whole = await going_on(item)
    for reference in ({"type": "item_reference", "id": item["id"]}, {"id": item["id"]}):
        reply = await going_on(reference)
        assert prompt_tokens(reply) == prompt_tokens(whole)
        assert reply.json()["output"][0]["content"] == whole.json()["output"][0]["content"]
    for refused in (
        await going_on({"id": item["id"]}, cache_salt="other"),
        await going_on({"id": item["id"] + "9"}),
    ):
        assert (refused.status_code, refused.json()["error"]["param"]) == (404, "input[1].id")


async def test_a_waiting_stream_has_events_that_each_sdk_takes(server, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    engine = psutil.Process(server.pipeline.backend.pids[0])
    fields = {"model": "model", "extra_body": {"ignore_eos": True}}

    async def after_a_wait(stream, read, count):
        """Keep the engine stopped until `count` events have come. Return all events, and the stream."""
        events = []
        engine.suspend()
        try:
            async with asyncio.timeout(20), stream as opened:
                async for event in read(opened):
                    events.append(event)
                    if len(events) == count:
                        engine.resume()
                return events, opened
        finally:
            engine.resume()

    chat = {"messages": HELLO, "max_tokens": 3, "temperature": 0} | fields
    whole = (await server.strict.chat.completions.create(**chat)).choices[0].message
    events, stream = await after_a_wait(server.strict.chat.completions.stream(**chat), aiter, 1)
    chunks = [event.chunk for event in events if event.type == "chunk"]
    message = stream.current_completion_snapshot.choices[0].message
    assert chunks[0].keep_alive
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.content
    assert (message.role, message.content) == ("assistant", whole.content)

    stream = server.strict.responses.stream(input="hello", max_output_tokens=3, **fields)
    events, _ = await after_a_wait(stream, aiter, 3)
    assert [event.type for event in events[:3]] == ["response.created", *["response.in_progress"] * 2]
    assert [event.sequence_number for event in events] == list(range(len(events)))

    # Anthropic's SDK drops pings unseen, so they are read from the wire, and the wait is given a length.
    body = {"messages": HELLO, "max_tokens": 3, "stream": True}
    lines, _ = await after_a_wait(
        server.http.stream("POST", MESSAGES, json=body), httpx.Response.aiter_lines, 2
    )
    assert lines[:2] == ["event: ping", 'data: {"type":"ping"}']
    asyncio.get_running_loop().call_later(0.2, engine.resume)
    stream = server.anthropic.messages.stream(messages=HELLO, max_tokens=3, **fields)
    _, stream = await after_a_wait(stream, aiter, 1)
    assert stream.current_message_snapshot.usage.output_tokens == 3


async def test_half_a_character_becomes_the_replacement_character(server):
    def chat(text):
        call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({"a": text})}}
        said = [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": text},
        ]
        return json.dumps({"messages": [*HELLO, *said]})

    halves, mended = await asyncio.gather(
        *(
            server.http.post("/tokenize", content=chat(text))
            for text in ("a\ud83c. \udf89", "a\ufffd. \ufffd")
        )
    )
    assert halves.json()["tokens"] == mended.json()["tokens"]


async def test_a_top_p_of_zero_is_greedy(server):
    greedy = await server.chat(HELLO, ignore_eos=True)
    assert tokens_of(await server.chat(HELLO, temperature=2, top_p=0, ignore_eos=True)) == tokens_of(greedy)
    assert tokens_of(await server.chat(HELLO, temperature=2, seed=1, ignore_eos=True)) != tokens_of(greedy)


async def test_one_model_can_be_asked_for(server):
    (listed,) = (await server.strict.models.list()).data
    assert await server.strict.models.retrieve("model") == listed
    for name in ("owner/other", "whisper-1"):
        reply = await server.http.get(f"/v1/models/{name}")
        assert (reply.status_code, reply.json()["error"]["param"]) == (404, "model")


async def test_a_schema_beside_json_object_is_enforced(server):
    schema = {
        "type": "object",
        "properties": {"a": {"const": 1}},
        "required": ["a"],
        "additionalProperties": False,
    }
    for form in ({"schema": schema}, {"json_schema": {"schema": schema}}):
        reply = await server.chat(HELLO, 200, response_format={"type": "json_object"} | form)
        assert json.loads(reply.choices[0].message.content) == {"a": 1}


async def test_unless_a_schema_is_strict_what_can_be_enforced_of_it_is(server):
    tags = {"type": "array", "items": {"enum": ["a"]}, "minItems": 1, "maxItems": 1, "uniqueItems": True}
    total = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", "minLength": 3, "maxLength": 3}
    schema = {"type": "object", "properties": {"tags": tags, "total": total}, "required": ["tags", "total"]}
    schema |= {"additionalProperties": False}

    def forms(strict):
        yield {
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
        }
        yield {
            "tools": [{"function": {"name": "f", "parameters": schema, "strict": strict}}],
            "tool_choice": "required",
            "parallel_tool_calls": False,
        }

    for fields in [*forms(False), {"structured_outputs": {"json": schema}}]:
        reply = await server.chat(HELLO, 400, **fields)
        message = reply.choices[0].message
        answer = json.loads(message.content or message.tool_calls[0].function.arguments)
        assert answer["tags"] == ["a"]
        assert re.fullmatch(r"[-+.\d]{3}", answer["total"])
        assert reply.warnings[0].endswith("with uniqueItems, pattern")
    for fields in forms(True):
        assert (await server.post(HELLO, **fields)).status_code == 400


async def test_the_parts_of_transformers_and_qwen_are_read(server, media_folder, site):
    data, frames, clip = encoded(noise(5)), [noise(5), noise(6), noise(7)], film(moving(20))
    (media_folder / "a b.png").write_bytes(data)
    expected = await server.chat([user(data)], 4)
    sources = {
        "image": data_url(data),
        "url": site.url("/a.png", data),
        "path": str(media_folder / "a b.png"),
    }
    for field, source in (sources | {"base64": data_url(data).partition(",")[2]}).items():
        reply = await server.chat([user({"type": "image", field: source})], 4)
        assert (tokens_of(reply), reply.usage.prompt_tokens_details.encoded_tokens) == (
            tokens_of(expected),
            0,
        )
    small = {"type": "image", "image": data_url(data), "max_pixels": 1}
    assert await server.tokens(small) == await server.tokens(
        image(noise(5), mm_processor_kwargs={"max_pixels": 1})
    )
    listed = {"type": "video", "video": [data_url(encoded(frame)) for frame in frames], "fps": 0.5}
    assert await server.tokens(listed) == await server.tokens(video(frames, mm_processor_kwargs={"fps": 0.5}))
    assert await server.tokens(listed) != await server.tokens(video(frames))
    filmed = {"type": "video", "video": data_url(clip), "nframes": 3}
    assert await server.tokens(filmed) == await server.tokens(
        video(clip, mm_processor_kwargs={"num_frames": 3})
    )


@pytest.mark.parametrize(
    ("part", "problem"),
    [
        (
            {"type": "image", "path": __file__},
            "path cannot be read from .* outside --allowed-local-media-path",
        ),
        ({"type": "file", "file": {"file_url": __file__}}, "file cannot be read from .* outside --allowed"),
        ({"type": "image", "image": 7}, "image must be a URL"),
        ({"type": "image", "image": "data:,", "resized_width": 9}, "resized_width is not supported"),
        ({"type": "image", "video": "data:,"}, "video does not belong"),
        ({"type": "video", "video": []}, "video has 0 frames"),
        ({"type": "video", "video": [7]}, "video frame 0 is of type int"),
        ({"type": "image"}, "image is required"),
    ],
)
async def test_a_wrong_part_of_those_shapes_is_refused(server, part, problem):
    assert re.match(
        rf"messages\[0\].content\[0\].{problem}", (await server.post([user(part)])).json()["error"]["message"]
    )


def test_in_python_such_a_part_may_hold_an_object(tiny_vision, tmp_path):
    noise(5).save(tmp_path / "a.png")
    frames, greedy = [noise(5), noise(6)], SamplingParams(temperature=0, max_tokens=4)
    with LLM(tiny_vision, dtype="float32") as llm:

        def answers(*parts):
            outputs = llm.chat([[user(part)] for part in parts], greedy, False)
            return {(*output.prompt_token_ids, *output.outputs[0].token_ids) for output in outputs}

        pictures = noise(5), np.asarray(noise(5)), Path(tmp_path, "a.png")
        assert len(answers(noise(5), *({"type": "image", "image": picture} for picture in pictures))) == 1
        assert (
            len(
                answers(
                    video(frames), *({"type": "video", "video": clip} for clip in (frames, np.stack(frames)))
                )
            )
            == 1
        )
        assert len(answers("a\ud83c", "a\ufffd")) == 1


@pytest.mark.parametrize(
    ("route", "its", "others"),
    [
        (CHAT, "image_url, file", "input_image"),
        (RESPONSES, "input_image, input_file", "image_url"),
        (MESSAGES, "image, document", "image_url"),
    ],
)
async def test_an_error_lists_the_part_types_of_its_own_protocol(server, route, its, others):
    turns = [user({"type": "hologram"})]
    reply = await server.http.post(route, json={"input" if route == RESPONSES else "messages": turns})
    assert its in reply.json()["error"]["message"]
    assert others not in reply.json()["error"]["message"]
