"""What `foveal bench` sends under load, the figures that it computes, and the flags that it rejects."""

import argparse
import base64
import io
import json
import math
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from foveal.cli import bench
from foveal.errors import BenchError
from foveal.media.workers.image import decode
from foveal.tools.bench.client import Timing
from foveal.tools.bench.dataset import read_dataset
from foveal.tools.bench.load_report import format_load
from foveal.tools.bench.open_loop import Outcome, arrivals
from foveal.tools.bench.originals import read_original, read_originals
from foveal.tools.bench.summary import summarize
from foveal.tools.bench.traffic import Questions, picture_numbers
from tests.support.pictures import encoded, image, noise, user


def opened(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def test_arrivals_are_seeded_and_have_exponential_gaps_at_the_rate():
    times = arrivals(20_000, 4, seed=7)
    assert times == arrivals(20_000, 4, seed=7) != arrivals(20_000, 4, seed=8)
    assert times[-1] == pytest.approx(5000)
    shares = np.array([0.1, 0.5, 0.9, 0.99])
    assert np.quantile(np.diff(times), shares) == pytest.approx(-np.log(1 - shares) / 4, rel=0.05)
    assert arrivals(3, math.inf, seed=7) == [0, 0, 0]


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_the_share_of_repeats_is_exact_and_each_has_a_new_question(share):
    traffic = Questions([read_original(encoded(noise(0)), "")], 20, share, seed=1, detail="low")
    requests = [traffic.warm_ups(5)[0], *traffic.requests(5)]
    pictures, questions = zip(*(each.fields["messages"][0]["content"] for each in requests), strict=True)
    seen_before = [picture in pictures[:index] for index, picture in enumerate(pictures)]
    assert seen_before == [request.repeated for request in requests]
    assert sum(seen_before) == 20 * share == 20 - max(picture_numbers(20, share, seed=1))
    assert len({question["text"].split()[0] for question in questions}) == 21
    assert {picture["image_url"]["detail"] for picture in pictures} == {"low"}


@pytest.mark.parametrize(
    ("mode", "kind", "options", "sent_as"),
    [
        ("RGBA", "PNG", {}, "PNG"),
        ("RGB", "JPEG", {"quality": 5}, "JPEG"),
        ("L", "JPEG", {}, "JPEG"),
        ("CMYK", "JPEG", {}, "JPEG"),
        ("RGB", "WEBP", {}, "JPEG"),
    ],
)
def test_copies_of_a_blank_page_look_the_same_and_share_no_tile_once_shrunk(mode, kind, options, sent_as):
    page = Image.new("RGB", (1024, 768), "white").convert(mode)
    original = read_original(encoded(page, kind, **options), "")
    copies = [opened(original.new_copy(np.random.default_rng(salt))) for salt in range(4)]
    assert {(copy.format, copy.size) for copy in copies} == {(sent_as, page.size)}
    assert all(abs(np.mean(copy) - decode(original.data).mean()) < 2 for copy in copies)
    shrunk = np.stack([copy.resize((64, 64)) for copy in copies])
    tiles = shrunk.reshape(4, 4, 16, 4, 16, 3).swapaxes(2, 3).reshape(64, -1)
    assert len(np.unique(tiles, axis=0)) == 64


def test_a_folder_gives_its_images_at_any_depth_and_says_what_it_leaves_out(tmp_path, capsys):
    (tmp_path / "deep").mkdir()
    files = {"a.PNG": encoded(noise(0)), "deep/b.jpg": encoded(noise(1), "JPEG")}
    for name, data in (files | {"notes.txt": b"", "._a.png": b""}).items():
        (tmp_path / name).write_bytes(data)
    assert {each.data for each in read_originals([tmp_path], 9, seed=0)} == set(files.values())
    assert "no image's suffix: 1" in capsys.readouterr().err


def test_each_pass_over_a_file_is_new_and_keeps_what_its_lines_share(tmp_path, capsys):
    system = {"role": "system", "content": "Be brief."}
    bodies = [
        {"messages": [system, user(image(noise(0), uuid="a"), "What?")], "max_tokens": 3, "model": "other"},
        {"messages": [system, user(noise(0), "Why?")]},
        {"messages": [user(image(None, uuid="a"), image("https://example.com/b.png"))]},
    ]
    lines = [bodies[0], {"custom_id": "x", "url": "/v1/chat/completions", "body": bodies[1]}, bodies[2]]
    (path := tmp_path / "requests.jsonl").write_text("\n\n".join(map(json.dumps, lines)), "utf-8-sig")
    dataset = read_dataset(path, 5, verbatim=False)
    assert "requests.jsonl:5: only inline images can be made new" in capsys.readouterr().err
    requests = list(dataset.requests(1))
    assert requests == list(dataset.requests(1))
    assert [request.repeated for request in requests] == [False, True, False, False, True]
    first, second, third, again, _ = (request.fields["messages"] for request in requests)
    assert first[0] == second[0]
    assert first[0]["content"].endswith(". Be brief.")
    assert first[1]["content"][0]["image_url"] == second[1]["content"][0]["image_url"]
    assert first[1]["content"][0]["uuid"] == third[0]["content"][1]["uuid"]
    for other in (
        again,
        next(dataset.requests(2)).fields["messages"],
        dataset.warm_ups(1)[0].fields["messages"],
    ):
        assert other[0] != first[0]
        assert all(
            other[1]["content"][0][key] != first[1]["content"][0][key] for key in ("uuid", "image_url")
        )
    sent = json.loads(requests[0].body("ours", {"stream_options": None, "top_k": 2}))
    assert sent == {"messages": first, "max_tokens": 3, "model": "ours", "stream": True, "top_k": 2}
    assert [each.fields for each in read_dataset(path, None, verbatim=True).requests(1)] == bodies


def answered(due, *arrivals, **fields):
    return Outcome(due, False, Timing(due + 0.005, list(arrivals), **fields), arrivals[-1], None)


def test_percentiles_count_from_when_a_request_was_due():
    waits = np.random.default_rng(0).exponential(size=(200, 3))
    outcomes = [answered(due, *(due + row.cumsum())) for due, row in enumerate(waits)]
    latencies = summarize("a", "m", 1, 0, outcomes, {}).latency_ms
    expected = {"ttft": waits[:, 0], "itl": waits[:, 1:], "tpot": waits[:, 1:].mean(1), "e2el": waits.sum(1)}
    for name, seconds in expected.items():
        spread = latencies[name]
        assert spread.samples == seconds.size
        assert [spread.p50, spread.p90, spread.p99] == pytest.approx(
            np.percentile(1000 * seconds, [50, 90, 99])
        )


def test_a_failure_is_shown_and_counts_against_goodput():
    outcomes = [
        answered(0, 0.1, 0.2),
        answered(1, 1.1),
        answered(2, 2.9, 3),
        answered(3, 3.1, 5),
        Outcome(4, ended=10, error="refused \x1b[2J"),
    ]
    summary = summarize("a", "m", 1, 0, outcomes, targets := {"ttft": 500, "tpot": 200})
    assert (summary.sent, summary.failed, summary.achieved_rate) == (5, 1, 4 / 10)
    assert (summary.goodput, summary.good_share) == (2 / 10, 2 / 5)
    text = format_load([summary], targets)
    assert r"a at 1/s: 1 failed: refused \x1b[2J" in text
    (row,) = (line for line in text.splitlines() if line.startswith("first token"))
    assert row.split()[-4:] == ["4", "100", "660*", "876*"]


def test_a_closing_chunk_is_no_gap_between_tokens():
    (record,) = summarize("a", "m", 1, 0, [answered(0, 1, 2, 2, ends_empty=True)], {}).requests
    assert (record.itl_ms, record.tpot_ms, record.output_tokens) == ((1000,), 1000, 2)


def test_reuse_is_unknown_only_if_the_server_never_states_it():
    silent = answered(0, 1, usage={"prompt_tokens": 100, "prompt_tokens_details": None})
    hit = answered(0, 1, usage={"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 50}})
    assert summarize("a", "m", 1, 0, [silent], {}).cached_share is None
    both = summarize("a", "m", 1, 0, [silent, hit], {})
    assert (both.cached_share, both.encoded_share) == (0.25, None)


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    """Return the error for some flags. No server runs, so any other error came before measuring."""
    monkeypatch.chdir(tmp_path)

    def refuse(flags):
        bench.add_to(parser := argparse.ArgumentParser())
        with pytest.raises((BenchError, SystemExit)) as caught:
            bench.run(parser.parse_args(["a=127.0.0.1:1", *flags.split()]))
        return f"{caught.value} {capsys.readouterr().err}"

    return refuse


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--request-rate 0", "--request-rate: '0' is not"),
        ("--request-rate nan", "--request-rate: 'nan' is not"),
        ("--request-rate 1 --repeated-media 1.5", "--repeated-media: '1.5' is not a number from 0 to 1"),
        ("--request-rate 1 --goodput itl:5", "--goodput: 'itl:5' is not ttft:MS"),
        ('--request-rate 1 --extra-body {"n":2}', "--extra-body: 'n' is for the benchmark to set"),
        ("--seed 0", "--seed needs --request-rate"),
        ("--request-rate 1 --repeats 3", "--repeats does not go with --request-rate"),
        ("--request-rate 1 --verbatim", "--verbatim needs --dataset-path"),
        ("--request-rate 1 --dataset-path x --images y", "--images does not go with --dataset-path"),
        ("--request-rate 1 --images y --image-size 64x64", "--image-size does not go with --images"),
        ("--request-rate 1 --images gone", "--images: cannot read 'gone': No such file"),
        ("--request-rate 1 --images text.png", "--images: 'text.png' is not an image"),
        ("--request-rate 1 --images empty", "--images: 'empty' has no file that ends in"),
        ("--request-rate 1 --dataset-path gone", "--dataset-path: cannot read gone"),
        ("--request-rate 1 --dataset-path text.png --output-json text.png", "is also given to another flag"),
        ("--output-json gone/out.json", "--output-json: cannot write gone/out.json"),
        ("--output-json empty", "--output-json: cannot write empty: Is a directory"),
        ("--plot out.txt", "--plot: out.txt must end in"),
        ("a=127.0.0.1:2", "two servers are called a"),
        ("b=127.0.0.1:99999", "is not like http://"),
    ],
)
def test_bad_flags_are_refused_before_measuring(refusal, tmp_path, flags, cause):
    (tmp_path / "text.png").write_text("hello")
    (tmp_path / "empty").mkdir()
    assert cause in refusal(flags)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{oops", "JSON is malformed"),
        (b'"\xff"', "it is not UTF-8"),
        (b'{"prompt": "a"}', "it has no list of messages"),
        (b'{"url": "/v1/embeddings", "body": {}}', "url is '/v1/embeddings'"),
        (b'{"messages": [{"content": "a"}], "n": 2}', "n is 2"),
        (json.dumps({"messages": [user(b"hello")]}).encode(), "an image is not an image"),
    ],
)
def test_a_bad_line_is_named(refusal, tmp_path, line, cause):
    (tmp_path / "in.jsonl").write_bytes(b'{"messages": [{"content": "a"}]}\n\n' + line)
    assert f"in.jsonl:3: {cause}" in refusal("--request-rate 1 --dataset-path in.jsonl")


def test_a_plot_without_its_extra_says_what_to_install(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install 'foveal[plots]'" in refusal("--plot out.png")


def test_the_flags_are_declared_without_heavy_imports():
    code = "import sys, foveal.cli.bench; print({'numpy', 'httpx', 'PIL', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
