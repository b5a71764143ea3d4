"""An engine is ready only after a real pass, and a video budget that does not fit is lowered."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from foveal.media.content import Clip, Size
from foveal.media.resolver import OptionResolver
from foveal.models.checkpoint import load_checkpoint
from foveal.pipeline.frame_budget import lower_video_budget
from foveal_engine import startup
from foveal_engine.models.reference import ReferenceDecoder
from foveal_engine.models.towers.gemma4 import Gemma4Tower
from foveal_engine.models.towers.grids import GridTower
from foveal_engine.worker.sizing import MIB
from foveal_shared import keys
from foveal_shared.config import Budget, EngineConfig
from tests.support.engines import engine_for


@pytest.fixture
def copy_of(tiny, tmp_path):
    return lambda name: shutil.copytree(tiny(name), tmp_path / name)


def spoil(folder, part):
    """Fill the first matrix with this in its name with NaN."""
    tensors = load_file(folder / "model.safetensors")
    next(value for name, value in tensors.items() if part in name and value.ndim == 2).fill_(float("nan"))
    save_file(tensors, folder / "other", {"format": "pt"})
    (folder / "other").replace(folder / "model.safetensors")


@pytest.mark.parametrize("impl", ["auto", "transformers"])
def test_rotary_sections_that_do_not_fit_the_heads_stop_the_start(copy_of, impl, caplog):
    config = json.loads((path := copy_of("glm4v") / "config.json").read_text())
    config["text_config"]["rope_parameters"]["partial_rotary_factor"] = 1.0
    config["text_config"].pop("partial_rotary_factor", None)
    path.write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"a first request fails|mrope_section"):
        engine_for(path.parent, model_impl=impl)
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize(("part", "cause"), [("merger", "encoder's rows"), ("down_proj", "logits")])
def test_a_pass_that_is_not_finite_stops_the_start(copy_of, part, cause):
    spoil(folder := copy_of("qwen3_5"), part)
    with pytest.raises(ValueError, match=f"a first request fails on it: .*{cause} are not finite"):
        engine_for(folder)


def test_the_trial_prefills_with_rotary_axes_and_then_decodes(tiny, monkeypatch):
    forward, passes = ReferenceDecoder.forward, []

    def record(decoder, hidden, attention, extras):
        passes.append((len(hidden), extras.axes is not None and extras.axes.T.tolist()[3]))
        return forward(decoder, hidden, attention, extras)

    monkeypatch.setattr(ReferenceDecoder, "forward", record)
    engine_for(tiny("qwen2_vl"), model_impl="transformers")
    assert passes == [(6, [1, 2, 1]), (1, False)]


def test_a_model_that_hears_is_tried_with_a_sound_too(copy_of, monkeypatch):
    encode = Gemma4Tower.encode

    def deaf(tower, model, pixels, placement):
        assert not tower.is_sound(pixels), "it cannot hear"
        return encode(tower, model, pixels, placement)

    engine_for(folder := copy_of("gemma4"))
    monkeypatch.setattr(Gemma4Tower, "encode", deaf)
    with pytest.raises(ValueError, match="the encoder failed: it cannot hear"):
        engine_for(folder, dtype="bfloat16")


def test_the_encoder_s_pass_is_remembered_for_the_same_files_and_dtype_only(copy_of, monkeypatch):
    monkeypatch.setattr(keys, "_SETTLED_SECONDS", 0)
    folder, blank, tried = copy_of("qwen2_vl"), GridTower.blank, []
    monkeypatch.setattr(GridTower, "blank", lambda *given: tried.append(dtype) or blank(*given))
    for dtype in ("float32", "float32", "float16"):
        engine_for(folder, dtype=dtype)
    assert tried == ["float32", "float16"]
    spoil(folder, "merger")
    for _ in range(2):
        with pytest.raises(ValueError, match="not finite"):
            engine_for(folder)


@pytest.fixture
def start_on_a_small_gpu(tiny, monkeypatch):
    """It has 64 MiB, and a row takes 10 KiB to encode."""

    def peak(model, device, rows):
        if rows * 10240 > 64 * MIB:
            raise ValueError(f"the GPU cannot encode a unit of {rows} tokens")
        return rows * 10240

    monkeypatch.setattr(startup, "free_bytes", lambda device: 64 * MIB)
    monkeypatch.setattr(startup, "encoder_peak", peak)
    config = json.loads((tiny("qwen2_vl") / "config.json").read_text())

    def start(folder, image_rows, frame_rows, **settings):
        config["text_config"]["max_position_embeddings"] = 2**15
        (folder / "config.json").write_text(json.dumps(config))
        budgets = Budget(image_rows, image_rows), Budget(frame_rows, frame_rows, 8, may_shrink=True)
        return startup.start_engine(
            EngineConfig(model=str(folder), device="cpu", **settings), budgets=budgets
        )

    return start


def test_the_engine_halves_a_clip_s_unit_until_it_fits_but_never_an_image(copy_of, start_on_a_small_gpu):
    folder = copy_of("qwen2_vl")
    cases = [(100, 3000, None), (100, 20000, None), (4000, 20000, None), (100, 3000, 40)]
    rows = [start_on_a_small_gpu(folder, a, b, kv_cache_mb=mb).ready.most_frame_rows for a, b, mb in cases]
    assert rows == [None, 2500, 4000, 1500]
    with pytest.raises(ValueError, match="cannot encode a unit of 7000 tokens"):
        start_on_a_small_gpu(folder, 7000, 20000)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl", "glm4v"])
def test_the_frontend_then_plans_frames_within_the_lowered_budget(tiny, name, caplog):
    planners = load_checkpoint(tiny(name)).family.planners
    options = OptionResolver(planners, None, None)
    clip = Clip(frames=2, rate=1, size=Size(2160, 3840))

    def rows():
        return max(planners["video"].plan(clip, options.resolve("video", [], "")).unit_rows)

    image, before = options.resolve("image", [], ""), rows()
    lower_video_budget(planners, options, 1000)
    assert 850 < rows() <= 1000 < before
    assert options.resolve("image", [], "") == image
    assert "videos_kwargs.max_pixels is lowered to" in caplog.text
