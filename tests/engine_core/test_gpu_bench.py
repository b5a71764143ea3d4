"""The GPU benchmark, in its tiny mode."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

BENCH = Path(__file__).parents[2] / "bench"


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    monkeypatch.setattr("foveal_engine.worker.rates.read_bandwidth", lambda device: 1e9)  # it takes seconds
    return runpy.run_path(str(BENCH / "gpu.py"))


def test_the_tiny_mode_measures_both_sides_and_judges_no_target(bench, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--tiny"])
    with pytest.raises(SystemExit) as ending:
        bench["main"]()
    assert not ending.value.code
    _, *tables, targets = (part.splitlines() for part in capsys.readouterr().out.split("\n\n"))
    rows = [(row.partition(",")[0], row[24:].split()) for table in tables for row in table[1:]]
    common = [("decode_1", 3), ("decode_64", 2), ("first token", 2)]
    vision, text = [*common, ("cold", 2), ("encoder", 2)], [*common, ("prefill", 2)]
    with_int4, text = ([*((name, cells + more) for name, cells in text), ("drafted", 1)] for more in (1, 0))
    assert [(name, len(cells)) for name, cells in rows] == vision + with_int4 + 3 * text
    assert all(float(cell) > 0 for _, cells in rows for cell in cells)
    assert [line.endswith("not measured") for line in targets] == [True] * 4


def test_the_full_shapes_have_the_parameters_of_the_published_models(bench):
    placement = bench["Placement"](torch.device("meta"), torch.bfloat16)
    configs = bench["shapes"](False).configs.values()
    peers = [bench["Generate"](config, placement, {"temperature": 0}) for config in configs]
    # SmolVLM2-2.2B-Instruct, Llama 3 8B and the decoder of Qwen3.5-0.8B.
    assert [peer.model.num_parameters() for peer in peers[:3]] == [2_246_784_880, 8_030_261_248, 752_393_024]
    assert peers[1].step_bytes == 2 * (8_030_261_248 - 128_256 * 4096)
    # The experts that a token does not choose, in 4 layers of Qwen3.5-35B-A3B and 6 of Gemma 4 26B-A4B.
    idle = [4 * 248 * 3 * 2048 * 512, 6 * 120 * 3 * 2816 * 704]
    unread = [peer.model.num_parameters() - peer.step_bytes // 2 for peer in peers[3:]]
    assert unread == [idle[0] + 248_320 * 2048, idle[1]]  # Gemma's embedding table is also its head
