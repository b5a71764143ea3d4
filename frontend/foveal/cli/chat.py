"""`foveal chat`."""

import argparse
import logging
import os
import signal

from foveal.cli.model_flags import DEFAULT_MODEL, add_loading_flags
from foveal.cli.serve import DEFAULT_PORT, KEY_VARIABLE
from foveal.cli.values import api_key, json_object, within
from foveal_shared.config import EngineConfig


def add_to(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, within(int, 1)
    add(
        "words",
        nargs="*",
        metavar="FILE|QUESTION",
        help="images, documents, clips, sounds or their URLs, then a question",
    )
    add("-i", "--interactive", action="store_true", help="go on after the answer, as without a question")
    add(
        "--max-pixels",
        type=count,
        metavar="N",
        help="fewer pixels give a faster answer: try 262144 (the model's)",
    )
    add("--pages", metavar="PAGES", help="of a document, such as 1-3,7 (all)")
    add("--mm-processor-kwargs", type=json_object, metavar="JSON", help="any other processor options")
    add("--system-prompt", metavar="TEXT", help="(none)")
    add("--max-tokens", type=count, metavar="N", help="the most tokens in an answer (1024)")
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


def run(arguments: argparse.Namespace) -> None:
    from foveal.tools.chat.connection import connect, find_or_start
    from foveal.tools.chat.files import split_arguments
    from foveal.tools.chat.repl import converse
    from foveal.tools.chat.session import Session

    logging.getLogger("foveal").setLevel(logging.WARNING)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    attachments, question = split_arguments(arguments.words)
    key = arguments.api_key or next(iter(os.environ.get(KEY_VARIABLE, "").split()), None)
    stated = {name: value for name in ("max_pixels", "pages") if (value := getattr(arguments, name))}
    options = (arguments.mm_processor_kwargs or {}) | stated
    fields = {name: getattr(arguments, name) for name in ("temperature", "frequency_penalty", "max_tokens")}
    settings = {
        name: value for name, value in vars(arguments).items() if name in EngineConfig.__struct_fields__
    }
    settings["model"] = arguments.model or DEFAULT_MODEL
    with (
        connect(arguments.url, key, arguments.model)
        if arguments.url
        else find_or_start(arguments.port, key, arguments.model, settings)
    ) as connection:
        session = Session(
            connection, arguments.system_prompt, fields | {"mm_processor_kwargs": options or None}
        )
        if question and not arguments.interactive:
            session.ask(attachments, question)
        else:
            converse(session, attachments, question)
