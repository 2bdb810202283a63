"""Unchanged programs under RAY_PG_RESIZE_JOB, beside the same ones run plainly."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
from collections.abc import Iterator

import ray

from benchmarks.harness import Result, alternate, cluster, ms
from ray_pg_resize.protocol import JOB_VARIABLE

_SETTINGS = {"priority": -1, "preemptible": True, "limit": {"CPU": 8}}
_PROGRAMS = {
    "A Data pipeline as a job: tasks, then a pool of actors": """
import time, ray

def prepare(batch):
    time.sleep(0.2)
    return batch

class Model:
    def __call__(self, batch):
        time.sleep(0.2)
        return batch

rows = ray.data.range(2000, override_num_blocks=200).map_batches(prepare, batch_size=10)
pool = ray.data.ActorPoolStrategy(size=4)
rows = rows.map_batches(Model, batch_size=10, compute=pool, num_cpus=1, num_gpus=1)
assert sum(1 for _ in rows.iter_rows()) == 2000
""",
    "A Tune sweep as a job: 8 trials, 4 at a time": """
import tempfile, time
from ray import tune

def trial(config):
    for step in range(5):
        time.sleep(1)
        tune.report({"loss": config["rate"] / (step + 1)})

with tempfile.TemporaryDirectory() as folder:
    space, config = {"rate": tune.grid_search(range(8))}, tune.RunConfig(storage_path=folder)
    tuner = tune.Tuner(tune.with_resources(trial, {"CPU": 2}), param_space=space, run_config=config)
    assert not tuner.fit().num_errors
""",
}


def _run(program: str, **variables: str) -> float:
    """From the start of its Python until that has ended."""
    address = ray.get_runtime_context().gcs_address
    environment = os.environ | {"RAY_ADDRESS": address, **variables}
    command = [sys.executable, "-c", program]
    return ms(lambda: subprocess.run(command, env=environment, check=True, capture_output=True))


def whole_jobs() -> Iterator[Result]:
    with cluster({"num_cpus": 8, "num_gpus": 4}):
        for name, program in _PROGRAMS.items():
            as_a_job = functools.partial(_run, program, **{JOB_VARIABLE: json.dumps(_SETTINGS)})
            samples = alternate(as_a_job, functools.partial(_run, program), rounds=3)
            yield Result(name, "ms", *samples, at_most=1.1)
