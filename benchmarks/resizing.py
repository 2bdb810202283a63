"""What a resize costs."""

from __future__ import annotations

import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import ray
from ray.util import placement_group, remove_placement_group

import ray_pg_resize as rpg
from benchmarks.harness import (
    CPU,
    SLOT,
    Actor,
    Result,
    alternate,
    cluster,
    inside,
    ms,
    ready,
    wait_for,
)
from ray_pg_resize.local import local_cluster

ROOMY = {"num_cpus": 32, "resources": {"slot": 100_000, "scarce": 1}}


def add(pg: rpg.ResizablePlacementGroup, count: int, rounds: int, pause_s: float) -> Any:
    """The pause lets each side's removal finish before the other is timed."""

    def ours() -> float:
        new: list[int] = []
        took = ms(lambda: (new.extend(pg.add_bundles([SLOT] * count)), ready(pg)))
        pg.remove_bundles(new)
        time.sleep(pause_s)
        return took

    def native() -> float:
        groups: list[Any] = []
        took = ms(lambda: [groups.append(placement_group([SLOT])) for _ in range(count)])
        took += ms(lambda: [ready(group) for group in groups])
        for group in groups:
            remove_placement_group(group)
        time.sleep(pause_s)
        return took

    return alternate(ours, native, rounds, warm_up=3)


def add_on_a_busy_head(pg: rpg.ResizablePlacementGroup) -> Any:
    with ExitStack() as stack:
        for _ in range(4 * len(os.sched_getaffinity(0))):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(busy.kill)
        return add(pg, 1, 50, 0.1)


def remove_one(pg: rpg.ResizablePlacementGroup) -> Any:
    # A raylet reports every 100 ms. Both sides start at the same points, all over that period.
    offsets = (step * 37 % 100 / 1000 for step in itertools.count() for _ in range(2))

    def until_free(remove: Any) -> float:
        wait_for(lambda: "scarce" not in ray.available_resources())
        time.sleep(next(offsets))
        return ms(lambda: (remove(), wait_for(lambda: "scarce" in ray.available_resources())))

    def ours() -> float:
        new = pg.add_bundles([{"scarce": 1}])
        ready(pg)
        return until_free(lambda: pg.remove_bundles(new))

    def native() -> float:
        group = ready(placement_group([{"scarce": 1}]))
        return until_free(lambda: remove_placement_group(group))

    return alternate(ours, native, 100)


def one_more_actor() -> Any:
    def start(group: Any, indexes: Any) -> list[Any]:
        actors = [Actor.options(**inside(group, index)).remote() for index in indexes]
        ray.get([actor.call.remote(os.getpid) for actor in actors])
        return actors

    def pids(actors: list[Any]) -> list[int]:
        return ray.get([actor.call.remote(os.getpid) for actor in actors])

    def ours() -> float:
        pg = ready(rpg.placement_group([CPU] * 8))
        actors = start(pg, range(8))
        before = pids(actors)
        took = ms(lambda: start(pg, pg.add_bundles([CPU])))
        assert pids(actors) == before
        remove_placement_group(pg)
        return took

    def native() -> float:
        groups = [ready(placement_group([CPU] * 8))]
        actors = start(groups[0], range(8))
        took = ms(lambda: remove_placement_group(groups.pop()))
        took += ms(lambda: (groups.append(placement_group([CPU] * 9)), start(groups[0], range(9))))
        remove_placement_group(groups[0])
        del actors
        return took

    return alternate(ours, native, 3, 0)


def broadcast() -> Result:
    def listen(pg: rpg.ResizablePlacementGroup) -> None:
        from ray_pg_resize.client import session

        group = session.current().group(pg.id.hex())
        seen: dict[int, float] = {}
        group.listeners.append(lambda _: seen.setdefault(pg.bundle_count - 1, time.monotonic()))
        vars(rpg)["seen"] = seen

    pg = rpg.placement_group([])
    one_add = add(pg, 1, 50, 0.02)[0]
    listeners = [Actor.options(num_cpus=0).remote() for _ in range(16)]
    ray.get([each.call.remote(listen, pg) for each in listeners])
    time.sleep(2)
    sent = {}
    for _ in range(300):
        start = time.monotonic()
        (index,) = pg.add_bundles([SLOT])
        sent[index] = start
        time.sleep(0.03)
        pg.remove_bundles([index])
        time.sleep(0.03)
    seen = ray.get([each.call.remote(lambda: vars(rpg)["seen"]) for each in listeners])
    last = [
        1000 * (max(min(at for i, at in each.items() if i >= index) for each in seen) - start)
        for index, start in sent.items()
    ]
    remove_placement_group(pg)
    name = "A change reaches 16 processes, 99th percentile (against one add)"
    return Result(name, "ms", [statistics.quantiles(last, n=100)[98]], one_add, at_most=3)


def create(count: int, rounds: int) -> Any:
    def timed(make: Any) -> float:
        groups: list[Any] = []
        took = ms(lambda: groups.append(ready(make([SLOT] * count))))
        remove_placement_group(groups[0])
        wait_for(lambda: ray.available_resources()["slot"] == 100_000, 0.05)
        return took

    return alternate(lambda: timed(rpg.placement_group), lambda: timed(placement_group), rounds)


def first_call() -> Any:
    def timed(make: Any) -> float:
        with local_cluster({"num_cpus": 2}):
            time.sleep(3)
            return ms(lambda: ready(make([CPU])))

    return alternate(lambda: timed(rpg.placement_group), lambda: timed(placement_group), 3, 0)


def adding() -> Iterator[Result]:
    with cluster(ROOMY):
        pg = ready(rpg.placement_group([SLOT]))
        yield Result("Add one bundle, until ready", "ms", *add(pg, 1, 200, 0.02), at_most=2)
        yield Result("Add 64 (against 64 native groups)", "ms", *add(pg, 64, 15, 0.4), at_most=1.3)
        yield Result("Remove one, until its resources are free", "ms", *remove_one(pg), at_most=1.5)
        yield Result("Add one beside 4 busy processes a core", "ms", *add_on_a_busy_head(pg))


def history() -> Iterator[Result]:
    with cluster(ROOMY):
        pg = ready(rpg.placement_group([SLOT]))
        for _ in range(5000):
            new = pg.add_bundles([SLOT])
            ready(pg).remove_bundles(new)
        yield Result("Add one after 10,000 resizes", "ms", *add(pg, 1, 200, 0.02), at_most=2)
        pg.resize(1000)
        ready(pg)
        yield Result("Add one beside 1,000 live bundles", "ms", *add(pg, 1, 100, 0.05), at_most=2)


def actors() -> Iterator[Result]:
    with cluster(ROOMY):
        name = "8 running actors to 9 (against recreating the group)"
        yield Result(name, "ms", *one_more_actor(), at_most=0.2)
        yield broadcast()


def creating() -> Iterator[Result]:
    with cluster(ROOMY):
        for count, rounds in ((1, 20), (64, 10), (512, 3)):
            yield Result(f"Create a group of {count}, until ready", "ms", *create(count, rounds))
    yield Result("The first group on a cluster, which starts the service", "ms", *first_call())
