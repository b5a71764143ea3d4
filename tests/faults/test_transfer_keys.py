"""Nothing but a dict reaches the engine's request under a transfer key, by any way in."""

import json

import openai
import pytest
from msgspec.structs import replace

from foveal import LLM, SamplingParams
from foveal.backends.local.process import EngineProcess
from foveal_engine.scheduler.request import Request
from foveal_shared.messages import Submit
from foveal_shared.sampling import TRANSFER_KEYS
from foveal_shared.wire import pack_command, unpack_command
from tests.support.mutations import NOT_DICTS
from tests.support.protocols import COMPLETIONS, IMAGE_ROUTES, TRANSCRIPTIONS, TRANSLATIONS, ask
from tests.support.simulation import submission
from tests.support.sounds import melody, recording

each_key = pytest.mark.parametrize("key", TRANSFER_KEYS)
each_route = pytest.mark.parametrize("route", [*IMAGE_ROUTES, COMPLETIONS, TRANSCRIPTIONS, TRANSLATIONS])
PYTHON_VALUES = [*NOT_DICTS, b"bytes", ("a", 1), {1}, object(), dict]


def steps(route):
    """A melody's text is doubtful, so Whisper is also asked whether it holds speech."""
    return 2 if route in (TRANSCRIPTIONS, TRANSLATIONS) else 1


@pytest.fixture
def arrived(monkeypatch):
    """The engine's requests, as it would build them from what is sent."""
    requests, send = [], EngineProcess.send

    def record(engine, request_id, command):
        if isinstance(command, Submit):
            requests.append(Request(request_id, unpack_command(pack_command("", command)[1:]), 0))
        send(engine, request_id, command)

    monkeypatch.setattr(EngineProcess, "send", record)
    return requests


@pytest.fixture
def post(server, whisper):
    async def send(route, **fields):
        if route not in (TRANSCRIPTIONS, TRANSLATIONS):
            return await ask(server, route, **fields)
        form = {name: json.dumps(value) for name, value in fields.items()} | {
            "language": "en",
            "max_tokens": 1,
        }
        return await whisper.http.post(route, files={"file": recording(melody())}, data=form)

    return send


@each_route
@each_key
async def test_a_reserved_key_among_the_extra_arguments_is_refused_whatever_its_value(post, route, key):
    for value in [*NOT_DICTS, {}, {"do_remote_decode": True}]:
        reply = await post(route, vllm_xargs={key: value}, **{key: {}})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, f"vllm_xargs.{key}")


@each_route
@each_key
async def test_a_typed_field_must_be_an_object_or_null(post, arrived, route, key):
    for value in NOT_DICTS:
        reply = await post(route, **{key: value})
        assert value is None or (reply.status_code, reply.json()["error"]["param"]) == (400, key)
    assert [getattr(request, key) for request in arrived] == [None] * steps(route)


@each_route
async def test_typed_fields_are_laid_over_the_other_extra_arguments(post, arrived, route):
    typed = {"kv_transfer_params": {"do_remote_decode": True}, "ec_transfer_params": {}}
    reply = await post(route, vllm_xargs={"kv_cache_report_mode": "full"}, **typed)
    assert reply.status_code == 200
    assert len(arrived) == steps(route)
    for request in arrived:
        assert request.sampling.extra_args == {"kv_cache_report_mode": "full"} | typed
        assert (request.kv_transfer_params, request.ec_transfer_params) == tuple(typed.values())


@pytest.mark.parametrize("route", ["transcriptions", "translations"])
@each_key
async def test_the_forms_of_openai_s_client_carry_objects_to_every_step(whisper, arrived, route, key):
    create, file = getattr(whisper.openai.audio, route).create, recording(melody())
    typed = {"do_remote_decode": True, "blocks": [1, 2], "peer": {"name": "a"}}
    await create(model="model", file=file, extra_body={key: typed, "max_tokens": 1})
    assert [getattr(request, key) for request in arrived] == [typed] * 3  # language, text, any speech at all
    for value in (1, "a", typed):
        with pytest.raises(openai.BadRequestError, match=f"vllm_xargs.{key} is reserved"):
            await create(model="model", file=file, extra_body={"vllm_xargs": {key: value}})


@pytest.mark.parametrize("field", ["vllm_xargs", *TRANSFER_KEYS])
async def test_a_value_that_the_wire_cannot_carry_is_refused(post, field):
    reply = await post("/v1/completions", **{field: {"a": [2**64]}})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)


@each_key
def test_sampling_params_take_only_a_dict(key):
    for value in PYTHON_VALUES:
        with pytest.raises(ValueError, match=f"extra_args.{key} must be"):
            SamplingParams(extra_args={key: value})


def test_a_value_that_was_changed_after_construction_is_refused_on_use(tiny_vision, arrived):
    with LLM(tiny_vision) as llm:
        pids = llm._pipeline.backend.pids
        for key in TRANSFER_KEYS:
            params = SamplingParams(extra_args={key: {"a": 1}})
            llm.generate("a", params)
            assert getattr(arrived.pop(), key) == {"a": 1}
            for params.extra_args[key] in PYTHON_VALUES:
                with pytest.raises(ValueError, match=key):
                    llm.generate("a", params)
        assert (arrived, llm._pipeline.backend.pids) == ([], pids)


@each_key
def test_the_engine_s_request_stores_none_and_never_raises(key):
    submit = submission([1])
    for value in PYTHON_VALUES:
        for extra_args in ({key: value}, value):
            changed = replace(submit, sampling=replace(submit.sampling, extra_args=extra_args))
            assert getattr(Request("id", changed, 0), key) is None
