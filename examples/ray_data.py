"""Transforms a Ray Data dataset's blocks inside a resizable group, which grows between two passes.

Ray Data places its own operators, and the options that put them in a group are deprecated. So the
work that needs the reservation runs as plain tasks.
"""

from ray_pg_resize.local import local_cluster  # Before Ray. On a real cluster, call ray.init().

# isort: split
import itertools

import numpy as np
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import ray_pg_resize as rpg


@ray.remote(num_returns=2)
def square(block: dict[str, np.ndarray]) -> tuple[np.ndarray, int]:
    return block["id"] ** 2, rpg.get_current_bundle().index


def one_pass(pg: rpg.ResizablePlacementGroup) -> None:
    blocks = ray.data.range(120, override_num_blocks=6).to_numpy_refs()
    strategies = [PlacementGroupSchedulingStrategy(pg, index) for index in pg.bundle_indexes]
    tasks = itertools.cycle([square.options(scheduling_strategy=each) for each in strategies])
    squares, bundles = zip(*(next(tasks).remote(block) for block in blocks), strict=True)
    total = ray.data.from_numpy_refs(list(squares)).sum("data")
    print(f"Sum {total} from bundles {sorted(set(ray.get(list(bundles))))}")


if __name__ == "__main__":
    with local_cluster({"num_cpus": 5}, log_to_driver=False):
        pg = rpg.placement_group([{"CPU": 1}])
        pg.wait(60)
        ray.data.DataContext.get_current().enable_progress_bars = False

        one_pass(pg)
        pg.resize(3)
        pg.wait(60)
        one_pass(pg)
