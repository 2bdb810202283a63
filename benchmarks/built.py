"""Elastic DDP and FSDP2, beside plain ones and Ray Train, on a transformer of 100 MB."""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ray
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import ray_pg_resize as rpg
import ray_pg_resize.torch as rtorch
from benchmarks.harness import CPU, Actor, Result, alternate, cluster, inside, ready, wait_for
from benchmarks.steps import peak_mb, rate_of
from benchmarks.training import Log
from ray_pg_resize.local import local_cluster

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

_WIDTH, _LAYERS, _TOKENS = 512, 8, 64
Measure = Callable[[Iterator[Any]], float]


def build(kind: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    with torch.device("meta" if kind == "FSDP2" else "cpu"):
        blocks = [
            nn.TransformerEncoderLayer(_WIDTH, 8, 4 * _WIDTH, 0, batch_first=True)
            for _ in range(_LAYERS)
        ]
        model: nn.Module = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(_TOKENS * _WIDTH, 10))
    for each in (*blocks, model) if kind == "FSDP2" else ():
        fully_shard(each)
    model = nn.parallel.DistributedDataParallel(model) if kind == "DDP" else model
    return model, torch.optim.AdamW(model.parameters(), lr=1e-5)


def init(model: nn.Module) -> None:
    for each in model.parameters():
        nn.init.normal_(each, std=0.02)


def loss_of(model: nn.Module, rows: int) -> torch.Tensor:
    scores = model(torch.rand(rows, _TOKENS, _WIDTH))
    return nn.functional.cross_entropy(scores, torch.randint(10, [rows]))


def elastic_steps(run: rtorch.Run, kind: str, count: int, rows: int) -> Iterator[rtorch.Step]:
    first = init if kind == "FSDP2" else None
    for step in run.steps(count, build=functools.partial(build, kind), init=first):
        with step:
            model, optimizer = step.state
            optimizer.zero_grad()
            step.backward(loss_of(model, rows))
            optimizer.step()
            yield step


def built_plainly(kind: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    model, optimizer = build(kind)
    if kind == "FSDP2":
        init(model.to_empty(device="cpu"))
    return model, optimizer


def plain_step(model: nn.Module, optimizer: torch.optim.Optimizer, rows: int) -> None:
    optimizer.zero_grad()
    loss_of(model, rows).backward()
    optimizer.step()


def elastically(pg: Any, kind: str, count: int, rows: int, measure: Measure) -> float:
    return rtorch.run(
        lambda run: measure(elastic_steps(run, kind, count, rows)),
        pg,
        min_workers=pg.bundle_count,
        quiet=True,
    )


def plainly(pg: Any, kind: str, count: int, rows: int, measure: Measure) -> float:
    def steps(rank: int, path: Path) -> Iterator[None]:
        dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=size)
        parts = built_plainly(kind)
        for _ in range(count):
            yield plain_step(*parts, rows)

    size = pg.bundle_count
    actors = [Actor.options(**inside(pg, index)).remote() for index in range(size)]
    with tempfile.TemporaryDirectory() as folder:
        work = lambda rank: measure(steps(rank, Path(folder, "store")))  # noqa: E731
        return ray.get([each.call.remote(work, rank) for rank, each in enumerate(actors)])[0]


def built_rates() -> Iterator[Result]:
    """The last 20 steps count, and two of those have a mirror."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with cluster({"num_cpus": 2}):
        pg = ready(rpg.placement_group([CPU] * 2))
        for kind, least in ("DDP", 0.95), ("FSDP2", 0.9):
            ours, plain = (
                functools.partial(way, pg, kind, 23, 4, rate_of) for way in (elastically, plainly)
            )
            name = f"Training: steps under {kind} (against plain {kind})"
            yield Result(name, "a second", *alternate(ours, plain, 3, warm_up=0), at_least=least)


def growth_mb(steps: Iterator[Any]) -> float:
    """The peak, over what the process had with its modules loaded."""
    torch.optim.SGD([torch.zeros(1)])
    peak_mb()
    before = peak_mb()
    return max(peak_mb() for _ in steps) - before


def sharded_memory() -> Iterator[Result]:
    """Through two mirrors, since the second is made while the first is kept."""
    # What is freed then goes back to the system at once.
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "MALLOC_MMAP_THRESHOLD_": str(1 << 16)}
    peaks = {}
    with cluster({"num_cpus": 4}):
        del os.environ["MALLOC_MMAP_THRESHOLD_"]
        pg = rpg.placement_group([])
        for size in 2, 4:
            pg.resize(size, CPU)
            peaks[size] = [elastically(ready(pg), "FSDP2", 21, 1, growth_mb)]
            plain = [plainly(pg, "FSDP2", 3, 1, growth_mb)]
            name = f"Training: memory of one of {size} workers under FSDP2 (against plain FSDP2)"
            yield Result(name, "MB", peaks[size], plain)
    name = "Training: memory of one of 4 workers under FSDP2 (against one of 2)"
    yield Result(name, "MB", peaks[4], peaks[2], at_most=0.6)


def with_ours(log: Log, kind: str = "FSDP2") -> None:
    def train(run: rtorch.Run) -> None:
        for step in elastic_steps(run, kind, 10**9, 1):
            if not log.note(step.number, step.rank, step.world_size):
                step.stop()

    pg = rpg.placement_group([])
    pg.resize(3, CPU)
    rtorch.run(train, pg, min_workers=2, quiet=True)


def with_ray_train(log: Log) -> None:
    from ray import train
    from ray.train.torch import TorchTrainer

    def loop() -> None:
        model, optimizer = built_plainly("FSDP2")
        state = dict(zip(("model", "moments"), get_state_dict(model, optimizer), strict=True))
        if ((saved := log.folder / "saved") / ".metadata").exists():
            dcp.load(state, checkpoint_id=saved)
            set_state_dict(
                model, optimizer, model_state_dict=state["model"], optim_state_dict=state["moments"]
            )
        else:
            dcp.save(state, checkpoint_id=saved)
        for number in itertools.count():
            plain_step(model, optimizer, 1)
            if not log.note(number, dist.get_rank(), dist.get_world_size()):
                return

    scaling = train.ScalingConfig(num_workers=(2, 3), elastic_resize_monitor_interval_s=1)
    config = train.RunConfig(storage_path=str(log.folder))
    TorchTrainer(loop, scaling_config=scaling, run_config=config).fit()


def pause_at_a_join(trainer: Callable[[Log], None]) -> float:
    """The longest time between two steps, from two workers to three."""
    with (
        tempfile.TemporaryDirectory() as folder,
        local_cluster({}, *[{"num_cpus": 1}] * 2, log_to_driver=False) as local,
        concurrent.futures.ThreadPoolExecutor(1) as thread,
    ):
        training = thread.submit(trainer, log := Log(Path(folder)))

        def has_done_three(size: int) -> bool:
            assert not training.done(), training.result()
            return sum(each == size for _, each in log.read(0)) >= 3

        wait_for(lambda: has_done_three(2), 0.5)
        since = time.time()
        local.add_node(num_cpus=1)
        wait_for(lambda: has_done_three(3), 0.5)
        log.end_soon(3)
        times = [at for at, _ in log.read(since)]
    return 1000 * max(after - before for before, after in itertools.pairwise(times))


def sharded_pauses() -> Iterator[Result]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ours, theirs = (functools.partial(pause_at_a_join, x) for x in (with_ours, with_ray_train))
    name = "Training: the pause when a worker joins under FSDP2 (against Ray Train)"
    yield Result(name, "ms", *alternate(ours, theirs, 2, warm_up=0))
