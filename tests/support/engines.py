"""An engine in the test's own process, stepped by hand."""

from collections import defaultdict

import torch
from msgspec.structs import replace

from foveal.media.resolver import OptionResolver
from foveal.media.workers import image, main
from foveal.media.workers.jobs import Decode
from foveal.models.checkpoint import load_checkpoint
from foveal_engine.startup import start_engine
from foveal_shared.config import EngineConfig
from foveal_shared.messages import Pixels, Span, Submit, Unit
from foveal_shared.sampling import SamplingParams
from tests.support.checkpoints import ROWS
from tests.support.pictures import encoded

GREEDY = SamplingParams(temperature=0, max_tokens=12, seed=0, logprobs=20)


def engine_for(folder, **settings):
    defaults = {"dtype": "float32", "device": "cpu", "kv_cache_mb": 4, "max_num_batched_tokens": 23}
    return start_engine(EngineConfig(model=str(folder), **defaults | settings))


def run(engine, *submits):
    for index, submit in enumerate(submits):
        engine.scheduler.add(str(index), submit)
    while batch := engine.scheduler.schedule():
        engine.scheduler.complete(batch, engine.runner.run(batch))
    events = defaultdict(list)
    for event in engine.scheduler.take_events():
        events[int(event.request_id)].append(event)
    return [events[index] for index in range(len(submits))]


def assert_same(events, answer):
    assert [event.token for event in events] == answer.tokens
    for event, logits in zip(events, answer.logits, strict=True):
        tokens, logprobs = zip(*event.logprobs.top, strict=True)
        expected = logits.log_softmax(0)[list(tokens)]
        torch.testing.assert_close(torch.tensor(logprobs), expected, atol=1e-4, rtol=1e-5)


def submit_with(picture, prompt, folder):
    planners, data = load_checkpoint(folder).family.planners, encoded(picture)
    options = OptionResolver(planners, None, None).resolve("image", [], "image")
    plan = planners["image"].plan(image.probe(data), options)
    (pixels,) = main.run(Decode(plan.transform, plan.unit_rows, b""), data)
    offset = prompt.index(plan.tokens[0])
    spans = tuple(replace(span, start=span.start + offset) for span in plan.spans)
    return Submit(
        tokens=prompt, sampling=GREEDY, units=tuple(p.unit for p in pixels), spans=spans, pixels=pixels
    )


def with_one_unit(shape, std):
    unit = Unit(b"bad", ROWS)
    pixels = Pixels(unit, shape, (0.0,) * 3, (std,) * 3, memoryview(b"\1" * 3 * shape[1] * shape[2]))
    return Submit(
        tokens=[2] * ROWS, sampling=GREEDY, units=(unit,), spans=(Span(0, ROWS, 0),), pixels=(pixels,)
    )
