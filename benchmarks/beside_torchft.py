"""python -m benchmarks.beside_torchft: the pause at a join under DDP, beside torchft's.

It needs torchft, whose 0.2.0 does not import beside opentelemetry-sdk 1.46 unless its otel.py is
replaced. torchft listens on every address with no authentication, so this is not a part of
`make bench`. Run it on a machine or in a network namespace that nobody else can reach.
"""

from __future__ import annotations

import functools
import os
from datetime import timedelta
from typing import Any

import ray
import torch

from benchmarks import built, report
from benchmarks.harness import Result, alternate
from benchmarks.training import Log

_HERE = "127.0.0.1"


@ray.remote(num_cpus=1)
def replica(log: Log, lighthouse: str, number: int) -> None:
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    def load(state: list[Any]) -> None:
        for part, saved in zip(parts, state, strict=True):
            part.load_state_dict(saved)

    parts, group = built.build("unwrapped"), torchft.ProcessGroupGloo()
    store = torch.distributed.TCPStore(_HERE, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        group,
        load,
        lambda: [each.state_dict() for each in parts],
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr=_HERE,
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=f"replica_{number}",
        hostname=_HERE,
        checkpoint_transport=PGTransport(group, timedelta(seconds=60), torch.device("cpu")),
    )
    model = torchft.DistributedDataParallel(manager, parts[0])
    optimizer = torchft.Optimizer(manager, parts[1])
    while True:
        built.plain_step(model, optimizer, 1)
        if not log.note(manager.current_step(), number, manager.num_participants()):
            return manager.shutdown()


def with_torchft(log: Log) -> None:
    from torchft.coordination import LighthouseServer

    lighthouse = LighthouseServer(bind=f"{_HERE}:0", min_replicas=2, join_timeout_ms=60_000)
    address = f"http://{_HERE}:{lighthouse.address().rpartition(':')[2]}"
    ray.get([replica.remote(log, address, number) for number in range(3)])
    lighthouse.shutdown()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    trainers = functools.partial(built.with_ours, kind="DDP"), with_torchft
    ways = (functools.partial(built.pause_at_a_join, each) for each in trainers)
    name = "Training: the pause when a worker joins under DDP (against torchft)"
    print(report.row(Result(name, "ms", *alternate(*ways, 3, warm_up=0))))
