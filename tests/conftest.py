import functools
import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from foveal.models.download import find_model
from tests.support.checkpoints import WHISPER, save_vision_model
from tests.support.families import KINDS, save
from tests.support.oracle import Oracle
from tests.support.servers import serving
from tests.support.sites import Site
from tests.support.stores import MEDIA, empty_store

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
# Hypothesis also draws the literals of every imported module, so any edit would change every test's examples.
providers._get_local_constants = lambda: providers._local_constants


def pytest_configure(config):
    """Keep the tests out of the user's cache. It is set here, since collection builds the native kernel."""
    folder = tempfile.TemporaryDirectory(prefix="cache-of-foveal-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ["FOVEAL_CACHE_DIR"] = folder.name


@pytest.fixture(scope="session")
def tiny_vision(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("tiny-vision"))


@pytest.fixture(scope="session")
def oracle(tiny_vision):
    return Oracle(tiny_vision)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A function from a model type to the folder of its tiny checkpoint."""
    return functools.cache(lambda name: save(tmp_path_factory.mktemp(name), *KINDS[name].make()))


@pytest.fixture(scope="session")
def media_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture
def site():
    with Site() as running:
        yield running


@pytest.fixture(params=MEDIA)
def place(request, tmp_path):
    """An empty store: a folder, or a Redis."""
    with empty_store(request.param, tmp_path) as empty:
        yield empty


@pytest.fixture(scope="session")
async def shared_server(tiny_vision, media_folder):
    media = {"allowed_media_domains": ["127.0.0.1"], "allowed_local_media_path": str(media_folder)}
    async with serving(tiny_vision, kv_cache_mb=64, **media) as running:
        yield running


@pytest.fixture(scope="session")
async def shared_whisper():
    async with serving(find_model(WHISPER)) as running:
        yield running


@pytest.fixture
async def whisper(shared_whisper):
    yield shared_whisper
    await shared_whisper.audit()


@pytest.fixture
async def server(shared_server):
    """A server for the tiny vision model. After each test, the same engine must be up and hold nothing."""
    pids = shared_server.pipeline.backend.pids
    yield shared_server
    await shared_server.audit()
    assert shared_server.pipeline.backend.pids == pids
