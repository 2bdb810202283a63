"""Data-parallel training that goes on without a lost node, and takes new workers in.

Each step splits a batch among whichever workers there are. The driver holds the weights, so a
worker that dies costs one step's share and nothing else.
"""

from ray_pg_resize.local import local_cluster  # Before Ray. On a real cluster, call ray.init().

# isort: split
import numpy as np
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import ray_pg_resize as rpg

TRUE_WEIGHTS = np.array([2.0, -3.0, 0.5])
BATCH_SIZE = 240


@ray.remote(num_cpus=1)
class Trainer:
    def gradient(self, weights: np.ndarray, samples: int, seed: list[int]) -> np.ndarray:
        inputs = np.random.default_rng(seed).normal(size=(samples, len(weights)))
        return inputs.T @ (inputs @ (weights - TRUE_WEIGHTS)) / samples


class Training:
    def __init__(self, pg: rpg.ResizablePlacementGroup) -> None:
        self.pg = pg
        self.weights = np.zeros(len(TRUE_WEIGHTS))
        self.steps = 0
        # By index and node, so that a bundle that is placed again gets a new trainer.
        self.trainers: dict[tuple[int, str | None], ray.actor.ActorHandle] = {}

    def follow_group(self) -> None:
        self.pg.wait(60, min_ready=1)
        seats = [(bundle.index, bundle.node_id) for bundle in self.pg.bundles(state="READY")]
        self.trainers = {seat: self.trainers.get(seat) or self.start(seat[0]) for seat in seats}

    def start(self, index: int) -> ray.actor.ActorHandle:
        strategy = PlacementGroupSchedulingStrategy(self.pg, index)
        return Trainer.options(scheduling_strategy=strategy).remote()

    def step(self) -> None:
        self.follow_group()
        self.steps += 1
        share = BATCH_SIZE // len(self.trainers)
        refs = {
            seat: trainer.gradient.remote(self.weights, share, [self.steps, seat[0]])
            for seat, trainer in self.trainers.items()
        }
        gradients = []
        for ref in refs.values():
            try:
                gradients.append(ray.get(ref))
            except ray.exceptions.RayActorError:
                continue  # Its bundle will soon be RESCHEDULING. Go on with the survivors.
        if gradients:
            self.weights -= 0.2 * np.mean(gradients, axis=0)

    def train(self, workers: int, what: str) -> None:
        """Goes on until there are this many workers, and then for ten more steps."""
        while len(self.trainers) != workers:
            self.step()
        for _ in range(10):
            self.step()
        error = np.abs(self.weights - TRUE_WEIGHTS).max()
        print(f"{what}: {len(self.trainers)} workers, error {error:.4f}")


if __name__ == "__main__":
    with local_cluster({}) as cluster:
        nodes = [cluster.add_node(num_cpus=1) for _ in range(3)]
        pg = rpg.placement_group([], strategy="SPREAD")
        pg.resize(4, {"CPU": 1})  # As many as fit, up to four.
        training = Training(pg)
        training.train(3, "At the start")

        cluster.kill_node(nodes[0])
        training.train(2, "After losing a node")

        cluster.add_node(num_cpus=2)
        training.train(4, "After a larger one joined")
