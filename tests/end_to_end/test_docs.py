"""The docs' examples run, their links resolve, and every flag, route and metric is documented."""

import asyncio
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from foveal.cli import parser_of, read_arguments
from foveal.runtime.metrics import Metrics
from foveal.server.openai.responses import Responses
from foveal.server.routes import make_routes
from tests.support.adapters import save_adapter
from tests.support.checkpoints import DOCLING, SMOLVLM2
from tests.support.clips import film, moving
from tests.support.documents import book, pdf, written
from tests.support.embedders import TowersOracle, save_reranker, save_two_towers
from tests.support.pictures import noise
from tests.support.servers import FOVEAL, foveal_serve
from tests.support.sounds import melody, recording

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
DOCUMENTS = "docs/documents.md"  # its example needs the real model
OWN_MODELS = ("docs/embeddings.md", "docs/reranking.md", "docs/lora.md")
PAGE_OF = {"serve": "serving", "chat": "chat", "watch": "live", "bench": "bench", "drill": "faults"}
# Commands that set up a machine, start other programs or measure for minutes.
NOT_RUN = re.compile(
    r"(\w+=\S.* )?(docker|env/bin/pip|lm-eval|make|micromamba|pip|python3|redis-server|smg|vllm"
    r"|\.ci/run|\.venv/bin/pytest)\b"
    r"|curl \S+:30000"
)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def commands(page):
    """A page's shell commands, with indented lines joined and bracketed optional parts removed."""
    lines = (line for block in blocks(page, "sh") for line in re.sub(r"\\?\n +", " ", block).splitlines())
    plain = (re.sub(r" \[[-A-Z][^]]*\]", "", line) for line in lines if not NOT_RUN.match(line))
    return [shlex.split(re.sub(r"^(CUDA_\w+=\S+ |\.venv/bin/)", "", line), comments=True) for line in plain]


@pytest.fixture(scope="module")
def served(tmp_path_factory, tiny_vision):
    """Tiny weights under the default model's name, in a folder with the files that the examples name."""
    folder = tmp_path_factory.mktemp("examples")
    for seed, name in enumerate(("photo.jpg", "before.jpg", "after.jpg", "photos/a.jpg")):
        (folder / name).parent.mkdir(exist_ok=True)
        noise(seed).save(folder / name)
    (folder / "paper.pdf").write_bytes(book("one", "two", "three"))
    (folder / "scans").mkdir()
    (folder / "scans" / "a.pdf").write_bytes(book("one"))
    (folder / "talk.m4a").write_bytes(recording(melody(), container="mp4", codec="aac"))
    (folder / "clip.mp4").write_bytes(film(moving(3)))
    (folder / "in.jsonl").write_text(blocks("docs/protocols.md", "json")[0])
    with foveal_serve(folder, tiny_vision, "--served-model-name", SMOLVLM2) as server:
        yield server


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") and p not in (DOCUMENTS, *OWN_MODELS)]
)
def test_the_python_examples_run(page, served, tiny_vision, monkeypatch, capsys):
    monkeypatch.chdir(served.log.parent)
    names = {}
    for code in blocks(page, "python"):
        code = code.replace("http://127.0.0.1:8000", served.url)
        exec(code.replace(f'LLM("{SMOLVLM2}"', f'LLM("{tiny_vision}"'), names)
        assert capsys.readouterr().out


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page) and page not in OWN_MODELS])
async def test_the_commands_run(page, served, shared_whisper, tiny_vision):
    """`serve` and `drill` are only parsed, because other tests run them."""
    added = {
        "chat": ["--port", served.url.rpartition(":")[2], "--max-tokens", "4"],
        "run-batch": [str(tiny_vision)],
    }
    added["watch"] = added["chat"]
    for words in commands(page):
        url = shared_whisper.url if "/v1/audio" in " ".join(words) else served.url
        program, *words = (re.sub(r"http://127.0.0.1:800\d", url, word) for word in words)
        assert program in ("curl", "foveal")
        if program == "curl" and not shutil.which("curl"):
            pytest.skip("needs curl")
        if program == "curl":
            command = ["curl", "--fail", "--noproxy", "*", *words]
        elif read_arguments(words) and words[0] in ("serve", "drill"):
            continue
        elif words[0] == "watch" and not (served.log.parent / words[1]).exists():
            continue  # a camera
        elif words[0] == "bench" and "--request-rate" not in words:
            continue  # `test_command.py` runs the named workloads
        else:
            few = ["--num-prompts", "1"] * (words[0] == "bench")
            command = [FOVEAL, *words, *added.get(words[0], few)]
        options = {"cwd": served.log.parent, "input": b"Why?\n", "capture_output": True}
        done = await asyncio.to_thread(subprocess.run, command, **options)
        assert done.returncode == 0, (command, done.stderr)
    if page == "docs/protocols.md":
        assert json.loads((served.log.parent / "out.jsonl").read_text())["response"]["status_code"] == 200


@pytest.mark.parametrize("page", OWN_MODELS)
def test_the_examples_that_need_their_own_models_run(
    page, tiny, oracle, tiny_vision, tmp_path, monkeypatch, capsys
):
    """Folders with tiny weights bear the names of the models on the hub."""
    monkeypatch.chdir(tmp_path)
    for folder in ("photos", "google/siglip-base-patch16-224"):
        Path(folder).mkdir(parents=True)
    siglip = save_two_towers(tmp_path / folder, "siglip")
    save_reranker(tiny("qwen3_vl"), "Qwen/Qwen3-VL-Reranker-2B")
    shutil.copytree(tiny_vision, SMOLVLM2)
    save_adapter(oracle.model, "adapters/receipts", 1)
    save_adapter(TowersOracle(siglip).model, "adapters/birds", 1)
    for seed, name in enumerate(("photo.jpg", "photos/a.jpg", "photos/b.jpg")):
        noise(seed).save(name)
    (serve, *others), names = commands(page), {}
    with foveal_serve(tmp_path, *serve[2:]) as server:
        for words in others:
            words = [word.replace("http://127.0.0.1:8000", server.url) for word in words]
            subprocess.run([*words, "--fail", "--noproxy", "*"], check=True)
        for code in blocks(page, "python"):
            exec(code.replace("http://127.0.0.1:8000", server.url), names)
            assert capsys.readouterr().out


@pytest.mark.long
def test_the_recipe_for_docling_turns_a_pdf_into_markdown(tmp_path, monkeypatch, capsys):
    lines = [
        "Harbour Report",
        "Nine boats came in on Monday.",
        "Ferry Times",
        "The first one leaves at seven.",
    ]
    pages = (f"{written(lines[n], 34, 40, 440)} {written(lines[n + 1], 20, 40, 370)}" for n in (0, 2))
    (tmp_path / "paper.pdf").write_bytes(pdf(*pages, box=(512, 512)))
    monkeypatch.chdir(tmp_path)
    with foveal_serve(tmp_path, DOCLING, "--mm-processor-kwargs", '{"max_pixels": 1048576}') as server:
        (code,) = blocks(DOCUMENTS, "python")
        exec(code.replace("http://127.0.0.1:8000", server.url), {})
    assert [line.lstrip("# ") for line in capsys.readouterr().out.splitlines() if line] == lines


def test_the_json_examples_are_json():
    for block in (block.strip() for page in PAGES for block in blocks(page, "json")):
        assert all(json.loads(value) for value in re.split(r"\n(?=\{)", block))


def anchors(text):
    titles = re.findall(
        r"^#+ (.*)", re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE), re.MULTILINE
    )
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_and_every_named_source_file_exists(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", PAGES[page])
    ):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path.read_text()), f"{target}#{anchor}"
    folders = ("frontend", "engine_core", "shared", "tests", "bench")
    files = [f"/{path}" for folder in folders for path in (ROOT / folder).rglob("*.[pch]*")]
    for name in re.findall(r"`([\w/]+\.(?:py|c|h))`", PAGES[page]):
        assert any(file.endswith(f"/{name}") for file in files), name
    assert page == "README.md" or f"({page})" in PAGES["README.md"]


def flags_of(command):
    return {flag for action in parser_of(command)._actions for flag in action.option_strings}


@pytest.mark.parametrize("command", PAGE_OF)
def test_every_flag_is_on_its_command_s_page(command):
    flags = flags_of(command) - (flags_of("chat") if command == "watch" else {"-h", "--help"})
    assert flags - set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", PAGES[f"docs/{PAGE_OF[command]}.md"])) == set()


def test_every_route_and_every_metric_is_described(served):
    for route in make_routes(Responses(0, Metrics())):
        assert f"{route.path.replace(':path', '')}`" in PAGES["docs/serving.md"] + PAGES["docs/protocols.md"]
    page, text = PAGES["docs/observability.md"], httpx.get(f"{served.url}/metrics").text
    series = {name for name in re.findall(r"# TYPE foveal_(\w+)", text) if not name.endswith("_created")}
    rows = re.findall(r"^\| (.*) \| (?:counter|gauge|histogram) \|", page, re.MULTILINE)
    assert series == set(re.findall(r"\w+", " ".join(rows)))
    assert all(f"| `{name}` |" in page for name in re.findall(r'(?:cache|stage)="(\w+)"', text))
