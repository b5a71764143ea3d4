"""`foveal watch`."""

import argparse
import contextlib
import itertools

from foveal.cli.asking import add_asking_flags, begin, connection_of, fields_of
from foveal.cli.values import within

_MAX_TOKENS = 128


def add_to(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, within(float, 0.001, 86_400)
    add(
        "source",
        metavar="SOURCE",
        help="a camera's number or device, an rtsp:// or http(s):// URL, or a file",
    )
    add("question", metavar="QUESTION")
    when = parser.add_mutually_exclusive_group().add_argument
    when("--on-change", action="store_true", help="ask whenever the picture has changed (the default)")
    when("--every", type=positive, metavar="SECONDS", help="ask at this interval")
    add(
        "--max-frames",
        type=within(int, 1),
        default=1,
        metavar="N",
        help="the most frames that a question is about (%(default)s)",
    )
    add(
        "--fps",
        type=positive,
        metavar="N",
        help="frames to look at in a second (1, or --max-frames / --every)",
    )
    add_asking_flags(parser, _MAX_TOKENS)


def run(arguments: argparse.Namespace) -> None:
    from foveal.tools.watch.session import watch
    from foveal.tools.watch.source import frames_of

    begin()
    fps = arguments.fps or (arguments.max_frames / arguments.every if arguments.every else 1)
    settings = fields_of(arguments) | {
        "instructions": arguments.system_prompt,
        "max_frames": arguments.max_frames,
    }
    settings["max_output_tokens"] = settings.pop("max_tokens") or _MAX_TOKENS
    frames = frames_of(arguments.source, fps)
    first = list(itertools.islice(frames, 1))  # so that a bad source is refused before a model is loaded
    with contextlib.closing(frames), connection_of(arguments) as connection:
        watch(connection, settings, itertools.chain(first, frames), arguments.question, arguments.every)
