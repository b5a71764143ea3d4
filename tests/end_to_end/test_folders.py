"""`foveal run-batch --prompt`: one question about each picture, clip and page of some folders."""

import csv
import io
import json
import os
import signal
import subprocess
import time

import pytest

from foveal.errors import BatchError
from foveal.tools.batch.folders import list_files
from foveal.tools.batch.rows import Csv, JsonLines, Row
from foveal.tools.batch.table import open_table
from tests.support.clips import film, moving
from tests.support.documents import book, drawn, locked
from tests.support.pictures import noise, user
from tests.support.servers import FOVEAL, refusal


def command(model, *flags, output="out.csv"):
    return [
        FOVEAL,
        "run-batch",
        model,
        "-i",
        "scans",
        "--prompt",
        "what?",
        "-o",
        output,
        "--dtype",
        "float32",
        *flags,
    ]


def rows_in(data):
    return list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline="")))


@pytest.fixture
def scans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scans" / "more").mkdir(parents=True)
    return tmp_path / "scans"


def test_each_file_and_page_gets_its_row_and_a_bad_file_fails_alone(scans, tiny_vision, oracle):
    paper = book("one", "two")
    files = {
        "10.pdf": paper,
        "2.pdf": locked(),
        ".DS_Store": b"\0",
        "more/a.mp4": film(moving(3)),
        "more/b.txt": b"a fox",
    }
    for name, data in (files | {os.fsdecode(b"caf\xe9.png"): b"<html>"}).items():
        (scans / name).write_bytes(data)
    noise(0).save(scans / "1.PNG")
    arguments = command(
        tiny_vision, "--max-tokens", "6", "--mm-processor-kwargs", '{"dpi": 72}', output="out.jsonl"
    )
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    rows = [json.loads(line) for line in (scans.parent / "out.jsonl").read_bytes().splitlines()]
    names = ["1.PNG", "2.pdf", "10.pdf", "10.pdf", "caf\\xe9.png", "more/a.mp4", "more/b.txt"]
    assert [row["file"] for row in rows] == [f"scans/{name}" for name in names]
    assert [row["page"] for row in rows] == [None, None, 1, 2, None, None, None]
    assert [row["answer"] is None for row in rows] == [False, True, False, False, True, False, False]
    for number, picture in ((0, noise(0)), (2, drawn(paper)), (3, drawn(paper, 1))):
        assert rows[number]["answer"] in [
            text.strip() for text in oracle.chat([user(picture, "what?")], 6).texts
        ]
    assert rows[0]["error"] == "the answer was cut off (--max-tokens)"
    assert rows[1]["error"].startswith("the file is an encrypted PDF")
    assert "7/7" in done.stderr


def test_a_killed_run_goes_on_and_a_schema_s_fields_are_columns(scans, tiny_vision):
    fields = {
        "page": {"const": "=1+1"},
        "sum": {"const": -5},
        "tags": {"const": ["a"]},
        "note": {"pattern": "^[a-z]{100}$", "type": "string"},
    }
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    (scans / "schema.json").write_text(json.dumps(schema), "utf-16")
    (scans / "book.pdf").write_bytes(book(*map(str, range(24))))
    arguments, output = (
        command(tiny_vision, "--schema", "scans/schema.json", "--max-num-seqs", "1"),
        scans.parent / "out.csv",
    )
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as first:
        while not (output.exists() and output.read_bytes().count(b"\r\n") > 2):
            assert first.poll() is None
            time.sleep(0.005)
        first.send_signal(signal.SIGKILL)
    before = rows_in(output.read_bytes())
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    rows = rows_in(output.read_bytes())
    assert len(before) <= int(done.stderr.partition(" rows of an earlier run are kept")[0]) < 24
    assert (rows[: len(before)], [row["page"] for row in rows]) == (before, list(map(str, range(1, 25))))
    assert list(rows[0]) == ["file", "page", "answer", "error", "answer.page", "sum", "tags", "note"]
    assert [rows[0][name] for name in ("error", "answer.page", "sum", "tags")] == ["", "'=1+1", "-5", '["a"]']
    again = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert again.stderr.splitlines() == [
        "24 rows of an earlier run are kept",
        "24 rows were answered, and 0 failed",
    ]
    assert "has the answers to another question" in refusal(*arguments[1:], "--prompt", "why?")
    assert rows_in(output.read_bytes()) == rows


@pytest.mark.parametrize("text", ["=1+1", "+a", "-a", "@SUM(1)", "\t=1", "\r=1", " \n=1", "\uff1d1", "-1+1"])
def test_no_cell_is_a_formula(text):
    form = Csv([text])
    (row,) = rows_in(form.header + form.encode(Row(text, 1, json.dumps({text: text}), text, "", "")))
    safe = "'" + text.replace("\r", "\n")
    assert (row["file"], row["error"], row[safe]) == (safe, safe, safe)


@pytest.fixture(params=[Csv, JsonLines])
def table(request, scans):
    for name in "abc":
        (scans / name).write_text(name)
    return lambda *inputs: open_table(
        scans.parent / "out", request.param(()), list_files(inputs or [scans], ()), "question"
    )


def test_only_failures_and_changed_files_are_asked_again(table, scans):
    a, b, c = list_files([scans], ())
    with table() as first:
        first.add(c, None, "line\r\nbreak", None, 1)
        first.add(b, None, None, "failed", 1)
        first.add(a, None, "old", None, 1)
        with pytest.raises(BatchError, match="another run is writing"), table():
            pass
    (scans / "a").write_text("changed")
    output = scans.parent / "out"
    output.write_bytes(output.read_bytes()[:-3])  # as a full disk leaves it
    with table() as second:
        assert list(map(second.is_done, list_files([scans], ()))) == [False, False, True]
    with table(scans / "b") as third:
        assert [row.answer for row in third.rows] == ["line\r\nbreak"]
    output.unlink()
    with table() as fresh:
        assert fresh.rows == []


def test_an_output_that_was_edited_or_is_another_file_is_left_alone(table, scans):
    output = scans.parent / "out"
    with table() as first:
        first.add(list_files([scans], ())[0], None, "a fox", None, 1)
    for data in (output.read_bytes().replace(b"fox", b"dog"), b"my notes"):
        output.write_bytes(data)
        with pytest.raises(BatchError, match="has been changed"), table():
            pass
        assert output.read_bytes() == data


def test_a_run_that_answered_nothing_does_not_hold_up_another_question(table, scans):
    with open_table(scans.parent / "out", Csv(["total"]), list_files([scans], ()), "a mistake"):
        pass
    with table() as second:
        assert second.rows == []


def test_linked_folders_are_followed_once(scans):
    (scans / "more" / "a").write_text("a")
    (scans / "more" / "up").symlink_to(scans)
    (scans / "gone").symlink_to("nowhere")
    assert [file.path.name for file in list_files([scans, scans / "more"], ())] == ["gone", "a"]


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("-i scans -o out.jsonl", "give --prompt"),
        ("-i scans --prompt a -o out.xlsx", "must end in .csv or .jsonl"),
        ("-i scans --prompt a -o out.csv", "there are no files in scans"),
        ("-i scnas --prompt a -o out.csv", "there is no file or folder scnas"),
        ("-i scans --prompt a -o out.csv --schema scans", "cannot read --schema"),
    ],
)
def test_a_wrong_command_says_what_would_work(scans, words, problem):
    assert problem in refusal("run-batch", *words.split())
