"""What the drill sends: its streams' questions, and malformed engine messages."""

import random

from PIL import Image

from foveal.tools.bench.pictures import image_part
from foveal.tools.drill.load import Body
from foveal_shared.messages import Submit
from foveal_shared.sampling import SamplingParams
from foveal_shared.wire import pack_command


def questions(count: int, tokens: int, with_pictures: bool, rng: random.Random) -> list[Body]:
    """The streams' requests. Half are sampled, with a seed and penalties, and a quarter have a picture."""
    bodies = []
    for number in range(count):
        text = f"Story {number} is about a lighthouse."
        prompt = about_a_new_picture(rng) if with_pictures and number % 8 in (2, 3) else {"prompt": text}
        sampled = {"temperature": 1, "seed": number, "frequency_penalty": 0.5, "repetition_penalty": 1.1}
        bodies.append(prompt | {"max_tokens": tokens} | (sampled if number % 2 else {"temperature": 0}))
    return bodies


def about_a_new_picture(rng: random.Random) -> Body:
    """A question about a random picture, at the model's lowest resolution."""
    parts = [image_part(Image.frombytes("RGB", (8, 8), rng.randbytes(192)), "png"), "Describe this image."]
    return {"messages": [{"role": "user", "content": parts}], "mm_processor_kwargs": {"max_pixels": 1}}


def named(body: Body, uuid: str, alone: bool = False) -> Body:
    """Add a uuid to a question's picture or, if `alone`, replace the picture with it."""
    picture, text = body["messages"][0]["content"]
    part = picture | {"uuid": uuid} | ({"image_url": None} if alone else {})
    return body | {"messages": [{"role": "user", "content": [part, text]}]}


def garbage_frames(rng: random.Random) -> list[bytes]:
    """The frames after a request id: none, noise, or a command that is altered, cut or has an extra frame."""
    good = bytes(pack_command("", Submit(tokens=[1, 2, 3], sampling=SamplingParams(max_tokens=2, seed=0)))[1])
    noise, place = rng.randbytes(rng.randrange(200)), rng.randrange(len(good))
    changed = good[:place] + rng.randbytes(1) + good[place + 1 :]
    return rng.choice([[], [noise], [changed], [good[:place]], [good, noise]])
