"""A Serve deployment whose group follows its autoscaler: one replica a node, and one spare."""

from ray_pg_resize.local import local_cluster  # Before Ray. On a real cluster, call ray.init().

# isort: split
import asyncio

import ray
from ray import serve

import ray_pg_resize.serve as rserve


@rserve.elastic(strategy="STRICT_SPREAD", headroom=1)
@serve.deployment(
    autoscaling_config={
        "min_replicas": 1,
        "max_replicas": 3,
        # Far quicker than is wise in production, so that the example is short.
        "look_back_period_s": 2,
        "metrics_interval_s": 0.5,
        "upscale_delay_s": 0,
    }
)
class Model:
    async def __call__(self) -> str:
        await asyncio.sleep(0.3)
        return ray.get_runtime_context().get_node_id()


if __name__ == "__main__":
    with local_cluster({}, *[{"num_cpus": 2}] * 3, log_to_driver=False):
        rserve.start(proxy_location="Disabled")
        handle = rserve.run(Model.bind(), name="app")
        pg = rserve.placement_group_of("Model", app="app")
        pg.wait(60, min_ready=2)
        rserve.print_app_status()

        nodes: set[str] = set()
        while len(nodes) < 3:
            nodes.update(each.result() for each in [handle.remote() for _ in range(20)])
        print(f"Under load, {len(pg.bundles())} bundles on {len(nodes)} nodes answered.")
        serve.shutdown()
