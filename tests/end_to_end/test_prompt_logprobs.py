"""A prompt's log probabilities equal transformers', over HTTP and in Python."""

import json
import os
import signal
import threading

import pytest
import torch

from foveal import LLM, AsyncLLM, SamplingParams
from tests.support.checkpoints import CONTEXT, save_text_model, sentencepiece_style
from tests.support.pictures import noise, user
from tests.support.protocols import BATCH, CHAT, COMPLETIONS, MESSAGES, RESPONSES, TRANSCRIPTIONS, ask
from tests.support.servers import serving
from tests.support.sounds import melody, recording


def ids(seed, length=70):
    return [50 + (seed + 7 * n) % 200 for n in range(length)]


def close(values):
    return pytest.approx(values, abs=1e-4, rel=1e-5)


@torch.no_grad()
def expected_for(oracle, prompt):
    """The tokens of a chat or a list of ids, and the log probabilities that predict each but the first."""
    inputs = oracle.inputs(prompt) if isinstance(prompt[0], dict) else {"input_ids": torch.tensor([prompt])}
    return inputs["input_ids"][0].tolist(), oracle.model(**inputs).logits[0, :-1].log_softmax(1)


def assert_prompt_logprobs(oracle, prompt, entries, count):
    """Each position has its token first, and then the `count` likeliest ones."""
    tokens, rows = expected_for(oracle, prompt)
    assert entries[0] is None
    for token, row, entry in zip(tokens[1:], rows, entries[1:], strict=True):
        entry = {int(key): value if isinstance(value, dict) else vars(value) for key, value in entry.items()}
        assert list(entry) == list(dict.fromkeys([token, *row.topk(count).indices.tolist()]))
        for other, value in entry.items():
            assert value["logprob"] == close(row[other].item())
            assert (row > row[other] + 1e-4).sum() < value["rank"] <= (row >= row[other] - 1e-4).sum()
            assert value["decoded_token"] == oracle.tokenizer.decode([other])


def assert_echo(oracle, tokens, logprobs, count):
    """`tokens` are the prompt's and the answer's."""
    _, rows = expected_for(oracle, tokens)
    assert {len(column) for column in logprobs.values()} == {len(tokens)}
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
    for token, row, chosen, top in zip(
        tokens[1:], rows, logprobs["token_logprobs"][1:], logprobs["top_logprobs"][1:], strict=True
    ):
        assert chosen == close(row[token].item())
        assert list(top.values()) == close(
            row[list(dict.fromkeys([*row.topk(count).indices.tolist(), token]))].tolist()
        )


async def post(server, route, **body):
    return (await server.http.post(route, json=body)).raise_for_status().json()


def events_in(lines):
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


async def test_a_completion_has_its_prompt_s_logprobs_cold_and_after_a_prefix_hit(server, oracle):
    cached = []
    for prompt in (ids(1), ids(1, 90)):
        reply = await post(server, COMPLETIONS, prompt=prompt, prompt_logprobs=3, max_tokens=2, n=2)
        for choice in reply["choices"]:
            assert_prompt_logprobs(oracle, prompt, choice["prompt_logprobs"], 3)
        cached.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert cached[0] == 0 < cached[1]


async def test_a_prefix_that_was_cached_without_scores_is_scored_all_the_same(server, oracle):
    plain = await post(server, COMPLETIONS, prompt=ids(2), max_tokens=1)
    assert "prompt_logprobs" not in plain["choices"][0]
    (choice,) = (await post(server, COMPLETIONS, prompt=ids(2), prompt_logprobs=0))["choices"]
    assert_prompt_logprobs(oracle, ids(2), choice["prompt_logprobs"], 0)


async def test_a_chat_with_an_image_is_scored_without_an_answer(server, oracle):
    for text in ("what is it?", "what is it, and where?"):
        chat = [user(noise(811), text)]
        reply = await post(server, CHAT, messages=chat, prompt_logprobs=2, max_tokens=0, n=3, logprobs=True)
        assert_prompt_logprobs(oracle, chat, reply["prompt_logprobs"], 2)
        endings = [(c["message"]["content"], c["finish_reason"], c["logprobs"]) for c in reply["choices"]]
        assert (endings, reply["usage"]["completion_tokens"]) == ([("", "length", None)] * 3, 0)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


async def test_a_streamed_chat_has_them_on_its_first_event_only(server, oracle):
    chat = [user("a story")]
    reply = await server.post(chat, prompt_logprobs=1, max_tokens=3, n=2, stream=True)
    first, *others = events_in(reply.text.splitlines())
    assert_prompt_logprobs(oracle, chat, first["prompt_logprobs"], 1)
    assert [event for event in others if "prompt_logprobs" in event] == []


async def test_lm_eval_s_request_gets_each_continuation_s_log_likelihood(server, oracle):
    """The body and the reading of the reply are those of `lm-eval --model local-completions`."""
    greedy = oracle.generate({"input_ids": torch.tensor([ids(3, 20)])}, 3, ignore_eos=True).tokens
    prompts = [ids(3, 20) + ending for ending in (greedy, [60], [61, 62, 63])]
    fields = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    reply = await post(server, COMPLETIONS, model="model", prompt=prompts, **fields)
    assert "warnings" not in reply
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        values, tops = (choice["logprobs"][name][20:-1] for name in ("token_logprobs", "top_logprobs"))
        rows = expected_for(oracle, prompt)[1][19:]
        assert sum(values) == close(rows[range(len(rows)), prompt[20:]].sum().item())
        is_greedy = all(value == max(top.values()) for value, top in zip(values, tops, strict=True))
        assert is_greedy == (prompt[20:] == greedy)


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("prompts", [["a dög 日本", "b"], [ids(4), ids(5, 1)]], ids=["texts", "ids"])
async def test_echo_scores_the_prompt_and_the_answer_whole_and_streamed(server, oracle, prompts, max_tokens):
    body = {"prompt": prompts, "echo": True, "logprobs": 2, "n": 2, "seed": 1, "max_tokens": max_tokens}
    whole = await post(server, COMPLETIONS, **body, return_token_ids=True)
    stream = await server.http.post(COMPLETIONS, json=body | {"stream": True})
    chunks = [event["choices"][0] for event in events_in(stream.text.splitlines())]
    assert len(whole["choices"]) == 4
    for choice in whole["choices"]:
        prompt = prompts[choice["index"] // 2]
        text = prompt if isinstance(prompt, str) else oracle.tokenizer.decode(prompt)
        tokens = oracle.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        parts = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        streamed = {
            name: [x for part in parts for x in part["logprobs"][name]] for name in choice["logprobs"]
        }
        for logprobs in (choice["logprobs"], streamed):
            assert_echo(oracle, tokens + choice["token_ids"], logprobs, 2)
        assert streamed["text_offset"] == choice["logprobs"]["text_offset"]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert choice["text"].startswith(text) if max_tokens else choice["text"] == text
        assert "prompt_logprobs" not in choice


@pytest.mark.parametrize(("logprobs", "prompt_logprobs"), [(1, 4), (4, 0)])
async def test_echo_and_prompt_logprobs_each_keep_their_count(server, oracle, logprobs, prompt_logprobs):
    counts = {"logprobs": logprobs, "prompt_logprobs": prompt_logprobs}
    (choice,) = (await post(server, COMPLETIONS, prompt=ids(6), echo=True, max_tokens=0, **counts))["choices"]
    assert_echo(oracle, ids(6), choice["logprobs"], logprobs)
    assert_prompt_logprobs(oracle, ids(6), choice["prompt_logprobs"], prompt_logprobs)


async def test_echoed_offsets_point_into_the_text_also_after_an_added_first_token(tmp_path):
    folder = save_text_model(tmp_path)
    sentencepiece_style().save(str(folder / "tokenizer.json"))
    async with serving(folder) as server:
        letter = {server.pipeline.checkpoint.tokenizer.encode("ab")[-1]: 100}
        body = {"prompt": "ab é a", "echo": True, "logprobs": 0, "max_tokens": 2, "logit_bias": letter}
        (choice,) = (await post(server, COMPLETIONS, **body))["choices"]
    assert choice["text"] == "ab é abb"
    assert choice["logprobs"]["tokens"] == [
        "<s>",
        " a",
        "b",
        " ",
        r"bytes:\xc3",
        r"bytes:\xa9",
        " a",
        "b",
        "b",
    ]
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 2, 3, 3, 4, 6, 7]


async def test_a_prompt_that_fills_the_context_is_scored_and_written_off_the_event_loop(server, monkeypatch):
    tokenizer, threads = server.pipeline.checkpoint.tokenizer, set()
    decode = tokenizer.decode
    monkeypatch.setattr(
        tokenizer, "decode", lambda *given: threads.add(threading.current_thread()) or decode(*given)
    )
    fields = {"echo": True, "logprobs": 1, "prompt_logprobs": 1, "max_tokens": 0}
    (choice,) = (await post(server, COMPLETIONS, prompt=ids(7, CONTEXT), **fields))["choices"]
    assert len(choice["prompt_logprobs"]) == len(choice["logprobs"]["tokens"]) == CONTEXT
    assert threads
    assert threading.current_thread() not in threads


async def test_scores_come_once_whether_the_engine_is_killed_before_them_or_after(tiny_vision, oracle):
    chat = [user(noise(812), "what?")]
    body = {"messages": chat, "prompt_logprobs": 2, "max_tokens": 0}
    async with serving(tiny_vision) as server:
        backend = server.pipeline.backend
        os.kill(backend.pids[0], signal.SIGSTOP)
        async with server.http.stream("POST", CHAT, json=body | {"stream": True}) as reply:
            await server.kill_the_engine()
            (event,) = events_in([line async for line in reply.aiter_lines()])
        assert_prompt_logprobs(oracle, chat, event["prompt_logprobs"], 2)

        body = {
            "prompt": ids(8),
            "prompt_logprobs": 1,
            "max_tokens": 1500,
            "ignore_eos": True,
            "stream": True,
        }
        async with server.http.stream("POST", COMPLETIONS, json=body) as reply:
            lines = reply.aiter_lines()
            begun = await anext(lines)
            await server.kill_the_engine()
            first, *others = (e["choices"][0] for e in events_in([begun, *[line async for line in lines]]))
        assert_prompt_logprobs(oracle, ids(8), first["prompt_logprobs"], 1)
        assert ["prompt_logprobs" in choice for choice in others] == [False] * 1499
        assert backend.interrupted == 2
        await server.audit()


async def test_scores_count_against_the_limit_on_queued_bytes(tiny_vision):
    async with serving(tiny_vision, max_queued_mb=1) as server:
        body = {"prompt": ids(9, 200), "max_tokens": 0, "stream": True}
        replies = [await server.http.post(COMPLETIONS, json=body | {"prompt_logprobs": n}) for n in (0, 20)]
        assert [reply.status_code for reply in replies] == [200, 413]
        await server.audit()


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (CHAT, {"prompt_logprobs": 21}, "prompt_logprobs"),
        (COMPLETIONS, {"echo": True, "logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"echo": True, "logprobs": 1, "prompt_logprobs": -1}, "prompt_logprobs"),
        (COMPLETIONS, {"max_tokens": 0, "min_tokens": 1}, "min_tokens"),
        (BATCH, {"messages": [[user("a")], [user("b")]], "prompt_logprobs": 0}, "prompt_logprobs"),
        (RESPONSES, {"prompt_logprobs": 0}, "prompt_logprobs"),
        (MESSAGES, {"prompt_logprobs": 0}, "prompt_logprobs"),
    ],
)
async def test_what_cannot_be_scored_is_refused_by_name(server, route, fields, param):
    reply = await ask(server, route, **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


async def test_the_other_protocols_take_a_limit_of_no_tokens_but_a_transcription_does_not(server, whisper):
    response = await server.strict.responses.create(model="model", input="a", max_output_tokens=0)
    assert (response.status, response.output_text, response.usage.output_tokens) == ("incomplete", "", 0)
    async with server.anthropic.messages.stream(model="model", messages=[user("a")], max_tokens=0) as stream:
        message = await stream.get_final_message()
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 0)
    fields, files = {"max_completion_tokens": 0}, {"file": recording(melody())}
    reply = await whisper.http.post(TRANSCRIPTIONS, data=fields, files=files)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "max_completion_tokens")


def test_llm_scores_prompts_and_chats(tiny_vision, oracle):
    chat = [user(noise(813), "what?")]
    with LLM(tiny_vision, dtype="float32") as llm:
        (scored,) = llm.chat(chat, SamplingParams(prompt_logprobs=2, max_tokens=0, n=2))
        single, plain = llm.generate([[50], ids(10)], [SamplingParams(prompt_logprobs=1), SamplingParams()])
    assert_prompt_logprobs(oracle, chat, scored.prompt_logprobs, 2)
    assert [(c.text, c.token_ids, c.finish_reason) for c in scored.outputs] == [("", [], "length")] * 2
    assert (single.prompt_logprobs, plain.prompt_logprobs) == ([None], None)


async def test_every_output_of_async_llm_has_the_prompt_s_logprobs(tiny_vision, oracle):
    async with AsyncLLM(tiny_vision, dtype="float32") as llm:
        outputs = [
            out async for out in llm.generate(ids(11), SamplingParams(prompt_logprobs=1, max_tokens=3))
        ]
    for output in outputs:
        assert_prompt_logprobs(oracle, ids(11), output.prompt_logprobs, 1)
    assert outputs[-1].finished
