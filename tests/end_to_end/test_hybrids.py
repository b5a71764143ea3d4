"""Models with recurrent states through a real server, against transformers, in every state of the cache."""

import asyncio
import uuid

import pytest
import torch
from msgspec.structs import replace

from foveal_shared.messages import Submit
from tests.support.engines import GREEDY, assert_same, engine_for, run
from tests.support.metrics import scrape
from tests.support.oracle import Oracle
from tests.support.pictures import noise, user
from tests.support.servers import agrees, serving
from tests.support.stores import counted
from tests.support.streams import LONG, read

# The format of Qwen3.5's: the prompt opens a thought, which no earlier turn keeps.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}"
    "{{ IMAGE if p.type == 'image' else p.text }}{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{{ '<|im_start|>assistant\\n<think>\\n' if add_generation_prompt }}"
)
IMAGES = {"qwen3_5": "<|vision_start|><|image_pad|><|vision_end|>", "lfm2_vl": "<image>"}
PHOTO, OTHER = noise(1, 300, 260), noise(2, 260, 300)
TEXT = "Answer in few words, and say so where the picture does not show it. "
PROMPT = [50 + 7 * n % 200 for n in range(70)]
PREFILL = {"kv_transfer_params": {"do_remote_decode": True}}


def said(role, text):
    return {"role": role, "content": [{"type": "text", "text": text}]}


class Hybrid:
    def __init__(self, name, folder):
        self.folder, self.oracle = folder, Oracle(folder)
        self.shape = engine_for(folder).runner.cache.shape
        start = "{{ bos_token }}" * (name == "lfm2_vl")
        self.template = self.oracle.processor.chat_template = start + TEMPLATE.replace(
            "IMAGE", repr(IMAGES[name])
        )

    def serving(self, **settings):
        defaults = {"chat_template": self.template, "max_num_batched_tokens": 57, "kv_cache_mb": 32}
        return serving(self.folder, **defaults | settings)

    def continuing(self, prompt, tokens):
        return self.oracle.generate({"input_ids": torch.tensor([prompt])}, tokens, True)

    async def prefilled(self, server, messages, salt):
        """Check the answer, and give the tokens that were prefilled and those that were encoded."""
        expected = self.oracle.chat(messages, 4, ignore_eos=True)
        used = await agrees(server, messages, expected, **salt)
        return len(expected.prompt) - used.cached_tokens, used.encoded_tokens

    def length(self, messages):
        return self.oracle.inputs(messages)["input_ids"].shape[1]


@pytest.fixture(scope="module", params=IMAGES)
def hybrid(request, tiny):
    return Hybrid(request.param, tiny(request.param))


@pytest.fixture(scope="module")
def store(hybrid, tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
async def served(hybrid, store):
    async with hybrid.serving(store=str(store)) as server:
        yield server
        await server.audit()


@pytest.fixture
def salt():
    return {"cache_salt": uuid.uuid4().hex}


async def complete(server, prompt, tokens, **fields):
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    reply = await server.http.post("/v1/completions", json=body | {"return_token_ids": True} | fields)
    return reply.raise_for_status().json()


async def continues(server, expected, **fields):
    """Check a completion of token ids, and give its cached tokens."""
    reply = await complete(server, expected.prompt, len(expected.tokens), logprobs=0, **fields)
    (choice,), logprobs = reply["choices"], expected.logits.log_softmax(1).max(1).values
    assert choice["token_ids"] == expected.tokens
    torch.testing.assert_close(
        torch.tensor(choice["logprobs"]["token_logprobs"]), logprobs, atol=1e-4, rtol=0
    )
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_a_new_question_about_a_known_photo_prefills_at_most_48_tokens(hybrid, served, salt):
    for padding in (0, 5, 10):  # the photo ends at several places of a block
        opening = "x" * padding
        assert (await hybrid.prefilled(served, [user(opening, PHOTO, TEXT)], salt))[0] > 100
        tokens, encoded = await hybrid.prefilled(served, [user(opening, PHOTO, "Who is it?")], salt)
        assert (tokens <= 48, encoded) == (True, 0)


async def test_a_next_turn_prefills_at_most_48_tokens_beyond_its_new_text(hybrid, served, salt):
    messages = [user(PHOTO, TEXT)]
    await hybrid.prefilled(served, messages, salt)
    for turn in range(4):  # the prompts end at several places of a block
        answer, question = "A field of noise.", TEXT + "?" * (5 * turn)
        messages += said("assistant", answer), said("user", question)
        new = sum(len(hybrid.oracle.tokenizer.tokenize(text)) for text in (answer, question))
        assert (await hybrid.prefilled(served, messages, salt))[0] - new <= 48


async def test_a_system_prompt_and_a_first_photo_serve_other_chats_of_the_same_tenant(hybrid, served, salt):
    system = said("system", TEXT * 2 + "Never guess at a name or a date.")
    chats = [
        [system, user(PHOTO, OTHER, "Compare.")],
        [system, user("Hello there, how are you today?")],
        [system, user(PHOTO, PHOTO, "Compare.")],
        [user(OTHER, "Well?")],
    ]
    used = [await hybrid.prefilled(served, chat, salt) for chat in chats]
    cached = [hybrid.length(chat) - tokens for chat, (tokens, _) in zip(chats, used, strict=True)]
    ids = hybrid.oracle.inputs(chats[2])["input_ids"][0].tolist()
    after_system = ids.index(hybrid.oracle.tokenizer.eos_token_id) + 1
    rows = [place for place, token in enumerate(ids) if token == hybrid.oracle.model.config.image_token_id]
    assert (cached[1], cached[3]) == (after_system // 16 * 16, 0)
    assert cached[2] >= rows[len(rows) // 2 - 1] // 16 * 16
    assert [encoded for _, encoded in used[1:]] == [0, 0, 0]
    assert (await hybrid.prefilled(served, chats[1], {"cache_salt": "another"}))[0] == hybrid.length(chats[1])


async def test_an_answer_s_end_and_the_place_where_two_prompts_parted_are_hits(hybrid, served, salt):
    answers = (hybrid.continuing([*PROMPT[:-1], last], 40) for last in range(60, 99))
    placeholders = {
        getattr(hybrid.oracle.model.config, f"{kind}_token_id", None) for kind in ("image", "video")
    }
    first = next(answer for answer in answers if placeholders.isdisjoint(answer.tokens))
    assert await continues(served, first, **salt) == 0
    assert await continues(served, hybrid.continuing([*first.prompt, *first.tokens, 9], 3), **salt) == 96
    parted = [hybrid.continuing(PROMPT[:50] + [token] * 40, 3) for token in (60, 61)]
    assert [await continues(served, expected, **salt) for expected in parted] == [0, 48]


async def test_choices_share_one_prefill_and_each_has_its_own_state(hybrid, served, salt):
    fields = {"n": 3, "temperature": 1, "seed": 1, "logprobs": 0}
    reply = await complete(served, PROMPT, 20, **fields, **salt)
    assert len({tuple(choice["token_ids"]) for choice in reply["choices"]}) == 3
    for choice in reply["choices"]:
        with torch.no_grad():
            logits = hybrid.oracle.model(input_ids=torch.tensor([PROMPT + choice["token_ids"]])).logits[0]
        expected = logits[len(PROMPT) - 1 : -1].log_softmax(1)[range(20), choice["token_ids"]]
        ours = torch.tensor(choice["logprobs"]["token_logprobs"])
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
    events = run(
        engine_for(hybrid.folder), *(Submit(tokens=PROMPT, sampling=GREEDY, choice=n) for n in range(3))
    )
    assert [each[0].cached_tokens for each in events] == [0, 64, 64]


async def test_prompt_scores_equal_transformers_also_after_a_hit(hybrid, served, salt):
    for ending, cached in (([60], 0), ([61, 62], 64)):
        reply = await complete(served, prompt := PROMPT + ending, 0, echo=True, logprobs=0, **salt)
        with torch.no_grad():
            logits = hybrid.oracle.model(input_ids=torch.tensor([prompt])).logits[0, :-1]
        ours = torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"][1:])
        torch.testing.assert_close(
            ours, logits.log_softmax(1)[range(len(logits)), prompt[1:]], atol=1e-4, rtol=0
        )
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached


async def test_another_server_takes_over_rows_blocks_and_snapshots(hybrid, served, store, salt):
    messages = [user(PHOTO, TEXT)]
    await served.post([user(OTHER)], ec_transfer_params={"encode_only": True}, **salt)
    params = (await served.post(messages, **PREFILL, **salt)).json()["kv_transfer_params"]
    handed = (hybrid.length(messages) - 1) // 16 * 16
    assert params["remote_num_tokens"] == handed
    async with hybrid.serving(store=str(store)) as reader:
        tokens, encoded = await hybrid.prefilled(reader, [user(PHOTO, "Who is it?")], salt)
        assert (tokens <= 48, encoded) == (True, 0)
        tokens, _ = await hybrid.prefilled(reader, messages, salt | {"kv_transfer_params": params})
        assert tokens == hybrid.length(messages) - handed
        assert (await hybrid.prefilled(reader, [user(OTHER, "And?")], salt))[1] == 0
        assert await counted(reader, "store_entries", kind="state", direction="read") == 2
        await reader.audit()


async def test_a_stored_snapshot_outlives_the_engine_and_a_damaged_one_costs_only_time(
    hybrid, served, store, salt
):
    expected, before = hybrid.continuing(PROMPT, 4), set(store.glob("entries/*/*"))
    await continues(served, expected, **PREFILL, **salt)
    await served.kill_the_engine()
    assert await continues(served, expected, **salt) == 64
    written = set(store.glob("entries/*/*")) - before
    (snapshot,) = (path for path in written if path.stat().st_size == 40 + hybrid.shape.state_bytes)
    snapshot.write_bytes(snapshot.read_bytes()[:-4] + b"1234")
    await served.kill_the_engine()
    assert await continues(served, expected, **salt) == 0
    assert await counted(served, "store_faults", fault="damaged") == 1


@pytest.mark.parametrize(
    "hybrid", ["qwen3_5", pytest.param("lfm2_vl", marks=pytest.mark.long)], indirect=True
)
async def test_a_stream_goes_on_after_a_kill(hybrid, served, salt):
    messages, begun, before = (
        [user(PHOTO, "Describe it.")],
        asyncio.Event(),
        served.pipeline.backend.interrupted,
    )
    stream = asyncio.create_task(read(served.openai, messages, begun, temperature=0, **salt))
    await begun.wait()
    await served.kill_the_engine()
    tokens, *_ = await stream
    assert served.pipeline.backend.interrupted == before + 1
    assert tokens == hybrid.oracle.chat(messages, LONG, ignore_eos=True).tokens


async def test_requests_that_preempt_each_other_for_blocks_and_states_give_the_same_answers(hybrid):
    room = 10 * hybrid.shape.block_bytes(torch.float32) + 9 * hybrid.shape.state_bytes
    answers = [hybrid.continuing([first, *PROMPT[:20]], 70) for first in range(60, 64)]
    async with hybrid.serving(kv_cache_mb=room / 2**20, max_model_len=96) as server:
        await asyncio.gather(*(continues(server, expected) for expected in answers))
        assert (await server.audit()).preemptions
        metrics = await scrape(server)
        assert 0 < metrics["cache_bytes kv"] <= metrics["cache_capacity_bytes kv"] <= room


@pytest.mark.parametrize("error", [RuntimeError, torch.OutOfMemoryError])
def test_a_pass_that_fails_after_writing_its_states_is_run_again(hybrid, monkeypatch, error):
    """Every pass over several requests fails at its end. For want of memory, so does every long one."""
    engine, failures = engine_for(hybrid.folder, max_num_batched_tokens=64), []
    answers = [hybrid.continuing(PROMPT[first:], 20) for first in (0, 9)]
    passes = engine.runner._pass
    whole_pass = passes.run

    def failing(chunks, tokens=None, **rest):
        outputs = whole_pass(chunks, tokens, **rest)
        if len(chunks) > 1 or (error is torch.OutOfMemoryError and len(chunks[0].tokens) > 20):
            failures.append(len(chunks))
            raise error("out of memory" if len(chunks) == 1 else "failed")
        return outputs

    monkeypatch.setattr(passes, "run", failing)
    submits = [Submit(tokens=answer.prompt, sampling=replace(GREEDY, max_tokens=20)) for answer in answers]
    for cached in ([0, 0], [64, 48]):
        results = run(engine, *submits)
        for events, answer in zip(results, answers, strict=True):
            assert_same(events, answer)
        assert [events[0].cached_tokens for events in results] == cached
    assert set(failures) == ({1, 2} if error is torch.OutOfMemoryError else {2})


def test_steps_that_are_scheduled_ahead_give_the_same_answers(hybrid):
    engine, answer = engine_for(hybrid.folder), hybrid.continuing(PROMPT, 40)
    scheduler, runner, relays = engine.scheduler, engine.runner, 0
    scheduler.add("", Submit(tokens=PROMPT, sampling=replace(GREEDY, max_tokens=40)))
    while batch := scheduler.schedule():
        step = runner.launch(batch)
        while ahead := scheduler.schedule_ahead():
            result, step = runner.relay(step, ahead)
            scheduler.complete(batch, result)
            batch, relays = ahead, relays + 1
        scheduler.complete(batch, runner.finish(step))
    assert_same(scheduler.take_events(), answer)
    assert relays == 38
