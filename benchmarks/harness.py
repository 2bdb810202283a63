"""Timing, and what a result is."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import ray_pg_resize as rpg
from ray_pg_resize.local import local_cluster

CPU = {"CPU": 1}
SLOT = {"slot": 1}


@dataclass
class Result:
    """``at_most`` and ``at_least`` bound the ratio to the baseline, or ours if there is none."""

    name: str
    unit: str
    ours: list[float]
    baseline: list[float] = field(default_factory=list)
    at_most: float | None = None
    at_least: float | None = None

    @property
    def figure(self) -> float:
        return statistics.median(self.ours) / statistics.median(self.baseline or [1])

    @property
    def met(self) -> bool:
        return (self.at_least or 0) <= self.figure <= (self.at_most or float("inf"))


def ms(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1000


def alternate(
    ours: Callable[[], float], baseline: Callable[[], float], rounds: int, warm_up: int = 1
) -> tuple[list[float], list[float]]:
    """Each goes first in every other round, so that drift and leftovers fall on both."""
    samples: tuple[list[float], list[float]] = [], []
    for number in range(-warm_up, rounds):
        for side in (0, 1) if number % 2 else (1, 0):
            sample = (ours, baseline)[side]()
            if number >= 0:
                samples[side].append(sample)
    return samples


def wait_for(condition: Callable[[], object], pause_s: float = 0.001) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("a benchmark waited 5 minutes for something")
        time.sleep(pause_s)


def ready(group: Any) -> Any:
    if not group.wait(600):
        raise TimeoutError("a group was not placed")
    return group


def inside(group: Any, index: int = -1) -> dict[str, Any]:
    return {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, index)}


@contextmanager
def cluster(*nodes: dict[str, Any]) -> Iterator[None]:
    """With the service already started."""
    with local_cluster(*nodes, log_to_driver=False):
        ray.util.remove_placement_group(rpg.placement_group([]))
        time.sleep(3)  # For Ray's agents and idle workers to finish starting.
        yield


@ray.remote(num_cpus=1)
class Actor:
    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)
