"""The playground's chat, in a real Chromium."""

import io
import re

import numpy as np
import pillow_heif
from PIL import Image
from playwright.async_api import expect

from tests.support.browser import MARKUP, answer_to, ask, counted, drop, file, needs_chromium, press, visiting
from tests.support.clips import film, moving, video
from tests.support.documents import book, file_part, tiff
from tests.support.oracle import Oracle
from tests.support.payloads import fronting
from tests.support.pictures import encoded, noise, user
from tests.support.servers import eventually, serving

pytestmark = needs_chromium
pillow_heif.register_heif_opener()


async def test_with_a_key_and_the_keyboard_upload_slide_send_and_ask_again(browser, tiny):
    picture, folder = noise(1, 560, 420), tiny("qwen2_vl")
    oracle, messages = Oracle(folder), [user(picture, "What is this?")]
    full, low = (
        oracle.inputs(messages),
        oracle.inputs(messages, size={"shortest_edge": 3136, "longest_edge": 2**16}),
    )
    prompt, rows = low["input_ids"].shape[1], int(low["image_grid_thw"].prod()) // 4
    fitted = oracle.inputs(messages, size={"shortest_edge": 3136, "longest_edge": 49152})
    async with (
        serving(folder, api_key=["clé"], max_model_len=prompt + 12) as server,
        visiting(browser, server.url) as page,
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
        await counted(page, fitted["input_ids"].shape[1])
        await expect(page.locator("#warnings")).to_contain_text("photo.png was lowered from")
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
        await expect(page.get_by_role("alert")).to_be_empty()

        answer = await answer_to(page, "What is this?")
        fields = {"max_tokens": 12, "temperature": 0, "frequency_penalty": 0.2, "cache_salt": "other"}
        body = {"messages": messages, "mm_processor_kwargs": {"max_pixels": 2**16}, **fields}
        same = await server.http.post(
            "/v1/chat/completions", json=body, headers={b"x-api-key": "clé".encode()}
        )
        text = same.json()["choices"][0]["message"]["content"]
        await page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        await answer.get_by_label("Copy the answer").click()
        await expect(answer.get_by_label("Copy the answer")).to_have_text("Copied")
        assert await page.evaluate("navigator.clipboard.readText()") == text.strip() != ""
        await expect(answer.locator(".first")).to_have_text(re.compile(r"[\d.]+ m?s to the first token"))
        await expect(answer.locator(".reused")).to_have_text(f"0 of {prompt} prompt tokens reused")
        await expect(answer.locator(".encoded")).to_have_text(f"{rows} of {rows} image tokens encoded")


async def test_a_second_question_reuses_a_dropped_picture_and_a_pasted_clip(browser, tiny_vision):
    media = encoded(noise(2)), film(moving(30))
    # uuids are never kept here, so the page must send the files again whenever it is told so.
    async with serving(tiny_vision, uuid_cache_mb=0) as server, visiting(browser, server.url) as page:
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
        visiting(browser, server.url) as page,
    ):
        await page.set_input_files(
            "#files", [file(MARKUP, encoded(noise(3))), file(f"{MARKUP}.png", b"%PDF-1.4")]
        )
        await expect(page.get_by_role("alert")).to_contain_text(f"{MARKUP}.png is a damaged PDF")
        await expect(page.locator("#attached .name")).to_have_text([MARKUP])
        await page.get_by_label("Message").fill(MARKUP)
        await page.get_by_role("button", name="Send").click()
        await expect(page.locator(".text")).to_have_text([MARKUP, MARKUP])  # while the worker holds the rest
        await expect(page.locator(".user .name")).to_have_text(MARKUP)
        await page.keyboard.press("Escape")
        await expect(page.locator(".remark")).to_have_text("stopped")
        await eventually(lambda: worker.open == 0)
        assert await page.locator("[onerror], .text b, figcaption b, #problem b").count() == 0
        assert await page.title() == "Foveal"
        await page.get_by_role("button", name="New chat").click()
        await expect(page.locator("article")).to_have_count(0)


async def test_a_model_that_cannot_chat_is_named_before_anything_is_sent(browser, tiny_vision):
    async with serving(tiny_vision, runner="pooling") as server, visiting(browser, server.url) as page:
        await expect(page.get_by_role("alert")).to_contain_text("cannot chat. Use it through /v1/embeddings")


async def test_the_page_follows_the_colour_scheme_and_fits_a_phone(browser, server):
    brightness = {}
    for scheme in ("light", "dark"):
        async with visiting(
            browser, server.url, color_scheme=scheme, viewport={"width": 340, "height": 600}
        ) as page:
            await page.set_input_files("#files", file("a" * 200, encoded(noise(4))))
            await expect(page.locator("#count")).to_contain_text("tokens")
            assert await page.evaluate("document.documentElement.scrollWidth") == 340
            brightness[scheme] = np.asarray(
                Image.open(io.BytesIO(await page.screenshot())).convert("L")
            ).mean()
    assert brightness["dark"] < 60 < 200 < brightness["light"]


async def test_the_server_says_what_each_file_is_whatever_its_name(page, server):
    clip = film(moving(30), "mov", "libx265")
    files = {"a.heic": encoded(noise(1), "HEIF"), "b.tiff": encoded(noise(2), "TIFF"), "IMG_0002.MOV": clip}
    await drop(page, "drop", *(file(name, data, "") for name, data in files.items()))
    *pictures, _ = files.values()
    await counted(page, await server.count([user(*pictures, video(clip), "")]))
    about = ["40 \xd7 30", "40 \xd7 30", re.compile(r"3\.0 s, \d+ of 30 frames")]
    await expect(page.locator("#attached .about")).to_have_text(about)
    for figure in await page.locator("#attached figure").all():
        await expect(figure.locator("img").first).not_to_have_js_property("naturalWidth", 0)


async def test_a_clip_shows_its_frames_and_a_new_chat_forgets_a_low_detail(page, server):
    clip = file("clip", film(moving(60)))
    await drop(page, "drop", clip)
    await counted(page, usual := await server.count([user(video(clip["buffer"]), "")]))
    frames = await page.locator("#attached img").count()
    assert frames > 1
    await page.get_by_label("Detail").press("Home")
    await expect(page.locator("#attached .about")).to_have_text("6.0 s, 1 of 60 frames")
    await expect(page.locator("#attached img")).to_have_count(1)
    await ask(page, "What moves?")
    await expect(page.locator(".first")).to_be_visible()
    await press(page, "New chat")
    await drop(page, "drop", clip)
    await counted(page, usual)
    await expect(page.locator("#attached img")).to_have_count(frames)


async def test_each_bad_file_is_explained_and_the_good_one_stays(page, server):
    whole = encoded(noise(5, 200, 200), "JPEG")
    files = {"cut.jpg": whole[:3000], "whole.jpg": whole, "none.png": b"", "a.zip": b"PK\x03\x04\0\0"}
    await drop(page, "drop", *(file(name, data) for name, data in files.items()))
    await expect(page.locator("#problem p")).to_have_count(3)
    for problem in ("cut.jpg is a damaged image", "none.png is empty", "a.zip is a ZIP archive"):
        await expect(page.get_by_role("alert")).to_contain_text(problem)
    await counted(page, await server.count([user(whole, "")]))
    await page.get_by_label("Remove whole.jpg").click()
    await expect(page.get_by_role("alert")).to_be_empty()


async def test_documents_show_their_pages_and_tokens_and_pages_can_be_chosen(page, server):
    pdf, scan = book(*"abcdefgh"), tiff(noise(1), noise(2))
    nothing = await server.count([user("")])
    await drop(page, "drop", file("a.pdf", pdf), file("b.tif", scan), file("c.txt", b"some words"))
    counts = [await server.count([user(file_part(data), "")]) for data in (pdf, scan, b"some words")]
    about = [
        f"{pages}, {count - nothing:,} tokens"
        for pages, count in zip(("8 pages", "2 pages", "text"), counts, strict=True)
    ]
    await expect(page.locator("#attached .about")).to_have_text(about)
    await page.get_by_label("Pages of a.pdf").fill("9")
    await expect(page.get_by_role("alert")).to_have_text("Pages names page 9, but a.pdf has only 8")
    await page.get_by_label("Pages of a.pdf").fill("2-3,7")
    chosen = file_part(pdf, mm_processor_kwargs={"pages": "2-3,7"})
    prompt = await server.count([user(chosen, file_part(scan), file_part(b"some words"), "")])
    await counted(page, prompt)
    await expect(page.get_by_role("alert")).to_be_empty()
    await expect(page.locator("#attached figure").first).to_contain_text("3 of 8 pages")
    await expect(page.locator("#attached figure").first.locator("img")).to_have_count(3)
    await ask(page, "")
    await expect(page.locator(".reused")).to_contain_text(f"of {prompt:,} prompt tokens")


async def test_pasted_text_stays_beside_its_picture_unless_it_is_only_the_name(page):
    await page.keyboard.type("Before ")
    await drop(page, "paste", file("cells.png", encoded(noise(1))), text="1\t2")
    await drop(page, "paste", file("a b.png", encoded(noise(2))), text="/pictures/a b.png")
    await expect(page.locator("#attached .name")).to_have_text(["cells.png", "a b.png"])
    await expect(page.get_by_label("Message")).to_have_value("Before 1\t2")


async def test_the_box_grows_to_eight_lines_and_a_low_window_keeps_room_for_the_conversation(page):
    box = page.get_by_label("Message")
    await box.fill("\n".join("12345678"))
    assert await box.evaluate("(box) => box.scrollHeight - box.clientHeight") == 0
    await page.set_viewport_size({"width": 740, "height": 340})
    await drop(page, "drop", file("a.pdf", book("a", "b")))
    await expect(page.locator("#attached .about")).to_contain_text("tokens")
    assert (await page.locator("#scroller").bounding_box())["height"] > 340 / 3
    await expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
