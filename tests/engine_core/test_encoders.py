"""The tuned encoders against transformers' towers: whole, paused, and with other units in their pass."""

import functools
import itertools
import json
import math
import random
import shutil
import subprocess
import sys

import pytest
import torch
from msgspec.structs import replace
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForImageTextToText

from foveal_engine.kernels.device import Placement
from foveal_engine.kernels.native import load_kernel
from foveal_engine.models.configuration import choose_path
from foveal_engine.models.files import open_files
from foveal_engine.models.inputs import black, packed
from foveal_engine.models.loader import load_model
from foveal_engine.models.pausing import PausingEncoder
from foveal_engine.models.reference import load_modules
from foveal_engine.models.towers import TOWERS
from foveal_engine.models.weights import Weights
from tests.support.families import FAMILIES, save
from tests.support.kernels import needs_cuda

FLOAT32, BFLOAT16 = (Placement(torch.device("cpu"), dtype) for dtype in (torch.float32, torch.bfloat16))
# Settings that published checkpoints have and the tiny ones lack: the family, its own, and its tower's.
VARIANTS = {
    "internvl at 6B": (
        "internvl",
        {},
        {"norm_type": "rms_norm", "use_qk_norm": True, "attention_bias": True},
    ),
    "internvl with a last norm": ("internvl", {}, {"use_mean_pooling": False}),
    "glm_ocr with biases": ("glm_ocr", {}, {"attention_bias": True}),
    "lfm2_vl without a norm": ("lfm2_vl", {"projector_use_layernorm": False}, {}),
    "llava up to its last layer": ("llava", {"vision_feature_layer": -1}, {}),
}
TOWER_NAMES = [name for name in FAMILIES if name not in ("qwen3_vl_moe", "qwen3_5_moe")] + [*VARIANTS]


@pytest.fixture(scope="module")
def folder_of(tiny, tmp_path_factory):
    @functools.cache
    def folder_of(name):
        if name not in VARIANTS:
            return tiny(name)
        family, settings, vision = VARIANTS[name]
        config, processor = FAMILIES[family].make()
        config.update(settings)
        config.vision_config.update(vision)
        return save(tmp_path_factory.mktemp(family), config, processor)

    return folder_of


def noisy(pixels, seed):
    data = memoryview(random.Random(seed).randbytes(math.prod(pixels.shape)))
    return replace(pixels, data=data, mean=(10.0, 0.0, 30.0), std=(255.0, 200.0, 150.0))


def units_of(config):
    """Units of each kind that the family has. Those of any size leave part of a window at both edges."""
    tower = TOWERS[config.model_type](config)
    first = tower.blank(1)
    shapes = [(first.shape, first.form)] * 2
    if tower.any_size:
        cell, frames = first.shape[-1], (2,) * config.model_type.startswith(("qwen", "glm"))
        sizes = [
            (3, 13 * cell, 18 * cell),
            (*frames, 3, 7 * cell, 2 * cell),
            (3, cell, cell),
            (3, cell, cell),
        ]
        shapes = [(shape, ()) for shape in sizes]
    elif config.model_type == "llava_onevision":
        tile = first.shape[1:]
        shapes = [((3, *tile), (1, 2, 21, 54, 17, 40)), ((3, 1, 1), ()), (tile, (1,)), (tile, ())]
    units = [black(0, shape, form) for shape, form in shapes]
    return [
        noisy(black(tower.rows_for(unit), unit.shape, unit.form), seed) for seed, unit in enumerate(units)
    ]


@torch.inference_mode()
def whole(encoder, *units):
    return encoder.run(units, 0, 1, lambda: None)


@torch.inference_mode()
def paused(encoder, unit, stages):
    values = [unit]
    for stage in range(stages):
        values = encoder.run(values, stage / stages, (stage + 1) / stages, lambda: None)
    return values[0]


@functools.cache
def theirs(folder, placement):
    """The units, and transformers' rows for each."""
    config = AutoConfig.from_pretrained(folder)
    tower = TOWERS[config.model_type](config)
    modules = load_modules(folder, open_files(folder), config, tower, placement, False, False)
    encoder = PausingEncoder(modules, tower, placement)
    return (units := units_of(config)), [whole(encoder, unit)[0] for unit in units]


def ours(folder, placement):
    path, weights = choose_path(folder, "auto", False), Weights.open(folder, placement)
    return path.encoder.load(weights, path.config), str(weights.builder)


@pytest.fixture(params=["native", "torch"])
def form(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr("foveal_engine.layers.builder.load_kernel", lambda: None)
    elif load_kernel() is None:
        pytest.skip("no native kernel on this machine")
    else:
        for module in ("builder", "linear"):
            monkeypatch.setattr(f"foveal_engine.layers.{module}.cpu_has_amx", lambda: False)
    return request.param


def worst_error(rows, expected):
    assert rows.shape == expected.shape
    return ((rows - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize("name", TOWER_NAMES)
def test_a_tower_gives_transformers_rows_wherever_it_pauses_and_whatever_shares_its_pass(
    folder_of, name, form
):
    units, expected = theirs(folder_of(name), FLOAT32)
    encoder, paths = ours(folder_of(name), FLOAT32)
    assert ("native layers" in paths, "layers of torch" in paths) == (form == "native", form == "torch")
    for unit, wanted, shared in zip(units, expected, whole(encoder, *units), strict=True):
        (alone,), in_pieces = whole(encoder, unit), paused(encoder, unit, 61)
        assert max(worst_error(rows, wanted) for rows in (alone, shared, in_pieces)) < 2e-5
        assert all(rows.untyped_storage().nbytes() == rows.nbytes for rows in (alone, shared))
        if form == "native":
            assert torch.equal(alone, shared)
            assert torch.equal(alone, in_pieces)


@pytest.mark.parametrize("name", TOWER_NAMES)
def test_a_tower_in_bfloat16_is_as_near_to_float32_as_transformers_is(folder_of, name, form):
    (units, exact), (_, rounded) = (theirs(folder_of(name), placement) for placement in (FLOAT32, BFLOAT16))
    encoder, _ = ours(folder_of(name), BFLOAT16)
    shared, in_pieces = whole(encoder, *units), [paused(encoder, unit, 7) for unit in units]
    exact = torch.cat(exact)
    for rows in map(torch.cat, (shared, in_pieces)):
        assert rows.dtype is torch.bfloat16
        assert (rows - exact).norm() < 1.25 * (torch.cat(rounded) - exact).norm()
    assert form == "torch" or all(map(torch.equal, shared, in_pieces))


@pytest.mark.parametrize("name", ["qwen2_vl", "llava_onevision", "gemma3", "internvl", "paddleocr_vl"])
def test_a_tower_reads_its_tensors_under_their_published_names_and_todays(tiny, tmp_path, name):
    folders = tiny(name), save(tmp_path, *FAMILIES[name].make(), save_original_format=False)
    old, new = (set(Weights.open(folder, FLOAT32)._files.names) for folder in folders)
    assert old != new
    unit = theirs(tiny(name), FLOAT32)[0][-1]
    assert torch.equal(*(whole(ours(folder, FLOAT32)[0], unit)[0] for folder in folders))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "llava_onevision", "internvl", "gemma4_moe"])
def test_a_shared_pass_reads_no_value_back_from_its_device(tiny, name, monkeypatch):
    """On a GPU that would be a wait. torch's meta device has no values, so there it is an error."""
    for table in ("_MOST_PATCHES", "_MOST_CELLS"):
        monkeypatch.setattr(f"foveal_engine.models.encoders.encoder.{table}", {"meta": 2**17})
    units, expected = theirs(tiny(name), FLOAT32)
    encoder, _ = ours(tiny(name), Placement(torch.device("meta"), torch.bfloat16))
    assert [rows.shape for rows in whole(encoder, *units)] == [rows.shape for rows in expected]


@needs_cuda
@pytest.mark.parametrize("name", TOWER_NAMES)
def test_on_a_gpu_a_tower_in_bfloat16_is_as_near_to_float32_as_transformers_is(folder_of, name):
    (units, exact), (_, rounded) = (theirs(folder_of(name), placement) for placement in (FLOAT32, BFLOAT16))
    encoder, paths = ours(folder_of(name), Placement(torch.device("cuda"), torch.bfloat16))
    exact, rows = torch.cat(exact), torch.cat(whole(encoder, *units)).cpu()
    assert "layers of torch" not in paths
    assert (rows - exact).norm() < 1.25 * (torch.cat(rounded) - exact).norm()


@needs_cuda
@pytest.mark.parametrize("name", TOWER_NAMES)
def test_a_tower_gives_transformers_rows_on_a_gpu(folder_of, name):
    units, expected = theirs(folder_of(name), FLOAT32)
    encoder, paths = ours(folder_of(name), Placement(torch.device("cuda"), torch.float32))
    assert "layers of torch" not in paths
    for unit, wanted, shared in zip(units, expected, whole(encoder, *units), strict=True):
        assert max(worst_error(rows.cpu(), wanted) for rows in (shared, paused(encoder, unit, 7))) < 1e-4


def test_transformers_modules_take_no_compiled_code_from_the_hub(tiny):
    config = AutoConfig.from_pretrained(folder := tiny("qwen3_vl"))
    tower = TOWERS[config.model_type](config)
    assert not load_modules(folder, open_files(folder), config, tower, FLOAT32, True, False).use_kernels


def test_the_stages_of_a_large_picture_take_equal_arithmetic(tiny, monkeypatch):
    """The arithmetic is counted in torch's own operators."""
    monkeypatch.setattr("foveal_engine.layers.builder.load_kernel", lambda: None)
    monkeypatch.setattr("foveal_engine.layers.builder.fastest_product", lambda linear, *_: ("torch", linear))
    monkeypatch.setattr("foveal_engine.models.encoders.encoder._STAGE_FLOPS", 8e7)
    model = load_model(tiny("qwen3_vl"), FLOAT32, "auto")
    values, stages, counts = [model.tower.blank(900)], model.encoder.stages(900), []
    assert stages > 5 * model.encoder.stages(100)
    with torch.no_grad(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        for start, stop in itertools.pairwise(stage / stages for stage in range(stages + 1)):
            with FlopCounterMode(display=False) as counter:
                values = model.encoder.run(values, start, stop, lambda: None)
            counts.append(counter.get_total_flops())
    assert sum(counts) == pytest.approx(model.encoder.flops(900))
    assert max(counts) < 1.3 * sum(counts) / stages


@pytest.mark.parametrize(
    ("name", "settings", "vision"),
    [
        ("qwen2_5_vl", {}, {"hidden_act": "relu"}),
        ("llava", {"vision_feature_select_strategy": "full"}, {}),
        ("internvl", {"vision_feature_layer": -2}, {}),
    ],
)
def test_a_tower_that_no_file_fits_is_transformers_own(tiny, tmp_path, name, settings, vision):
    config = json.loads((shutil.copytree(tiny(name), tmp_path / name) / "config.json").read_text()) | settings
    config["vision_config"] |= vision
    (tmp_path / name / "config.json").write_text(json.dumps(config))
    model = load_model(tmp_path / name, FLOAT32, "auto")
    assert model.path.startswith("tuned decoder with transformers' tower")
    blank = model.tower.blank(4)
    assert whole(model.encoder, blank)[0].shape == (blank.unit.rows, model.row_width)


def test_gemma_4_hears_through_transformers_beside_its_tuned_tower(tiny):
    (picture, *_), (seen, *_) = theirs(tiny("gemma4"), FLOAT32)
    features = torch.randn(1, 40, 128, generator=torch.Generator().manual_seed(0))
    sound = packed(10, {"input_features": features}, (40,))
    model = load_model(tiny("gemma4"), FLOAT32, "auto")
    oracle = AutoModelForImageTextToText.from_pretrained(tiny("gemma4"), dtype=torch.float32).model
    heard = oracle.get_audio_features(features, torch.ones(1, 40, dtype=torch.bool)).pooler_output[0]
    got = whole(model.encoder, sound, picture) + [paused(model.encoder, unit, 5) for unit in (sound, picture)]
    assert max(map(worst_error, got, [heard, seen] * 2)) < 2e-5
    loaded = [name for name, weight in model.encoder._sounds._model.named_parameters() if weight.ndim > 1]
    assert {name.split(".")[1] for name in loaded} == {"audio_tower", "embed_audio"}


def test_a_tuned_model_imports_nothing_of_transformers(tiny):
    folders = [tiny(name) for name in ("qwen3_5", "llava_onevision", "gemma4_moe")]
    for folder in folders:
        load_model(folder, FLOAT32, "auto")  # the first start keeps the configuration
    program = (
        "import pathlib, sys, torch\n"
        "from foveal_engine.kernels.device import Placement\n"
        "from foveal_engine.models.loader import load_model\n"
        "for folder in map(pathlib.Path, sys.argv[1:]):\n"
        "    load_model(folder, Placement(torch.device('cpu'), torch.float32), 'auto')\n"
        "assert 'transformers' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", program, *folders], check=True)
