"""`foveal run-batch`."""

import argparse
import sys
from pathlib import Path

from foveal.cli.model_flags import add_model_flags, early_fork_server, read_configs


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-i",
        "--input-file",
        type=Path,
        required=True,
        metavar="FILE",
        help="requests, in OpenAI's batch format",
    )
    add("-o", "--output-file", type=Path, required=True, metavar="FILE", help="results; a rerun resumes it")
    add("--model", dest="named_model", metavar="MODEL", help="vLLM's way to give MODEL")
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from asyncio import CancelledError

    import uvloop

    from foveal.tools.batch.requests import open_requests
    from foveal.tools.batch.results import open_results
    from foveal.tools.batch.run import answer_all

    arguments.model = arguments.named_model or arguments.model
    name = arguments.served_model_name or arguments.model
    with (
        open_requests(arguments.input_file, arguments.model) as requests,
        open_results(arguments.output_file, requests) as results,
    ):
        if kept := len(results):
            print(f"{kept} results of an earlier run are kept", file=sys.stderr)
        if kept < len(requests.ids):
            with early_fork_server(arguments) as fork_server:
                try:
                    uvloop.run(answer_all(*read_configs(arguments), name, fork_server, requests, results))
                except CancelledError:
                    raise KeyboardInterrupt from None
        results.finish()
    print(
        f"{len(results) - results.failed} requests were answered, and {results.failed} failed",
        file=sys.stderr,
    )
    if results.failed:
        print(f"the first failure: {results.first_failure}", file=sys.stderr)
