"""What `foveal chat` and `foveal watch` share: the flags of an answer, and the way to a server."""

import argparse
import logging
import os
import signal
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from foveal.cli.model_flags import DEFAULT_MODEL, add_loading_flags
from foveal.cli.serve import DEFAULT_PORT, KEY_VARIABLE
from foveal.cli.values import api_key, json_object, within
from foveal_shared.config import EngineConfig

if TYPE_CHECKING:
    from foveal.tools.chat.connection import Connection


def add_asking_flags(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    add, count = parser.add_argument, within(int, 1)
    add(
        "--max-pixels",
        type=count,
        metavar="N",
        help="fewer pixels give a faster answer: try 262144 (the model's)",
    )
    add("--mm-processor-kwargs", type=json_object, metavar="JSON", help="any other processor options")
    add("--system-prompt", metavar="TEXT", help="(none)")
    add("--max-tokens", type=count, metavar="N", help=f"the most tokens in an answer ({max_tokens})")
    add("--temperature", type=within(float, 0, 100), default=0, metavar="T", help="(%(default)s)")
    add(
        "--frequency-penalty",
        type=within(float, -2, 2),
        default=0.2,
        metavar="P",
        help="keeps a small model from repeating itself (%(default)s)",
    )
    add("--model", "--model-name", metavar="MODEL", help=f"(the running server's, or {DEFAULT_MODEL})")
    add(
        "--port",
        type=within(int, 1, 65535),
        default=DEFAULT_PORT,
        help="where to look for a server on this machine; without one the model is loaded here (%(default)s)",
    )
    add("--url", help="a server to use, and no other")
    add("--api-key", type=api_key, metavar="KEY", help=f"if the server wants one (${KEY_VARIABLE})")
    add_loading_flags(parser.add_argument_group("where the model is loaded here"))


def begin() -> None:
    """Quieten the log, and let SIGTERM stop a model that is loaded here."""
    logging.getLogger("foveal").setLevel(logging.WARNING)
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def fields_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags that are fields of a request."""
    given = vars(arguments)
    stated = {name: value for name in ("max_pixels", "pages") if (value := given.get(name))}
    fields = {name: given[name] for name in ("temperature", "frequency_penalty", "max_tokens")}
    return fields | {"mm_processor_kwargs": (arguments.mm_processor_kwargs or {}) | stated or None}


def connection_of(arguments: argparse.Namespace) -> AbstractContextManager["Connection"]:
    from foveal.tools.chat.connection import connect, find_or_start

    key = arguments.api_key or next(iter(os.environ.get(KEY_VARIABLE, "").split()), None)
    if arguments.url:
        return connect(arguments.url, key, arguments.model)
    settings = {
        name: value for name, value in vars(arguments).items() if name in EngineConfig.__struct_fields__
    }
    settings["model"] = arguments.model or DEFAULT_MODEL
    return find_or_start(arguments.port, key, arguments.model, settings)
