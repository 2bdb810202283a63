"""Moves a group's work off a node before maintenance, without losing any of it."""

from ray_pg_resize.local import local_cluster  # Before Ray. On a real cluster, call ray.init().

# isort: split
import time

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import ray_pg_resize as rpg


@ray.remote(num_cpus=1, max_retries=0)
def count(done: int, goal: int) -> int:
    """Counts to the goal, or as far as it gets before its bundle starts to drain."""
    while done < goal:
        bundle = rpg.get_current_bundle()
        if bundle.state == "DRAINING" or bundle.node_draining:
            break  # The return value is the checkpoint.
        time.sleep(0.05)
        done += 1
    return done


def run_in(pg: rpg.ResizablePlacementGroup, index: int, done: int) -> ray.ObjectRef:
    strategy = PlacementGroupSchedulingStrategy(pg, index)
    return count.options(scheduling_strategy=strategy).remote(done, 100)


if __name__ == "__main__":
    with local_cluster({}, {"num_cpus": 2}, {"num_cpus": 2}):
        pg = rpg.placement_group([{"CPU": 1}] * 2, strategy="SPREAD")
        pg.wait(60)
        work = {index: run_in(pg, index, 0) for index in pg.bundle_indexes}
        ray.wait(list(work.values()), timeout=3)

        node = pg.bundles()[0].node_id
        old = pg.bundles(node_id=node)
        new = pg.move_bundles(old, drain_timeout_s=60)  # Each drains once its replacement is READY.
        for leaving, index in zip(old, new, strict=True):
            checkpoint = ray.get(work.pop(leaving.index))
            print(
                f"Bundle {leaving.index} stopped at {checkpoint}, and {index} goes on from there."
            )
            work[index] = run_in(pg, index, checkpoint)

        print("Counted to", ray.get(list(work.values())))
        for _ in pg.watch(timeout_s=30):
            if not pg.bundles(state="DRAINING"):
                break
        print("Bundles left on the node:", len(pg.bundles(node_id=node)))
