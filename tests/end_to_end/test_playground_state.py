"""The playground loses nothing, and shows what is true, when its server or its page goes and comes back."""

import asyncio

import pytest
from playwright.async_api import expect

from tests.support.browser import (
    UNREACHABLE,
    Proxy,
    answer_to,
    ask,
    counted,
    drop,
    file,
    needs_chromium,
    press,
    visiting,
)
from tests.support.clips import film, moving, video, with_sound
from tests.support.documents import book, file_part
from tests.support.payloads import fronting
from tests.support.pictures import encoded, noise, user
from tests.support.servers import eventually
from tests.support.sounds import melody

pytestmark = needs_chromium

PICTURE = file("a.png", encoded(noise(1)))
# Its transaction waits for those that store the page's files.
STORED_FILES = """async () => {
    const result = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
    return result((await result(indexedDB.open("foveal"))).transaction("files").objectStore("files").count());
}"""


@pytest.fixture(scope="module")
async def stand_in(tiny_vision):
    async with fronting(tiny_vision, "vllm") as (server, worker):
        yield server, worker


@pytest.fixture
def scripted(stand_in, oracle):
    """A server and its worker, which says what the test has set."""
    server, worker = stand_in
    tokens = oracle.tokenizer.encode("It is **red**.", add_special_tokens=False)
    vars(worker).update(answer=lambda request: tokens, hold_at=None, release=asyncio.Event(), requests=[])
    return server, worker


async def reload(page, files):
    assert await page.evaluate(STORED_FILES) == files
    await page.reload()
    await expect(page.locator("#send")).to_be_enabled()


async def test_what_is_attached_while_the_server_is_down_waits_for_it(browser, server):
    pictures = [file(f"{number}.png", encoded(noise(number))) for number in range(5)]
    async with Proxy(server.url) as proxy, visiting(browser, proxy.url) as page:
        await expect(page.locator("#model")).to_have_text("model")
        proxy.point_at(None)
        for number, picture in enumerate(pictures):
            await drop(page, "drop", picture)
            await expect(page.locator("#attached .about")).to_have_text(["not uploaded yet"] * (number + 1))
        await ask(page, "Which?")
        await expect(page.get_by_label("Message")).to_have_value("Which?")
        await expect(page.get_by_role("alert")).to_have_text(UNREACHABLE)
        proxy.point_at(server.url)
        await counted(page, await server.count([user(*(each["buffer"] for each in pictures), "Which?")]))
        await expect(page.get_by_role("alert")).to_be_empty()


async def test_a_reload_keeps_the_conversation_the_draft_and_their_files(browser, scripted):
    server, _ = scripted
    pdf = book("a", "b", "c")
    async with visiting(browser, server.url) as page:
        await drop(page, "drop", PICTURE)
        figures = await (await answer_to(page, "Colour?")).locator(".facts").text_content()
        await drop(page, "drop", file("b.pdf", pdf))
        await page.get_by_label("Pages of b.pdf").fill("2")
        await page.get_by_label("Message").fill("And\nthis?")

        await page.route("**/{v1/models,tokenize,playground/describe}", lambda route: route.abort())
        await reload(page, files=2)
        await expect(page.get_by_role("alert")).to_have_text(UNREACHABLE)
        await expect(page.locator(".name")).to_have_text(["a.png", "b.pdf"])
        await expect(page.locator(".text")).to_have_text(["Colour?", "It is red."])
        await expect(page.locator(".facts")).to_have_text(figures)
        await expect(page.get_by_label("Message")).to_have_value("And\nthis?")

        await page.unroute_all()
        earlier = [user(PICTURE["buffer"], "Colour?"), {"role": "assistant", "content": "It is **red**."}]
        last = user(file_part(pdf, mm_processor_kwargs={"pages": 2}), "And\nthis?")
        await counted(page, await server.count([*earlier, last]))
        await press(page, "New chat")
        await reload(page, files=1)
        await expect(page.locator(".name")).to_have_text(["b.pdf"])
        await expect(page.locator("article")).to_have_count(0)


async def test_a_browser_that_stores_no_files_says_so_and_still_answers(browser, scripted):
    async def without_storage(page):
        await page.add_init_script("IDBFactory.prototype.open = () => { throw new DOMException('no'); }")

    async with visiting(browser, scripted[0].url, without_storage) as page:
        await drop(page, "drop", PICTURE)
        await expect((await answer_to(page, "Colour?")).locator(".text")).to_have_text("It is red.")
        await expect(page.get_by_role("alert")).to_contain_text("a reload would lose some of it")


@pytest.mark.parametrize("action", ["New chat", "Stop", "reload"])
async def test_a_question_without_a_first_token_goes_back_to_the_box(browser, scripted, action):
    server, worker = scripted
    worker.hold_at = 0
    async with visiting(browser, server.url) as page:
        await drop(page, "drop", PICTURE)
        await ask(page, "Colour?")
        await eventually(lambda: worker.open)
        await page.keyboard.type("Next")
        await (reload(page, files=1) if action == "reload" else press(page, action))
        await expect(page.get_by_label("Message")).to_have_value("Colour?\nNext")
        await expect(page.locator("#attached .name")).to_have_text(["a.png"])
        await expect(page.locator("article")).to_have_count(0)
        await eventually(lambda: not worker.open)


async def test_a_double_click_sends_once_and_the_keyboard_copies_the_answer(browser, scripted):
    server, worker = scripted
    worker.hold_at = 0
    async with visiting(browser, server.url, permissions=["clipboard-read", "clipboard-write"]) as page:
        await page.keyboard.type("Colour?")
        await page.get_by_role("button", name="Send").dblclick()
        worker.release.set()
        await expect(page.locator(".assistant[aria-busy=false] strong")).to_have_text("red")
        assert len(worker.requests) == 1
        await page.keyboard.press("Shift+Tab")
        await page.keyboard.press("Enter")
        await expect(page.get_by_label("Copy the answer")).to_have_text("Copied")
        assert await page.evaluate("navigator.clipboard.readText()") == "It is **red**."


async def test_a_slow_upload_shows_no_old_count_and_stop_ends_the_wait(page, server):
    held = asyncio.Queue()
    await page.keyboard.type("Colour?")
    await counted(page, await server.count([user("Colour?")]))
    await page.route("**/playground/describe", lambda route: held.put_nowait(route))
    await drop(page, "drop", PICTURE)
    await expect(page.locator("#count")).to_have_text("waiting for the upload")
    await press(page, "Send")
    await expect(page.locator(".remark")).to_have_text("waiting for the upload")
    await press(page, "Stop")
    await expect(page.locator("#attached .about")).to_have_text("uploading…")
    await (await held.get()).continue_()
    await counted(page, await server.count([user(PICTURE["buffer"], "Colour?")]))


async def test_a_warning_is_shown_before_sending_and_under_the_first_answer_only(page, server):
    clip = with_sound(film(moving(4)), melody())
    (warning,) = (await server.post([user(video(clip))], "/tokenize")).json()["warnings"]
    shown = warning.replace("messages[0].content[0].video_url", "a.mov")
    await drop(page, "drop", file("a.mov", clip))
    await expect(page.locator("#warnings")).to_have_text(shown)
    await expect((await answer_to(page, "Colour?")).locator(".warning")).to_have_text(shown)
    await expect((await answer_to(page, "And now?")).locator(".warning")).to_have_count(0)
    await expect(page.locator("#warnings")).to_be_empty()


async def test_a_key_that_is_wanted_in_mid_conversation_is_asked_for_in_view(browser, scripted, tiny_vision):
    async with (
        fronting(tiny_vision, "vllm", workers={"answer": scripted[1].answer}, api_key=["key"]) as (keyed, _),
        Proxy(scripted[0].url) as proxy,
        visiting(browser, proxy.url, viewport={"width": 740, "height": 340}) as page,
    ):
        await drop(page, "drop", PICTURE)
        await answer_to(page, "A long question\n" * 30)
        await expect(page.locator("#count")).to_have_attribute("aria-busy", "false")
        proxy.point_at(keyed.url)
        await page.keyboard.type("And")
        await expect(page.get_by_label("API key")).to_be_in_viewport(ratio=1)
        await page.keyboard.type(" now?")
        await expect(page.get_by_label("Message")).to_have_value("And now?")
        await press(page, "Send")
        await expect(page.get_by_label("API key")).to_be_focused()
        await page.keyboard.type("key\n")
        await expect(page.get_by_label("API key")).to_be_hidden()
        await page.keyboard.press("Enter")  # this server has never had the picture
        await expect(page.locator(".assistant .text")).to_have_text(["It is red."] * 2)
        await expect(page.locator(".user .text").last).to_have_text("And now?")
