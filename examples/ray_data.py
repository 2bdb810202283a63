"""Runs Ray Data inside a resizable group, which grows between two passes over the data."""

from ray_pg_resize.local import local_cluster  # Before Ray. On a real cluster, call ray.init().

# isort: split
import time

import numpy as np
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import ray_pg_resize as rpg


def square(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    time.sleep(0.5)
    index = rpg.get_current_bundle().index
    return {"square": batch["id"] ** 2, "bundle": np.full(len(batch["id"]), index)}


def one_pass() -> None:
    rows = ray.data.range(120, override_num_blocks=6).map_batches(square).take_all()
    used = sorted({int(row["bundle"]) for row in rows})
    print(f"Sum {sum(row['square'] for row in rows)} from bundles {used}")


if __name__ == "__main__":
    with local_cluster({"num_cpus": 4}, log_to_driver=False):
        pg = rpg.placement_group([{"CPU": 1}])
        pg.wait(60)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.scheduling_strategy = PlacementGroupSchedulingStrategy(pg)
        context.scheduling_strategy_large_args = context.scheduling_strategy

        one_pass()
        pg.resize(3)
        pg.wait(60)
        one_pass()
