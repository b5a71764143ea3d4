"""`foveal chat`."""

import argparse

from foveal.cli.asking import add_asking_flags, begin, connection_of, fields_of


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "words",
        nargs="*",
        metavar="FILE|QUESTION",
        help="images, documents, clips, sounds or their URLs, then a question",
    )
    add("-i", "--interactive", action="store_true", help="go on after the answer, as without a question")
    add("--pages", metavar="PAGES", help="of a document, such as 1-3,7 (all)")
    add_asking_flags(parser, 1024)


def run(arguments: argparse.Namespace) -> None:
    from foveal.tools.chat.files import split_arguments
    from foveal.tools.chat.repl import converse
    from foveal.tools.chat.session import Session

    begin()
    attachments, question = split_arguments(arguments.words)
    with connection_of(arguments) as connection:
        session = Session(connection, arguments.system_prompt, fields_of(arguments))
        if question and not arguments.interactive:
            session.ask(attachments, question)
        else:
            converse(session, attachments, question)
