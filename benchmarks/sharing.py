"""What it costs to get a preempted bundle's room."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial

import ray

import ray_pg_resize as rpg
from benchmarks.harness import SLOT, Actor, Result, alternate, cluster, inside, ms, ready

CARD = {"card": 1}


def sharing() -> Iterator[Result]:
    with cluster({"num_cpus": 1, "resources": {"card": 2, "slot": 100}}):
        urgent = rpg.placement_group([], priority=1)

        def add() -> float:
            took = ms(lambda: (urgent.add_bundles([SLOT]), ready(urgent)))
            urgent.resize(0)
            time.sleep(0.3)
            return took

        def preempt(wanted: dict[str, int], busy: bool) -> float:
            """From the victim's end: its actor is killed, or with none, the add itself."""
            victim = ready(rpg.placement_group([{"card": 2}], preemptible=True, notice_s=60))
            actor = Actor.options(num_cpus=0, resources=CARD, **inside(victim, 0))
            actors = [actor.remote() for _ in range(busy)]
            ray.get([each.call.remote(int) for each in actors])
            time.sleep(0.3)
            if busy:
                urgent.add_bundles([wanted])
                time.sleep(0.3)
                took = ms(lambda: (ray.kill(actors[0]), ready(urgent)))
            else:
                took = ms(lambda: (urgent.add_bundles([wanted]), ready(urgent)))
            ray.util.remove_placement_group(victim)
            urgent.resize(0)
            time.sleep(0.3)
            return took

        for name, wanted, busy, most in (
            ("From a victim's end to ready, the same shape", {"card": 2}, True, 3),
            ("From a victim's end to ready, another shape", CARD, True, None),
            ("Add one by preempting an idle bundle of its shape", {"card": 2}, False, None),
        ):
            samples = alternate(partial(preempt, wanted, busy), add, 20)
            yield Result(f"{name} (against an add)", "ms", *samples, at_most=most)
