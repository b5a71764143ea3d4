import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoImageProcessor, AutoProcessor

from foveal.inputs.tokenizer import Tokenizer
from foveal.media.transforms.processor import ModelSource
from foveal.media.workers import image
from foveal.media.workers.jobs import Decode
from foveal.media.workers.main import run
from foveal.models.families.smolvlm import SmolVLM
from foveal_engine.kernels.device import Placement
from foveal_engine.models.inputs import normalize
from tests.support.checkpoints import vision_processor
from tests.support.mutations import CASES
from tests.support.pictures import encoded, noise

SETTINGS = [
    {},
    {"family": "Idefics3"},
    {"do_image_splitting": False},
    {"size": {"longest_edge": 32}},
    {"size": {"longest_edge": 250}},  # not whole tiles, and more rows than there are row tokens
    {"resample": 0},
    {"resample": 2},
    {"resample": 3},
    {"backend": "pil"},
    {"do_normalize": False},
]


@pytest.fixture(scope="module", params=SETTINGS, ids=str)
def pair(request, tmp_path_factory):
    folder, options = tmp_path_factory.mktemp("processor"), dict(request.param)
    backend = options.pop("backend", None)
    vision_processor(**options).save_pretrained(folder)
    processor = AutoProcessor.from_pretrained(folder)
    processor.image_processor = AutoImageProcessor.from_pretrained(folder, backend=backend)
    tokenizer = Tokenizer(processor.tokenizer.backend_tokenizer)
    return processor, SmolVLM(SmolVLM.settings_of(processor, None), tokenizer, ModelSource(str(folder)))


@settings(max_examples=CASES // 10)
@given(width=st.integers(1, 300), height=st.integers(1, 300))
@example(width=1, height=1)
@example(width=3000, height=8)
def test_tokens_spans_and_pixels_equal_those_of_transformers_processor(pair, width, height):
    processor, family = pair
    picture = noise(0, width, height)
    expected = processor(text="<image>", images=[[picture]], return_tensors="pt")
    ids = expected["input_ids"][0].tolist()

    planner = family.planners["image"]
    plan = planner.plan(image.probe(encoded(picture)), planner.resolve({}))
    assert list(plan.tokens) == ids
    covered = [position for span in plan.spans for position in range(span.start, span.end)]
    assert covered == np.flatnonzero(np.array(ids) == family.item_token).tolist()

    (pixels,) = run(Decode(plan.transform, plan.unit_rows, b""), encoded(picture))
    tiles = torch.stack([normalize(unit, Placement(torch.device("cpu"), torch.float32)) for unit in pixels])
    torch.testing.assert_close(tiles, expected["pixel_values"][0], atol=1e-7, rtol=0)
