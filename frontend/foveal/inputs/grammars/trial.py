"""The fork server of grammar checks. A child compiles some grammars, under limits that kill it."""

import os
import resource
import socket

from llguidance import LLTokenizer

from foveal_shared.forks import send, serve_forks
from foveal_shared.grammars import compile_grammar

CPU_SECONDS = 2
_LIMITS = {
    resource.RLIMIT_CORE: 0,
    resource.RLIMIT_CPU: CPU_SECONDS,
    resource.RLIMIT_DATA: 2**30,
    # Compiling recurses, and the engine's threads have at least four times this.
    resource.RLIMIT_STACK: 2**19,
}


def _compile_all(link: socket.socket, larks: list[str]) -> None:
    """Send `None` for each grammar that compiles, and stop after sending the first error."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a crash is the caller's error, and not for the log
    for kind, limit in _LIMITS.items():
        resource.setrlimit(kind, (limit, limit))
    tokenizer = LLTokenizer("byte")
    try:
        for lark in larks:
            compile_grammar(tokenizer, lark)
            send(link, None)
    except ValueError as error:
        send(link, str(error))
    link.recv(1)  # the frontend looks this process up by its pid, so it stays until it is let go


if __name__ == "__main__":
    serve_forks(list[str], _compile_all)
