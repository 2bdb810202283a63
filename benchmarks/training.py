"""Elastic training's pauses, beside Ray Train's elastic mode."""

from __future__ import annotations

import concurrent.futures
import itertools
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import ray
import torch
import torch.distributed as dist

import ray_pg_resize as rpg
import ray_pg_resize.torch as rtorch
from benchmarks.harness import CPU, Result, wait_for
from benchmarks.jobs import SMALL
from ray_pg_resize.local import local_cluster
from tests.support import drain_node

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

_ROUNDS = 3
_NOTICE_S = 5
_SAVE_EVERY = 500


class Log:
    """When rank 0 finished each step, among how many, and its number."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._path = folder, folder / "steps"
        self._path.touch()

    def note(self, number: int, rank: int, world_size: int) -> bool:
        """Returns whether to go on. All ranks get the same answer."""
        if rank == 0:
            with self._path.open("a") as file:
                file.write(f"{time.time()} {world_size} {number}\n")
        return not (self.folder / f"end at {number}").exists()

    def end_soon(self, steps: int = 500) -> None:
        *_, number = self._path.read_text().split("\n")[-2].split()
        (self.folder / f"end at {int(number) + steps}").touch()

    def read(self, since: float) -> list[tuple[float, float]]:
        lines = (line.split() for line in self._path.read_text().split("\n")[:-1])
        return [(float(at), int(size)) for at, size, _ in lines if float(at) >= since]

    def pause_ms(self, change: Callable[[], object], world_size: int) -> float:
        """The longest time between two steps, until that many workers have done 100."""
        since = time.time() - 1
        change()
        wait_for(lambda: sum(size == world_size for _, size in self.read(since)) >= 100, 0.5)
        times = [at for at, _ in self.read(since)]
        time.sleep(2)
        return 1000 * max(after - before for before, after in itertools.pairwise(times))


def with_ours(log: Log) -> None:
    def train(run: rtorch.Run) -> None:
        for step in SMALL.elastic_steps(run, 10**9):
            if not log.note(step.number, step.rank, step.world_size):
                return

    pg = rpg.placement_group([])
    pg.resize(3, CPU)
    saving = {"checkpoint_dir": log.folder / "saved", "checkpoint_every": _SAVE_EVERY}
    rtorch.run(train, pg, min_workers=2, quiet=True, **saving)


def with_ray_train(log: Log) -> None:
    from ray import train
    from ray.train.torch import TorchTrainer

    def loop() -> None:
        (model, optimizer), first = SMALL.build(), 0
        if checkpoint := train.get_checkpoint():
            first, weights, moments = torch.load(Path(checkpoint.path, "state.pt"))
            model.load_state_dict(weights)
            optimizer.load_state_dict(moments)
        for number in itertools.count(first):
            SMALL.fixed_step(model, optimizer, number)
            if not log.note(number, dist.get_rank(), dist.get_world_size()):
                return
            if (number + 1) % _SAVE_EVERY == 0:
                with tempfile.TemporaryDirectory() as folder:
                    state = number + 1, model.state_dict(), optimizer.state_dict()
                    torch.save(state, Path(folder, "state.pt"))
                    saved = None if dist.get_rank() else train.Checkpoint.from_directory(folder)
                    train.report({}, checkpoint=saved)

    scaling = train.ScalingConfig(num_workers=(2, 3), elastic_resize_monitor_interval_s=1)
    failures = train.FailureConfig(max_failures=-1)
    config = train.RunConfig(storage_path=str(log.folder), failure_config=failures)
    TorchTrainer(loop, scaling_config=scaling, run_config=config).fit()


def pauses_of(trainer: Callable[[Log], None]) -> dict[str, list[float]]:
    pauses = defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as folder,
        local_cluster({}, log_to_driver=False) as local,
        concurrent.futures.ThreadPoolExecutor(1) as thread,
    ):
        log, nodes = Log(Path(folder)), []

        def grow() -> None:
            nodes.append(local.add_node(num_cpus=1))

        def drain() -> None:
            drain_node(nodes[0].node_id, int(1000 * (time.time() + _NOTICE_S)))
            time.sleep(_NOTICE_S)
            lose()

        def lose() -> None:
            local.kill_node(nodes.pop(0))

        for _ in range(2):
            grow()
        try:
            log.pause_ms(lambda: thread.submit(trainer, log), 2)
            for change, size in [(grow, 3), (drain, 2), (grow, 3), (lose, 2)] * _ROUNDS:
                pauses[change.__name__].append(log.pause_ms(change, size))
        finally:
            log.end_soon()
    return pauses


def pauses() -> Iterator[Result]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # Train's first restart still asks for a worker on the lost node, and by default waits 60 s.
    os.environ["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = "10"
    ours, theirs = pauses_of(with_ours), pauses_of(with_ray_train)
    for change, when, bound in [
        ("grow", "a worker joins", 0.1),
        ("drain", "a node drains", 0.1),
        ("lose", "a node is lost", None),
    ]:
        name = f"Training: the pause when {when} (against Ray Train)"
        yield Result(name, "ms", ours[change], theirs[change], at_most=bound)
