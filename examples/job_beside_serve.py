"""An unchanged Data job fills the GPUs. Serve's spike takes them, and the job gets them back."""

from ray_pg_resize.local import local_cluster  # Before Ray. On a real cluster, call ray.init().

# isort: split
import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

from ray import serve

import ray_pg_resize as rpg
import ray_pg_resize.serve as rserve

RUN = [sys.executable, "-m", "ray_pg_resize", "run"]
SETTINGS = ["--queue", "batch", "--preemptible", "--notice", "1s"]
JOB = [sys.executable, str(Path(__file__).with_name("batch_job.py"))]


@rserve.elastic(queue="serving")
@serve.deployment(
    ray_actor_options={"num_cpus": 0, "num_gpus": 1},
    autoscaling_config={
        "min_replicas": 1,
        "max_replicas": 4,
        # Far quicker than is wise in production, so that the example is short.
        "look_back_period_s": 2,
        "metrics_interval_s": 0.5,
        "upscale_delay_s": 0,
        "downscale_delay_s": 1,
    },
    graceful_shutdown_wait_loop_s=0.2,
)
class Model:
    async def __call__(self) -> None:
        await asyncio.sleep(0.3)


def gpus() -> tuple[float, float]:
    """Serve's, and the job's."""
    queues = rpg.queues()
    return queues["serving"]["held"].get("GPU", 0), queues["batch"]["held"].get("GPU", 0)


def main(address: str) -> None:
    rpg.set_queues({"serving": {"guarantee": {"GPU": 4}}, "batch": {}})
    rserve.start(proxy_location="Disabled")
    handle = rserve.run(Model.bind(), name="app")
    environment = os.environ | {"RAY_ADDRESS": address}
    with subprocess.Popen([*RUN, *SETTINGS, "--", *JOB], env=environment) as job:
        for stage, expected, requests in (
            ("The job fills the cluster", (1, 3), 0),
            ("Serve's spike takes its GPUs", (4, 0), 20),
            ("The spike is over", (1, 3), 0),
        ):
            while gpus() != expected and job.poll() is None:
                for each in [handle.remote() for _ in range(requests)]:
                    each.result()
                time.sleep(0.1)
            print("{}: Serve has {:g} GPUs, and the job {:g}.".format(stage, *gpus()), flush=True)
    serve.shutdown()
    sys.exit(job.returncode)


if __name__ == "__main__":
    with local_cluster({"num_cpus": 4, "num_gpus": 4}, log_to_driver=False) as cluster:
        main(cluster.address)
