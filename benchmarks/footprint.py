"""What the service and thousands of carriers cost the cluster."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator

import psutil
import ray
from ray.util import placement_group, remove_placement_group

import ray_pg_resize as rpg
from benchmarks.harness import SLOT, Actor, Result, cluster, ms, ready
from benchmarks.tasks import nothing
from ray_pg_resize.client import launch


def percents_of_a_core(pids: list[int], seconds: float) -> list[float]:
    def used() -> list[float]:
        return [sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids]

    before = used()
    time.sleep(seconds)
    return [(after - each) / seconds * 100 for each, after in zip(before, used(), strict=True)]


def service() -> Iterator[Result]:
    with cluster({"num_cpus": 1, "resources": {"slot": 2000}}):
        endpoint, empty = launch.start(30), Actor.remote()
        assert endpoint is not None
        pids = [endpoint.pid, ray.get(empty.call.remote(os.getpid))]
        groups = [ready(rpg.placement_group([SLOT])) for _ in range(100)]
        time.sleep(12)
        ours, least = percents_of_a_core(pids, 40)
        yield Result("The service, idle with 100 groups", "% of a core", [ours], at_most=1)
        yield Result("An empty Ray actor, idle", "% of a core", [least])
        groups[0].resize(901)
        ready(groups[0])
        ours, least = (psutil.Process(pid).memory_info().rss / 1e6 for pid in pids)
        yield Result("The service with 1,000 bundles", "MB", [ours], at_most=150)
        yield Result("An empty Ray actor", "MB", [least])


def neighbours() -> tuple[list[float], list[float]]:
    """What other users see: the time to place a native group, and the rate of plain tasks."""
    placing = []
    for _ in range(10):
        groups = []
        placing.append(ms(lambda groups=groups: groups.append(ready(placement_group([SLOT])))))
        remove_placement_group(groups[0])
        time.sleep(0.2)
    rates = [
        500 / ms(lambda: ray.get([nothing.remote() for _ in range(500)])) * 1000 for _ in range(4)
    ]
    return placing, rates[1:]


def crowding() -> Iterator[Result]:
    for nodes in (1, 4):
        with cluster(*[{"num_cpus": 1, "resources": {"slot": 4000}}] * nodes):
            alone, pg = neighbours(), rpg.placement_group([], strategy="SPREAD")
            for count in (250, 2000):
                pg.resize(count, SLOT)
                ready(pg)
                time.sleep(2)
                placing, rates = neighbours()
                beside = (
                    f"beside {count:,} bundles on {nodes} node{'s' * (nodes > 1)} (against none)"
                )
                yield Result(f"A native group {beside}", "ms", placing, alone[0])
                yield Result(f"Plain tasks {beside}", "tasks/s", rates, alone[1])
