"""The GCS is killed on a cluster that persists it."""

import pytest
import ray

from ray_pg_resize.local import local_cluster
from tests.conformance.kinds import *
from tests.support import *


@pytest.mark.slow
def test_groups_keep_their_names_room_and_work(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_gcs_storage", "rocksdb")
    monkeypatch.setenv("RAY_gcs_storage_path", str(tmp_path / "gcs"))
    with local_cluster({"num_cpus": 2, "gcs_server_port": free_port()}) as local:
        placed = ready([CPU, CPU], name="placed")
        waiting = ray.util.placement_group([CPU, CPU])
        actor, pid = started(placed, 0)
        assert not waiting.wait(0.5)
        local.cluster.head_node.kill_gcs_server()
        local.cluster.head_node.start_gcs_server()

        assert ray.util.get_placement_group("placed") == placed and pid_of(actor) == pid
        assert ray.get(call.options(**within(placed, 1)).remote(int), timeout=60) == 0
        assert [table(each)["state"] for each in (placed, waiting)] == ["CREATED", "PENDING"]
        ray.util.remove_placement_group(placed)
        assert waiting.wait(60)
        remove_everything()
