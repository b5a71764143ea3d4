"""The fork server, and the grammar checks that it starts."""

import asyncio
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
import uvloop

from foveal.inputs.grammars.check import GrammarCheck
from foveal.inputs.grammars.rules import of_choice
from foveal.runtime import fork_server
from foveal_shared.forks import send


@pytest.mark.parametrize(
    ("program", "reason"),
    [("import time; time.sleep(60)", "it took too long"), ("import os; os.read(0, 1)", "ended as it began")],
)
async def test_the_error_has_the_cause(tmp_path, monkeypatch, program, reason):
    (tmp_path / "broken.py").write_text(program)
    monkeypatch.setattr(fork_server, "_IMPORT_SECONDS", 1 if "sleep" in program else 60)
    with (
        closing(fork_server.ForkServer("broken", {"PYTHONPATH": str(tmp_path)}, fork_seconds=1)) as broken,
        pytest.raises(fork_server.ForkError, match=reason),
    ):
        await broken.fork()


ECHO = """
import os
from foveal_shared.forks import receive, send, serve_forks

def echo(link, order):
    send(link, order)
    send(link, receive(link).decode(bytes))
    os._exit(3)

serve_forks(bytes, echo, after_exit=len if os.environ["REPORTS"] else None)
"""


def echoing(folder, reports=""):
    (folder / "echo.py").write_text(ECHO)
    environment = {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path]), "REPORTS": reports}
    return closing(fork_server.ForkServer("echo", environment, fork_seconds=60))


@pytest.mark.parametrize("size", [0, 2**14 - 3, 2**14 - 2, 2**24])
async def test_a_message_of_any_size_arrives_whole_and_the_exit_status_follows(tmp_path, size):
    order, message = os.urandom(size), os.urandom(size)
    with echoing(tmp_path, reports="yes") as server, closing(await server.fork(order)) as child:
        send(child.link, message)
        assert [await child.receive(kind) for kind in (bytes, bytes, int)] == [order, message, 3]


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_child_that_dies_with_a_message_unread_is_noticed(tmp_path, run):
    async def main():
        with echoing(tmp_path) as server, closing(await server.fork(b"")) as child:
            await child.receive(bytes)
            child.process.suspend()
            send(child.link, b"unread")
            asyncio.get_running_loop().call_soon(child.kill)
            with pytest.raises(ConnectionError):
                await child.receive(bytes)
            assert child.has_ended

    with ThreadPoolExecutor() as threads:  # this thread's event loop belongs to the other tests
        threads.submit(run, main()).result()


async def test_grammar_checks_share_a_fork_server_that_is_replaced_if_it_dies():
    with closing(GrammarCheck(cores=2)) as check:

        async def server_after(text):
            await check.check([of_choice([text], "choice")], b"")
            return psutil.Process(check._fork_server._running[0].pid)

        first = await server_after("a")
        assert await server_after("b") == first
        first.kill()
        assert await server_after("c") != first


async def test_a_grammar_check_passes_though_it_is_done_before_the_busy_frontend_looks(monkeypatch):
    class FoundLate(psutil.Process):
        def __init__(self, pid):
            time.sleep(0.5)
            super().__init__(pid)

    monkeypatch.setattr(fork_server.psutil, "Process", FoundLate)
    with closing(GrammarCheck(cores=2)) as check:
        await check.check([of_choice(["a"], "choice")], b"")
        assert len(check._passed) == 1
