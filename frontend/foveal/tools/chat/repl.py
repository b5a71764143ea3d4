"""Read questions and commands, a line at a time, until the input ends."""

import contextlib
import io
import os
import shlex
import sys
from collections.abc import Sequence

from foveal.errors import ChatError, quoted
from foveal.tools.chat.files import Attachment, attach
from foveal.tools.chat.session import BadFile, Session

_HELP = "/add FILE attaches a file, /clear starts again, and /exit or Ctrl-D leaves. Ctrl-C stops an answer."


def converse(session: Session, attachments: Sequence[Attachment], question: str) -> None:
    """Run the chat loop. At a terminal it goes on after an error, and with piped input it stops."""
    pending, at_a_terminal = list(attachments), sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # the session rejects a line that is not UTF-8
    if at_a_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  it gives `input` a history and editing keys
        print(_HELP, file=sys.stderr)
    while line := question or _read(at_a_terminal):
        question = ""
        if line in ("/exit", "/quit"):
            return
        try:
            _handle_line(line, session, pending)
        except (ChatError, KeyboardInterrupt) as error:
            if not at_a_terminal:
                raise
            if isinstance(error, BadFile):
                pending.remove(error.attachment)
            print(f"foveal: {error}" if isinstance(error, ChatError) else "[stopped]", file=sys.stderr)
    if pending and not at_a_terminal:
        raise ChatError(f"no question came about {quoted(pending[0].name, 300)}; give one after the file")


def _read(at_a_terminal: bool) -> str | None:
    try:
        while not (line := input("> " if at_a_terminal else "").strip()):
            pass
    except EOFError:
        print(end="\n" if at_a_terminal else "", file=sys.stderr)
        return None
    return line


def _handle_line(line: str, session: Session, pending: list[Attachment]) -> None:
    command, _, rest = line.partition(" ")
    if command == "/add":
        pending += [attach(name) for name in _names_in(rest.strip())]
    elif line == "/clear":
        session.clear()
        pending.clear()
    elif line == "/help":
        print(_HELP, file=sys.stderr)
    elif line[0] == "/" and line[1:].isalpha():
        raise ChatError(f"there is no command {quoted(line)}. {_HELP}")
    else:
        turns = session.turns
        try:
            session.ask(pending, line)
        finally:
            if session.turns > turns:
                pending.clear()


def _names_in(text: str) -> list[str]:
    """Parse one path as it was typed, or the quoted paths that a terminal writes for dropped files."""
    if not text:
        raise ChatError("/add needs a file or a URL")
    with contextlib.suppress(ValueError):
        if not os.path.exists(os.path.expanduser(text)):
            return shlex.split(text)
    return [text]
