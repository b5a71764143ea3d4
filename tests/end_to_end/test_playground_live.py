"""The playground's live view, with Chromium's fake camera and screen."""

import json
import re
from contextlib import asynccontextmanager

import numpy as np
import pytest
from playwright.async_api import expect

from tests.support.browser import (
    UNREACHABLE,
    Proxy,
    answer_to,
    ask,
    chromium,
    counted,
    drop,
    file,
    needs_chromium,
    press,
    visiting,
)
from tests.support.payloads import fronting
from tests.support.pictures import encoded, noise, user
from tests.support.servers import eventually, serving

pytestmark = needs_chromium

WIDTH, HEIGHT = 384, 288
FAKES = ("--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream")
KEY = "clé, (1)/%41"
# The boxes of the marked tiles, as fractions of the picture on the screen, once only some are marked.
MARKED = """() => new Promise((resolve) => {
    const look = () => {
        const marked = [...document.querySelectorAll("#tiles .changed:not(.whole)")];
        if (!marked.length || !document.querySelector("#tiles rect:not(.changed)")) return;
        const whole = document.querySelector("#tiles .whole").getBBox();
        const boxes = marked.map((tile) => tile.getBBox());
        resolve(boxes.map(({ x, y, width, height }) => [x, y, x + width, y + height].map(
            (side, index) => side / (index % 2 ? whole.height : whole.width))));
    };
    new MutationObserver(look).observe(document.querySelector("#tiles"), { childList: true });
})"""


def clip_with_one_moving_corner():
    """A Y4M file in which only the top right corner changes, in every frame."""
    rng = np.random.default_rng(0)
    still = np.add.outer(np.arange(HEIGHT), np.arange(WIDTH)) // 4 + 30
    parts = [f"YUV4MPEG2 W{WIDTH} H{HEIGHT} F10:1 Ip A1:1 C420jpeg\n".encode()]
    for _ in range(37):
        frame = still.astype(np.uint8)
        frame[8:56, -56:-8] = np.kron(rng.integers(16, 235, (3, 3)), np.ones((16, 16)))
        parts += [b"FRAME\n", frame.tobytes(), b"\x80" * (WIDTH * HEIGHT // 2)]
    return b"".join(parts)


@pytest.fixture(scope="module")
def chromium_flags(tmp_path_factory):
    clip = tmp_path_factory.mktemp("camera") / "corner.y4m"
    clip.write_bytes(clip_with_one_moving_corner())
    return *FAKES, f"--use-file-for-fake-video-capture={clip}"


@asynccontextmanager
async def watching(browser, url, button="Use camera", before=None):
    """Yield the page and the events of its sockets, in both directions."""
    events = []

    def record(socket):
        for direction in ("framesent", "framereceived"):
            socket.on(direction, lambda data: events.append(json.loads(data)))

    async with visiting(browser, url, before) as page:
        page.on("websocket", record)
        await press(page, button)
        yield page, events


def created(events, part):
    items = [event["item"] for event in events if event["type"] == "conversation.item.create"]
    return [item for item in items if item["content"][0]["type"] == part]


async def looked(page):
    await expect(page.locator("#tiles rect").first).to_be_attached()


async def test_the_overlay_marks_the_corner_that_moves_and_an_answer_reuses_the_frames(browser, server):
    async with watching(browser, server.url) as (page, events):
        ((left, top, right, bottom),) = await page.evaluate(MARKED)
        assert (left, top, right) == pytest.approx((2 / 3, 0, 1), abs=0.01)
        assert bottom <= 0.5
        assert await page.locator("#tiles").bounding_box() == await page.locator("#preview").bounding_box()
        await expect(page.locator("#watching")).to_have_text(re.compile(r"Looked at 2 of \d+ tiles, and enc"))

        answer = await answer_to(page, "What moves?")
        (done,) = [event["response"] for event in events if event["type"] == "response.done"]
        cached = done["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert cached > 0
        reused = f"{cached:,} of {done['usage']['input_tokens']:,} prompt tokens reused"
        await expect(answer.locator(".reused")).to_have_text(reused)
        await expect(page.locator(".user img")).to_be_visible()

        waiting, frames = None, {item["id"] for item in created(events, "input_image")}
        for event in events:  # no frame is sent while another is neither done nor deleted
            name = event.get("item_id") or event.get("item", {}).get("id")
            if event["type"] == "conversation.item.create" and name in frames:
                assert waiting is None
                waiting = name
            elif name == waiting and event["type"] in ("conversation.item.done", "conversation.item.deleted"):
                waiting = None

        track = await page.evaluate_handle("document.querySelector('#preview').srcObject.getTracks()[0]")
        await press(page, "Stop sharing")
        await expect(page.get_by_label("Live view")).to_be_hidden()
        assert await track.evaluate("(track) => track.readyState") == "ended"
        await ask(page, "And before?")  # the chat goes on, with the frame that was asked about
        await expect(page.locator(".encoded").nth(1)).to_contain_text("image tokens")


async def test_with_a_key_detail_applies_to_the_frames(browser, tiny):
    async with (
        serving(tiny("qwen2_vl"), api_key=[KEY]) as server,
        watching(browser, server.url) as (page, _),
    ):
        await expect(page.locator("#watching")).to_have_text("Paused until the server can be used.")
        await page.get_by_label("API key").fill(KEY)
        await page.keyboard.press("Enter")
        server.http.headers.update({b"x-api-key": KEY.encode()})
        for key, pixels in (("End", 2**20), ("Home", 2**16)):
            await expect(page.locator("#detail")).to_be_enabled()
            await page.locator("#detail").press(key)
            budget = {"mm_processor_kwargs": {"max_pixels": pixels}}
            messages = [user(noise(0, WIDTH, HEIGHT), "")]
            await counted(page, await server.count(messages, **budget), "prompt tokens for one frame")
            usage = (await server.post(messages, **budget)).json()["usage"]
            rows = usage["prompt_tokens_details"]["multimodal_tokens"]["image"]
            await expect(page.locator("#watching")).to_have_text(
                f"Looked at the whole frame, and encoded {rows} tokens."
            )


async def test_an_answer_streams_and_stops_and_an_unanswered_question_is_taken_back(
    browser, tiny_vision, oracle
):
    tokens = oracle.tokenizer.encode("It is **red** and more", add_special_tokens=False)
    shown = len(oracle.tokenizer.encode("It is **red**", add_special_tokens=False))

    def answer(request):
        """A frame's prefill is not held."""
        worker.hold_at = hold_at if worker.most(request) > 1 else None
        return tokens[: worker.most(request)]

    async with (
        fronting(tiny_vision, "vllm", workers={"answer": answer}) as (server, worker),
        watching(browser, server.url) as (page, _),
    ):
        await looked(page)
        hold_at = 0
        await ask(page, "Withdrawn?")
        await eventually(lambda: worker.hold_at == 0)
        await press(page, "Stop")
        await expect(page.get_by_label("Message")).to_have_value("Withdrawn?")
        hold_at = shown
        await ask(page, "Colour?")
        await expect(page.locator(".assistant[aria-busy=true] strong")).to_have_text("red")
        prompt = oracle.tokenizer.decode(worker.ids(worker.requests[-1]))
        assert "Colour?" in prompt
        assert "Withdrawn?" not in prompt
        await press(page, "Stop")
        await expect(page.locator(".remark")).to_have_text("stopped")
        hold_at = None
        await expect((await answer_to(page, "More?")).locator(".text")).to_have_text("It is red and more")
        await expect(page.get_by_role("alert")).to_be_empty()


async def test_a_closed_socket_is_explained_and_the_stream_goes_on_when_the_server_is_back(browser, server):
    async with Proxy(server.url) as proxy, watching(browser, proxy.url) as (page, events):
        await looked(page)
        await answer_to(page, "What moves?")
        proxy.point_at(None)
        await expect(page.get_by_role("alert")).to_have_text(UNREACHABLE)
        await expect(page.locator("#tiles rect")).to_have_count(0)
        events.clear()
        proxy.point_at(server.url)
        await looked(page)
        await expect(page.get_by_role("alert")).to_be_empty()
        assert [item["content"][0]["text"] for item in created(events, "input_text")] == ["What moves?"]
        assert len(created(events, "output_text")) == 1

        proxy.point_at(server.url)  # only the connection is lost
        await expect(page.get_by_role("alert")).to_have_text("The live connection closed.")
        await expect(page.get_by_label("Live view")).to_be_hidden()


async def test_a_proxy_that_takes_no_websocket_is_named(browser, server):
    async def without_websockets(page):
        await page.route_web_socket("**/v1/realtime", lambda socket: socket.close())

    async with watching(browser, server.url, before=without_websockets) as (page, _):
        await expect(page.get_by_role("alert")).to_contain_text("a proxy may block WebSockets")


async def test_a_shared_screen_is_watched_until_its_track_ends_and_files_wait(browser, server):
    async with watching(browser, server.url, "Share screen") as (page, _):
        await looked(page)
        await drop(page, "drop", file("a.png", encoded(noise(1))))
        await expect(page.get_by_text("Attached files wait")).to_be_visible()
        # This is the event of the browser's own "Stop sharing", which a test cannot press.
        await page.evaluate(
            "document.querySelector('#preview').srcObject.getTracks()[0].dispatchEvent(new Event('ended'))"
        )
        await expect(page.get_by_role("alert")).to_have_text("The screen is no longer shared.")
        await counted(page, await server.count([user(noise(1), "")]))


async def test_a_denied_permission_and_an_insecure_page_are_explained(server):
    async with chromium(FAKES[0], f"{FAKES[1]}=deny") as browser:
        async with watching(browser, server.url) as (page, _):
            await expect(page.get_by_role("alert")).to_contain_text(
                "Permission to use the camera was not given"
            )

        async def from_the_server(route):
            reply = await server.http.get(route.request.url.removeprefix(prefix))
            await route.fulfill(status=reply.status_code, headers=dict(reply.headers), body=reply.content)

        async def behind_a_proxy(page):
            await page.route("**/*", from_the_server)  # so nothing is sent to that name

        prefix = "http://foveal.test/some/prefix"
        async with watching(browser, f"{prefix}/", "Share screen", behind_a_proxy) as (page, _):
            await expect(page.locator("#model")).to_have_text("model")
            await expect(page.get_by_role("alert")).to_contain_text("on localhost or over HTTPS")
