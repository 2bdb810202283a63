"""Names, jobs and processes."""

import os
import signal

import pytest
import ray
from ray.exceptions import RaySystemError

import ray_pg_resize as rpg
from ray_pg_resize import protocol
from ray_pg_resize.client import launch
from ray_pg_resize.protocol import ids
from tests.support import *

NODES = ONE_NODE
pytestmark = pytest.mark.usefixtures("clean")


def test_racing_jobs_start_one_service_which_outlives_them(cluster, tmp_path):
    forget_service()
    assert launch.find_actor() is None
    assert rpg.list_placement_groups() == []
    assert launch.find_actor() is None
    gate = Gate(tmp_path)
    code = f"""
        Gate({str(tmp_path)!r})()
        ready_group([CPU])
        print(endpoint().run_id)
    """
    jobs = [start_script(code, cluster.address) for _ in range(4)]
    until_equal(gate.arrivals, 4, 90)
    gate.open()
    run_ids = {output_of(job) for job in jobs}
    ready_group([CPU])
    assert run_ids == {endpoint().run_id}
    assert endpoint().address.startswith(ray.util.get_node_ip_address() + ":")


def test_a_name_is_found_in_its_namespace_only(cluster):
    pg = ready_group([CPU], name="workers")
    assert rpg.get_placement_group("workers") == pg
    assert type(ray.util.get_placement_group("workers")) is rpg.ResizablePlacementGroup
    with pytest.raises(ValueError, match="'workers' in namespace 'elsewhere'"):
        rpg.get_placement_group("workers", namespace="elsewhere")
    for create in (rpg.placement_group, ray.util.placement_group):
        with pytest.raises(RaySystemError, match="because name 'workers' already exists"):
            create([CPU], name="workers")
    run_script(
        f"""
        ray.init(address={cluster.address!r}, namespace="elsewhere")
        theirs = ready_group([CPU], name="workers")
        assert rpg.get_placement_group("workers") == theirs
        assert theirs.id.hex() != {pg.id.hex()!r}
        """
    )


@pytest.mark.parametrize("ending", ["exit", "SIGKILL"])
def test_a_job_leaves_only_its_detached_groups(cluster, ending):
    job = start_script(
        """
        ready_group([CPU], name="kept", lifetime="detached")
        pg = ready_group([CPU])
        pg.add_bundles([CPU])
        pg.add_bundles([{"CPU": 64}])
        rpg.placement_group([{"CPU": 64}])
        until(lambda: len(demand()) == 2)
        print("made")
        sys.stdin.readline()
        """,
        cluster.address,
    )
    assert job.stdout.readline() == "made\n"
    if ending == "exit":
        output_of(job)
    else:
        job.kill()
        job.communicate()

    kept = rpg.get_placement_group("kept")
    left = {kept.id.hex(), ids.carrier_id(kept.id.hex(), 0)}
    until_equal(lambda: set(natives()), left)
    until_equal(reservations, left)
    assert kept.add_bundles([{"CPU": 3}]) == [1]
    assert kept.wait(30)


def test_a_detached_actors_group_outlives_the_job_and_goes_with_the_actor(cluster):
    run_script(
        """
        owner = Worker.options(name="owner", lifetime="detached", num_cpus=0).remote()
        run_in(owner, lambda: ready_group([CPU], name="owned"))
        """,
        cluster.address,
    )
    pg = rpg.get_placement_group("owned")
    pg.add_bundles([CPU])
    assert pg.wait(30)
    pg.add_bundles([{"CPU": 64}])
    os.kill(pid_of(ray.get_actor("owner")), signal.SIGKILL)
    assert_nothing_reserved()
    assert ray.util.placement_group_table(pg)["state"] == "REMOVED"


@pytest.mark.slow
def test_shutdown_leaves_no_thread_and_ray_can_start_again(cluster):
    run_script(
        f"""
        import threading
        ray.init(address={cluster.address!r})
        ray.get(call.remote(int))
        ray.shutdown()
        threads = threading.active_count()
        for address in ({cluster.address!r}, "local", {cluster.address!r}):
            local = dict(num_cpus=2, include_dashboard=False) if address == "local" else dict()
            ray.init(address=address, **local)
            pg = ready_group([CPU, CPU])
            assert ray.get(call.options(**within(pg, 0)).remote(own_index)) == 0
            actor, _ = started(pg, 1)
            unfinished = call.options(**within(pg, 0)).remote(time.sleep, 600)
            service_port = int(endpoint().address.rpartition(":")[2])
            ray.shutdown()
            assert not [each for each in threading.enumerate() if each.name.startswith("rpg")]
            until(lambda: threading.active_count() <= threads)
            until(lambda: all(
                not each.raddr or each.raddr.port != service_port
                for each in psutil.Process().net_connections()
            ))
        """
    )


def test_importing_changes_nothing_in_ray():
    run_script(
        """
        from ray.remote_function import RemoteFunction
        from ray_pg_resize.compat import submission
        for name in rpg.__all__:
            getattr(rpg, name)
        assert RemoteFunction._remote is submission.submit_task
        assert ray.util.placement_group.__kwdefaults__ is None
        assert ray.util.placement_group_table.__kwdefaults__ is None
        assert not ray.is_initialized()
        """
    )


def test_a_service_that_was_killed_for_good_starts_again_with_its_groups():
    pg = ready_group([CPU])
    actor, pid = started(pg, 0)
    old_pid = endpoint().pid
    ray.kill(ray.get_actor(protocol.ACTOR_NAME, namespace=protocol.NAMESPACE))
    until(lambda: has_exited(old_pid))
    assert pg.add_bundles([CPU]) == [1]
    assert pg.wait(30)
    assert pid_of(actor) == pid


def test_a_process_that_holds_a_group_can_start_nodes(capfd):
    """Ray forks to start one, and gRPC's fork handlers would now and then abort the child."""
    ready_group([CPU])
    subprocess.run(["true"], preexec_fn=hear_ctrl_c, check=True)
    assert "fork" not in capfd.readouterr().err
