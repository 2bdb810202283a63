"""Whether many processes, large input or a long queue make the service cost more."""

from __future__ import annotations

import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.util import placement_group, remove_placement_group

import ray_pg_resize as rpg
from benchmarks.footprint import percents_of_a_core
from benchmarks.harness import CPU, SLOT, Actor, Result, cluster, inside, ms, ready, wait_for
from benchmarks.tasks import nothing
from ray_pg_resize.client import launch


def _endpoint() -> Any:
    endpoint = None
    while endpoint is None:
        endpoint = launch.start(30)
    return endpoint


def peak_mb(pid: int) -> float:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert found is not None
    return int(found[1]) * 1024 / 1e6


@contextmanager
def stand_ins(pg: Any, count: int, submitters: int) -> Iterator[None]:
    node_id = ray.get_runtime_context().get_node_id()
    arguments = _endpoint().address, pg.id.hex(), node_id, str(count), str(submitters)
    command = [sys.executable, "-m", "benchmarks.stand_ins", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as crowd:
        try:
            assert crowd.stdout is not None and crowd.stdout.readline() == "subscribed\n"
            yield
            assert crowd.poll() is None
        finally:
            crowd.kill()


def _adds(pg: Any, rounds: int) -> list[float]:
    samples = []
    for _ in range(rounds):
        samples.append(ms(lambda: (pg.add_bundles([SLOT]), ready(pg))))
        pg.resize(0, SLOT)
        time.sleep(0.15)
    return samples


def subscribers() -> Iterator[Result]:
    for count in (500, 5000):
        with cluster({"num_cpus": 2, "resources": {"slot": 100}}):
            crowded, other = ready(rpg.placement_group([CPU, CPU])), rpg.placement_group([])
            holder = Actor.options(**inside(crowded, 1)).remote()
            ray.get(holder.call.remote(int))
            idle, pid = _adds(other, 31)[1:], _endpoint().pid
            with stand_ins(crowded, count, submitters=500):
                crowded.remove_bundles([1], drain_timeout_s=math.inf)
                busy = _adds(other, 60)
                (cpu,), memory = percents_of_a_core([pid], 8), peak_mb(pid)
                ray.kill(holder)
                wait_for(lambda crowded=crowded: len(crowded.bundles()) == 1, 0.05)
            remove_placement_group(crowded)
            time.sleep(3)
            idle += _adds(other, 30)
        beside = f"{count:,} subscribers, 500 submitters and a drain"
        yield Result(f"Add a bundle beside {beside} (against none)", "ms", busy, idle, at_most=1.5)
        yield Result(f"The service with {beside}", "MB", [memory], at_most=400)
        yield Result(f"The service with {beside}", "% of a core", [cpu])


def selectors() -> Iterator[Result]:
    for nodes, counts in ((1000, (1900, 5000)), (500, (10_000,))):
        selector = {"ray.io/node-id": f"in({','.join(f'{n:056}' for n in range(nodes))})"}
        with cluster({"num_cpus": 1}):
            pg, pid = rpg.placement_group([]), _endpoint().pid
            for count in counts:
                pg.resize(count, CPU, label_selector=selector)
            time.sleep(5)
            peak = peak_mb(pid)
            os.kill(pid, signal.SIGKILL)
            wait_for(lambda pid=pid: not psutil.pid_exists(pid))
            assert len(pg.bundles()) == counts[-1]
            time.sleep(3)
            peak = max(peak, peak_mb(_endpoint().pid))
        size = len(selector["ray.io/node-id"]) // 1000
        name = f"The service with {counts[-1]:,} bundles of a {size} kB selector, through a restart"
        yield Result(name, "MB", [peak], at_most=500)


def _end_a_queue(pg: Any, remove: Any, tasks: int) -> tuple[float, float]:
    """How long the removal takes to return, and until every task has ended."""
    blocker = Actor.options(**inside(pg, 0)).remote()
    ray.get(blocker.call.remote(int))
    queued = nothing.options(num_cpus=1, **inside(pg, 0))
    refs = [queued.remote() for _ in range(tasks)]
    time.sleep(3)
    start = time.perf_counter()
    remove()
    returned = time.perf_counter() - start
    ray.wait(refs, num_returns=tasks, fetch_local=False)
    return returned * 1000, time.perf_counter() - start


def long_queue() -> Iterator[Result]:
    with cluster({"num_cpus": 1}):
        native = ready(placement_group([CPU]))
        theirs = _end_a_queue(native, lambda: remove_placement_group(native), 100_000)
    with cluster({"num_cpus": 1}):
        pg = ready(rpg.placement_group([CPU]))
        ours = _end_a_queue(pg, lambda: pg.remove_bundles([0]), 100_000)
    name = "Remove a bundle with 100,000 queued tasks"
    yield Result(f"{name}: the call", "ms", [ours[0]], [theirs[0]])
    yield Result(f"{name}: until all have ended", "s", [ours[1]], [theirs[1]])
