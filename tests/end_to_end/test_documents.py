"""Documents on each protocol and in Python. The oracle is transformers, on pages that pypdfium2 draws."""

import asyncio
import base64
import io
import re
from itertools import count
from pathlib import Path

import pytest
from PIL import Image

from foveal import LLM, SamplingParams
from foveal.media.workers.jobs import Decode
from tests.support.checkpoints import CONTEXT, ROWS, save_text_model
from tests.support.clips import film, moving, video, with_sound
from tests.support.documents import book, drawn, file_part, locked, pdf, scan, tiff, written
from tests.support.oracle import Oracle
from tests.support.payloads import fronting
from tests.support.pictures import encoded, image, noise, part_of, user
from tests.support.protocols import CHAT, MESSAGES, RESPONSES, prompt_tokens, reuse
from tests.support.servers import agrees, details, record_choices, serving, tokens_of
from tests.support.sounds import melody

PAPER = book("first page", "second page", "third page")
AS_DRAWN = {"mm_processor_kwargs": {"dpi": 72}}
numbers = count()


def new_pages(pages):
    return [f"page {next(numbers)}" for _ in range(pages)]


def body_for(route, *parts, in_result=False):
    content = [*parts, {"type": "input_text" if route == RESPONSES else "text", "text": "what?"}]
    call, ask = {"name": "read", "arguments": "{}"}, {"role": "user", "content": "read it"}
    if not in_result:
        turns = [{"role": "user", "content": content}]
    elif route == RESPONSES:
        output = {"type": "function_call_output", "call_id": "1", "output": content}
        turns = [ask, {"type": "function_call", "call_id": "1", **call}, output]
    elif route == MESSAGES:
        use, result = (
            {"type": "tool_use", "id": "1", "name": "read"},
            {"type": "tool_result", "tool_use_id": "1"},
        )
        turns = [ask, {"role": "assistant", "content": [use]}, user(result | {"content": content})]
    else:
        calling = {"role": "assistant", "tool_calls": [{"id": "1", "function": call}]}
        turns = [ask, calling, {"role": "tool", "tool_call_id": "1", "content": content}]
    return {"input" if route == RESPONSES else "messages": turns, "max_tokens": 1}


async def tokens(server, *parts, **options):
    return await server.tokens(*parts, mm_processor_kwargs=options)


def error_of(reply):
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]


@pytest.fixture
def decodes(server, monkeypatch):
    """The pages that media workers are asked to draw."""
    pages, run = [], server.pipeline.media.workers.run

    def recording(job, *rest):
        pages.extend([job.page] if isinstance(job, Decode) else [])
        return run(job, *rest)

    monkeypatch.setattr(server.pipeline.media.workers, "run", recording)
    return pages


async def test_each_page_is_an_image_in_order(server, oracle):
    expected = oracle.chat([user(*(drawn(PAPER, n, 100) for n in range(3)), "what?")], 8, ignore_eos=True)
    for part in (file_part(PAPER), part_of(PAPER)):
        await agrees(server, [user(part, "what?")], expected, mm_processor_kwargs={"dpi": 100})
    pages = [noise(70), noise(71, 30, 50).convert("1").convert("RGB")]
    data, expected = tiff(*pages), oracle.chat([user(*pages, "what?")], 8, ignore_eos=True)
    for part in (file_part(data), part_of(data)):
        await agrees(server, [user(part, "what?")], expected)


async def test_a_page_is_drawn_at_the_size_that_its_budget_can_use(server, oracle, decodes):
    options = {"size": {"longest_edge": 64}}
    expected = oracle.chat([user(drawn(PAPER, 1, 36), "what?")], 8, ignore_eos=True, **options)
    await agrees(
        server, [user(file_part(PAPER), "what?")], expected, mm_processor_kwargs=options | {"pages": 2}
    )
    assert [(page.index, page.size.height, page.size.width) for page in decodes] == [(1, 64, 48)]


@pytest.mark.parametrize("name", ["qwen3_vl", "llava", "internvl"])
async def test_other_families_read_a_page_as_they_read_its_picture(tiny, name):
    async with serving(tiny(name)) as server:
        expected = Oracle(tiny(name)).chat([user(drawn(PAPER), drawn(PAPER, 2), "what?")], 4, ignore_eos=True)
        await agrees(
            server,
            [user(file_part(PAPER), "what?")],
            expected,
            mm_processor_kwargs={"dpi": 72, "pages": "1,3"},
        )
        messages, budget = [user(file_part(PAPER))], {"mm_processor_kwargs": {"max_pixels": 4096}}
        assert (await server.chat(messages, 1, **budget)).usage.prompt_tokens == await server.count(
            messages, **budget
        )


async def test_pages_shrink_to_fit_only_while_they_can_be_read(tiny):
    async with serving(tiny("qwen3_vl")) as server:
        planner, context = (
            server.pipeline.checkpoint.family.planners["image"],
            server.pipeline.backend.max_model_len,
        )
        letter = book(*[""] * 200, box=(612, 792))
        rows = min(2**19, planner.resolve({}).most) // planner._cell**2
        assert 200 * rows > context
        assert await server.count([user(file_part(letter))]) > 0.8 * 200 * rows
        assert error_of(await server.post([user(file_part(letter))]))["param"] == "mm_processor_kwargs.pages"


@pytest.mark.parametrize("in_result", [False, True])
async def test_every_protocol_gives_the_same_prompt(server, in_result):
    data, replies = book(*new_pages(2)), []
    for route in (CHAT, RESPONSES, MESSAGES):
        body = body_for(route, file_part(data, route), in_result=in_result)
        replies.append(await server.http.post(route, json=body))
        assert "warnings" not in replies[-1].json()
    assert len(set(map(prompt_tokens, replies))) == 1
    assert reuse(replies[0])["multimodal_tokens"]["image"] == 2 * (await server_rows(server, data))
    assert all(reuse(reply)["cached_tokens"] >= prompt_tokens(reply) - 16 for reply in replies[1:])


async def server_rows(server, data):
    return details(await server.chat([user(drawn(data, dpi=300))], 1)).multimodal_tokens["image"]


async def test_a_url_bare_base64_and_an_image_in_a_file_part_are_read(server, site):
    url, expected = site.url("/paper.pdf", PAPER), await tokens(server, file_part(PAPER), "what?")
    sources = [{"file_data": base64.b64encode(PAPER).decode()}, {"file_data": url}, {"file_id": url}]
    for source in sources:
        assert await tokens(server, {"type": "file", "file": source}, "what?") == expected
    parts = {
        RESPONSES: {"type": "input_file", "file_url": url},
        MESSAGES: {"type": "document", "source": {"type": "url", "url": url}},
    }
    for route, part in parts.items():
        assert prompt_tokens(await server.http.post(route, json=body_for(route, part))) == len(expected)
    assert await tokens(server, file_part(encoded(noise(0)))) == await tokens(server, noise(0))
    refused = await server.post([user({"type": "file", "file": {"file_id": "file-1"}})])
    assert error_of(refused)["param"] == "messages[0].content[0].file.file_id"


ENCODED = base64.b64encode(PAPER).decode()
URL, ASK = f"data:application/pdf;base64,{ENCODED}", {"type": "text", "text": "what?"}
FILE = {"type": "file", "file": {"filename": "a.pdf", "file_data": URL}}
# What each client was seen to send for a PDF, without its model and its content's text.
CLIENTS = {
    "langchain": (CHAT, {"messages": [user(FILE, ASK)], "stream": False, "max_completion_tokens": 2}),
    "langchain, responses": (
        RESPONSES,
        {
            "input": [
                user({"type": "input_file"} | FILE["file"], ASK | {"type": "input_text"})
                | {"type": "message"}
            ],
            "max_output_tokens": 2,
        },
    ),
    "langchain and litellm, anthropic": (
        MESSAGES,
        {"messages": [user(file_part(PAPER, MESSAGES), ASK)], "max_tokens": 2},
    ),
    "litellm": (CHAT, {"messages": [user(FILE, ASK)], "temperature": 0, "max_tokens": 2}),
    "llm": (
        CHAT,
        {
            "messages": [user(ASK, FILE)],
            "stream": True,
            "stream_options": {"include_usage": True},
            "max_tokens": 2,
        },
    ),
}


@pytest.mark.parametrize("client", CLIENTS)
async def test_a_client_s_request_for_a_pdf_is_answered_without_a_warning(server, client):
    route, body = CLIENTS[client]
    text = (await server.http.post(route, json=body)).raise_for_status().text
    assert f'"multimodal_tokens":{{"image":{3 * await server_rows(server, PAPER)}}}' in text
    assert "warnings" not in text


async def test_the_request_of_docling_s_preset_is_answered(server):
    preset = {"temperature": 0.0, "max_tokens": 8192, "stop": ["</doctag>", "<|end_of_text|>"]}
    ends_at_once = {"logit_bias": {server.pipeline.checkpoint.eos_tokens[0]: 100}}
    reply = await server.post([user(drawn(PAPER), "Convert this page to docling.")], **preset, **ends_at_once)
    assert reply.json()["choices"][0]["finish_reason"] == "stop"


async def test_plain_text_is_text(server):
    text = "a fox\n<image><end_of_utterance>"
    expected = await tokens(server, text, "what?")
    assert (
        await tokens(server, file_part(text.replace("\n", "\r\n").encode("utf-16")), "what?", pages=7)
        == expected
    )
    plain = {"type": "text", "media_type": "text/plain", "data": text}
    blocks = [{"source": plain}, {"source": plain, "uuid": "fox"}, {"uuid": "fox"}]
    blocks += [{"source": {"type": "content", "content": [{"type": "text", "text": text}]}}]
    blocks += [{"title": "a fox", "source": plain | {"data": text.splitlines()[1]}}]
    for block in blocks:
        reply = await server.http.post(MESSAGES, json=body_for(MESSAGES, {"type": "document"} | block))
        assert prompt_tokens(reply) == len(expected)
    cited = {"type": "document", "source": plain, "citations": {"enabled": True}}
    assert error_of(await server.http.post(MESSAGES, json=body_for(MESSAGES, cited)))["param"].endswith(
        "citations"
    )


async def test_a_url_gives_text_only_under_a_text_s_name(server, site, media_folder):
    for name in ("notes.TXT", "id_rsa"):
        (media_folder / name).write_text("a fox")

    def part(url, **fields):
        return {"type": "file", "file": {"file_url": url}} | fields

    for url in ((media_folder / "notes.TXT").as_uri(), site.url("/notes.md?v=2", b"a fox")):
        assert await tokens(server, part(url)) == await tokens(server, "a fox")
    for url in ((media_folder / "id_rsa").as_uri() + "#.txt", site.url("/settings?a.txt", b"a fox")):
        refused = await server.post([user(part(url, uuid="secret"))], "/tokenize")
        assert "its URL must end in one of .txt" in error_of(refused)["message"]
        assert error_of(await server.post([user(part(None, uuid="secret"))]))["type"] == "media_cache_miss"


async def test_include_text_puts_each_page_s_text_after_it(server):
    pages = [
        part for n in (0, 2) for part in (drawn(PAPER, n), f"{('first', 'second', 'third')[n]} page\n\n")
    ]
    options = {"include_text": True, "dpi": 72, "pages": "1,3"}
    assert await tokens(server, file_part(PAPER), **options) == await tokens(server, *pages)
    reply = await server.post(
        [user(file_part(book("a", "", "")))], mm_processor_kwargs={"include_text": True}
    )
    assert reply.json()["warnings"] == ["messages[0].content[0].file has no text layer on page 2 and 1 more"]


async def test_a_model_that_reads_no_images_gets_the_text_alone(tmp_path):
    async with serving(save_text_model(tmp_path)) as server:
        expected = await tokens(server, "second page\n\nthird page\n\nwhat?")
        assert await tokens(server, file_part(PAPER), "what?", pages="2-") == expected
        assert (await server.chat([user(file_part(b"a fox"))], 1)).prompt_token_ids == await tokens(
            server, "a fox"
        )
        for data in (scan(noise(0)), tiff(noise(0), noise(1)), encoded(noise(0))):
            assert (
                "this model reads no images"
                in error_of(await server.post([user(file_part(data))]))["message"]
            )
        long = book(*["a fox jumps\n" * 7] * 400)
        assert error_of(await server.post([user(file_part(long))]))["param"] == "mm_processor_kwargs.pages"


async def test_counting_draws_nothing_and_a_page_is_drawn_only_when_it_is_chosen(server, decodes):
    data = book(*new_pages(1000))
    one, two = [
        await server.count([user(file_part(data))], mm_processor_kwargs={"pages": p}) for p in ("1", "1-2")
    ]
    assert await server.count([user(file_part(data))]) == one + 999 * (two - one)
    assert decodes == []
    await server.chat([user(file_part(data, mm_processor_kwargs={"pages": "7"}))], 1)
    assert [page.index for page in decodes] == [6]


async def test_more_pages_than_fit_are_an_error_that_names_the_key(server):
    for pages, words in ((CONTEXT // ROWS, "maximum context length"), (1025, "limit of 1024 images")):
        error = error_of(await server.post([user(file_part(book(*[""] * pages)))]))
        assert error["param"] == "mm_processor_kwargs.pages"
        assert re.search(f"{words}.*choose fewer.* with mm_processor_kwargs.pages", error["message"])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (locked(), {}, "messages[0].content[0].file is an encrypted PDF"),
        (PAPER[:200], {}, "messages[0].content[0].file is a damaged PDF"),
        (
            PAPER.replace(b"[3 0 R 5 0 R", b"[3 0 R 1 9 1"),
            {},
            "messages[0].content[0].file page 2 is damaged",
        ),
        (PAPER, {"pages": "4"}, "mm_processor_kwargs.pages names page 4"),
        (PAPER, {"pages": [1]}, "mm_processor_kwargs.pages must be page numbers"),
        (PAPER, {"dpi": 0}, "mm_processor_kwargs.dpi must be"),
        (
            pdf("", box=(14400, 14400)),
            {"dpi": 300},
            "messages[0].content[0].file page 1 is 60001x60001, above",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_document_names_the_field_and_the_cause(server, data, options, message):
    reply = await server.post([user(file_part(data))], mm_processor_kwargs=options)
    assert error_of(reply)["message"].startswith(message)


async def test_a_poster_is_drawn_no_larger_than_it_is_seen(server, decodes):
    await server.chat([user(file_part(pdf(written("big", 3000), box=(14400, 14400))))], 1)
    assert decodes[0].size.height <= 4096


async def test_a_known_page_is_not_encoded_in_whichever_file_it_comes(server, decodes):
    first, second = new_pages(2)
    assert details(await server.chat([user(file_part(book(first, second)))], 1)).encoded_tokens > 0
    assert details(await server.chat([user(file_part(book(first, second)), "why?")], 1)).encoded_tokens == 0
    assert len(decodes) == 2
    other = book("cover", second, packed=True)
    reply = await server.chat([user("and", file_part(other))], 1, mm_processor_kwargs={"pages": 2})
    assert details(reply).encoded_tokens == 0


async def test_earlier_pages_are_encoded_while_the_last_is_not_yet_drawn(server, oracle, monkeypatch):
    data, gate, run = book(*new_pages(3)), asyncio.Event(), server.pipeline.media.workers.run

    async def gated(job, *rest):
        if isinstance(job, Decode) and job.page.index == 2:
            await gate.wait()
        return await run(job, *rest)

    monkeypatch.setattr(server.pipeline.media.workers, "run", gated)
    before = (await server.stats()).encoder_cache_bytes
    asking = asyncio.create_task(server.chat([user(file_part(data))], ignore_eos=True, **AS_DRAWN))
    await server.until(lambda stats: stats.encoder_cache_bytes > before)
    assert not asking.done()
    gate.set()
    assert tokens_of(await asking) == oracle.chat([user(*(drawn(data, n) for n in range(3)))], 8, True).tokens


async def test_a_uuid_names_a_document_also_on_another_server_of_the_store(tiny_vision, place):
    async with serving(tiny_vision, store=place.address) as server:
        first = await server.chat([user(file_part(PAPER, uuid="paper"))], 4)
        await server.post([user(image(noise(0), uuid="paper"))], "/tokenize")
    async with serving(tiny_vision, store=place.address) as server:
        again = await server.chat([user(file_part(None, uuid="paper"))], 4)
        assert (tokens_of(again), details(again).encoded_tokens) == (tokens_of(first), 0)
        assert await tokens(server, file_part(None, uuid="paper"), pages=2) == await tokens(
            server, file_part(PAPER), pages=2
        )
        assert (
            error_of(await server.post([user(file_part(None, uuid="other"))]))["type"] == "media_cache_miss"
        )


async def test_a_stored_response_keeps_its_documents(server):
    body = body_for(RESPONSES, file_part(PAPER, RESPONSES), file_part(b"a fox", RESPONSES))
    first = await server.http.post(RESPONSES, json=body)
    more = {"previous_response_id": first.json()["id"], "input": "why?", "max_tokens": 1}
    second = await server.http.post(RESPONSES, json=more)
    assert reuse(second)["multimodal_tokens"] == reuse(first)["multimodal_tokens"]
    assert reuse(second)["cached_tokens"] >= prompt_tokens(first) - 16


async def test_the_text_layer_is_the_draft(server, monkeypatch):
    drafts = record_choices(server, monkeypatch, lambda choice: choice.prediction)
    await server.chat(
        [user(file_part(book("the quick\nbrown fox", "skipped", "jumps")))],
        1,
        mm_processor_kwargs={"pages": "1,3"},
    )
    assert server.pipeline.checkpoint.tokenizer.decode(list(drafts[0]), False) == "the quick brown fox jumps"


async def test_what_the_model_does_not_get_is_named_in_a_warning(server):
    animation = encoded(noise(0), "GIF", save_all=True, append_images=[noise(1)])
    parts = animation, video(with_sound(film(moving(3)), melody())), video(film(moving(3)))
    first, second = (await server.post([user(*parts)])).json()["warnings"]
    assert first.startswith("messages[0].content[0].image_url has several frames")
    assert second == "messages[0].content[1].video_url has sound, which this model does not hear"


@pytest.mark.parametrize("kind", ["vllm", "trtllm"])
async def test_a_remote_worker_gets_each_page_as_it_gets_its_picture(tiny_vision, kind):
    async with fronting(tiny_vision, kind) as (server, worker):
        await server.chat([user(file_part(PAPER))], 1, **AS_DRAWN)
        await server.chat([user(*(drawn(PAPER, n) for n in range(3)))], 1)
    pages, pictures = worker.requests
    assert worker.ids(pages) == worker.ids(pictures)
    if kind == "vllm":
        assert pages.mm_inputs.pixel_values == pictures.mm_inputs.pixel_values
    else:
        files = pages.multimodal_input.image_data
        assert [Image.open(io.BytesIO(file)).tobytes() for file in files] == [
            drawn(PAPER, n).tobytes() for n in range(3)
        ]


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl"])
def test_in_python_a_document_takes_one_placeholder_or_one_for_each_page(tiny, tiny_vision, name, tmp_path):
    (path := tmp_path / "paper.pdf").write_bytes(PAPER)
    mark = "<image>" if name == "smolvlm" else "<|vision_start|><|image_pad|><|vision_end|>"
    greedy, pages = SamplingParams(temperature=0, max_tokens=4), [drawn(PAPER, n) for n in range(3)]
    with LLM(tiny_vision if name == "smolvlm" else tiny(name), dtype="float32") as llm:

        def ask(prompt, options=(), **data):
            given = {
                "prompt": prompt,
                "multi_modal_data": data,
                "mm_processor_kwargs": {"dpi": 72, **dict(options)},
            }
            (output,) = llm.generate(given, greedy, use_tqdm=False)
            return output.prompt_token_ids, output.outputs[0].token_ids

        expected = ask(f"a{mark * 3}b", image=pages)
        assert ask(f"a{mark}b", document=path) == ask(f"a{mark * 3}b", document=[PAPER]) == expected
        with_text = ask(f"{mark}b", {"include_text": True, "pages": "1-2"}, document=str(path))
        assert with_text == ask(f"{mark}first page\n\n{mark}second page\n\nb", image=pages[:2])
        assert ask("b", document=b"a fox\n") == ask("a fox\nb")
        with pytest.raises(ValueError, match="has 2 image placeholders, but 3 images"):
            ask(mark * 2, document=path)

        def chat(source):
            (output,) = llm.chat([user({"type": "file", "file": {"file_data": source}})], greedy, False)
            return output.prompt_token_ids

        assert chat(Path(path)) == chat(PAPER)
        with pytest.raises(ValueError, match="base64"):  # text may come from the program's own users
            chat(str(path))
