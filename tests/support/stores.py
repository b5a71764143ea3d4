"""A folder and a real Redis behind one interface, so that a test can look at entries and damage them."""

import logging
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest
import redis
from prometheus_client.parser import text_string_to_metric_families

MEDIA = ["folder", "redis"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class InFolder:
    def __init__(self, path):
        self.path, self.address = path, str(path)

    def entries(self):
        return {file.name: file.read_bytes() for file in self.path.glob("entries/*/*")}

    def put(self, name, data):
        (self.path / "entries" / name[:2]).mkdir(parents=True, exist_ok=True)
        (self.path / "entries" / name[:2] / name).write_bytes(data)

    def clear(self):
        shutil.rmtree(self.path.rename(self.path.with_name("cleared")))  # servers keep writing their records

    def drafts(self):
        return list(self.path.glob("drafts/*"))


class InRedis:
    def __init__(self, folder):
        self._folder, self.port = folder, free_port()
        self.address, self.client = f"redis://127.0.0.1:{self.port}", redis.Redis("127.0.0.1", self.port)

    def start(self):
        flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--logfile", "redis.log"]
        self.process = subprocess.Popen(["redis-server", *flags], cwd=self._folder)
        while self.process.poll() is None:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.005)
        raise AssertionError((self._folder / "redis.log").read_text())

    def stop(self):
        self.process.kill()
        self.process.wait()

    def entries(self):
        names = self.client.keys("foveal:" + "?" * 64)
        return {name.decode().removeprefix("foveal:"): self.client.get(name) for name in names}

    def put(self, name, data):
        self.client.set(f"foveal:{name}", data)

    def clear(self):
        self.client.flushall()


@contextmanager
def empty_store(medium, folder):
    if medium == "folder":
        yield InFolder(folder / "store")
        return
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    store = InRedis(folder)
    store.start()
    try:
        yield store
    finally:
        store.client.close()
        store.stop()


async def counted(server, name, **labels):
    """The sum of a counter's series that have these labels, from `/metrics`."""
    families = text_string_to_metric_families((await server.http.get("/metrics")).raise_for_status().text)
    samples = [s for family in families for s in family.samples if s.name == f"foveal_{name}_total"]
    assert samples
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


async def flush(server):
    for supervisor in server.pipeline.backend._supervisors:
        await supervisor.inspect(flush=True)


def warnings_in(caplog):
    records = (record for record in caplog.records if record.name == "foveal.pipeline.startup")
    return [record.getMessage() for record in records if record.levelno >= logging.WARNING]
