"""What each kind of worker is sent, against transformers' own processors."""

import copy
import io
import json
import shutil
from itertools import groupby

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image
from smg_grpc_proto.generated import common_pb2

from foveal.backends.remote.dialect import Dialect
from foveal.backends.remote.tensors import serialise
from foveal.media.workers.jobs import Decode
from foveal.media.workers.pool import MediaWorkers
from foveal.models.families.tensors import PatchPacker, TilePacker
from foveal.pipeline import pipeline
from tests.support.clips import film, moving, video
from tests.support.families import KINDS
from tests.support.oracle import Oracle, listed, sampled
from tests.support.payloads import fields, fronting, ranges, tensor, tensors
from tests.support.pictures import encoded, image, noise, user
from tests.support.sounds import melody, recording, sound

FIRST, SECOND = noise(1, 150, 70), noise(2, 90, 200)
TWO = [user("Look. ", FIRST, " and ", SECOND, "Compare.")]
FRAMES = [noise(seed, 96, 64) for seed in range(10, 13)]
GRIDS = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "glm4v", "glm_ocr"]
# vLLM's name for the count of an image's tiles, from each model's field configuration.
TILES = {"smolvlm": "num_patches", "gemma3": "num_patches", "internvl": "image_num_patches", "llava": None}


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, value in ours.items():
        assert (value.dtype, value.shape) == (theirs[key].dtype, theirs[key].shape), key
        assert value.numpy().tobytes() == theirs[key].contiguous().numpy().tobytes(), key


def media_of(inputs):
    of_text = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
    media = {key: torch.as_tensor(value) for key, value in inputs.items() if key not in of_text}
    return {key: value.long() if value.dtype == torch.int32 else value for key, value in media.items()}


def runs_of(token, ids):
    runs, place = [], 0
    for found, run in groupby(ids):
        length = len(list(run))
        runs += [(place, length)] * (found == token)
        place += length
    return runs


def inputs_of(oracle, name, messages, **options):
    # Gemma 4's mean is 0 and its deviation 1. Told to apply them, it divides by 255 as the others do.
    dividing = {"do_normalize": True} if name == "gemma4" else {}
    return oracle.inputs(messages, images_kwargs=copy.deepcopy(KINDS[name].small) | dividing, **options)


async def sent(server, worker, messages, **fields):
    reply = await server.chat(messages, 1, **fields)
    request = worker.requests[-1]
    assert reply.usage.completion_tokens == 1
    return request


@pytest.fixture
def jobs(monkeypatch):
    """Those that the media workers are given."""
    given, run = [], MediaWorkers.run
    monkeypatch.setattr(
        MediaWorkers, "run", lambda self, job, *rest: given.append(job) or run(self, job, *rest)
    )
    return given


@pytest.mark.parametrize("name", [*TILES, *GRIDS, "paddleocr_vl"])
async def test_vllm_gets_the_processors_values_in_its_own_shapes(tiny, name):
    oracle = Oracle(tiny(name))
    inputs = inputs_of(oracle, name, TWO)
    ids, expected = inputs["input_ids"][0].tolist(), media_of(inputs)
    row = oracle.model.config.image_token_id
    async with fronting(tiny(name), "vllm", mm_processor_kwargs=KINDS[name].small) as (server, worker):
        request = await sent(server, worker, TWO)
    media = request.mm_inputs
    assert (worker.ids(request), media.im_token_id, media.modality) == (ids, row, common_pb2.IMAGE)
    assert fields(request) == {"request_id", "tokenized", "sampling_params", "stream", "mm_inputs"}

    rows = [ids[start : start + length].count(row) for start, length in ranges(media)]
    alone = [inputs_of(oracle, name, [user(picture)]) for picture in (FIRST, SECOND)]
    assert rows == [int((inputs["input_ids"] == row).sum()) for inputs in alone]
    if name == "paddleocr_vl":
        patches = expected["pixel_values"].split(expected["image_grid_thw"].prod(1).tolist())
        expected["pixel_values"] = torch.nn.utils.rnn.pad_sequence(patches, batch_first=True)
        batched, flat = set(expected), {}
    elif name not in TILES:
        expected["patches_per_image"] = expected["image_grid_thw"].prod(1)
        batched, flat = {"image_grid_thw", "patches_per_image"}, {"pixel_values": "patches_per_image"}
        assert ranges(media) == runs_of(row, ids)
    elif counts := TILES[name]:
        expected = {key: value[0] if name == "smolvlm" else value for key, value in expected.items()}
        batched, flat = {counts}, dict.fromkeys(expected, counts)
        expected[counts] = torch.tensor([inputs["pixel_values"].shape[-4] for inputs in alone])
        expected |= {"image_token_id": torch.tensor([row])} if name == "internvl" else {}
    else:
        batched, flat = {"pixel_values"}, {}
    assert_same(tensors(media), expected)
    assert (set(media.batched_keys), dict(media.flat_keys)) == (batched, flat)


async def test_vllm_gets_gemma_4s_pictures_and_clips_as_padded_patches(tiny):
    oracle, small = Oracle(tiny("gemma4")), KINDS["gemma4"].small
    messages = [user(FIRST, video(FRAMES), SECOND, "?")]
    inputs = inputs_of(oracle, "gemma4", messages, **listed(FRAMES))
    async with fronting(tiny("gemma4"), "vllm", mm_processor_kwargs={"images_kwargs": small}) as (
        server,
        worker,
    ):
        request = await sent(server, worker, messages)
    pictures, (clips,) = request.mm_inputs, request.extra_mm_inputs
    assert worker.ids(request) == inputs["input_ids"][0].tolist()
    expected = {"pixel_values": inputs["pixel_values"], "pixel_position_ids": inputs["image_position_ids"]}
    assert_same(tensors(pictures), expected)
    assert (set(pictures.batched_keys), dict(pictures.flat_keys)) == (set(expected), {})
    frames = {
        "pixel_values": inputs["pixel_values_videos"].flatten(0, -3),
        "pixel_position_ids_videos": inputs["video_position_ids"].flatten(0, -3),
    }
    assert_same(tensors(clips), frames | {"video_frame_counts": torch.tensor([len(FRAMES)])})
    assert dict(clips.flat_keys) == dict.fromkeys(frames, "video_frame_counts")


async def test_vllm_gets_lfm2s_tiles_with_their_shapes_on_the_cpu(tiny):
    oracle, pictures = Oracle(tiny("lfm2_vl")), (noise(3, 1200, 800), SECOND)
    inputs = oracle.inputs([user(*pictures)])
    counts = [len(oracle.inputs([user(picture)])["pixel_values"]) for picture in pictures]
    async with fronting(tiny("lfm2_vl"), "vllm") as (server, worker):
        media = (await sent(server, worker, [user(*pictures)])).mm_inputs
    tiles = {key: inputs[key] for key in ("pixel_values", "spatial_shapes")}
    assert_same(tensors(media), tiles | {"num_patches": torch.tensor(counts)})
    assert (max(counts) > 1, dict(media.flat_keys)) == (True, dict.fromkeys(tiles, "num_patches"))
    assert set(media.keep_on_cpu_keys) == {"spatial_shapes", "num_patches"}


async def test_the_servers_options_mend_an_lfm2_whose_own_tile_counts_conflict(tiny, tmp_path):
    file = shutil.copytree(tiny("lfm2_vl"), tmp_path / "model") / "processor_config.json"
    settings = json.loads(file.read_text())
    settings["image_processor"] |= {"min_tiles": 2, "max_tiles": 1}
    file.write_text(json.dumps(settings))
    async with fronting(file.parent, "vllm", mm_processor_kwargs={"max_tiles": 4}) as (server, worker):
        assert len(ranges((await sent(server, worker, TWO)).mm_inputs)) == 2


async def test_a_whole_range_runs_from_an_images_first_marker_to_its_last(tiny_vision, oracle):
    async with fronting(tiny_vision, "vllm") as (server, worker):
        request = await sent(server, worker, TWO)
    ids = worker.ids(request)
    (first, length), (second, more) = ranges(request.mm_inputs)
    around = ids[:first], ids[first + length : second], ids[second + more :]
    assert [*map(oracle.tokenizer.decode, around)] == [
        "<|im_start|>User: Look. ",
        " and ",
        "Compare.<end_of_utterance>\nAssistant:",
    ]


@pytest.mark.parametrize("name", GRIDS)
async def test_vllm_gets_clips_as_a_batch_of_their_own(tiny, name):
    oracle, clip = Oracle(tiny(name)), film(moving(32, 96, 64))
    cases = [
        ([user(video(clip), "?")], sampled(clip, **KINDS[name].sampling)),
        ([user(video(FRAMES), "?")], listed(FRAMES)),
    ]
    async with fronting(tiny(name), "vllm") as (server, worker):
        for messages, theirs in cases:
            inputs = oracle.inputs(messages, **theirs)
            ids, expected = inputs["input_ids"][0].tolist(), media_of(inputs)
            expected["pixel_values"] = expected.pop("pixel_values_videos")
            expected["patches_per_video"] = expected["video_grid_thw"].prod(1)
            request = await sent(server, worker, messages)
            media = request.mm_inputs
            assert (worker.ids(request), media.modality) == (ids, common_pb2.VIDEO)
            assert_same(tensors(media), expected)
            ((start, length),) = ranges(media)
            assert ids[start : start + length].count(media.im_token_id) * 4 == len(expected["pixel_values"])
        both = await sent(server, worker, [user(FIRST, video(FRAMES), SECOND)])
    (clips,) = both.extra_mm_inputs
    assert_same(tensors(clips), expected)
    (first, second), (middle,) = ranges(both.mm_inputs), ranges(clips)
    assert first < middle < second


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_vl"])
async def test_a_hash_covers_the_picture_its_options_and_its_tenant(tiny, name):
    async with fronting(
        tiny(name), "vllm", mm_processor_kwargs=KINDS[name].small, share_worker_caches=True
    ) as (server, worker):

        async def hash_of(*parts, **fields):
            (digest,) = (await sent(server, worker, [user(*parts)], **fields)).mm_inputs.mm_hashes
            return digest

        usual = await hash_of(image(FIRST, uuid="one"))
        assert await hash_of("Other words. ", FIRST) == await hash_of(image(None, uuid="one")) == usual
        others = [
            await hash_of(image(SECOND, uuid="one")),
            await hash_of(FIRST, mm_processor_kwargs={"max_pixels": 4000}),
            await hash_of(FIRST, mm_processor_kwargs={"image_mean": 0.25}),
            await hash_of(FIRST, cache_salt="other"),
        ]
    assert len({usual, *others}) == 5


async def test_a_clips_hash_covers_its_timing(tiny):
    async with fronting(tiny("qwen2_5_vl"), "vllm") as (server, worker):
        for fps in (1, 4):
            await sent(server, worker, [user(video(FRAMES))], mm_processor_kwargs={"fps": fps})
    slow, fast = (request.mm_inputs for request in worker.requests)
    assert slow.pixel_values == fast.pixel_values
    assert tensors(slow)["second_per_grid_ts"] != tensors(fast)["second_per_grid_ts"]
    assert slow.mm_hashes != fast.mm_hashes


@pytest.mark.parametrize(("name", "kind"), [("smolvlm", "vllm"), ("qwen2_vl", "vllm"), ("gemma4", "sglang")])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
async def test_a_worker_gets_floats_rounded_as_it_would_round_them(tiny, name, kind, dtype):
    expected = inputs_of(Oracle(tiny(name)), name, TWO)["pixel_values"].to(getattr(torch, dtype))
    settings = {
        "workers": {"info": {"multimodal_encoder_dtype": dtype}},
        "mm_processor_kwargs": KINDS[name].small,
    }
    async with fronting(tiny(name), kind, **settings) as (server, worker):
        pixels = tensor((await sent(server, worker, TWO)).mm_inputs.pixel_values)
    assert pixels.dtype == expected.dtype
    assert torch.equal(pixels, expected.squeeze(0))


async def test_a_vllm_that_normalises_for_itself_gets_plain_levels(tiny):
    expected = Oracle(tiny("qwen2_vl")).inputs(TWO, do_normalize=False, do_rescale=False)["pixel_values"]
    info = {"mm_device_do_normalize": True, "multimodal_encoder_dtype": "bfloat16"}
    async with fronting(tiny("qwen2_vl"), "vllm", workers={"info": info}) as (server, worker):
        pixels = tensor((await sent(server, worker, TWO)).mm_inputs.pixel_values)
        refused = await server.post(TWO, mm_processor_kwargs={"max_pixels": 9000, "image_std": 0.3})
    assert pixels.dtype == torch.uint8
    assert torch.equal(pixels, expected.byte())
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "mm_processor_kwargs.image_std")


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_vl", "paddleocr_vl", "internvl", "gemma4", "lfm2_vl"])
async def test_sglang_gets_the_processors_output_and_the_ranges_of_the_rows(tiny, name):
    oracle = Oracle(tiny(name))
    inputs = inputs_of(oracle, name, TWO)
    ids, row = inputs["input_ids"][0].tolist(), oracle.model.config.image_token_id
    async with fronting(tiny(name), "sglang", mm_processor_kwargs=KINDS[name].small) as (server, worker):
        request = await sent(server, worker, TWO)
    media = request.mm_inputs
    assert (worker.ids(request), media.im_token_id, ranges(media)) == (ids, row, runs_of(row, ids))
    assert_same(tensors(media), media_of(inputs))
    assert fields(media) <= {"pixel_values", "model_specific_tensors", "im_token_id", "mm_placeholders"}


@pytest.mark.parametrize("patches", [None, ()])
async def test_sglang_gets_whole_ranges_where_there_are_no_others(tiny_vision, monkeypatch, patches):
    def without_patches(*arguments):
        prepared = lay_out(*arguments)
        return replace(
            prepared,
            item_ranges=[replace(item_range, patches=patches) for item_range in prepared.item_ranges],
        )

    lay_out = pipeline.lay_out
    async with fronting(tiny_vision, "vllm") as (server, worker):
        whole = ranges((await sent(server, worker, TWO)).mm_inputs)
    async with fronting(tiny_vision, "sglang") as (server, worker):
        assert len(ranges((await sent(server, worker, TWO)).mm_inputs)) > len(whole) == 2
        monkeypatch.setattr(pipeline, "lay_out", without_patches)
        assert ranges((await sent(server, worker, TWO)).mm_inputs) == whole


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize(
    "value", ["text", [1, 2], np.zeros(2, np.complex64), np.zeros(2, np.uint16)], ids=repr
)
async def test_a_value_that_cannot_be_serialised_is_named_and_nothing_is_sent(tiny, monkeypatch, kind, value):
    whole = PatchPacker.whole
    monkeypatch.setattr(PatchPacker, "whole", lambda *given: whole(*given) | {"odd_key": value})
    async with fronting(tiny("qwen2_vl"), kind) as (server, worker):
        reply = await server.post(TWO)
    assert (reply.status_code, worker.requests) == (500, [])
    assert reply.json()["error"]["message"].startswith("odd_key cannot be sent")


def test_a_tensor_is_little_endian_whatever_its_order_in_memory():
    wire = serialise("key", np.array([[1, 2], [3, 4]], ">u4").T)
    assert (wire.shape, wire.dtype) == ((2, 2), "uint32")
    assert bytes(wire.data) == b"".join(number.to_bytes(4, "little") for number in (1, 3, 2, 4))


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_vl", "gemma3", "mistral3"])
async def test_tensorrt_gets_the_files_and_no_pixel_is_made(tiny, name, jobs, monkeypatch):
    files = [encoded(noise(3, 400, 300), "JPEG"), encoded(SECOND)]
    messages, oracle = [user("Look. ", files[0], " and ", files[1], "Compare.")], Oracle(tiny(name))
    parts = [part | {"type": part["type"].removesuffix("_url")} for part in messages[0]["content"]]
    text = oracle.processor.apply_chat_template([user(*parts)], add_generation_prompt=True)
    ids = oracle.tokenizer.encode(text, add_special_tokens=not text.startswith(oracle.tokenizer.bos_token))
    for packer in (TilePacker, PatchPacker):
        monkeypatch.setattr(packer, "__getattribute__", lambda *given: jobs.append(given))
    async with fronting(tiny(name), "trtllm") as (server, worker):
        reply = await server.chat(messages, 1)
    (request,) = worker.requests
    assert [type(job).__name__ for job in jobs if type(job).__name__ != "Measure"] == [
        *["Probe"] * 2,
        *["CheckPlain"] * 2,
    ]
    assert (worker.ids(request), list(request.multimodal_input.image_data)) == (ids, files)
    assert request.ByteSize() - sum(map(len, files)) - request.tokenized.ByteSize() < 1024
    assert reply.usage.prompt_tokens == oracle.inputs(messages)["input_ids"].shape[1]


async def test_tensorrt_gets_what_a_viewer_shows_of_a_sideways_transparent_or_deep_picture(tiny_vision):
    (exif := Image.Exif())[0x0112] = 6
    clear, grey = FIRST.convert("RGBA"), FIRST.convert("L")
    clear.putalpha(0)
    cases = [
        (encoded(FIRST, exif=exif), FIRST.transpose(Image.Transpose.ROTATE_270)),
        (encoded(clear), Image.new("RGB", FIRST.size, "white")),
        (encoded(Image.fromarray(np.asarray(grey, np.uint16) * 257)), grey.convert("RGB")),
    ]
    async with fronting(tiny_vision, "trtllm") as (server, worker):
        for given, shown in cases:
            (file,) = (await sent(server, worker, [user(given)])).multimodal_input.image_data
            assert Image.open(io.BytesIO(file)).convert("RGB").tobytes() == shown.tobytes()


async def test_tensorrt_gets_any_other_format_as_a_png_that_is_made_once(tiny_vision, jobs):
    async with fronting(tiny_vision, "trtllm") as (server, worker):
        for question in ("One?", "Two?"):
            request = await sent(server, worker, [user(encoded(FIRST, "WEBP", lossless=True), question)])
            (file,) = request.multimodal_input.image_data
            with Image.open(io.BytesIO(file), formats=["PNG"]) as picture:
                assert picture.tobytes() == FIRST.tobytes()
    assert sum(isinstance(job, Decode) for job in jobs) == 1


@pytest.mark.parametrize(("cache_mb", "cuts"), [(None, 3), (0, 5)])
async def test_a_picture_or_a_frame_is_decoded_once_while_it_is_kept(tiny, jobs, cache_mb, cuts):
    async with fronting(tiny("qwen2_vl"), "vllm", encoder_cache_mb=cache_mb) as (server, worker):
        await sent(server, worker, [user(video(FRAMES[:2]))])
        await sent(server, worker, [user(video(FRAMES))])
    assert sum(isinstance(job, Decode) for job in jobs) == cuts


PART = "messages[0].content[0]"


@pytest.mark.parametrize(
    ("name", "kind", "part", "param"),
    [
        ("smolvlm", "vllm", video(FRAMES), f"{PART}.video_url"),
        ("qwen2_vl", "sglang", video(FRAMES), f"{PART}.video_url"),
        ("qwen2_vl", "trtllm", video(FRAMES), f"{PART}.video_url"),
        ("mistral3", "vllm", image(FIRST), f"{PART}.image_url"),
        ("mistral3", "sglang", image(FIRST), f"{PART}.image_url"),
        ("gemma3", "sglang", image(FIRST), f"{PART}.image_url"),
        ("llava", "sglang", image(FIRST), f"{PART}.image_url"),
        ("qwen2_audio", "vllm", sound(recording(melody())), f"{PART}.audio_url"),
        ("qwen2_vl", "vllm", image(encoded(FIRST)[:-2000]), f"{PART}.image_url"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_an_item_that_cannot_go_is_named(tiny, name, kind, part, param):
    async with fronting(tiny(name), kind) as (server, worker):
        reply = await server.post([user(part)], stream=True)
        assert (reply.status_code, reply.json()["error"]["param"], worker.requests) == (400, param, [])
        await sent(server, worker, [user("Text goes.")])


async def test_a_payload_above_a_servers_limit_is_refused_before_it_is_made(tiny, jobs):
    large = {"size": {"longest_edge": 4096}}
    async with fronting(tiny("smolvlm"), "sglang", mm_processor_kwargs=large) as (server, worker):
        reply = await server.post([user(noise(1, 64, 64), noise(2, 64, 64))])
    assert (reply.status_code, worker.requests) == (413, [])
    assert "SGLang, whose limit is 256 MiB" in reply.text
    assert not any(isinstance(job, Decode) for job in jobs)


@pytest.mark.parametrize(("dtype", "status"), [("float32", 413), ("bfloat16", 200)])
async def test_a_12_megapixel_photo_fits_sglang_at_16_bits_and_is_else_refused_at_once(
    tiny, jobs, dtype, status
):
    workers = {"info": {"multimodal_encoder_dtype": dtype}}
    photo, published = encoded(Image.new("RGB", (4032, 3024), "teal"), "JPEG"), {"max_pixels": 12845056}
    async with fronting(tiny("qwen2_5_vl"), "sglang", workers=workers) as (server, worker):
        reply = await server.post([user(photo)], max_tokens=1, mm_processor_kwargs=published)
    is_sent, is_decoded = bool(worker.requests), any(isinstance(job, Decode) for job in jobs)
    assert (reply.status_code, is_sent, is_decoded) == (status, status == 200, status == 200), reply.text


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_vl", "paddleocr_vl", "internvl", "gemma4", "lfm2_vl"])
async def test_a_payloads_size_is_known_before_it_is_made(tiny, name, monkeypatch):
    sizes = []
    monkeypatch.setattr(Dialect, "check_size", lambda self, attempt, size: sizes.append(size))
    async with fronting(tiny(name), "sglang", mm_processor_kwargs=KINDS[name].small) as (server, worker):
        await sent(server, worker, TWO)
    assert 0.9 * sizes[-1] < sizes[0] < sizes[-1] == worker.requests[0].ByteSize()


@pytest.mark.parametrize(
    ("name", "version", "status"),
    [
        *[(name, "1.0.1", 400) for name in ("qwen2_5_vl", "qwen3_5", "glm_ocr", "paddleocr_vl")],
        *[("qwen2_vl", version, 400) for version in ("0.5.23.post1", "")],
        ("qwen2_vl", "1.0.1+positions", 200),
        ("gemma4", "1.0.1", 200),
    ],
)
async def test_an_sglang_that_loses_a_pictures_positions_gets_only_text(tiny, name, version, status):
    async with fronting(tiny(name), "sglang", workers={"version": version}) as (server, worker):
        reply = await server.post([user(FIRST)], max_tokens=1)
        assert (reply.status_code, "M-RoPE" in reply.text) == (status, status == 400)
        await sent(server, worker, [user("Text goes.")])


async def test_a_picture_goes_to_the_sglang_worker_that_keeps_its_positions(tiny):
    async with fronting(tiny("qwen2_vl"), "sglang", "sglang") as (server, old, new):
        old.version = "1.0.1"
        await server.pipeline.backend._pool.workers[0].dialect.describe()
        for seed in range(4):
            await sent(server, new, [user(noise(seed))])
    assert (len(old.requests), len(new.requests)) == (0, 4)


async def test_a_file_above_tensorrts_limit_goes_to_a_worker_of_another_kind(tiny_vision):
    messages = [user(encoded(FIRST, "JPEG") + bytes(32 * 2**20))]
    async with fronting(tiny_vision, "trtllm") as (server, worker):
        reply = await server.post(messages)
        assert (reply.status_code, worker.requests) == (413, [])
        assert "TensorRT-LLM, whose limit is 32 MiB" in reply.text
    async with fronting(tiny_vision, "trtllm", "vllm") as (server, _, worker):
        await sent(server, worker, messages)


async def test_vllms_own_limits_are_kept(tiny):
    info = {"mm_item_limits": "image=1,video=0", "mm_encoder_budget": 20}
    async with fronting(tiny("qwen2_vl"), "vllm", workers={"info": info}) as (server, worker):
        await sent(server, worker, [user(FIRST)])
        assert "--limit-mm-per-prompt of 1" in (await server.post([user(FIRST, FIRST)])).text
        assert "21 tokens, above vLLM's encoder budget of 20" in (await server.post([user(SECOND)])).text
    assert len(worker.requests) == 1
