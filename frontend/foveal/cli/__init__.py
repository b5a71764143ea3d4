"""The `foveal` command. Each subcommand delays its slow imports until it runs, so that `--help` is quick."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from foveal.cli import bench, chat, drill, run_batch, serve, watch
from foveal.cli.parser import Parser, guess
from foveal.errors import CommandError, RequestError
from foveal_shared.logs import configure_logging

_COMMANDS = {
    "serve": (serve, "serve a model over HTTP, with a playground for the browser"),
    "chat": (chat, "ask about an image, a document, a clip or a sound"),
    "watch": (watch, "ask about a camera, a stream or a video as it changes"),
    "run-batch": (run_batch, "answer a file of requests, or one question about many files"),
    "bench": (bench, "measure an OpenAI-compatible server"),
    "drill": (drill, "break a server on purpose"),
}


def main() -> None:
    arguments = read_arguments(sys.argv[1:])
    configure_logging("foveal", "frontend")
    try:
        arguments.run(arguments)
    except (CommandError, RequestError) as error:
        sys.exit(f"foveal: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


def read_arguments(words: Sequence[str]) -> argparse.Namespace:
    if not words or words[0] not in _COMMANDS:
        _exit_without_a_command(words)
    return parser_of(words[0]).read(words[1:])


def _exit_without_a_command(words: Sequence[str]) -> NoReturn:
    listed = "".join(f"\n  {name:<11}{job}" for name, (_, job) in _COMMANDS.items())
    parser = Parser(
        prog="foveal",
        usage="foveal COMMAND ...",
        description=f"A serving engine for models that read images, video and sound.\n\ncommands:{listed}",
        epilog='To begin: `foveal serve`, or `foveal chat photo.jpg "What is this?"`.',
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    if words and not words[0].startswith("-"):
        parser.error(f"there is no command {words[0]!r}{guess(words[0], _COMMANDS)}")
    if parser.read(words[:1]).version:
        from importlib.metadata import version

        print(f"foveal {version('foveal')}")
        parser.exit()
    parser.exit(2, parser.format_help())


def parser_of(command: str) -> Parser:
    module, job = _COMMANDS[command]
    parser = Parser(prog=f"foveal {command}", description=f"{job[0].upper()}{job[1:]}.")
    module.add_to(parser)
    parser.set_defaults(run=module.run)
    return parser
