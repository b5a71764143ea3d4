"""The playground, in a real Chromium."""

import base64
import io
import os
import re
import shutil
from contextlib import asynccontextmanager

import numpy as np
import pytest
from PIL import Image
from playwright.async_api import async_playwright, expect

from tests.support.clips import film, moving, video
from tests.support.oracle import Oracle
from tests.support.payloads import fronting
from tests.support.pictures import encoded, noise, user
from tests.support.servers import eventually, serving

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
async def browser():
    async with async_playwright() as playwright:
        # Chromium's own sandbox cannot start under root.
        launched = await playwright.chromium.launch(
            executable_path=CHROMIUM, chromium_sandbox=os.getuid() != 0
        )
        yield launched
        await launched.close()


@asynccontextmanager
async def visiting(browser, server, **options):
    """No script of the page may fail, and no request may leave for another address."""
    page, errors, urls = await browser.new_page(**options), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: "Content Security" in line.text and errors.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    page.on("filechooser", lambda chooser: None)  # Playwright takes a moment to begin catching these
    await page.goto(server.url)
    yield page
    await page.close()
    assert not errors
    assert all(url.removeprefix("blob:").startswith(server.url) for url in urls)


def file(name, data, kind="image/png"):
    return {"name": name, "mimeType": kind, "buffer": data}


async def counted(page, count):
    await expect(page.locator("#count")).to_have_text(f"{count:,} prompt tokens")
    await expect(page.locator("#count")).to_have_attribute("aria-busy", "false")


async def answer_to(page, question):
    earlier = await page.locator(".assistant").count()
    await page.get_by_label("Message").fill(question)
    await page.keyboard.press("Enter")
    answer = page.locator(".assistant").nth(earlier)
    await expect(answer).to_have_attribute("aria-busy", "false")
    return answer


async def drop(page, event, given):
    """As the browser delivers a dropped or a pasted file."""
    script = """([event, name, type, data]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name, {type}));
        const fields = {bubbles: true, cancelable: true, dataTransfer: transfer, clipboardData: transfer};
        document.body.dispatchEvent(new (event === "drop" ? DragEvent : ClipboardEvent)(event, fields));
    }"""
    await page.evaluate(
        script, [event, given["name"], given["mimeType"], base64.b64encode(given["buffer"]).decode()]
    )


async def test_with_a_key_and_the_keyboard_upload_slide_send_and_ask_again(browser, tiny):
    picture, folder = noise(1, 560, 420), tiny("qwen2_vl")
    oracle, messages = Oracle(folder), [user(picture, "What is this?")]
    full, low = (
        oracle.inputs(messages),
        oracle.inputs(messages, size={"shortest_edge": 3136, "longest_edge": 2**16}),
    )
    prompt, rows = low["input_ids"].shape[1], int(low["image_grid_thw"].prod()) // 4
    shrunk = oracle.inputs(messages, size={"shortest_edge": 3136, "longest_edge": 49152})["input_ids"].shape[
        1
    ]
    async with (
        serving(folder, api_key=["clé"], max_model_len=prompt + 12) as server,
        visiting(browser, server) as page,
    ):
        await expect(page.get_by_label("API key")).to_be_focused()
        await page.keyboard.type("wrong\n")
        await expect(page.get_by_role("alert")).to_have_text("That is not one of this server's keys.")
        await page.get_by_label("API key").fill("clé")
        await page.keyboard.press("Enter")
        await expect(page.get_by_label("Message")).to_be_focused()

        await page.keyboard.type("What is this?")
        await page.keyboard.press("Tab")
        async with page.expect_file_chooser() as chooser:
            await page.keyboard.press("Enter")
        await (await chooser.value).set_files(file("photo.png", encoded(picture)))
        await counted(page, shrunk)
        await page.locator("#detail").press("End")
        await page.get_by_label("Message").focus()
        too_long = f"{full['input_ids'].shape[1]} prompt tokens, above the limit of {prompt + 11}"
        await expect(page.locator("#count")).to_have_text(too_long)

        await page.keyboard.press("Enter")  # refused, and nothing is lost
        await expect(page.get_by_role("alert")).to_contain_text("the prompt is too long")
        await expect(page.get_by_label("Message")).to_have_value("What is this?")
        await expect(page.locator("#count")).to_have_text(too_long)
        await expect(page.locator("#count")).to_have_attribute("aria-busy", "false")
        for key in ("Tab", "Tab", "Home", "ArrowRight"):
            await page.keyboard.press(key)
        await counted(page, prompt)

        answer = await answer_to(page, "What is this?")
        fields = {"max_tokens": 12, "temperature": 0, "frequency_penalty": 0.2, "cache_salt": "other"}
        body = {"messages": messages, "mm_processor_kwargs": {"max_pixels": 2**16}, **fields}
        same = await server.http.post(
            "/v1/chat/completions", json=body, headers={b"x-api-key": "clé".encode()}
        )
        text = same.json()["choices"][0]["message"]["content"]
        assert await answer.locator(".text").text_content() == text.lstrip() != ""
        await expect(answer.locator(".first")).to_have_text(re.compile(r"[\d.]+ m?s to the first token"))
        await expect(answer.locator(".reused")).to_have_text(f"0 of {prompt} prompt tokens reused")
        await expect(answer.locator(".encoded")).to_have_text(f"{rows} of {rows} image tokens encoded")


async def test_a_second_question_reuses_a_dropped_picture_and_a_pasted_clip(browser, tiny_vision):
    media = encoded(noise(2)), film(moving(30))
    # uuids are never kept here, so the page must send the files again whenever it is told so.
    async with serving(tiny_vision, uuid_cache_mb=0) as server, visiting(browser, server) as page:
        await drop(page, "drop", file("a.png", media[0]))
        await drop(page, "paste", file("b.mp4", media[1], "video/mp4"))
        await counted(page, await server.count([user(media[0], video(media[1]), "")]))
        await page.get_by_label("Detail").press("Home")
        prompt = await server.count(
            [user(media[0], video(media[1], mm_processor_kwargs={"num_frames": 1}), "")]
        )
        await counted(page, prompt)
        await answer_to(page, "")
        second = await answer_to(page, "And now?")
        await expect(second.locator(".encoded")).to_have_text(re.compile(r"^0 of \d+ image and video tokens"))
        assert int((await second.locator(".reused b").text_content()).replace(",", "")) >= prompt - 16


async def test_markup_stays_text_and_an_answer_streams_and_stops(browser, tiny_vision, oracle):
    tokens = oracle.tokenizer.encode(f"{MARKUP} and more", add_special_tokens=False)
    workers = {
        "answer": lambda request: tokens,
        "hold_at": len(oracle.tokenizer.encode(MARKUP, add_special_tokens=False)),
    }
    async with (
        fronting(tiny_vision, "vllm", workers=workers) as (server, worker),
        visiting(browser, server) as page,
    ):
        await page.set_input_files(
            "#files", [file(MARKUP, encoded(noise(3))), file(f"{MARKUP}.png", b"%PDF-1.4")]
        )
        await expect(page.get_by_role("alert")).to_contain_text(f"{MARKUP}.png is a damaged PDF")
        await expect(page.locator("#attached figcaption")).to_have_text([MARKUP])
        await page.get_by_label("Message").fill(MARKUP)
        await page.get_by_role("button", name="Send").click()
        await expect(page.locator(".text")).to_have_text([MARKUP, MARKUP])  # while the worker holds the rest
        await expect(page.locator(".user figcaption")).to_have_text(MARKUP)
        await page.keyboard.press("Escape")
        await expect(page.locator(".remark")).to_have_text("stopped")
        await eventually(lambda: worker.open == 0)
        assert await page.locator("[onerror], .text b, figcaption b, #problem b").count() == 0
        assert await page.title() == "Foveal"
        await page.get_by_role("button", name="New chat").click()
        await expect(page.locator("article")).to_have_count(0)


async def test_a_refusal_names_its_file_and_stop_ends_the_wait_for_an_upload(browser, server):
    whole, held = encoded(noise(5, 200, 200), "JPEG"), []
    async with visiting(browser, server) as page:
        await page.set_input_files("#files", [file("whole.jpg", whole), file("cut.jpg", whole[:3000])])
        await page.get_by_role("button", name="Send").click()
        await expect(page.get_by_role("alert")).to_contain_text("cut.jpg is a damaged image")
        await page.get_by_label("Remove cut.jpg").click()
        await expect(page.get_by_role("alert")).to_be_empty()

        await page.route("**/tokenize", lambda route: held.append(route))
        await page.set_input_files("#files", file("slow.png", encoded(noise(6))))
        await page.get_by_role("button", name="Send").click()
        await page.get_by_role("button", name="Stop").click()
        await expect(page.locator("#attached figcaption")).to_have_text(["whole.jpg", "slow.png"])
        await expect(page.get_by_role("button", name="Send")).to_be_visible()


async def test_the_page_follows_the_colour_scheme_and_fits_a_phone(browser, server):
    brightness = {}
    for scheme in ("light", "dark"):
        async with visiting(
            browser, server, color_scheme=scheme, viewport={"width": 340, "height": 600}
        ) as page:
            await page.set_input_files("#files", file("a" * 200, encoded(noise(4))))
            await expect(page.locator("#count")).to_contain_text("tokens")
            assert await page.evaluate("document.documentElement.scrollWidth") == 340
            brightness[scheme] = np.asarray(
                Image.open(io.BytesIO(await page.screenshot())).convert("L")
            ).mean()
    assert brightness["dark"] < 60 < 200 < brightness["light"]
