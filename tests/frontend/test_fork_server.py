"""A nursery that gives no child says why."""

from contextlib import closing

import pytest

from foveal.runtime import fork_server as nursery


@pytest.mark.parametrize(
    ("program", "reason"),
    [("import time; time.sleep(60)", "it took too long"), ("import os; os.read(0, 1)", "ended as it began")],
)
async def test_the_error_has_the_cause(tmp_path, monkeypatch, program, reason):
    (tmp_path / "broken.py").write_text(program)
    monkeypatch.setattr(nursery, "_IMPORT_SECONDS", 1 if "sleep" in program else 60)
    with (
        closing(nursery.ForkServer("broken", {"PYTHONPATH": str(tmp_path)}, fork_seconds=1)) as broken,
        pytest.raises(nursery.NoChild, match=reason),
    ):
        await broken.fork()
