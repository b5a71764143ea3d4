"""Drive the playground in a real Chromium."""

import asyncio
import base64
import os
import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright, expect

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
UNREACHABLE = "The server cannot be reached. Is foveal serve still running?"

needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
expect.set_options(timeout=12_000)


@asynccontextmanager
async def chromium(*flags):
    async with async_playwright() as playwright:
        # Chromium's own sandbox cannot start under root.
        launched = await playwright.chromium.launch(
            executable_path=CHROMIUM, chromium_sandbox=os.getuid() != 0, args=flags
        )
        yield launched
        await launched.close()


@asynccontextmanager
async def visiting(browser, url, before=None, **options):
    """No script of the page may fail, and no request may leave for another address.

    `before` is a coroutine function that gets the page before it loads.
    """
    page, errors, urls = await browser.new_page(**options), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: "Content Security" in line.text and errors.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    page.on("websocket", lambda socket: urls.append(socket.url.replace("ws", "http", 1)))
    page.on("filechooser", lambda chooser: None)  # Playwright takes a moment to begin catching these
    try:
        if before:
            await before(page)
        await page.goto(url)
        await expect(page.locator("#send")).to_be_enabled()
        yield page
    finally:
        await page.close()
        assert not errors
    assert all(each.removeprefix("blob:").startswith(url) for each in urls)


class Proxy:
    """A port in front of a server, which a test can cut off or point at another server."""

    def __init__(self, url):
        self._writers = set()
        self.point_at(url)

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self.point_at(None)
        self._listener.close()

    def point_at(self, url):
        """Drop every connection. With `None`, each new one is dropped too."""
        self._port = url and int(url.rpartition(":")[2])
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, reader, writer):
        self._writers.add(writer)
        if not self._port:
            writer.transport.abort()
            return
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer), return_exceptions=True)


async def _copy(reader, writer):
    try:
        while data := await reader.read(2**16):
            writer.write(data)
    finally:
        writer.close()


def file(name, data, kind="image/png"):
    return {"name": name, "mimeType": kind, "buffer": data}


def press(page, name):
    return page.get_by_role("button", name=name, exact=True).click()


async def counted(page, count, unit="prompt tokens"):
    await expect(page.locator("#count[aria-busy=false]")).to_have_text(f"{count:,} {unit}")


async def ask(page, question):
    await page.get_by_label("Message").fill(question)
    await page.keyboard.press("Enter")


async def answer_to(page, question):
    earlier = await page.locator(".assistant").count()
    await ask(page, question)
    answer = page.locator(".assistant").nth(earlier)
    await expect(answer).to_have_attribute("aria-busy", "false")
    return answer


async def drop(page, event, *files, text=""):
    """As the browser delivers dropped or pasted files."""
    script = """([event, files, text]) => {
        const transfer = new DataTransfer();
        for (const [name, type, data] of files) {
            transfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name, {type}));
        }
        if (text) transfer.setData("text/plain", text);
        const fields = {bubbles: true, cancelable: true, dataTransfer: transfer, clipboardData: transfer};
        document.body.dispatchEvent(new (event === "drop" ? DragEvent : ClipboardEvent)(event, fields));
    }"""
    listed = [[each["name"], each["mimeType"], base64.b64encode(each["buffer"]).decode()] for each in files]
    await page.evaluate(script, [event, listed, text])
