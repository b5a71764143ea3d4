"""The `foveal` command. Each subcommand imports what it needs only when it runs, so that help is quick."""

import argparse
import sys

from foveal.cli import bench, drill, run_batch, serve
from foveal.errors import BatchError, BenchError, RequestError, StartError
from foveal_shared.logs import configure_logging


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="foveal", description="A serving engine for models that read images, video and sound."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    serve.add_to(commands.add_parser("serve", help="serve a model over HTTP", allow_abbrev=False))
    run_batch.add_to(commands.add_parser("run-batch", help="answer a file of requests", allow_abbrev=False))
    bench.add_to(commands.add_parser("bench", help="measure an OpenAI-compatible server", allow_abbrev=False))
    drill.add_to(commands.add_parser("drill", help="break a server on purpose", allow_abbrev=False))
    arguments = parser.parse_args()
    configure_logging("foveal", "frontend")
    try:
        arguments.run(arguments)
    except (BatchError, BenchError, RequestError, StartError) as error:
        sys.exit(f"foveal: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
