"""`LLM` and `AsyncLLM`, as a program written for vLLM uses them."""

import asyncio
import copy
import os
import signal
import subprocess
import sys
from contextlib import aclosing

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from foveal import LLM, AsyncLLM, SamplingParams
from foveal.media import content
from tests.support.checkpoints import CONTEXT, ROWS
from tests.support.clips import every_frame, film, moving, video
from tests.support.oracle import listed, sampled
from tests.support.pictures import data_url, encoded, image, noise, user

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
ENDLESS = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)
PICTURE = noise(60)


def asking(text, uuids=None, **data):
    prompt = f"<|im_start|>User: {text}<end_of_utterance>\nAssistant:"
    return {"prompt": prompt, "multi_modal_data": data, "multi_modal_uuids": uuids}


def tokens(outputs):
    return [output.outputs[0].token_ids for output in outputs]


def children():
    return set(psutil.Process().children(recursive=True))


@pytest.fixture(scope="module")
def llm(tiny_vision):
    settings = {"dtype": torch.float32, "max_num_seqs": 4, "allowed_media_domains": ["127.0.0.1"]}
    with pytest.warns(UserWarning, match="was ignored") as warned:
        model = LLM(tiny_vision, **settings, enforce_eager=True, mm_processor_kwargs={"min_pixels": 4})
    assert ["enforce_eager" in str(warning.message) for warning in warned] == [True, False]
    with model:
        yield model
        (engine,) = model._pipeline.backend.pids
    assert not psutil.pid_exists(engine)
    with pytest.raises(RuntimeError, match="shut down"):
        model.generate("hello")


@pytest.fixture(scope="module")
async def streaming(tiny_vision):
    async with AsyncLLM(tiny_vision, dtype="float32") as model:
        yield model


async def stats_when_idle(model):
    async with asyncio.timeout(30):
        while True:
            stats = await asyncio.wrap_future(model._background.submit(model._pipeline.backend.stats))
            if stats.running == stats.waiting == stats.pinned_blocks == 0:
                return stats


def test_every_form_of_an_image_gets_transformers_answer(llm, oracle, site, tmp_path):
    data, array = encoded(PICTURE), np.asarray(PICTURE)
    (path := tmp_path / "a b.png").write_bytes(data)
    forms = [PICTURE, [PICTURE], array, array[None], torch.tensor(array).permute(2, 0, 1) / 255]
    forms += [data, bytearray(data), path, str(path), data_url(data), site.url("/a", data)]
    outputs = llm.generate([asking("<image>what?", image=form) for form in forms], GREEDY)
    expected = oracle.chat([user(PICTURE, "what?")], 8, ignore_eos=True)
    assert tokens(outputs) == [expected.tokens] * len(forms)
    assert sum(output.usage.prompt_tokens_details.encoded_tokens for output in outputs) == 10 * ROWS
    first = outputs[0]
    assert (first.prompt, first.prompt_token_ids) == (asking("<image>what?")["prompt"], expected.prompt)
    assert (first.finished, first.outputs[0].finish_reason) == (True, "length")


def test_every_form_of_a_clip_gets_transformers_answer(llm, oracle, tmp_path):
    data = film(moving(30))
    frames, messages = every_frame(data), [user(video(data), "what?")]
    (path := tmp_path / "clip.mp4").write_bytes(data)
    chosen = {"fps": 10, "frames_indices": np.array([0, 14, 29]), "total_num_frames": 30}
    files = [
        data,
        path,
        [str(path)],
        (np.stack(frames), {"fps": 10}),
        ([frames[n] for n in (0, 14, 29)], chosen),
    ]
    few = frames[:3]
    lists = [few, [few], np.stack(few), torch.tensor(np.stack(few)).permute(0, 3, 1, 2)]
    lists.append([[encoded(Image.fromarray(frame)) for frame in few]])
    for forms, arguments in ((files, sampled(data)), (lists, listed(few))):
        outputs = llm.generate([asking("<video>what?", video=form) for form in forms], GREEDY)
        expected = oracle.chat(messages, 8, ignore_eos=True, **arguments)
        assert [output.prompt_token_ids for output in outputs] == [expected.prompt] * len(forms)
        assert tokens(outputs) == [expected.tokens] * len(forms)


def test_items_follow_their_placeholders_whatever_the_order_of_the_dict(llm):
    (raw,) = llm.generate(asking("<video><image>", image=PICTURE, video=[noise(1)]), GREEDY)
    (chat,) = llm.chat([user(video([noise(1)]), PICTURE)], GREEDY)
    assert (raw.prompt, raw.prompt_token_ids, raw.outputs) == (
        chat.prompt,
        chat.prompt_token_ids,
        chat.outputs,
    )


def test_chat_takes_one_conversation_or_several_and_changes_none(llm, oracle):
    options, chats = {"size": {"longest_edge": 64}}, [[user(PICTURE, "this?")], [user("hello")]]
    before, expected = (
        copy.deepcopy((options, chats)),
        [oracle.chat(chat, 8, True, **options) for chat in chats],
    )
    assert tokens(llm.chat(chats, GREEDY, mm_processor_kwargs=options)) == [e.tokens for e in expected]
    assert (options, chats) == before
    in_memory = [user({"type": "image_pil", "image_pil": PICTURE, "mm_processor_kwargs": options}, "this?")]
    assert tokens(llm.chat(in_memory, GREEDY)) == [expected[0].tokens]
    assert "User: <image><end" in llm.chat([user("<image>")])[0].prompt


def test_a_known_uuid_is_neither_hashed_nor_fetched(llm, site, monkeypatch):
    hashes, digest = [], content.digest
    monkeypatch.setattr(content, "digest", lambda *parts: hashes.append(1) or digest(*parts))
    array, url = np.array(noise(61)), site.url("/a", encoded(noise(62)))
    named, hashed = {"image": ["array", "url"]}, {"image": [None, "url"]}
    expected = tokens(llm.generate(asking("<image><image>", named, image=[array, url]), GREEDY))
    assert (len(hashes), site.hits["/a"]) == (2, 1)
    assert tokens(llm.generate(asking("<image><image>", hashed, image=[array, url]), GREEDY)) == expected
    assert (len(hashes), site.hits["/a"]) == (3, 1)
    same, array[:] = array.copy(), 0  # it was copied
    again = [asking("<image><image>", named, image=data) for data in ([same, url], [None, None], None)]
    assert tokens(llm.generate(again, GREEDY)) == expected * 3
    assert (len(hashes), site.hits["/a"]) == (3, 1)


def test_data_that_is_given_wins_over_what_its_uuid_named(llm, tmp_path):
    def seen(data, name=None):
        prompt = asking("<image>", name and {"image": name}, image=data)
        return tokens(llm.generate(prompt, GREEDY))

    pictures, path = [noise(70), noise(71)], tmp_path / "frame.bmp"
    expected = [seen(picture) for picture in pictures]
    assert expected[0] != expected[1]
    for make in (lambda picture: picture, np.array, lambda picture: (picture.save(path), path)[1]):
        assert [seen(make(picture), "camera") for picture in pictures] == expected
        assert seen(None, "camera") == expected[1]
    path.unlink()
    assert seen(path, "camera") == expected[1]


def test_a_named_file_that_has_not_changed_is_not_read(llm, tmp_path, monkeypatch):
    monkeypatch.setattr("foveal_shared.keys._SETTLED_SECONDS", 0)
    PICTURE.save(path := tmp_path / "still.png")
    prompt = asking("<image>", {"image": "still"}, image=path)
    expected = tokens(llm.generate(prompt, GREEDY))
    monkeypatch.setattr("foveal.media.sources.reader.read_file", None)
    assert tokens(llm.generate(prompt, GREEDY)) == expected


def test_one_bad_picture_in_a_list_costs_no_other_answer(llm):
    chats = [[user(b"no picture" if number == 7 else noise(number))] for number in range(12)]
    with pytest.raises(ValueError, match=r"^messages\[7\]") as caught:
        llm.chat(chats, GREEDY)
    outputs = caught.value.outputs
    assert (outputs.pop(7), caught.value.errors) == (None, {7: caught.value})
    assert tokens(outputs) == tokens(llm.chat(chats[:7] + chats[8:], GREEDY))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_what_to_do_and_leaves_the_parent_s_model_alone(llm):
    if (pid := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        try:
            llm.generate("a", use_tqdm=False)
        except RuntimeError as error:
            llm.shutdown()
            os._exit("make one in the child" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    assert tokens(llm.generate("a", GREEDY))


def test_a_prompt_can_use_a_uuid_that_an_earlier_one_in_its_list_gives(llm):
    prompts = [asking("<image>", {"image": "early"}, image=data) for data in (noise(63), *[None] * 6)]
    assert len({tuple(answer) for answer in tokens(llm.generate(prompts, GREEDY))}) == 1


def test_a_list_keeps_its_order_and_shows_its_progress(llm, capsys):
    lengths = [9, 1, 7, 2, 5, 3]
    params = [SamplingParams(max_tokens=length, ignore_eos=True) for length in lengths]
    assert (
        list(map(len, tokens(llm.generate(["a", [50, 51], {"prompt_token_ids": [52]}] * 2, params))))
        == lengths
    )
    assert "6/6" in capsys.readouterr().err
    assert llm.generate([], use_tqdm=False) == []
    assert capsys.readouterr().err == ""


def test_sampling_params_have_vllm_s_defaults_and_results(llm, oracle):
    assert len(llm.generate("a", SamplingParams(ignore_eos=True))[0].outputs[0].token_ids) == 16
    params = SamplingParams(n=2, temperature=0, logprobs=2, stop="never said")
    params.max_tokens = 1
    first, second = llm.chat([user("hello")], params)[0].outputs
    top = oracle.chat([user("hello")], 1).logits[0].log_softmax(0).topk(2)
    assert (first.index, second.index, list(second.logprobs[0])) == (0, 1, top.indices.tolist())
    assert [(s.rank, s.logprob) for s in first.logprobs[0].values()] == [
        (rank, pytest.approx(value, abs=1e-4)) for rank, value in enumerate(top.values.tolist(), 1)
    ]
    (clipped,) = llm.generate([50] * (CONTEXT - 3), SamplingParams(max_tokens=99, ignore_eos=True))
    assert (len(clipped.outputs[0].token_ids), clipped.outputs[0].finish_reason) == (3, "length")


MISTAKES = {
    "has 2 image placeholders, but 1 images": asking("<image><image>", image=PICTURE),
    "has 0 image placeholders, but 1 images": asking("", image=PICTURE),
    "has 1 video placeholders, but 0 videos": asking("<video>"),
    "has 1 entries, but multi_modal_data has 2 images": asking("", {"image": "a"}, image=[PICTURE] * 2),
    "has no 'video' in multi_modal_data": asking("<image>", {"video": "a"}, image=PICTURE),
    r"image\[1\] is None and has no uuid": asking("", {"image": ["a", None]}, image=[PICTURE, None]),
    r"image\[0\] is None and has no uuid": asking("<image>", image=None),
    "'never sent', which names no image": asking("<image>", {"image": "never sent"}, image=None),
    "must be a string of 1 to": asking("<image>", {"image": 7}, image=PICTURE),
    "smell is not a modality": asking("", smell=b""),
    "reads only text, images and video": asking("", audio=b""),
    "No such file": asking("<image>", image="absent.png"),
    "need --allowed-local-media-path": asking("<image>", image="file:///absent.png"),
    "must be a list of frames": asking("<video>", video=PICTURE),
    "frame 1 is of type int": asking("<video>", video=[PICTURE, 3]),
    "has no frames": asking("<video>", video=[[]]),
    "has 2 entries for 1 frames": asking("<video>", video=([PICTURE], {"frames_indices": [0, 1]})),
    "needs a text prompt": {"prompt_token_ids": [2], "multi_modal_data": {"video": [PICTURE]}},
    "max_pixels must be a positive integer": {"prompt": "a", "mm_processor_kwargs": {"max_pixels": "lots"}},
    "needs a prompt": {},
    "must be a string, a list of token ids or a dict": None,
    "is empty": "",
    "too long": [50] * CONTEXT,
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_a_value_error_that_names_its_prompt(llm, cause):
    with pytest.raises(ValueError, match=rf"^prompts\[1\].*{cause}"):
        llm.generate(["hello", MISTAKES[cause]], ENDLESS)
    assert len(tokens(llm.generate("hello", GREEDY))[0]) == 8


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: SamplingParams(temperature=-1), "temperature"),
        (lambda llm: SamplingParams(max_tokens="9"), "max_tokens"),
        (lambda llm: SamplingParams(bad_words=["a"]), "bad_words is not supported"),
        (lambda llm: llm.generate("a", {"temperature": 0}), "must be a SamplingParams"),
        (lambda llm: llm.generate(["a", "b"], [GREEDY]), "1 entries for 2 prompts"),
        (lambda llm: llm.generate("a", SamplingParams(stop_token_ids=[10**6])), "stop_token_ids"),
        (lambda llm: llm.chat("hello"), "messages"),
        (lambda llm: llm.chat([user("a")], documents=[{}]), "documents is not supported"),
        (lambda llm: llm.chat([[user("a")], [user(image("a.png"))]]), r"messages\[1\]\[0\].* a data URL"),
        (lambda llm: LLM("any", max_num_seqs=0), "max_num_seqs"),
        (lambda llm: LLM("any", quantization="awq"), "quantization is not supported"),
        (
            lambda llm: LLM(llm._background.config.model, mm_processor_kwargs={"fps": "x"}),
            r"kwargs\.fps must be",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_in_another_argument_is_a_value_error(llm, call, cause):
    before = children()
    with pytest.raises(ValueError, match=cause):
        call(llm)
    assert children() <= before


def test_an_unknown_field_is_a_warning_at_the_caller_s_line(llm):
    with pytest.warns(UserWarning, match="mm_processor_kwargs.merge_kernel_size") as warned:
        llm.generate({"prompt": "a", "mm_processor_kwargs": {"merge_kernel_size": [2, 2]}})
    assert [warning.filename for warning in warned] == [__file__]


async def test_llm_works_inside_a_running_loop_as_in_a_notebook(llm):
    assert len(tokens(llm.generate("hello", GREEDY))[0]) == 8


SCRIPT = """
import os, signal, sys, threading, psutil
from foveal import LLM, SamplingParams

llm = LLM(sys.argv[1], seed=1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    llm.generate(["a"] * 500, SamplingParams(max_tokens=None, ignore_eos=True), use_tqdm=False)
except KeyboardInterrupt:
    first, second = llm.generate(["a", "a"], SamplingParams(ignore_eos=True), use_tqdm=False)
    print(first.outputs != second.outputs, *(child.pid for child in psutil.Process().children()))
"""


def test_a_script_needs_no_guard_survives_ctrl_c_and_leaves_no_process(tiny_vision, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    ran = subprocess.run([sys.executable, script, tiny_vision], capture_output=True, text=True, check=True)
    differ, *pids = ran.stdout.split()
    assert (differ, [psutil.pid_exists(int(pid)) for pid in pids]) == ("True", [False, False])
    assert "Traceback" not in ran.stderr


async def test_a_stream_grows_to_transformers_answer(streaming, oracle):
    expected, params = (
        oracle.chat([user(PICTURE)], 200, True),
        SamplingParams(**vars(GREEDY) | {"max_tokens": 200}),
    )
    for stream in (
        streaming.generate(asking("<image>", image=PICTURE), params, "r"),
        streaming.chat([user(PICTURE)], params, "r"),
    ):
        outputs = [output async for output in stream]
        assert len(outputs) > 1
        assert all(answer == expected.tokens[: len(answer)] for answer in tokens(outputs))
        assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
        assert (outputs[-1].request_id, tokens(outputs)[-1]) == ("r", expected.tokens)


async def by_break(model):
    async for _ in model.generate("a", ENDLESS):
        break


async def by_closing(model):
    async with aclosing(model.generate("a", ENDLESS, "taken")) as stream:
        await anext(stream)
        with pytest.raises(ValueError, match="request_id 'taken'"):
            await anext(model.generate("a", ENDLESS, "taken"))


async def by_cancelling(model):
    async def read():
        async for _ in model.generate("a", ENDLESS):
            asyncio.current_task().cancel()

    await asyncio.wait([asyncio.create_task(read())])


async def by_abort(model):
    async for output in model.generate("a", ENDLESS, "r"):
        await model.abort("r")
        last = output
    assert (last.finished, last.outputs[0].finish_reason) == (True, "abort")


@pytest.mark.parametrize("leave", [by_break, by_closing, by_cancelling, by_abort])
async def test_leaving_a_stream_aborts_its_request(streaming, leave):
    before = (await stats_when_idle(streaming)).generated_tokens
    await leave(streaming)
    assert 0 < (await stats_when_idle(streaming)).generated_tokens - before < CONTEXT - 1


async def test_a_mistake_fails_its_own_stream_and_a_shutdown_fails_them_all(tiny_vision):
    model = AsyncLLM(tiny_vision)  # no `async with`
    running = model.generate("a", ENDLESS)
    await anext(running)
    with pytest.raises(ValueError, match="is a PDF"):
        await anext(model.generate(asking("<image>", image=b"%PDF")))
    await anext(running)
    model.shutdown()
    with pytest.raises(RuntimeError, match="shut down"):
        _ = [output async for output in running]
