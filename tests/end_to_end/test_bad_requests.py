"""A caller's mistake gets a 4xx that names its field and cause, and the next request is served."""

import io
import itertools
import json

import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.server.openai.chat import ChatRequest
from foveal.server.openai.completions import CompletionRequest
from foveal.server.openai.messages import ChatFields
from tests.support.checkpoints import CONTEXT
from tests.support.clips import film, moving, video
from tests.support.documents import book, file_part, filled_form, scan, tiff
from tests.support.mutations import CASES, damaged, mutated
from tests.support.pictures import encoded, image, noise, part_of, png_that_declares, user

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [user("hello")], "max_tokens": 2}
OWN, OPTIONS = "messages[0].content[1]", "mm_processor_kwargs"
PART, CLIP = f"{OWN}.image_url", f"{OWN}.video_url"


def with_image(data):
    return {"messages": [user("look", data)]}


def with_part(**part):
    return {"messages": [{"role": "user", "content": ["look", part]}]}


def with_options(**options):
    return {OPTIONS: options}


MISTAKES = {
    "unknown model": ({"model": "gpt"}, "model", "'gpt' does not exist"),
    "no messages": ({"messages": None}, "messages", "is required"),
    "empty messages": ({"messages": []}, "messages", "is empty"),
    "message is a number": ({"messages": [3]}, "messages[0]", "must be a JSON object"),
    "unknown role": ({"messages": [{"role": "<image>"}]}, "messages[0].role", "must be one of"),
    "no content": ({"messages": [{"role": "user", "text": "hi"}]}, "messages[0].content", "is required"),
    "unknown part": (with_part(type="hologram"), "messages[0].content[1].type", "must be text, image_url,"),
    "no url": (with_part(type="image_url", image_url={}), f"{PART}.url", "is required"),
    "a path": (with_part(type="image_url", image_url={"url": "cat.png"}), PART, "must be a data URL"),
    "bad base64": (with_part(type="image_url", image_url="data:;base64,é!"), PART, "not valid base64"),
    "empty image": (with_image(b""), PART, "is empty"),
    "random bytes": (with_image(b"\x01\x02\x03" * 9), PART, "not an image"),
    "html": (with_image(b"\n<!DOCTYPE html><html>"), PART, "an HTML page"),
    "pdf": (with_image(b"%PDF-1.7"), PART, "a damaged PDF"),
    "truncated png": (with_image(encoded(noise(0))[:900]), PART, "damaged image"),
    "truncated jpeg": (with_image(encoded(noise(0), "JPEG")[:900]), PART, "damaged image"),
    "huge image": (with_image(png_that_declares(60_000, 60_000)), PART, "above the limit"),
    "no image": (with_part(type="image_url"), PART, "is required, unless the part has a uuid"),
    "uuid is a number": (with_part(**image(noise(0), uuid=7)), f"{OWN}.uuid", "must be a string"),
    "url in the wrong field": (with_part(type="image_url", video_url="x"), f"{OWN}.video_url", "not belong"),
    "unknown detail": (with_part(**image(noise(0), detail="max")), f"{OWN}.detail", "must be auto, low"),
    "image from Python": (with_part(type="image_pil", image_pil=[1]), f"{OWN}.image_pil", "is of type list"),
    "another host": (with_part(**image("http://localhost:0/a")), PART, "not among --allowed-media-domains"),
    "pdf as a video": (with_part(**video(b"%PDF-1.7")), CLIP, "is a PDF"),
    "video as an image": (with_image(film(moving(2))), PART, "is a video"),
    "pdf as a frame": (with_part(**video([noise(0), book("a")])), CLIP, "frame 1 is a document"),
    "truncated frame": (
        with_part(**video([noise(0), encoded(noise(0))[:900]])),
        CLIP,
        "frame 1 is a damaged",
    ),
    "many frames": (with_part(**video([noise(0, 1, 1)] * 1025)), CLIP, "1025 frames, above the limit"),
    "many tiles": (with_image(encoded(noise(0))) | with_options(size={"longest_edge": 4096}), PART, "tiles"),
    "options are a list": ({OPTIONS: [1]}, OPTIONS, "must be an object"),
    "budget in words": (with_options(max_pixels="lots"), f"{OPTIONS}.max_pixels", "positive integer"),
    "budget is a flag": (with_options(max_pixels=True), f"{OPTIONS}.max_pixels", "positive integer"),
    "size is a number": (with_options(size=512), f"{OPTIONS}.size", "must be an object"),
    "edge of a million": (
        with_options(size={"longest_edge": 10**6}),
        f"{OPTIONS}.size.longest_edge",
        "1 to 4096",
    ),
    "too many items": (
        {"messages": [user(*[noise(0, 1, 1)] * 1025)]},
        "messages",
        "1025 images, above the limit",
    ),
    "edge too long": (
        with_options(images_kwargs={"size": {"longest_edge": 4097}}),
        f"{OPTIONS}.images_kwargs.size.longest_edge",
        "from 1 to 4096",
    ),
    "half a size": (
        with_part(**image(noise(0), mm_processor_kwargs={"size": {"height": 64}})),
        f"{OWN}.{OPTIONS}.size.height",
        "needs both height and width",
    ),
    "another tile": (
        with_options(max_image_size={"longest_edge": 64}),
        f"{OPTIONS}.max_image_size.longest_edge",
        "must be 32, the tile size",
    ),
    "no deviation": (with_options(image_std=[1, 0, 1]), f"{OPTIONS}.image_std", "one or three numbers"),
    "no rate": (with_options(fps=0), f"{OPTIONS}.fps", "from 0.001"),
    "sound options": (with_options(audio_kwargs={"sampling_rate": 8}), f"{OPTIONS}.audio_kwargs", "no sound"),
    "no frames": (
        {"media_io_kwargs": {"video": {"num_frames": 0}}},
        "media_io_kwargs.video.num_frames",
        "1 to",
    ),
    "long text": ({"messages": [user("z" * CONTEXT)]}, "messages", f"maximum context length is {CONTEXT}"),
    "very long text": ({"messages": [user("z" * 10**6)]}, "messages", "too long at 1000000 characters"),
    "many images": ({"messages": [user(*[noise(0)] * 30)]}, "messages", "too long"),
    "a negative length": ({"max_tokens": -1}, "max_tokens", "at least 0"),
    "wrong type": ({"temperature": "hot"}, "temperature", "Expected `float`, got `str`"),
    "wrong range": ({"top_p": 1.5}, "top_p", "from 0 to 1"),
    "no choices": ({"n": 0}, "n", "from 1 to"),
    "huge seed": ({"seed": 2**64}, "seed", "64-bit"),
    "min above max": ({"min_tokens": 3}, "min_tokens", "at most 2"),
    "many logprobs": ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "from 0 to 20"),
    "bias outside the vocabulary": ({"logit_bias": {"99999": 1}}, "logit_bias", "names token 99999"),
    "bias by word": ({"logit_bias": {"cat": 1}}, "logit_bias", "Expected `int`"),
    "stop is a number": ({"stop": [1]}, "stop[0]", "Expected `str`"),
    "tools": ({"tools": [{"type": "function"}]}, "tools[0].function", "is required"),
    "old schema": ({"guided_json": {}}, "guided_json", "not supported"),
    "template": ({"chat_template": "{{ 1 }}"}, "chat_template", "not supported"),
}


def assert_refusal(response, status, param, cause):
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (status, status, param)
    assert error["type"] == "invalid_request_error"
    assert cause in error["message"]
    assert (param or "") in error["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", MISTAKES)
async def test_a_mistake_in_a_chat_is_named(server, name, stream):
    change, param, cause = MISTAKES[name]
    response = await server.http.post(CHAT, json=HELLO | change | {"stream": stream})
    assert_refusal(response, 404 if param == "model" else 400, param, cause)
    assert (await server.http.post(CHAT, json=HELLO)).status_code == 200


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b'{"messages": [',
        b"\xff\xfe",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud80"}',
        b"[" * 10**5,
        b"[]",
    ],
    ids=lambda body: repr(body[:20]),
)
async def test_a_body_that_is_not_a_json_object_is_refused(server, route, body):
    assert_refusal(await server.http.post(route, content=body), 400, None, "JSON")
    assert (await server.http.post(CHAT, json=HELLO)).status_code == 200


@pytest.mark.parametrize(
    ("prompt", "param", "cause"),
    [
        ("", "prompt", "is empty"),
        (["a", []], "prompt[1]", "is empty"),
        ([1, "a"], "prompt[0]", "must be a string or a list of token ids"),
        ([5, -1], "prompt", "has token -1"),
        ("<image><image>", "prompt", "2 image placeholders, but 0 images"),
        ([50] * CONTEXT, "prompt", f"too long at {CONTEXT} tokens"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_mistake_in_a_raw_prompt_is_named(server, prompt, param, cause):
    assert_refusal(await server.http.post(COMPLETIONS, json={"prompt": prompt}), 400, param, cause)


async def test_a_wrong_route_or_method_gets_an_error_of_the_same_shape(server):
    assert_refusal(await server.http.get("/v2/nothing"), 404, None, "/v2/nothing")
    assert_refusal(await server.http.get(CHAT), 405, None, "GET")


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
scalars |= st.sampled_from([0, 1, 2, 0.5, 10**400, "text", "user", "image_url", "<image>"]) | st.text(
    max_size=4
)
keys = st.sampled_from(["role", "content", "type", "text", "name", "image_url", "url", "1", "include_usage"])
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=6
)
bodies = (ChatFields, ChatRequest, CompletionRequest)
fields = sorted({field for body in bodies for field in body.__struct_fields__} - {"max_completion_tokens"})


@settings(max_examples=CASES)
@given(
    route=st.sampled_from([CHAT, COMPLETIONS]),
    change=st.dictionaries(st.sampled_from(fields), values, max_size=2),
)
async def test_no_body_gets_a_server_error(server, route, change):
    body = HELLO | {"prompt": "hello"} | change | {"max_completion_tokens": 2}
    response = await server.http.post(route, content=json.dumps(body))
    assert response.status_code in (200, 400, 404)
    assert '"server_error"' not in response.text


@pytest.mark.parametrize("field", fields)
async def test_no_extreme_value_of_a_field_gets_a_server_error(server, field):
    numbers = [-1, 0, 5e-324, 1.7e308, 2**63, -(2**63) - 1, 10**400]
    extremes = [
        *numbers,
        *([n] for n in numbers),
        *({"5": n} for n in numbers),
        {str(2**64): 1},
        "",
        "\0",
        [""],
        True,
    ]
    for route, value in itertools.product([CHAT, COMPLETIONS], extremes):
        body = HELLO | {"prompt": "hello", field: value, "max_completion_tokens": 2}
        response = await server.http.post(route, content=json.dumps(body))
        assert response.status_code in (200, 400, 404), (route, value, response.text)


@settings(max_examples=CASES)
@given(data=st.data(), route=st.sampled_from([CHAT, "/tokenize"]))
async def test_no_option_or_field_of_a_part_gets_a_server_error(server, data, route):
    planners = server.pipeline.checkpoint.family.planners.values()
    known = {word for planner in planners for key in planner.keys for word in key.split(".")}
    names = st.sampled_from(sorted({*known, "images_kwargs", "videos_kwargs", "audio_kwargs", "video"}))
    leaves = scalars | st.sampled_from([1e-5, 0.001, 33, 1000, [0.5, 1, 2]])
    options = st.recursive(leaves, lambda inner: st.dictionaries(names, inner, max_size=2), max_leaves=4)
    options = st.dictionaries(names, options, max_size=3)
    part = data.draw(st.sampled_from([image(noise(0)), video([noise(0)] * 2), video(film(moving(3)))]))
    changed = st.sampled_from(["type", "uuid", "detail", "image_url", "video_url", "image_pil"])
    part = part | data.draw(
        st.dictionaries(changed, values, max_size=1) | st.fixed_dictionaries({OPTIONS: options})
    )
    body = (
        HELLO
        | with_part(**part)
        | {data.draw(st.sampled_from([OPTIONS, "media_io_kwargs"])): data.draw(options)}
    )
    response = await server.http.post(route, content=json.dumps(body))
    assert response.status_code in (200, 400), response.text


WHOLE_BODY = {
    "messages": [
        user("look", image(noise(0, 8, 8), uuid="a", detail="low"), video([noise(0, 8, 8)] * 2)),
        {
            "role": "assistant",
            "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": '{"a": [1]}'}}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "done"},
    ],
    "prompt": ["a", [3, 4]],
    OPTIONS: {"max_pixels": 1, "videos_kwargs": {"fps": 2}},
    "stream_options": {"include_usage": True},
    "logit_bias": {"5": 1},
    "stop": ["x"],
    "vllm_xargs": {"a": [1]},
    "kv_transfer_params": {"b": {"c": None}},
}


@settings(max_examples=CASES)
@given(data=st.data(), route=st.sampled_from([CHAT, COMPLETIONS, "/tokenize"]), stream=st.booleans())
async def test_no_damage_anywhere_in_a_body_gets_a_server_error(server, data, route, stream):
    body = WHOLE_BODY | {"stream": stream, "prompt": None if route == "/tokenize" else WHOLE_BODY["prompt"]}
    text = data.draw(
        mutated(body, values).map(lambda tree: json.dumps(tree).encode()) | damaged(json.dumps(body).encode())
    )
    response = await server.http.post(route, content=text.replace(b"{", b'{"max_tokens": 2, ', 1))
    assert response.status_code in (200, 400, 404), response.text
    assert '"server_error"' not in response.text


KINDS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "JPEG2000", "PPM", "ICO", "JXL")
FILMS = [("mp4", "libx264"), ("webm", "libvpx"), ("avi", "mpeg4"), ("mpegts", "libx264"), ("mov", "mjpeg")]


@pytest.fixture(scope="module")
def files():
    frames = [noise(seed) for seed in range(3)]
    moving_pictures = [
        encoded(frames[0], kind, save_all=True, append_images=frames[1:]) for kind in KINDS[:1] + KINDS[2:5]
    ]
    heic = io.BytesIO()
    pillow_heif.from_pillow(frames[0]).save(heic)
    pictures = [heic.getvalue(), *(encoded(frames[0], kind) for kind in KINDS)]
    return [(part_of, data) for data in pictures] + [
        (video, data) for data in moving_pictures + [film(moving(6), *kind) for kind in FILMS]
    ]


@settings(max_examples=CASES)
@given(data=st.data())
async def test_no_damage_to_a_file_gets_a_server_error(server, files, data):
    as_part, whole = files[data.draw(st.integers(0, len(files) - 1))]
    response = await server.post(
        [user(as_part(data.draw(damaged(whole))))], mm_processor_kwargs={"max_pixels": 1}
    )
    assert response.status_code in (200, 400), response.text


DOCUMENTS = [
    book("a fox", "a dog"),
    book("a fox", "a dog", packed=True, page="/Rotate 90 /CropBox [0 0 50 120]"),
    filled_form("Ada"),
    scan(noise(0, 16, 16), noise(1, 16, 16).convert("1")),
    tiff(noise(0, 4, 4), noise(1, 4, 4), big_tiff=True),
    tiff(noise(0, 4, 4), noise(1, 4, 4), compression="tiff_lzw"),
    tiff(noise(0).convert("1"), noise(1).convert("1"), compression="group4", dpi=(204, 98)),
    "a caf\xe9\r\n".encode("utf-16"),
]


@settings(max_examples=CASES)
@given(st.sampled_from(DOCUMENTS).flatmap(damaged), st.sampled_from([file_part, part_of]), st.booleans())
async def test_no_damage_to_a_document_gets_a_server_error_or_takes_a_worker_s_deadline(
    server, data, as_part, with_text
):
    options = {"size": {"longest_edge": 32}, "include_text": with_text}
    response = await server.post([user(as_part(data))], mm_processor_kwargs=options)
    assert response.status_code in (200, 400), response.text
    assert "could not be decoded" not in response.text
