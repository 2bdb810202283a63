"""What running work in a resizable group costs."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import ray
from ray.util import placement_group

import ray_pg_resize as rpg
from benchmarks.harness import CPU, Result, alternate, cluster, inside, ms, ready


@ray.remote
def nothing() -> None:
    pass


@ray.remote
def nap(seconds: float) -> int:
    time.sleep(seconds)
    return 1


def rate(group: Any, *indexes: int) -> float:
    """Of a burst of 1,000 tasks, dealt out over the indexes."""
    tasks = [nothing.options(**inside(group, index)) for index in indexes] * (1000 // len(indexes))
    return len(tasks) / ms(lambda: ray.get([task.remote() for task in tasks])) * 1000


def rates() -> Iterator[Result]:
    with cluster({"num_cpus": 8}):
        ours, native = (ready(make([CPU] * 4)) for make in (rpg.placement_group, placement_group))
        for name, index, least in (
            ("Tasks on a bundle index", 0, 0.95),
            ("Any-bundle tasks", -1, 0.9),
        ):
            samples = alternate(
                lambda i=index: rate(ours, i), lambda i=index: rate(native, i), 30, 2
            )
            yield Result(name, "tasks/s", *samples, at_least=least)
        samples = alternate(lambda: rate(native, *range(4)), lambda: rate(native, -1), 20)
        yield Result("Native tasks dealt out by index (against index -1)", "tasks/s", *samples)


def pooled(pg: rpg.ResizablePlacementGroup, naps: list[float], then: Any = None) -> float:
    def work() -> None:
        with rpg.ElasticExecutor(pg) as pool:
            results = pool.map(nap, naps)
            if then is not None:
                then()
            assert sum(results) == len(naps)

    return ms(work)


def executor() -> Iterator[Result]:
    with cluster({"num_cpus": 16}):
        pg, native = (ready(make([CPU] * 4)) for make in (rpg.placement_group, placement_group))
        task = nap.options(**inside(native))
        for name, naps in (("", [0.05] * 160), (" and one of 3 s", [3] + [0.05] * 200)):
            samples = alternate(
                lambda naps=naps: pooled(pg, naps),
                lambda naps=naps: ms(lambda: ray.get([task.remote(each) for each in naps])),
                5,
            )
            yield Result(f"Executor, 50 ms tasks{name}", "ms", *samples, at_most=1.1)

        def backlog(first: int, then: int) -> float:
            pg.resize(first)
            return pooled(ready(pg), [0.05] * 400, lambda: pg.resize(then))

        samples = alternate(lambda: backlog(2, 8), lambda: backlog(2, 2), 3, 0)
        yield Result(
            "A backlog on 2 bundles grown to 8 (against staying at 2)",
            "ms",
            *samples,
            at_most=1 / 3,
        )
        yield Result("A backlog on 8 bundles cut to 2, every task finishing", "ms", [backlog(8, 2)])
