"""Fixtures for the playground's tests."""

import pytest

from tests.support.browser import chromium, visiting


@pytest.fixture(scope="module")
def chromium_flags():
    """A test module overrides this to launch Chromium with flags."""
    return ()


@pytest.fixture(scope="module")
async def browser(chromium_flags):
    async with chromium(*chromium_flags) as launched:
        yield launched


@pytest.fixture
async def page(browser, server):
    """The playground of the shared server."""
    async with visiting(browser, server.url) as opened:
        yield opened
