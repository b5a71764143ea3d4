import pytest
from hypothesis import HealthCheck, settings

from tests.support.checkpoints import save_vision_model
from tests.support.oracle import Oracle
from tests.support.servers import serving

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_vision(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("tiny-vision"))


@pytest.fixture(scope="session")
def oracle(tiny_vision):
    return Oracle(tiny_vision)


@pytest.fixture(scope="session")
async def shared_server(tiny_vision):
    async with serving(tiny_vision, kv_cache_mb=64) as running:
        yield running


@pytest.fixture
async def server(shared_server):
    """The tiny vision model, served. After each test the same engine is up, and holds nothing."""
    pids = shared_server.pipeline.backend.pids
    yield shared_server
    await shared_server.audit()
    assert shared_server.pipeline.backend.pids == pids
