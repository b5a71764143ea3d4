"""Finding GGUF files, what is made of their headers, and the message for each that cannot be served."""

import json
import shutil
import struct
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

from foveal.errors import StartError
from foveal.models.checkpoint import load_checkpoint
from foveal.models.download import find_model
from foveal.models.gguf.choice import choose_model, towers_for
from foveal.models.gguf.header import Header, read_header
from foveal.models.gguf.vocabulary import Vocabulary
from foveal_engine.models.files import open_files
from foveal_shared.weights import gguf_index, weight_files
from tests.support.checkpoints import SMOLVLM2, save_text_model
from tests.support.gguf_files import family_model, save_gguf, text_model
from tests.support.gguf_headers import vocabulary_values
from tests.support.hub import hub_at, publish
from tests.support.servers import refusal

PUBLISHED = [
    "README.md",
    "imatrix.gguf",
    *(f"Qwen3.5-0.8B-{kind}.gguf" for kind in ("Q4_K_M", "Q4_K_S", "Q4_0", "IQ4_XS", "UD-Q4_K_XL", "Q8_0")),
    *(f"BF16/Qwen3.5-0.8B-BF16-0000{part}-of-00002.gguf" for part in (1, 2)),
    *(f"mmproj-{kind}.gguf" for kind in ("F32", "F16", "Q8_0")),
]
TEXTS = ["Hello, wörld! It's 12345.67 \n\n\tso", "  e\u0301 😀 日本語 नमस्ते<image>x", " a  ab"]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return save_gguf(tmp_path_factory.mktemp("pair"), *family_model("qwen3_vl"), parts=2).parent


@pytest.fixture
def folder(pair, tmp_path):
    return shutil.copytree(pair, tmp_path / "model", ignore=shutil.ignore_patterns("original"))


def message(*arguments, **options):
    with pytest.raises(StartError) as refused:
        find_model(*map(str, arguments), **options)
    return str(refused.value)


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [(None, [2]), ("q4_0", [4]), ("Q4_K_XL", [6]), ("BF16", [8, 9]), ("Qwen3.5-0.8B-Q8_0.gguf", [7])],
)
def test_a_tag_chooses_one_model_with_all_its_parts(tag, chosen):
    assert choose_model(PUBLISHED, tag, "here") == [PUBLISHED[index] for index in chosen]


def test_a_tag_that_chooses_none_or_several_gets_the_choices():
    with pytest.raises(
        StartError, match="no model in Q4_K; add a colon and one of BF16, IQ4_XS, Q4_0, Q4_K_M"
    ):
        choose_model(PUBLISHED, "Q4_K", "here")
    with pytest.raises(
        StartError, match=r"several models; add a colon and one of a\.Q4_K_M\.gguf, b\.Q4_K_M\.gguf"
    ):
        choose_model(["a.Q4_K_M.gguf", "b.Q4_K_M.gguf", "._a.Q4_K_M.gguf"], None, "here")
    assert towers_for(PUBLISHED[2], PUBLISHED)[0] == "mmproj-F16.gguf"


def test_any_part_of_a_split_file_or_its_folder_stands_for_the_model(folder):
    first, second = sorted(folder.glob("tiny*"))
    assert (
        len({(find_model(str(path)) / "config.json").read_bytes() for path in (first, second, folder)}) == 1
    )
    (below := folder / "Q4_0").mkdir()
    for part in (first, second):
        part.rename(below / part.name)
    assert len(weight_files(find_model(f"{folder}:Q4_0"))) == 3
    (below / second.name).unlink()
    assert f"cannot read {below / second.name}: No such file" in message(below / first.name)
    assert "is a part of a split model with" in message((below / first.name).rename(folder / "one.gguf"))


@pytest.mark.parametrize(
    "name", ["tiny-Q4_0-00001-of-00002.gguf", "tiny-Q4_0-00002-of-00002.gguf", "mmproj-tiny-F16.gguf"]
)
def test_a_cut_or_damaged_file_is_named(folder, name):
    whole = (file := folder / name).read_bytes()
    for size in (3, 20, 200, len(whole) // 2, len(whole) - 40):
        file.write_bytes(whole[:size])
        assert f"{file} is cut or damaged: it ends after {size:,} bytes" in message(folder)
    huge = whole[:24] + struct.pack("<Q", 2**62) + whole[32:]
    for damaged in (b"", b"<!DOCTYPE html>" * 9, b"GGUF\x09" + whole[5:], huge):
        file.write_bytes(damaged)
        assert message(folder).startswith(f"{file} is ")


@pytest.mark.parametrize(
    ("number", "said"), [(99, "a tensor of the unknown type 99"), (24, "in the type I8")]
)
def test_an_unknown_type_is_named(tmp_path, number, said):
    file = save_gguf(tmp_path, *text_model())
    data, name = file.read_bytes(), b"output_norm.weight"
    at = data.index(name) + len(name) + 12
    file.write_bytes(data[:at] + struct.pack("<I", number) + data[at + 4 :])
    assert said in message(file)
    assert str(file) in message(file)


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"general.architecture": "phi3"}, "has the architecture phi3, which is not served from GGUF"),
        ({".block_count": None}, "does not state llama.block_count"),
        ({".attention.head_count": 0}, "has settings or tokens that cannot be used"),
        ({".pooling_type": 1}, "is an embedding model"),
        ({".expert_count": 8}, "is a Llama with experts"),
        ({"tokenizer.ggml.model": "rwkv"}, "has the tokenizer rwkv, which Foveal cannot build"),
        ({"tokenizer.ggml.pre": "falcon"}, "has the pre-tokenizer falcon, which Foveal cannot build"),
    ],
)
def test_a_header_that_cannot_be_served_is_named(tmp_path, values, said):
    file = save_gguf(tmp_path, *text_model(), change=lambda stated, _: stated.update(values))
    assert f"{file} {said}" in message(file)
    if "tokenizer" in said:
        assert load_checkpoint(find_model(str(file), tokenizer=str(tmp_path / "original"))).template


def test_a_tensor_that_might_change_the_answers_is_not_passed_over(tmp_path):
    def add(_, tensors):
        tensors["blk.0.attn_q.scale"] = tensors["output_norm.weight"]

    said = refusal("serve", save_gguf(tmp_path, *text_model(), change=add), "--port", 0)
    assert "tiny-Q4_0.gguf has the tensor blk.0.attn_q.scale, which Foveal's llama does not know" in said


def test_a_missing_or_foreign_tower_is_named(folder, tmp_path):
    mmproj, model = folder / "mmproj-tiny-F16.gguf", folder / "tiny-Q4_0-00001-of-00002.gguf"
    assert "is an mmproj file; give the model's own" in message(mmproj)
    mmproj = mmproj.rename(tmp_path / "elsewhere")
    assert f"no mmproj file lies beside {model}; download" in message(model)
    assert load_checkpoint(find_model(str(model), mmproj=str(mmproj))).family

    for name, cause in (
        ("idefics3", "a tower of the type idefics3"),
        ("qwen3_5", "it feeds 0 further layers"),
    ):
        save_gguf(tmp_path / name, *family_model(name), name="other-Q4_0")
        foreign = shutil.copy(tmp_path / name / "mmproj-other-F16.gguf", folder)
        assert f"{foreign} does not belong to {model}" in message(model)
        assert cause in message(model, mmproj=foreign)
    assert "it is no mmproj file" in message(model, mmproj=str(model))
    assert "--mmproj is for a GGUF file" in message(save_text_model(tmp_path / "text"), mmproj=str(mmproj))
    mmproj.rename(folder / "mmproj-BF16.gguf")
    assert "mmproj-BF16.gguf" in {file.name for file in weight_files(find_model(str(model)))}


def test_among_towers_that_fit_the_name_decides_or_else_the_user(tmp_path):
    model = family_model("qwen3_5")
    for name in ("first", "second", "third"):
        file = save_gguf(
            tmp_path, *model, name=f"{name}-Q4_0", change=lambda v, _, n=name: v.update({"general.name": n})
        )

    def tower():
        return next(path.name for path in weight_files(find_model(str(file))) if "mmproj" in path.name)

    assert tower() == "mmproj-third-F16.gguf"
    renamed = (tmp_path / tower()).rename(tmp_path / "mmproj-F16.gguf")
    assert tower() == renamed.name
    renamed.unlink()
    assert "several mmproj files could belong to" in message(file)


def test_an_early_tower_with_its_matrices_names_exchanged_reads_as_a_later_one(tmp_path):
    def exchange(values, tensors):
        for name in [name for name in tensors if name.startswith("v.") and "ffn_up" in name]:
            other = name.replace("ffn_up", "ffn_down")
            tensors[name], tensors[other] = tensors[other], tensors[name]

    early, later = (
        open_files(find_model(str(save_gguf(tmp_path / name, *family_model("idefics3"), **options))))
        for name, options in (("early", {"change": exchange}), ("later", {}))
    )
    assert all(early.tensor(name).equal(later.tensor(name)) for name in later.names)


def test_gemma_3s_table_gets_a_row_for_the_token_that_its_file_ends_before(tmp_path):
    def cut(values, tensors):
        if tokens := values.get("tokenizer.ggml.tokens"):
            size = tokens.index("<image_soft_token>")
            values |= {
                key: values[key][:size] for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type")
            }
            for name in {"token_embd.weight", "output.weight"} & tensors.keys():
                tensors[name] = tensors[name][0][:size], tensors[name][1]

    folder = find_model(str(save_gguf(tmp_path, *family_model("gemma3"), change=cut)))
    size = gguf_index(folder)["token_embd.weight"].shape[0]
    assert load_checkpoint(folder).tokenizer.added_tokens["<image_soft_token>"] == size
    table = open_files(folder).matrix("model.language_model.embed_tokens.weight").floats(torch.float32)
    assert table.any(1).tolist() == [True] * size + [False]


def test_the_files_sampling_and_stop_tokens_become_the_defaults(tmp_path):
    def state(values, _):
        values["tokenizer.ggml.tokens"][5] = "<|eot_id|>"
        values |= {
            "general.sampling.temp": 0.7,
            "general.sampling.top_k": 20,
            "tokenizer.ggml.eom_token_id": 7,
        }

    checkpoint = load_checkpoint(find_model(str(save_gguf(tmp_path, *text_model(), change=state))))
    assert (checkpoint.sampling.temperature, checkpoint.sampling.top_k, checkpoint.eos_tokens) == (
        0.7,
        20,
        (1, 5, 7),
    )


def assert_same_tokens(values, theirs):
    ours = Vocabulary(Header("file", values | {"general.architecture": "llama"}, {})).tokenizer()
    for text in TEXTS:
        ids = theirs.encode(text).ids
        assert (ours.encode(text).ids, ours.decode(ids, False)) == (ids, theirs.decode(ids, False))


@pytest.mark.parametrize(("pre", "kind"), [("smollm", None), ("qwen2", "Qwen2"), ("qwen35", "Qwen3_5")])
def test_a_vocabulary_of_bytes_splits_text_as_its_family_does(pre, kind):
    source = transformers.PreTrainedTokenizerFast.from_pretrained(find_model(SMOLVLM2, remote=True))
    backend = json.loads(source.backend_tokenizer.to_str())
    values, theirs = vocabulary_values(backend, source, ""), source.backend_tokenizer
    if kind:
        family = getattr(transformers, f"{kind}Tokenizer")().backend_tokenizer
        theirs.normalizer, theirs.pre_tokenizer = family.normalizer, family.pre_tokenizer
    assert_same_tokens(values | {"tokenizer.ggml.pre": pre}, theirs)


@pytest.mark.parametrize(("kind", "has_prefix"), [("Llama", True), ("Gemma", False)])
def test_a_vocabulary_of_pieces_gets_its_merges_from_its_scores(kind, has_prefix):
    pieces = ["<unk>", "<s>", "<image>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["ab", "\u2581a", "\u2581\u2581", "\u2581", *"absoH"]
    vocabulary, merges = (
        {piece: n for n, piece in enumerate(pieces)},
        [("a", "b"), ("\u2581", "a"), ("\u2581",) * 2],
    )
    theirs = getattr(transformers, f"{kind}Tokenizer")(vocabulary, merges, bos_token="<s>").backend_tokenizer
    theirs.add_special_tokens(pieces[:3])
    theirs.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    values = {
        "model": "llama",
        "tokens": [piece.replace("\u2581\u2581", "  ") for piece in pieces],
        "token_type": [2, 3, 3, *[6] * 256, *[1] * 9],
        "scores": [-float(number) for number in range(len(pieces))],
        "bos_token_id": 1,
        "add_space_prefix": has_prefix,
    }
    assert_same_tokens({f"tokenizer.ggml.{key}": value for key, value in values.items()}, theirs)


def test_a_later_start_parses_no_header(pair, monkeypatch):
    monkeypatch.setattr("foveal_shared.keys._SETTLED_SECONDS", -1)
    first = read_header(file := pair / "mmproj-tiny-F16.gguf")
    monkeypatch.delattr("gguf.GGUFReader")
    assert read_header(file) == first


@pytest.mark.parametrize("model", ["owner/model:Q4_0", "owner/model", "owner/model-GGUF"])
def test_only_the_chosen_files_are_downloaded_and_they_are_found_again_offline(
    pair, site, tmp_path, monkeypatch, model
):
    wanted = {
        ("Q4_0/" if "mmproj" not in f.name else "") + f.name: f.read_bytes() for f in pair.glob("*.gguf")
    }
    others = {"mmproj-tiny-F32.gguf": b"larger"} | ({"tiny-Q8_0.gguf": b"another"} if ":" in model else {})
    fetched = publish(site, monkeypatch, wanted | others)
    code = f"import foveal.models.download as d; print(*d.weight_files(d.find_model({model!r})))"
    for offline in ("0", "1"):
        env = hub_at(site.url(""), tmp_path, HF_HUB_OFFLINE=offline)
        found = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
        assert (len(found.split()), fetched) == (3, {*wanted})


def test_an_architecture_that_is_not_served_is_refused_before_its_download(site, tmp_path, monkeypatch):
    fetched = publish(site, monkeypatch, {"model-Q4_K_M.gguf": b"large"}, gguf={"architecture": "phi3"})
    said = refusal("serve", "owner/model:Q4_K_M", "--port", 0, env=hub_at(site.url(""), tmp_path))
    assert "owner/model has the architecture phi3" in said
    assert not fetched
