"""A fork server that gives no child says why."""

from contextlib import closing

import pytest

from foveal.runtime import fork_server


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
