import pytest
import torch

from foveal_engine.worker.partition import share_of, take_partition


def test_the_threads_of_a_core_and_the_cores_of_a_socket_stay_together(tmp_path):
    for processor in range(8):  # Linux numbers the second threads last
        (folder := tmp_path / f"cpu{processor}" / "topology").mkdir(parents=True)
        (folder / "physical_package_id").write_text(f"{processor % 2}\n")
        (folder / "core_id").write_text(f"{processor // 2 % 2}\n")
    assert [share_of(range(8), n, 2, tmp_path) for n in range(2)] == [[0, 4, 2, 6], [1, 5, 3, 7]]
    assert [share_of(range(8), n, 4, tmp_path) for n in range(4)] == [[0, 4], [2, 6], [1, 5], [3, 7]]


def test_more_engines_than_processors_double_up(tmp_path):
    assert [share_of({3, 5}, n, 4, tmp_path) for n in range(4)] == [[3], [3], [5], [5]]


def test_each_engine_takes_a_gpu_and_too_few_are_named(monkeypatch):
    monkeypatch.setattr("foveal_engine.worker.partition.has_usable_gpu", lambda number: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [take_partition(device, n, 2) for n, device in enumerate(("auto", "cuda"))] == ["cuda:0", "cuda:1"]
    with pytest.raises(ValueError, match="--engines is 3, one for each GPU, but torch finds 2"):
        take_partition("auto", 0, 3)


def test_threads_are_as_many_as_were_asked_for():
    before = torch.get_num_threads()
    try:
        take_partition("cpu", 0, 1, threads=3)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
