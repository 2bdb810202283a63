"""The two promises: released programs keep working, and what a release stored opens whole."""

import math
import shutil

from ray_pg_resize.local import local_cluster
from tests.support import *
from tests.upgrade import released

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),  # It may have to compile the release.
    pytest.mark.skipif(
        not released.is_in_history(), reason=f"git history with {released.COMMIT} is missing"
    ),
]


def largest_value():
    return max(len(each or b"") for each in stored().values())


def test_a_cluster_is_upgraded_under_running_work(tmp_path, monkeypatch):
    # The new release is installed beside the old, whose processes still load modules as they go.
    site = tmp_path / "site"
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (site, released.install()))))
    script = Path(__file__).with_name("released_driver.py")
    with (
        local_cluster({"num_cpus": 6}, namespace="tests", log_to_driver=False) as local,
        subprocess.Popen(
            [sys.executable, script, local.address],
            cwd=tmp_path,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as old,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(old.kill)

        # Ray prints there too.
        said = (line.split()[1] for line in old.stdout if line.startswith("said: "))

        def go_on():
            print(file=old.stdin, flush=True)
            return next(said)

        assert next(said) == endpoint().package_version == "0.1.0"
        pg = rpg.get_placement_group("mixed")
        before, actor = pg.bundles(), ray.get_actor("in-0")
        assert states(pg) == {0: "READY", 1: "DRAINING", 2: "READY", 3: "PENDING"}
        pid = pid_of(actor)
        assert "too old to say for what" in pg.explain()
        assert ray.get(call.options(**within(pg, 2)).remote(own_index), timeout=60) == 2
        assert largest_value() > 5_000_000
        other = ready_group([{"memory": 1}])  # The old service takes this process for an old one.

        shutil.copytree(Path(rpg.__file__).parent, site / "ray_pg_resize")
        subprocess.run([*CLI, "restart-service", "--address", local.address], check=True)
        assert endpoint().package_version == rpg.__version__ != "0.1.0"
        assert pg.bundles() == before
        assert states(rpg.get_placement_group("waiting")) == {0: "PENDING"}
        until(lambda: largest_value() < 200_000)

        assert go_on() == "4"
        (mine,) = pg.resize(4, CPU).added
        assert ray.get(call.options(**within(pg, mine)).remote(own_index), timeout=60) == mine == 5
        assert run_in(started(pg, mine)[0], own_index) == mine

        # The old process's reports still end drains, and its pending bundle kept its selector.
        pg.remove_bundles([1], drain_timeout_s=math.inf)
        ray.kill(ray.get_actor("in-1"))
        until(lambda: 1 not in states(pg))
        node = local.add_node(num_cpus=1, resources={"disk": 2}, labels={"zone": "a"})
        assert pg.wait(30) and pg.bundles(node_id=node.node_id)[0].index == 3

        # A bundle can leave a group that the old process submits to, but not join one.
        with pytest.raises(ValueError, match="Restart it on the service's release"):
            other.transfer_bundles([0], to=pg)
        assert pg.wait(30, bundles=(spare := pg.add_bundles([{"memory": 1}])))
        assert other.wait(30, bundles=pg.transfer_bundles(spare, to=other))
        assert other.bundles()[1].placed_anew is None
        ray.util.remove_placement_group(other)

        assert pid_of(actor) == pid
        assert go_on() == "done" and old.wait(60) == 0
        assert_nothing_reserved()
