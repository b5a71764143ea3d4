"""One question about pictures, in the shape of each route that takes it."""

import base64

from tests.support.pictures import data_url, encoded, image, user

CHAT, BATCH, COMPLETIONS = "/v1/chat/completions", "/v1/chat/completions/batch", "/v1/completions"
RESPONSES, MESSAGES, INVOCATIONS = "/v1/responses", "/v1/messages", "/invocations"
TRANSCRIPTIONS, TRANSLATIONS = "/v1/audio/transcriptions", "/v1/audio/translations"
IMAGE_ROUTES = [CHAT, BATCH, RESPONSES, MESSAGES, INVOCATIONS]


def input_image(picture, **fields):
    return {"type": "input_image", "image_url": picture and data_url(encoded(picture))} | fields


def image_block(picture, **fields):
    source = picture and {
        "type": "base64",
        "media_type": "image/png",
        "data": base64.b64encode(encoded(picture)).decode(),
    }
    return {"type": "image", "source": source} | fields


def question(route, *pictures, text="what?", **beside):
    """A body for one greedy token. `beside` are the fields of each picture's part."""
    common = {"max_tokens": 1, "temperature": 0}
    if route == COMPLETIONS:
        return common | {"prompt": text}
    if route == RESPONSES:
        parts = [
            *(input_image(picture, **beside) for picture in pictures),
            {"type": "input_text", "text": text},
        ]
        return common | {"input": [{"role": "user", "content": parts}]}
    messages = [
        user(
            *((image_block if route == MESSAGES else image)(picture, **beside) for picture in pictures), text
        )
    ]
    return common | {"messages": [messages] if route == BATCH else messages}


async def ask(server, route, *pictures, beside=None, **fields):
    return await server.http.post(route, json=question(route, *pictures, **beside or {}) | fields)


def reuse(reply):
    return reply.raise_for_status().json()["usage"]["prompt_tokens_details"]


def prompt_tokens(reply):
    usage = reply.raise_for_status().json()["usage"]
    return usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
