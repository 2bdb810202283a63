"""What becomes of a group when its creator or a node goes."""

import pytest
import ray

from tests.conformance.kinds import *
from tests.support import *

NODES = ONE_NODE


def live_names():
    tables = ray.util.placement_group_table().values()
    return sorted(each["name"] for each in tables if each["state"] != "REMOVED")


def test_a_job_leaves_only_its_detached_group(cluster, kind):
    script = f"""
import ray
ray.init(address={cluster.address!r}, namespace="tests", log_to_driver=False)
for lifetime in (None, "detached"):
    pg = ray.util.placement_group([{{"CPU": 1}}], name=str(lifetime), lifetime=lifetime)
    assert pg.wait(60)
print(type(pg).__name__)
"""
    made = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | variables_for(kind)
    )
    assert (b"Resizable" in made) == (kind == "resizable")
    until_equal(live_names, ["detached"])
    until_equal(free, 3)
    assert (
        ray.get(call.options(**within(ray.util.get_placement_group("detached"))).remote(int)) == 0
    )


def test_a_detached_actors_group_goes_with_it_and_a_tasks_does_not(cluster, kind):
    def create(name):
        pg = ray.util.placement_group([CPU], name=name)
        return pg.wait(60) and type(pg).__name__

    environment = {"runtime_env": {"env_vars": variables_for(kind)}}
    owner = Worker.options(lifetime="detached", **environment).remote()
    made = (
        run_in(owner, create, "actor's"),
        ray.get(call.options(**environment).remote(create, "task's")),
    )
    assert ["Resizable" in each for each in made] == [kind == "resizable"] * 2
    assert live_names() == ["actor's", "task's"]
    ray.kill(owner)
    until_equal(live_names, ["task's"])


@pytest.mark.slow
def test_a_lost_nodes_bundle_is_placed_again_and_its_actor_comes_back(cluster, kind):
    far = {"num_cpus": 1, "resources": {f"far_{kind}": 1}}
    node = cluster.add_node(**far)
    pg = ready([{"CPU": 1, "disk": 1}, {"CPU": 1, f"far_{kind}": 1}])
    (stays, pid), (moves, _) = started(pg, 0), started(pg, 1, max_restarts=1, max_task_retries=-1)
    cluster.kill_node(node)
    until_equal(lambda: table(pg)["state"], "RESCHEDULING")
    assert table(pg)["bundles_to_node_id"] == {0: own_node(), 1: ""} and not pg.wait(0.2)
    node = cluster.add_node(**far)
    assert pg.wait(60) and table(pg)["state"] == "CREATED"
    assert run_in(moves, own_node) == table(pg)["bundles_to_node_id"][1] == node.node_id
    assert pid_of(stays) == pid
