"""An elastic deployment beside a plain one."""

from __future__ import annotations

import asyncio
import http.client
import math
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray import serve

import ray_pg_resize as rpg
import ray_pg_resize.serve as rserve
from benchmarks.harness import Actor, Result, alternate, cluster, inside, ms, ready, wait_for
from tests.autoscaling import autoscaling_cluster, worker_nodes
from tests.serve import support


def latencies(port: int, path: str, count: int) -> list[float]:
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def get() -> None:
        connection.request("GET", path)
        response = connection.getresponse()
        assert (response.read(), response.status) == (b"", 200)

    return [ms(get) for _ in range(count)]


def throughput(port: int, path: str) -> float:
    with ThreadPoolExecutor(4) as threads:
        return (
            400
            / ms(lambda: list(threads.map(lambda _: latencies(port, path, 100), range(4))))
            * 1000
        )


def scale_up(app: str) -> float:
    """From the decision until the new replica runs. Then it is taken away again."""
    took = ms(
        lambda: (support.scale(2, app=app), wait_for(lambda: len(support.pids(app=app)) == 2, 0.02))
    )
    support.scale(1, app=app)
    wait_for(lambda: len(support.replicas(app=app, state=None)) == 1, 0.1)
    return took


def requests() -> Iterator[Result]:
    port = support.free_port()
    with cluster({"num_cpus": 4}):
        rserve.start(http_options={"host": "127.0.0.1", "port": port, "location": "HeadOnly"})
        quiet = {"logging_config": {"enable_access_log": False}}
        for name in ("elastic", "plain"):
            deployment = getattr(support, name)(**quiet).bind()
            rserve.run(deployment, name=name, route_prefix=f"/{name}", external_scaler_enabled=True)
        samples = alternate(
            lambda: throughput(port, "/elastic"), lambda: throughput(port, "/plain"), 20
        )
        yield Result("Serve: request throughput", "requests/s", *samples, at_least=0.97)
        samples = alternate(
            lambda: statistics.median(latencies(port, "/elastic", 50)),
            lambda: statistics.median(latencies(port, "/plain", 50)),
            40,
        )
        yield Result("Serve: request latency", "ms", *samples, at_most=1.03)
        samples = alternate(lambda: scale_up("elastic"), lambda: scale_up("plain"), 7)
        yield Result("Serve: scale-up on a cluster with room", "ms", *samples, at_most=1.1)
        serve.shutdown()


def spike() -> Iterator[Result]:
    scaling = {
        "min_replicas": 1,
        "max_replicas": 2,
        "target_ongoing_requests": 2,
        "metrics_interval_s": 0.2,
        "look_back_period_s": 2,
        "upscale_delay_s": 0,
        "downscale_delay_s": 2,
    }

    class Model:
        async def __call__(self) -> None:
            await asyncio.sleep(0.5)

    def to_a_new_replica(handle: Any, full: bool, patience_s: float = 120) -> float:
        """Infinite if none came. The batch work is busy, and is given no notice."""
        batch = ready(rpg.placement_group([{"GPU": 1}] * 3 * full, preemptible=True, notice_s=0))
        busy = Actor.options(num_cpus=0, num_gpus=1, **inside(batch))
        actors = [busy.remote() for _ in batch.bundles()]
        ray.get([each.call.remote(int) for each in actors])
        # Threads that race to a handle's first call each make a router, whose metrics clash.
        handle.remote().result()
        time.sleep(3)  # For Ray to start the idle workers that it keeps.
        first, calm, start = support.pids(), threading.Event(), time.monotonic()

        def load(_: int) -> None:
            while not calm.is_set():
                handle.remote().result()

        with ThreadPoolExecutor(8) as threads:
            loads = threads.map(load, range(8))
            wait_for(lambda: support.pids() - first or time.monotonic() > start + patience_s, 0.05)
            took = (time.monotonic() - start) * 1000 if support.pids() - first else math.inf
            calm.set()
            list(loads)
        wait_for(lambda: len(support.replicas(state=None)) == 1, 0.1)
        ray.util.remove_placement_group(batch)
        wait_for(lambda: support.free("GPU") == 3, 0.1)
        return took

    with cluster({"num_cpus": 4, "num_gpus": 4}):
        rserve.start(proxy_location="Disabled")
        options = {
            "cls": Model,
            "autoscaling_config": scaling,
            "ray_actor_options": {"num_gpus": 1},
        }
        handle = rserve.run(support.elastic(priority=1, **options).bind(), name="app")
        samples = alternate(
            lambda: to_a_new_replica(handle, True), lambda: to_a_new_replica(handle, False), 9
        )
        name = "Serve: from a load spike to a new replica, on a cluster full of batch work"
        yield Result(f"{name} (against an empty one)", "ms", *samples, at_most=1.3)
        handle = rserve.run(
            support.plain(graceful_shutdown_timeout_s=2, **options).bind(), name="app"
        )
        got = sum(to_a_new_replica(handle, True, 15) < math.inf for _ in range(3))
        yield Result("Plain Serve gets a replica there within 15 s", "of 3", [got])
        serve.shutdown()


def headroom() -> Iterator[Result]:
    def needing_a_node(deployment: serve.Deployment, nodes: int) -> list[float]:
        support.run(deployment)
        samples = []
        for _ in range(2):
            wait_for(lambda: len(worker_nodes()) == nodes, 0.2)
            time.sleep(6)  # A node that has just been emptied goes meanwhile.
            wait_for(lambda: len(worker_nodes()) == nodes, 0.2)
            samples.append(scale_up("app"))
        serve.delete("app")
        return samples

    with (
        tempfile.TemporaryDirectory() as folder,
        autoscaling_cluster(folder, {"one": ({"CPU": 1}, 3)}),
    ):
        rserve.start(proxy_location="Disabled")
        plain = needing_a_node(support.plain(), 1)
        for spares in (0, 1):
            ours = needing_a_node(support.elastic(headroom=spares), 1 + spares)
            yield Result(
                f"Serve: scale-up that needs a new node, headroom {spares}", "ms", ours, plain
            )
        serve.shutdown()
