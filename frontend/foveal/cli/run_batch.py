"""`foveal run-batch`."""

import argparse
import json
import os
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from foveal.cli.model_flags import (
    DEFAULT_MODEL,
    add_model_flags,
    early_fork_server,
    read_configs,
    take_model_from_names,
)
from foveal.cli.values import within
from foveal.errors import BatchError, quoted
from foveal_shared.keys import digest

_MAX_TOKENS = 4096
# With the prompt and the schema, the flags that decide an answer.
_DECIDING = (
    "model",
    "revision",
    "mmproj",
    "tokenizer",
    "quantization",
    "chat_template",
    "mm_processor_kwargs",
    "media_io_kwargs",
)


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-i",
        "--input-file",
        type=Path,
        nargs="+",
        action="extend",
        required=True,
        metavar="FILE",
        help="requests in OpenAI's batch format, or with --prompt any files and folders",
    )
    add("-o", "--output-file", type=Path, required=True, metavar="FILE", help="results; a rerun resumes it")
    add("--prompt", metavar="TEXT", help="a question for each picture, clip and page; -o is .csv or .jsonl")
    add(
        "--schema", type=Path, metavar="FILE", help="a JSON schema for the answers; its fields become columns"
    )
    add("--max-tokens", type=within(int, 1), metavar="N", help=f"in an answer to --prompt ({_MAX_TOKENS})")
    add("--model", dest="named_model", metavar="MODEL", help="vLLM's way to give MODEL")
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    arguments.model = arguments.named_model or arguments.model
    (_run_requests if arguments.prompt is None else _run_question)(arguments)


def _run_requests(arguments: argparse.Namespace) -> None:
    from foveal.tools.batch.requests import open_requests
    from foveal.tools.batch.results import open_results
    from foveal.tools.batch.run import answer_all

    path, *others = arguments.input_file
    if len(others) == 1 and arguments.model == DEFAULT_MODEL and others[0].suffix != path.suffix:
        arguments.model = str(others.pop())  # MODEL may come anywhere
    take_model_from_names(arguments)
    if others or path.is_dir() or arguments.schema or arguments.max_tokens:
        raise BatchError("a folder, several files, --schema and --max-tokens need a question; give --prompt")
    with (
        open_requests(path, "@".join(filter(None, (arguments.model, arguments.revision)))) as requests,
        open_results(arguments.output_file, requests) as results,
    ):
        if kept := len(results):
            print(f"{kept} results of an earlier run are kept", file=sys.stderr)
        if kept < len(requests.ids):
            with early_fork_server(arguments) as fork_server:
                _run(answer_all(*read_configs(arguments), fork_server, requests, results))
        results.finish()
    _report("requests", len(results), results.failed, results.first_failure)


def _run_question(arguments: argparse.Namespace) -> None:
    from foveal.server.reading.fields import Reader
    from foveal.server.reading.formats import relaxed_grammar
    from foveal.tools.batch.folders import list_files
    from foveal.tools.batch.questions import Question, ask_all
    from foveal.tools.batch.rows import Csv, JsonLines
    from foveal.tools.batch.table import open_table

    take_model_from_names(arguments)
    output, schema, reader = arguments.output_file, _read_schema(arguments.schema), Reader()
    suffix = output.suffix.lower()
    if suffix not in (".csv", ".jsonl") and (output.is_file() or not output.exists()):
        raise BatchError(f"--output-file is {output}, but must end in .csv or .jsonl")
    if output.resolve() in map(Path.resolve, arguments.input_file):
        raise BatchError(f"{output} is an input file; choose another --output-file")
    grammar = None if schema is None else relaxed_grammar(reader, schema, "--schema")
    for warning in reader.notes:
        print(f"warning: {warning}", file=sys.stderr)
    question = Question(arguments.prompt, grammar, arguments.max_tokens or _MAX_TOKENS)
    deciding = json.dumps([arguments.prompt, schema, *(getattr(arguments, name) for name in _DECIDING)])
    fields = listed if isinstance(listed := (schema or {}).get("properties"), dict) else {}
    files = list_files(arguments.input_file, [output, *filter(None, [arguments.schema])])
    layout = (Csv if suffix == ".csv" else JsonLines)(fields)
    with open_table(output, layout, files, digest(os.fsencode(deciding)).hex()) as table:
        if kept := len(table.rows):
            print(f"{kept} rows of an earlier run are kept", file=sys.stderr)
        if pending := [file for file in files if not table.is_done(file)]:
            with early_fork_server(arguments) as fork_server:
                _run(ask_all(*read_configs(arguments)[:2], fork_server, question, pending, table))
    failures = [f"{quoted(row.file, 300)}: {row.error}" for row in table.rows if row.error]
    _report("rows", len(table.rows), len(failures), next(iter(failures), None))


def _read_schema(path: Path | None) -> dict[str, Any] | None:
    if path is None:
        return None
    try:
        schema = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BatchError(
            f"cannot read --schema {path}: {getattr(error, 'strerror', None) or error}"
        ) from error
    if not isinstance(schema, dict):
        raise BatchError(f"--schema {path} must hold a JSON object")
    return schema


def _run(work: Coroutine[Any, Any, None]) -> None:
    from asyncio import CancelledError

    import uvloop

    try:
        uvloop.run(work)
    except CancelledError:
        raise KeyboardInterrupt from None


def _report(noun: str, total: int, failed: int, first_failure: str | None) -> None:
    print(f"{total - failed} {noun} were answered, and {failed} failed", file=sys.stderr)
    if failed:
        print(f"the first failure: {first_failure}", file=sys.stderr)
