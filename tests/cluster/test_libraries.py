"""Ray's libraries, called from a task whose group captures its children."""

import pytest
import ray

from tests.support import *

NODES = ONE_LARGE_NODE
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("clean")]


def captured(function):
    pg = ready_group([{"CPU": 2}, CPU])
    return ray.get(call.options(**within(pg, capture=True)).remote(function), timeout=180)


def test_ray_data():
    class Double:
        def __call__(self, batch):
            return {"id": 2 * batch["id"]}

    def job():
        rows = ray.data.range(20).map_batches(Double, compute=ray.data.ActorPoolStrategy(size=1))
        return sum(row["id"] for row in rows.take_all())

    assert captured(job) == 380


def test_ray_train(tmp_path):
    def job():
        from ray import train
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        def loop():
            (tmp_path / f"rank-{train.get_context().get_world_rank()}").touch()

        DataParallelTrainer(
            loop,
            scaling_config=train.ScalingConfig(num_workers=2),
            run_config=train.RunConfig(storage_path=str(tmp_path / "run")),
        ).fit()

    captured(job)
    assert len(list(tmp_path.glob("rank-*"))) == 2
