"""What holds for every family's tower: its path, its pauses, its memory profile and its validation."""

import logging

import pytest
import torch
from msgspec.structs import replace

from foveal_engine import startup
from foveal_engine.kernels.device import Placement
from foveal_engine.models.loader import load_model
from foveal_engine.worker import profile
from foveal_shared.config import Budget, EngineConfig
from foveal_shared.messages import Span, Submit
from foveal_shared.sampling import SamplingParams
from tests.support.families import KINDS
from tests.support.kernels import needs_cuda

CPU = Placement(torch.device("cpu"), torch.float32)
ONE_TOKEN = SamplingParams(max_tokens=1, seed=0, temperature=0)


def engine_for(folder, budgets=(), **settings):
    settings = {"device": "cpu", "dtype": "float32", "kv_cache_mb": 4} | settings
    return startup.start_engine(EngineConfig(model=str(folder), **settings), budgets=budgets)


def submit_of(pixels):
    rows = pixels.unit.rows
    return Submit(
        tokens=[2] * rows + [9],
        sampling=ONE_TOKEN,
        units=(pixels.unit,),
        spans=(Span(0, rows, 0),),
        pixels=(pixels,),
    )


def run(engine, submit):
    engine.scheduler.add("0", submit)
    steps = 0
    while batch := engine.scheduler.schedule():
        engine.scheduler.complete(batch, engine.runner.run(batch))
        steps += bool(batch.encodes)
    (event,) = engine.scheduler.take_events()
    return event, steps


@pytest.mark.parametrize("name", KINDS)
def test_a_family_takes_its_path_and_encodes_its_profile_s_unit_in_steps(tiny, name):
    engine = engine_for(tiny(name), max_num_batched_tokens=1 if name == "gemma3" else 8)
    model = engine.runner.model
    assert model.path.startswith(KINDS[name].path)
    blank = model.tower.blank(100)
    engine.validator.check_pixels([blank])
    assert profile.encode_blank(model, 100).shape == (blank.unit.rows, model.row_width)
    token, steps = run(engine, submit_of(blank))
    assert (token.encoded_tokens, steps > 1) == (blank.unit.rows, True)
    with pytest.raises(ValueError, match="the encoder takes"):
        engine.validator.check_pixels([replace(blank, shape=(3, 5, 5), data=memoryview(bytes(75)))])


@pytest.mark.parametrize("name", KINDS)
def test_a_family_runs_in_bfloat16_near_its_float32_rows(tiny, name):
    exact, rounded = (
        profile.encode_blank(load_model(tiny(name), Placement(CPU.device, dtype), "auto"), 30)
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert rounded.dtype is torch.bfloat16
    assert (rounded - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize(("impl", "more"), [("transformers", 3 * 3), ("auto", 3 * 2 * 2 + 2 * 16)])
def test_a_large_picture_shows_progress_inside_each_layer(tiny, impl, more):
    """6400 patches are three more pieces in each of three layers.

    On the tuned path they are two more in each half of a layer, and 16 in the embedding and in the merger.
    """

    def progress(rows):
        engine = engine_for(tiny("qwen2_vl"), max_num_batched_tokens=2**20, model_impl=impl)
        run(engine, submit_of(engine.runner.model.tower.blank(rows)))
        return engine.runner.layers

    assert progress(40 * 40) - progress(4) == more


def test_an_image_that_attends_both_ways_and_never_fits_in_memory_fails_without_a_spin(tiny, monkeypatch):
    engine = engine_for(tiny("gemma3"))

    def full(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(engine.runner.model.decoder, "forward", full)
    assert "out of memory" in run(engine, submit_of(engine.runner.model.tower.blank(0)))[0].message


def test_the_caches_leave_what_the_profile_measured_for_the_largest_unit(tiny, monkeypatch, caplog):
    asked = []
    monkeypatch.setenv("FOVEAL_WEIGHT_CACHE_GB", "0")  # mapped weights are taken off the free memory
    monkeypatch.setattr(startup, "free_bytes", lambda device: 30 * 2**20)
    monkeypatch.setattr(startup, "encoder_peak", lambda model, device, rows: asked.append(rows) or 20 * 2**20)
    with caplog.at_level(logging.INFO):
        engine = engine_for(tiny("qwen2_vl"), [Budget(300, 300), Budget(8192, 200, 80)], kv_cache_mb=None)
    assert asked == [300]
    assert (engine.ready.kv_cache_mb, engine.ready.encoder_cache_mb) == (2, 1.5)  # 8192 rows of 48 floats
    assert "takes 1.5 MiB of the encoder cache" in caplog.text


@needs_cuda
def test_the_profile_grows_with_the_budget_on_a_gpu(tiny):
    placement = Placement(torch.device("cuda"), torch.float32)
    model = load_model(tiny("qwen2_vl"), placement, "auto")
    small, large = (profile.encoder_peak(model, placement.device, rows) for rows in (64, 16384))
    assert large - small > 3 * 4 * (16384 - 64) * 28**2
