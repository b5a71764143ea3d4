"""OpenAI's predicted outputs and `--speculative-config`, through the server, the SDK and the Python class."""

import shutil

import pytest

from foveal import LLM
from foveal.errors import RequestError, StartError
from foveal_shared.config import SpeculativeConfig
from tests.support.checkpoints import SMOLVLM2, save_text_model
from tests.support.pictures import noise, user
from tests.support.servers import refusal, serving, tokens_of

CHAT = [user(noise(1, 40, 30), "describe")]
# Each digit is one token, so the text of an answer gives its tokens back.
DIGITS = {"structured_outputs": {"regex": "([0-9]{4},){12}"}, "temperature": 1.5, "seed": 3, "max_tokens": 80}


def predicting(content):
    return {"prediction": {"type": "content", "content": content}}


def drafts_of(reply):
    counts = reply.usage.completion_tokens_details
    return counts.accepted_prediction_tokens, counts.rejected_prediction_tokens


async def test_a_prediction_changes_no_token_under_a_grammar_and_the_usage_counts_its_drafts(server):
    plain = await server.chat(CHAT, **DIGITS)
    answer = plain.choices[0].message.content
    parts = [{"type": "text", "text": part} for part in (answer[:25], answer[25:])]
    exact = await server.chat(CHAT, **DIGITS, **predicting(parts))
    edited = await server.chat(CHAT, **DIGITS, **predicting(answer[:30] + "no digit" + answer[35:]))
    unlike = await server.chat(CHAT, **DIGITS, **predicting("<image><end_of_utterance>fox " * 20_000))
    assert tokens_of(plain) == tokens_of(exact) == tokens_of(edited) == tokens_of(unlike)
    assert drafts_of(exact)[0] > drafts_of(edited)[0] > 30
    assert drafts_of(exact)[1] == 0 < drafts_of(edited)[1]
    assert drafts_of(unlike) == (0, 0)
    assert exact.usage.completion_tokens == plain.usage.completion_tokens


async def test_a_stop_string_among_accepted_drafts_ends_the_answer_there(server):
    answer = (await server.chat(CHAT, **DIGITS)).choices[0].message.content
    reply = await server.chat(CHAT, **DIGITS, **predicting(answer), stop=answer[40:44])
    assert reply.choices[0].message.content == answer[: answer.index(answer[40:44])]


async def test_a_predicted_stream_goes_on_after_its_engine_is_killed(tiny_vision):
    fields = DIGITS | {"structured_outputs": {"regex": "([0-9]{4},){700}"}, "max_tokens": 3600}
    async with serving(tiny_vision, kv_cache_mb=16) as server:
        answer, text = (await server.chat(CHAT, **fields)).choices[0].message.content, ""
        options = {"stream": True, "stream_options": {"include_usage": True}}
        async for event in await server.chat(CHAT, **fields, **options, **predicting(answer)):
            text += "".join(choice.delta.content for choice in event.choices)
            if len(text) == 50:
                await server.kill_the_engine()
        assert text == answer
        assert 3000 < drafts_of(event)[0] < 3500
        assert server.pipeline.metrics.registry.get_sample_value("foveal_interruptions_total") == 1


async def test_a_draft_model_that_is_deleted_drafts_on_after_a_kill(tiny_vision, tmp_path):
    def drafts():
        return drafting.pipeline.metrics.registry.get_sample_value(
            "foveal_spec_decode_num_draft_tokens_total"
        )

    larger = save_text_model(tmp_path / "larger", num_hidden_layers=24)
    config = SpeculativeConfig(model=str(shutil.copytree(tiny_vision, tmp_path / "draft")))
    fields, chat = {"temperature": 2, "seed": 1, "max_tokens": 6}, [user("describe")]
    async with serving(larger, kv_cache_mb=16, speculative_config=config) as drafting:
        before = await drafting.chat(chat, **fields)
        assert (at_first := drafts()) > 0
        shutil.rmtree(config.model)
        await drafting.kill_the_engine()
        assert tokens_of(await drafting.chat(chat, **fields)) == tokens_of(before)
        assert drafts() == 2 * at_first


def test_a_draft_model_with_another_tokenizer_or_no_files_stops_the_start(tiny_vision, tmp_path):
    for model, said in ((SMOLVLM2, "has another tokenizer"), (str(tmp_path / "absent"), "absent")):
        with pytest.raises(StartError, match=f"--speculative-config: .*{said}"):
            LLM(tiny_vision, speculative_config={"model": model})


@pytest.mark.parametrize(
    ("prediction", "param"),
    [
        ("text", "prediction"),
        ({"type": "content"}, "prediction.content"),
        ({"type": "file", "content": "a"}, "prediction.type"),
        ({"type": "content", "content": [{"type": "text", "text": 1}]}, "prediction.content[0].text"),
    ],
)
async def test_a_bad_prediction_is_refused_by_its_field(server, prediction, param):
    reply = await server.post(CHAT, prediction=prediction)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("config", "speculates"),
    [({"method": "ngram", "prompt_lookup_max": 4}, True), ({"num_speculative_tokens": 0}, False)],
)
async def test_an_answer_that_repeats_itself_is_drafted_unless_that_is_off(tiny_vision, config, speculates):
    async with serving(tiny_vision, kv_cache_mb=16, speculative_config=SpeculativeConfig(**config)) as server:
        reply = await server.chat(CHAT, 40, logit_bias={70: 100})
        drafts, accepted = (
            server.pipeline.metrics.registry.get_sample_value(f"foveal_spec_decode_num_{kind}_tokens_total")
            for kind in ("draft", "accepted")
        )
    assert (tokens_of(reply), drafts_of(reply)) == ([70] * 40, (0, 0))
    assert 20 < accepted == drafts if speculates else accepted == drafts == 0


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ('{"method": "eagle"}', "'eagle'"),
        ('{"method": "draft_model"}', "needs a model"),
        ('{"method": "mtp", "model": "a/b"}', "takes no model"),
        ('{"num_speculative_tokens": -1}', "num_speculative_tokens"),
        ('{"tokens": 3}', "unknown field `tokens`"),
    ],
)
def test_the_flag_names_what_it_cannot_take(config, said):
    message = refusal("serve", "--speculative-config", config)
    assert "--speculative-config" in message
    assert said in message


def test_the_python_class_names_a_method_that_it_cannot_take(tiny_vision):
    with pytest.raises(RequestError, match="speculative_config: the method draft_model needs a model"):
        LLM(tiny_vision, speculative_config={"method": "draft_model"})
