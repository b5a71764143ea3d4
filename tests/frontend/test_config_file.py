"""`--config`, and vLLM's spellings of flags' values."""

import pytest

from foveal.cli import read_arguments
from foveal.cli.model_flags import DEFAULT_MODEL, take_model_from_names

FILE = """\
# é
model: owner/model
port: 9000
served-model-name: [first, second]
api_key:
  - 0123
  - -dash
  - no
max-model-len: 8K
enable-prefix-caching: false
trust-remote-code: false
disable-access-log: true
mm-processor-kwargs:
  max_pixels: 262144
  size: {longest_edge: 512}
limit-mm-per-prompt: '{"image": 4}'
backend: [vllm://a:1, vllm://b:2]
lora-modules: [{name: a, path: b}, c=d]
"""
FLAGS = [
    *["owner/model", "--port", "9000", "--served-model-name", "first", "second", "--api-key", "0123"],
    *["--api-key=-dash", "--api-key", "no", "--max-model-len", "8192", "--no-enable-prefix-caching"],
    *["--mm-processor-kwargs", '{"max_pixels": 262144, "size": {"longest_edge": 512}}'],
    *["--disable-access-log", "--limit-mm-per-prompt", '{"image": 4}', "--lora-modules", "a=b", "c=d"],
    *["--backend", "vllm://a:1", "--backend", "vllm://b:2"],
]


def read(*words):
    arguments = read_arguments(["serve", *map(str, words)])
    take_model_from_names(arguments)
    return vars(arguments) | {"config": None}


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "foveal.yaml").write_bytes(text.encode(encoding))
        return tmp_path / "foveal.yaml"

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_file_says_what_its_flags_say(saved, encoding, line_end):
    assert read("--config", saved(FILE.replace("\n", line_end), encoding)) == read(*FLAGS)


def test_the_command_line_wins_and_replaces_a_list(saved):
    flags = ["other", "--port=1", "--enable-prefix-caching", "--backend", "vllm://c:3", "--api-key", "new"]
    changed = {"model": "other", "port": 1, "enable_prefix_caching": True}
    changed |= {"backend": ["vllm://c:3"], "api_key": ["new"]}
    assert read(*flags, "--config", saved(FILE)) == read(*FLAGS) | changed
    assert read("--config", saved(FILE), *flags) == read(*FLAGS) | changed


def test_a_file_of_comments_changes_nothing(saved):
    assert read("--config", saved("# port: 1\n")) == read()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("host: a\nprot: 1", "foveal.yaml, line 2: there is no flag --prot; did you mean --port?"),
        ("tensor_parallel_size: 2", "line 1: there is no flag --tensor-parallel-size; a local model"),
        ("port: http", "line 1: argument --port: 'http' is not an integer"),
        ("port: [1, 2]", "line 1: port takes one value"),
        ("model: [a, b]", "line 1: model takes one value"),
        ("port: 1\nport: 2", "line 2: port is given twice"),
        ("api-key:", "line 1: api-key has no value"),
        ("api-key: [null]", "line 1: api-key has no value"),
        ("trust-remote-code: 'false'", "line 1: trust-remote-code must be true or false"),
        ("config: other.yaml", "line 1: config belongs on the command line"),
        ("--port 8000", "must have a line for each flag"),
        ("api-key: 'secret", "is not YAML: while scanning a quoted scalar"),
        ("mm-processor-kwargs: {a: !!python/name:os.system ''}", "is not YAML"),
    ],
)
def test_a_mistake_is_named_with_its_line(saved, capsys, text, said):
    with pytest.raises(SystemExit):
        read("--config", saved(text))
    message = capsys.readouterr().err
    assert (said in message, "secret" in message) == (True, False), message


def test_a_missing_file_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        read("--config", tmp_path / "absent.yaml")
    assert "absent.yaml: No such file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--dtype half", "--dtype float16"),
        ("--dtype float", "--dtype float32"),
        ("--max-model-len 8k", "--max-model-len 8000"),
        ("--max-model-len 8K", "--max-model-len 8192"),
        ("--max-model-len 32.3k", "--max-model-len 32300"),
        ("--max-model-len auto", ""),
        ("--max-model-len -1", ""),
        ("--max-num-batched-tokens 1M", "--max-num-batched-tokens 1048576"),
        ("--data-parallel-size 2", "--engines 2"),
        ("--root-path a/b/", "--root-path /a/b"),
        ("--served-model-name name owner/model", "owner/model --served-model-name name"),
    ],
)
def test_two_spellings_mean_the_same(theirs, ours):
    assert read(*theirs.split()) == read(*ours.split())


def test_a_model_that_is_given_leaves_every_name_a_name():
    assert read(DEFAULT_MODEL.encode().decode(), "--served-model-name", "a", "b")["served_model_name"] == [
        "a",
        "b",
    ]


@pytest.mark.parametrize("path", ["//host", "http://host/a", "/a b", "/a?b", "/a/../b"])
def test_a_root_path_is_only_a_path(path, capsys):
    with pytest.raises(SystemExit):
        read("--root-path", path)
    assert "is not a path like" in capsys.readouterr().err
