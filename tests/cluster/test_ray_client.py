"""From a notebook: over a real Ray Client server."""

import pytest

from ray_pg_resize.local import local_cluster
from tests.support import *

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def address():
    port = free_port()
    with pytest.MonkeyPatch.context() as patch:
        # Ray's proxy forks a server for each client, and gRPC's fork handlers break one in ten.
        patch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")
        with local_cluster({"num_cpus": 4, "ray_client_server_port": port}, namespace="tests"):
            yield f"ray://127.0.0.1:{port}"


def test_groups_are_made_found_resized_watched_and_used(address):
    output = run_script(
        """
        import asyncio
        import numpy

        rpg.install()
        pg = ray.util.placement_group([CPU], name="notebook")
        assert ray.get(pg.ready(), timeout=60) == pg and isinstance(pg, rpg.ResizablePlacementGroup)
        found = ray.util.get_placement_group("notebook"), rpg.get_placement_group("notebook")
        assert rpg.list_placement_groups() == [pg] and found == (pg, pg) and found[0].name
        events = pg.watch(timeout_s=120)
        assert pg.wait(60, bundles=iter(pg.add_bundles([CPU]))) and pg.bundle_specs == [CPU] * 2
        assert [(each.index, each.state) for each, _ in zip(events, range(1))] == [(0, "READY")]

        async def until_ready():
            async for event in events:
                if event.state == "READY":
                    return event.index

        assert asyncio.run(until_ready()) == 1
        assert ray.get(call.options(**within(pg, 1)).remote(own_index)) == 1
        anywhere = call.options(**within(pg))
        assert ray.get([anywhere.remote(int, n) for n in range(6)]) == list(range(6))
        assert ray.get(anywhere.remote(numpy.ones, 1 << 20)).sum() == 1 << 20
        snapshot = pg.snapshot([1])
        assert ray.get(call.options(**within(snapshot)).remote(own_index)) == 1

        actors = [Worker.options(**within(pg)).remote() for _ in range(2)]
        assert sorted(run_in(each, own_index) for each in actors) == [0, 1]
        assert pg.resize(3).added == [2]
        assert run_in(started(pg)[0], own_index) == 2
        pg.remove_bundles([0])
        for table in ray.util.placement_group_table(pg), *ray.util.placement_group_table().values():
            assert table["bundles"] == {0: {}, 1: CPU, 2: CPU}
        assert (pg.explain(), rpg.get_current_bundle()) == ("No bundle is waiting.", None)

        with pytest.raises(rpg.InvalidBundleIndexError):
            pg.remove_bundles([9])
        with pytest.raises(ValueError, match="Invalid bundle index 0"):
            ray.get(call.options(**within(pg, 0)).remote(int))
        for use in lambda: rpg.ElasticExecutor(pg), pg.autoscale(max_bundles=4).__enter__:
            with pytest.raises(RuntimeError, match="does not work over Ray Client"):
                use()
        ray.util.remove_placement_group(pg)
        assert rpg.list_placement_groups() == []
        assert rpg.placement_group([CPU], name="goes with the client").wait(60)
        print("done")
        """,
        address,
    )
    assert output.endswith("done")
    assert_nothing_reserved()


def test_the_command_line_takes_the_address(address):
    def cli(*arguments):
        done = subprocess.run(
            [*CLI, *arguments, "--address", address], capture_output=True, text=True
        )
        return done.stdout + done.stderr

    pg = ready_group([CPU], name="workers")
    assert cli("add", "workers", "CPU=2", "--wait") == "Adding bundle 1.\n"
    assert "CPU=2" in cli("show", "workers") and len(pg.bundles(state="READY")) == 2
    assert "workers" in cli("top")
    assert "Error: This call does not work over Ray Client" in cli("check")
    remove_everything()
