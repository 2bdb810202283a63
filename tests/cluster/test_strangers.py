"""Programs that know nothing of the package."""

import logging
import re

import pytest
import ray

from tests.support import *

NODES = HEAD_AND_THREE_NODES
pytestmark = pytest.mark.usefixtures("clean")


def python(code, install):
    variables = os.environ | {"RAY_PG_RESIZE_INSTALL": install}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_the_variable_imports_nothing_unless_it_is_set_and_never_imports_ray():
    listing = "import sys; print([name for name in sys.modules if name.startswith('ray')])"
    assert python(listing, "") == "[]\n"
    assert "'ray'" not in python(listing, "1")
    assert "has no effect: it is 'maybe'" in python(listing, "maybe")


@pytest.mark.parametrize("first", ["ray.util", "ray_pg_resize.compat.process", "ray_pg_resize.api"])
def test_the_variable_works_whatever_is_imported_first(first):
    code = f"import {first}, ray; print(ray.util.placement_group.__code__.co_filename)"
    assert python(code, "1").strip().endswith("compat/redirect.py")


def test_a_group_that_is_found_by_name_works_or_says_what_to_install(cluster):
    ready_group([CPU], name="found")
    code = f"""
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
        ray.init(address={cluster.address!r}, namespace="tests", log_to_driver=False)
        strategy = PlacementGroupSchedulingStrategy(ray.util.get_placement_group("found"))
        try:
            print(ray.get(ray.remote(lambda: "ran").options(scheduling_strategy=strategy).remote()))
        except ValueError as error:
            print(error)
    """
    assert python(code, "1").startswith("ran")
    assert "install ray-pg-resize, and call ray_pg_resize.install()" in python(code, "0")


def test_serves_own_listing_of_groups_needs_no_service():
    from ray.serve._private.utils import get_all_live_placement_group_names

    ready_group([CPU], name="listed")
    with paused(endpoint().pid), impatient(1):
        assert "listed" in get_all_live_placement_group_names()


def test_an_anchor_is_on_the_head_and_a_removed_bundle_holds_nothing():
    pg = ready_group([CPU, CPU])
    (anchor,) = natives(ids.ANCHOR).values()
    assert anchor["bundles_to_node_id"] == {0: own_node()}
    pg.remove_bundles([0])
    table = ray.util.placement_group_table(pg)
    assert (table["bundles"], table["bundles_status"][0]) == ({0: {}, 1: CPU}, "INVALID")
    assert table["bundles_to_node_id"][0] == ""


@pytest.mark.parametrize("count", [1, 2])
def test_removing_what_waits_for_a_later_batch_cancels_only_that(count):
    pg = ready_group([CPU])
    actor, pid = started(pg)
    rival_for("CPU")
    pg.add_bundles([{"CPU": 64}] * count)
    (waiting,) = until(lambda: natives(ids.CARRIER if count == 1 else ids.PROBE, state="PENDING"))
    assert not pg.wait(1)
    other = pg.add_bundles([{"CPU": 32}])
    remove_native(waiting)
    until_equal(lambda: states(pg), {0: "READY", other[0]: "PENDING"})
    assert pid_of(actor) == pid


def test_a_clean_up_that_is_repeated_cancels_what_beacons_show():
    pg = ready_group([CPU])
    pg.resize(3, {"CPU": 64})

    def clean_up():
        for group_id in natives(state="PENDING"):
            remove_native(group_id)
        time.sleep(1)
        return states(pg)

    until_equal(clean_up, {0: "READY"})


def test_the_owner_is_told_why_its_actor_died(caplog):
    def told():
        lines = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
        return [re.sub(r"\d\d:\d\d:\d\d", "noon", line) for line in lines]

    pg = ready_group([{"CPU": 4}] * 3, name="workers", preemptible=True, notice_s=0.2)
    actors = [started(pg, index, max_restarts=-1)[0] for index in range(3)]
    pg.remove_bundles([2], drain_timeout_s=600)
    ray.kill(actors[2])
    until_equal(lambda: len(pg.bundles()), 2)
    pg.remove_bundles([0], drain_timeout_s=600)
    pg.remove_bundles([0])
    ready_group([{"CPU": 4}] * 3, name="urgent", priority=1)
    job = f"job {ray.get_runtime_context().get_job_id()}"
    removed = f"removed at noon at the request of {job}"
    preempted = f"preempted at noon for group 'urgent' (priority 1) of {job}"
    line = "Bundle %d of placement group 'workers' (%s) was %s, which ends "
    line += "this process's actors there."
    hope = " Those with a restart left may return in the replacement."
    lines = [line % (0, pg.id.hex(), removed), line % (1, pg.id.hex(), preempted) + hope]
    until_equal(told, lines)
