"""Who gets the room on a full cluster."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ray.util import placement_group

import ray_pg_resize as rpg
from benchmarks.harness import Result, alternate
from ray_pg_resize.local import local_cluster
from tests import contests as races

TRIALS = 20
CARDS = {"resources": {"card": 4}}


def contests() -> Iterator[Result]:
    for name, race in (
        ("A waiting bundle wins a new node from queued tasks", races.against_queued_tasks),
        ("A displaced bundle recovers before a queued group", races.after_losing_a_node),
        ("The autoscaler sees three groups beside 1,200 bundles", races.beside_a_crowd),
        ("Two bundles change groups past a queued task", races.moving_past_a_rival),
        ("Two small groups leave one of two nodes whole", races.keeping_a_node_whole),
    ):
        with local_cluster({"num_cpus": 1, **CARDS}, CARDS, log_to_driver=False) as local:
            sides = (partial(race, local, make) for make in (rpg.placement_group, placement_group))
            ours, native = (sum(wins) for wins in alternate(next(sides), next(sides), TRIALS, 0))
        yield Result(f"{name} (native: {native})", f"of {TRIALS}", [ours], at_least=TRIALS)
