"""The cores that a process may use, and slots that are shared fairly."""

import asyncio
import os

import psutil
import pytest

from foveal_shared.client import Client, current_client
from foveal_shared.cores import usable_cores
from foveal_shared.fairness import FairSlots


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "300000 100000"}, 3),
        ("2:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_a_container_s_quota_bounds_the_cores(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{n}": t for n, t in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (usable_cores(root=tmp_path), usable_cores(5, tmp_path)) == (cores, 5)


async def order_of(jobs, size=1):
    """Return the order in which the jobs get a slot. Each is an owner, a request and a cost."""
    slots, order = FairSlots(size), []

    async def work(number, owner, request, cost):
        current_client.set(Client(owner, request))
        async with slots.hold(cost):
            order.append(number)
            await asyncio.sleep(0.001)

    await asyncio.gather(*(work(number, *job) for number, job in enumerate(jobs)))
    return order


async def test_another_key_starts_at_once_and_a_key_s_requests_take_turns():
    assert (await order_of([(b"a", 0, 1)] * 9 + [(b"b", 0, 1)]))[:2] == [0, 9]
    assert (await order_of([(b"a", 0, 1)] * 9 + [(b"a", 1, 1)])).index(9) <= 2
    assert (await order_of([(b"a", n, 100) for n in range(9)] + [(b"a", 9, 1)]))[1] == 9


async def test_a_waiter_that_leaves_takes_no_slot_with_it():
    slots = FairSlots(1)
    release = await slots.acquire()
    early, late = (asyncio.create_task(slots.acquire()) for _ in range(2))
    await asyncio.sleep(0)
    early.cancel()
    release()
    late.cancel()  # it has just been given the slot
    async with asyncio.timeout(5):
        await slots.acquire()
