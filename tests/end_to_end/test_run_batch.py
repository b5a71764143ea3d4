"""`foveal run-batch`, as a command, and its two files."""

import json
import signal
import subprocess
import time

import pytest
from openai.types.chat import ChatCompletion

from foveal.errors import BatchError
from foveal.tools.batch.requests import open_requests
from foveal.tools.batch.results import Problem, Result, open_results
from tests.support.pictures import noise, user
from tests.support.protocols import CHAT, COMPLETIONS, MESSAGES, RESPONSES, question
from tests.support.servers import FOVEAL


def line(custom_id, url=CHAT, method="POST", **body):
    return json.dumps(
        {"custom_id": custom_id, "method": method, "url": url, "body": body}, ensure_ascii=False
    )


def command(folder, model, *flags):
    files = "-i", folder / "in.jsonl", "-o", folder / "out.jsonl"
    return [FOVEAL, "run-batch", *files, "--model", model, "--dtype", "float32", *flags]


def results_in(folder):
    return [json.loads(text) for text in (folder / "out.jsonl").read_bytes().splitlines()]


def test_a_bad_line_fails_alone_and_an_interrupted_run_goes_on_where_it_stopped(
    tmp_path, tiny_vision, oracle
):
    chat = [user(noise(0), "what\u2028is é?")]
    good = [line(route, route, **question(route)) for route in (COMPLETIONS, RESPONSES, MESSAGES)]
    bad = {
        "{": "truncated",
        "[]": "Expected `object`",
        '{"custom_id": "no body", "url": "/v1/completions"}': "body",
        line("picture", messages=chat): "that of line 1",
        line("url", "/health"): "url is '/health'",
        line("method", method="GET"): "must be POST",
        line("stream", stream=True, **question(CHAT)): "stream is not supported",
        line("range", **question(CHAT) | {"temperature": -1}): "temperature must be",
        line("bytes", messages=[user("\udcff")]): "UTF-8",
    }
    long = [line(str(n), messages=[user("a")], max_tokens=200, ignore_eos=True) for n in range(12)]
    lines = [
        line("picture", messages=chat, max_tokens=8, temperature=0, return_token_ids=True),
        "",
        *good,
        " ",
        *bad,
        *long,
    ]
    (tmp_path / "in.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig", "surrogateescape"))
    output, arguments = tmp_path / "out.jsonl", command(tmp_path, tiny_vision, "--max-num-seqs", "2")

    in_background = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *arguments]  # as a script's `&` leaves it
    with subprocess.Popen(in_background, stderr=subprocess.PIPE, text=True) as first:
        while not (output.exists() and output.read_bytes().count(b"\n") >= 16):
            assert first.poll() is None, first.stderr.read()
            time.sleep(0.005)
        first.send_signal(signal.SIGTERM)
        assert "Traceback" not in first.communicate()[1]
    earlier = [result for result in results_in(tmp_path) if not result["error"]]
    assert (first.returncode, 4 < len(earlier) < 16) == (130, True)
    with output.open("ab") as file:
        file.write(b'{"id":"batch_req_00","custom')

    second = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "25/25" in second.stderr
    assert "16 requests were answered, and 9 failed" in second.stderr
    results = results_in(tmp_path)
    assert all(result in results for result in earlier)
    assert [result["custom_id"] for result in results[13:]] == [str(n) for n in range(12)]
    answer = ChatCompletion.model_validate(results[0]["response"]["body"])
    assert answer.choices[0].token_ids == oracle.chat(chat, 8).tokens
    assert [result["response"]["status_code"] for result in results[:4]] == [200] * 4
    for number, (result, cause) in enumerate(zip(results[4:], bad.values(), strict=False), 7):
        assert result["error"]["message"].startswith(f"line {number}: ")
        assert cause in result["error"]["message"]


TWO = [line("a", prompt="é"), line("b")]


def test_the_results_of_another_revision_are_not_taken_for_this_ones(tmp_path, tiny_vision):
    (tmp_path / "in.jsonl").write_text(line("a", COMPLETIONS, **question(COMPLETIONS)))
    subprocess.run(command(tmp_path, tiny_vision, "--revision", "v1"), check=True)
    same, other = (
        subprocess.run(command(tmp_path, tiny_vision, "--revision", name), capture_output=True, text=True)
        for name in ("v1", "v2")
    )
    assert "1 results of an earlier run are kept" in same.stderr
    assert (other.returncode, "is no result of this input and this model" in other.stderr) == (1, True)


@pytest.mark.parametrize("before_model", [["--model"], []], ids=["by its flag", "after the input"])
def test_a_model_that_is_given_leaves_every_served_name_a_name(tmp_path, tiny_vision, before_model):
    (tmp_path / "in.jsonl").write_text(line("a", COMPLETIONS, **question(COMPLETIONS) | {"model": "second"}))
    words = "-i", "in.jsonl", *before_model, tiny_vision, "-o", "out.jsonl"
    subprocess.run(
        [FOVEAL, "run-batch", *words, "--served-model-name", "first", "second"], cwd=tmp_path, check=True
    )
    assert results_in(tmp_path)[0]["response"]["body"]["model"] == "first"


def test_an_embedder_answers_lines_for_vectors_and_scores(tiny_vision, tmp_path):
    bodies = {"/v1/embeddings": {"input": ["a", "b"]}, "/score": {"queries": "a", "documents": "b"}}
    lines = (line(url, url, **body) for url, body in bodies.items())
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    subprocess.run(command(tmp_path, tiny_vision, "--runner", "pooling"), check=True)
    (a, b), (scored,) = (result["response"]["body"]["data"] for result in results_in(tmp_path))
    assert scored["score"] == pytest.approx(sum(map(float.__mul__, a["embedding"], b["embedding"])), abs=1e-5)


def requests_in(file, model="model"):
    with open_requests(file, model) as requests:
        return [(request.id, request.custom_id, request.body, request.problem) for request in requests]


@pytest.mark.parametrize(
    "data",
    [
        *("\r\n\r\n".join(TWO).encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
        b"".join(f"{text}\n".encode("utf-8-sig") for text in TWO),
        "\r".join(TWO).encode(),
    ],
    ids=["BOM", "UTF-16", "joined files", "CR"],
)
def test_a_file_is_read_as_people_save_it(tmp_path, data):
    (plain := tmp_path / "plain").write_text("\n".join(TWO))
    (saved := tmp_path / "saved").write_bytes(data)
    assert requests_in(saved) == requests_in(plain)
    assert [(name, json.loads(body)) for _, name, body, _ in requests_in(saved)] == [
        ("a", {"prompt": "é"}),
        ("b", {}),
    ]


def resume(folder, lines, model="model", output="out.jsonl"):
    """Answer the pending requests, and return their names. The one named b fails."""
    (folder / "in.jsonl").write_text("\n".join(lines))
    with (
        open_requests(folder / "in.jsonl", model) as requests,
        open_results(folder / output, requests) as results,
    ):
        left = [request for request in requests if request.id not in results]
        for request in left:
            results.add(
                Result(
                    request.id, request.custom_id, None, Problem("", "") if request.custom_id == "b" else None
                )
            )
        results.finish()
    return [request.custom_id for request in left]


def test_failures_and_new_lines_are_run_and_other_files_are_left_alone(tmp_path):
    assert [resume(tmp_path, TWO), resume(tmp_path, TWO)] == [["a", "b"], ["b"]]
    assert resume(tmp_path, [line("c"), TWO[0], line("b", mended=True)]) == ["c", "b"]
    assert [result["custom_id"] for result in results_in(tmp_path)] == ["c", "a", "b"]
    (tmp_path / "notes").write_text("no newline")
    for fields in ({"lines": [line("a")]}, {"model": "another"}, {"output": "notes"}, {"output": "in.jsonl"}):
        with pytest.raises(BatchError, match="choose another --output-file"):
            resume(tmp_path, **{"lines": [line("c"), *TWO]} | fields)
    assert (len(results_in(tmp_path)), (tmp_path / "notes").read_text()) == (3, "no newline")


def test_two_runs_never_write_one_file(tmp_path):
    resume(tmp_path, TWO)
    with (
        open_requests(tmp_path / "in.jsonl", "model") as requests,
        open_results(tmp_path / "out.jsonl", requests),
        pytest.raises(BatchError, match="another run"),
    ):
        resume(tmp_path, TWO)
