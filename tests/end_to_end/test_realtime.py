"""A conversation over a stream of frames, with the `openai` SDK and against transformers."""

import json

import pytest
from PIL import Image

from tests.support.cameras import marked, noisy, scene
from tests.support.checkpoints import ROWS
from tests.support.live import GREEDY, connected, message, reuse_of, text_of
from tests.support.metrics import rise, scrape
from tests.support.payloads import fronting
from tests.support.pictures import encoded, noise, turn, user
from tests.support.servers import serving
from tests.support.thinker import ARGUMENTS, THOUGHT, WEATHER, save_thinker

TILES = 7
ONE_TILE = GREEDY | {"mm_processor_kwargs": {"do_image_splitting": False}}
FRAMES = [noise(seed) for seed in range(100, 140)]


def shot(picture, seed):
    return Image.fromarray(noisy(picture, seed))


def deletions(live):
    return [(event.item_id, event.reason) for event in live.seen("conversation.item.deleted")]


async def test_frames_are_read_as_they_come_and_the_answer_is_transformers(server, oracle):
    still = scene(10)
    frames = [shot(picture, seed) for seed, picture in enumerate([still, still, marked(still, 20, 20)])]
    async with connected(server) as live:
        read = [await live.add(frame) for frame in frames]
        response = await live.ask("What moved?")
    changed = [[n for n, tile in enumerate(done.frames[0]["tiles"]) if tile["changed"]] for done in read]
    assert changed == [list(range(TILES)), [], [0, 6]]
    assert [reuse_of(done)["encoded_tokens"] for done in read] == [TILES * ROWS, 0, 2 * ROWS]
    assert read[2].frames[0]["tiles"][0]["box"] == pytest.approx([0, 0, 1 / 3, 1 / 2])

    inputs = oracle.inputs([user(*frames, "What moved?")])
    inputs["pixel_values"] = inputs["pixel_values"][:, [*range(7), *range(7), 14, 1, 2, 3, 4, 5, 20]]
    expected, usage = oracle.generate(inputs, 6, True), response.usage
    assert text_of(response) in expected.texts
    assert text_of(response) == "".join(event.delta for event in live.seen("response.output_text.delta"))
    assert (usage.input_tokens, usage.output_tokens) == (len(expected.prompt), 6)
    assert (usage.input_token_details.image_tokens, reuse_of(response)["encoded_tokens"]) == (
        3 * TILES * ROWS,
        0,
    )
    assert usage.input_tokens - usage.input_token_details.cached_tokens < 32
    assert (response.status, response.status_details.reason) == ("incomplete", "max_output_tokens")


async def test_a_conversation_goes_on_through_kills_before_and_during_an_answer(tiny_vision, oracle):
    session = GREEDY | {"instructions": "Be brief.", "mm_processor_kwargs": {"noise_tolerance": False}}
    async with serving(tiny_vision) as server, connected(server, session) as live:
        await live.add(FRAMES[0])
        await live.send(FRAMES[1])
        await server.kill_the_engine()
        first = text_of(await live.ask("What is it?"))
        messages = [turn("system", "Be brief."), user(*FRAMES[:2], "What is it?")]
        assert first in oracle.chat(messages, 6, True).texts

        await live.add(FRAMES[2])
        await live.send("And now?")
        await live.connection.response.create(response={"max_output_tokens": 400})
        await live.until("response.output_text.delta")
        await server.kill_the_engine()
        second = (await live.until("response.done")).response
        messages += [turn("assistant", first.lstrip()), user(FRAMES[2], "And now?")]
        assert text_of(second) in oracle.chat(messages, 400, True).texts
        assert (await scrape(server))["engine_restarts_total"] == 2


async def test_the_newest_frame_wins_and_the_client_is_told_of_each(server, oracle):
    before = await scrape(server)
    async with connected(server, ONE_TILE) as live:
        await live.send("Count.")
        await live.connection.response.create(response={"max_output_tokens": 4000, "conversation": "none"})
        await live.until("response.output_text.delta")
        for number in range(5):
            await live.send(FRAMES[number], id=f"frame {number}")
        await live.until("conversation.item.added", where=lambda event: event.item.id == "frame 4")
        await live.connection.response.cancel()
        assert (await live.until("response.done")).response.status == "cancelled"
        assert (await live.until("conversation.item.done")).item.id == "frame 4"
        assert deletions(live) == [(f"frame {number}", "superseded") for number in range(4)]
        expected = oracle.chat([user("Count.", FRAMES[4], "?")], 6, True, do_image_splitting=False)
        assert text_of(await live.ask("?")) in expected.texts
        assert (await scrape(server))["live_connections"] == 1
    counted = rise(before, await scrape(server))
    assert [counted[f"live_frames_total {outcome}"] for outcome in ("read", "dropped")] == [1, 4]
    assert counted["requests_total /v1/realtime 200"] == 2


async def test_the_window_slides_by_half_and_encodes_no_frame_twice(server, oracle):
    async with connected(server, ONE_TILE | {"max_frames": 8, "cache_salt": "window"}) as live:
        read = [await live.add(frame, id=str(number)) for number, frame in enumerate(FRAMES[:15])]
        response = await live.ask("?")
    assert deletions(live) == [(str(number), "max_frames") for number in range(10)]
    assert {reuse_of(done)["encoded_tokens"] for done in read} == {ROWS}
    assert [number for number, done in enumerate(read) if reuse_of(done)["cached_tokens"] < ROWS] == [
        0,
        8,
        13,
    ]
    assert (
        text_of(response) in oracle.chat([user(*FRAMES[10:15], "?")], 6, True, do_image_splitting=False).texts
    )


async def test_the_window_keeps_to_the_context_and_keeps_system_messages(tiny_vision):
    async with serving(tiny_vision, max_model_len=256) as server, connected(server, ONE_TILE) as live:
        await live.add("Watch.", role="system", id="rule")
        for number, frame in enumerate(FRAMES):
            assert (await live.add(frame, id=str(number))).type == "conversation.item.done"
            if number % 7 == 6:
                assert (await live.ask("What now?")).usage.output_tokens == 6
        assert {reason for _, reason in deletions(live)} == {"context"}
        assert ("rule", "context") not in deletions(live)
        error = await live.refusal({"type": "conversation.item.create", "item": message("a b " * 300)})
        assert (error.param, "256 tokens" in error.message) == ("item", True)


async def test_unchanged_frames_can_be_dropped(server):
    still = scene(11)
    async with connected(server, GREEDY | {"drop_unchanged_frames": True, "max_frames": 2}) as live:
        ends = [
            await live.add(shot(frame, n))
            for n, frame in enumerate([still, still, still, marked(still, 9, 9)])
        ]
        assert [getattr(end, "reason", None) for end in ends] == [None, "unchanged", "unchanged", None]
        assert (await live.add(shot(marked(still, 9, 9), 9))).reason == "unchanged"  # and the window stays
        assert (await live.ask("?")).usage.input_token_details.image_tokens == 2 * TILES * ROWS


async def test_items_are_placed_fetched_deleted_and_asked_about_apart(server, oracle):
    async with connected(server, ONE_TILE) as live:
        await live.add("second ", id="b")
        await live.add(FRAMES[0], id="c")
        await live.connection.conversation.item.create(
            item=message("first ", id="a"), previous_item_id="root"
        )
        await live.connection.conversation.item.delete(item_id="b")
        await live.connection.conversation.item.retrieve(item_id="c")
        assert (await live.until("conversation.item.retrieved")).item.content[0].type == "input_image"
        apart = await live.ask(
            conversation="none", input=[{"type": "item_reference", "id": "c"}, message("this?")]
        )
        whole = await live.ask()
    for response, parts in (apart, (FRAMES[0], "this?")), (whole, ("first ", FRAMES[0])):
        assert text_of(response) in oracle.chat([user(*parts)], 6, True, do_image_splitting=False).texts
    assert (apart.conversation_id, bool(whole.conversation_id)) == (None, True)


def create(*parts, **fields):
    return {"type": "conversation.item.create", "item": message(*parts) | fields}


def update(**session):
    return {"type": "session.update", "session": session}


@pytest.mark.parametrize(
    ("event", "param", "cause"),
    [
        ("{", None, "JSON"),
        ("[]", None, "JSON object"),
        ({"type": "input_audio_buffer.append", "audio": ""}, "type", "this model takes"),
        (update(max_frames=0), "session.max_frames", "1"),
        (update(temperature=-1), "session.temperature", "-1"),
        (update(output_modalities=["audio"]), "session.output_modalities", "text"),
        (update(mm_processor_kwargs={"max_pixels": "big"}), "session.mm_processor_kwargs.max_pixels", "big"),
        (update(model="other"), "model", "does not exist"),
        (create(b"no picture"), "item.content[0].image_url", "image"),
        (create(encoded(noise(0, 300, 300))[:9000]), "item.content[0].image_url", "damaged"),
        (create(content=[{"type": "input_audio"}]), "item.content[0].type", "input_image"),
        (create("twice", id="first"), "item.id", "already"),
        (create("lost") | {"previous_item_id": "nothing"}, "previous_item_id", "not in the conversation"),
        ({"type": "conversation.item.delete", "item_id": "nothing"}, "item_id", "not in the conversation"),
        ({"type": "response.cancel"}, None, "no such response"),
        (
            {"type": "response.create", "response": {"max_output_tokens": -1}},
            "response.max_output_tokens",
            "-1",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_a_bad_event_is_named_and_loses_nothing(server, oracle, event, param, cause):
    async with connected(server, ONE_TILE) as live:
        await live.add(FRAMES[0], id="first")
        error = await live.refusal(
            event if isinstance(event, str) else json.dumps(event | {"event_id": "mine"})
        )
        assert (error.param, error.event_id) == (param, None if isinstance(event, str) else "mine")
        assert cause in error.message
        await live.add(FRAMES[1])
        expected = oracle.chat([user(*FRAMES[:2], "?")], 6, True, do_image_splitting=False)
        assert text_of(await live.ask("?")) in expected.texts


async def test_a_second_response_is_refused_and_leaving_aborts_the_first(server):
    async with connected(server) as live:
        await live.send("Count.")
        await live.connection.response.create(response={"max_output_tokens": 4000})
        error = await live.refusal({"type": "response.create"})
        assert error.code == "conversation_already_has_active_response"
        await live.until("response.output_text.delta")
    await server.audit()
    assert (await server.http.get("/v1/realtime")).status_code == 426


async def test_a_tool_is_called_and_its_result_is_read(tmp_path):
    session = {"type": "realtime", "temperature": 0, "tools": [{"type": "function", **WEATHER}]}
    async with serving(save_thinker(tmp_path)) as server, connected(server, session) as live:
        first = await live.ask("What is the weather?")
        call = next(item for item in first.output if item.type == "function_call")
        assert (first.status, call.name, json.loads(call.arguments)) == (
            "completed",
            WEATHER["name"],
            json.loads(ARGUMENTS),
        )
        assert THOUGHT not in text_of(first)
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
        await live.connection.conversation.item.create(item=result)
        assert (await live.ask()).usage.input_tokens > first.usage.input_tokens


async def test_a_remote_worker_prefills_frames_and_answers(tiny_vision):
    async with fronting(tiny_vision, "vllm") as (server, worker), connected(server, ONE_TILE) as live:
        await live.add(FRAMES[0])
        assert (await live.ask("?")).usage.input_token_details.image_tokens == ROWS
        # The question's own item may be prefilled too, before `response.create` arrives.
        asked = [request.sampling_params.max_tokens for request in worker.requests]
        assert (asked[0], [tokens for tokens in asked if tokens != 1]) == (1, [6])
