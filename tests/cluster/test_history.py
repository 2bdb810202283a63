"""Who killed my actor?"""

import datetime
import json
import re

import pytest
import ray

import ray_pg_resize as rpg
from tests.support import *

NODES = TWO_NODES
pytestmark = pytest.mark.usefixtures("clean")


def events(group, **filters):
    return [(each.event, each.bundles) for each in rpg.history(group, **filters)]


def end_of(actor):
    (entry,) = until(lambda: rpg.history(actor_id=actor._actor_id))
    return entry


def own_job():
    return ray.get_runtime_context().get_job_id()


def warnings_of(monkeypatch):
    from ray_pg_resize.client import cached_group

    lines = []
    monkeypatch.setattr(cached_group.logger, "warning", lambda text, *a: lines.append(text % a))
    return lines


def test_a_preemption_is_told_in_full_and_outlives_the_service_and_the_groups(cli, monkeypatch):
    lines, began = warnings_of(monkeypatch), time.time()
    low = yielding([{"CPU": 4}] * 2, name="low", notice_s=1, min_bundles=1)
    actors = [started(low, index)[0] for index in (0, 1)]
    nodes, pid = nodes_of(low), endpoint().pid
    high = ready_group([{"CPU": 4}], name="high", priority=7)
    lost = nodes.index(nodes_of(high)[0])

    def logged():
        logs = Path(process.worker.node.get_logs_dir_path()).glob(f"worker-*-{pid}.out")
        return "".join(log.read_text() for log in logs)

    until(
        lambda: re.search(f"preempted for group 'high'.*{actors[lost]._actor_id.hex()}", logged())
    )
    until(lambda: lines)
    assert re.search(r"preempted at \d\d:\d\d:\d\d for group 'high' \(priority 7\)", lines[0])
    assert rpg.history(actor_id=actors[1 - lost]._actor_id) == []
    for pg in (low, high):
        ray.util.remove_placement_group(pg)
    kill_service()

    entry = end_of(actors[lost])
    assert (entry.event, entry.reason, entry.bundles) == ("PREEMPTED", "PREEMPTED", [lost])
    assert (entry.group_id, entry.group_name, entry.node_id) == (low.id.hex(), "low", nodes[lost])
    assert entry.for_group == {
        "group_id": high.id.hex(),
        "name": "high",
        "priority": 7,
        "job_id": own_job(),
    }
    (notice,) = [each for each in rpg.history(low) if each.event == "NOTICE"]
    assert began - 1 < notice.time < notice.deadline <= entry.time < time.time() + 1
    assert notice.for_group == entry.for_group
    assert end_of(actors[1 - lost]).job_id == own_job()

    assert cli("history", "--actor", actors[lost]._actor_id.hex()[:8]) == f"{entry}\n"
    printed = json.loads(cli("history", low.id.hex()[:8], "--since", "1h", "--format", "json"))
    assert [each["text"] for each in printed] == [each.text for each in rpg.history(low)]
    exactly_then = cli("history", "low", "--namespace", "any", "--since", str(entry.time - 0.001))
    assert str(entry) in exactly_then and "GROUP_CREATED" not in exactly_then
    assert "nothing of a group 'nobody'" in cli("history", "nobody", code=1)


def test_each_change_is_there_in_order_with_the_job_that_asked(cluster):
    pg, other = ready_group([CPU] * 3, name="changing"), ready_group([])
    actors = [started(pg, index)[0] for index in range(3)]
    midway = datetime.datetime.now()
    script = """
        pg = rpg.get_placement_group("changing")
        pg.configure(priority=2)
        pg.configure(priority=2)
        pg.remove_bundles([0], drain_timeout_s=1)
        print(ray.get_runtime_context().get_job_id())
    """
    job_id = run_script(script, cluster.address)
    assert (end_of(actors[0]).reason, end_of(actors[0]).job_id) == ("REQUESTED", job_id)
    assert other.wait(30, bundles=pg.transfer_bundles([1], to=other))
    assert end_of(actors[1]).for_group["group_id"] == other.id.hex()
    pg.move_bundles([2], drain_timeout_s=0)
    assert (end_of(actors[2]).reason, end_of(actors[2]).job_id) == ("MOVED", own_job())
    assert events(pg) == [
        ("GROUP_CREATED", []),
        ("ADDED", [0, 1, 2]),
        ("READY", [0, 1, 2]),
        ("SETTINGS_CHANGED", []),
        ("NOTICE", [0]),
        ("REMOVED", [0]),
        ("TRANSFERRED", [1]),
        ("ADDED", [3]),
        ("READY", [3]),
        ("MOVED", [2]),
    ]
    first = rpg.history(pg, since=midway)[0]
    assert (first.settings, first.job_id) == (pg.sharing, job_id)


def test_the_end_of_a_job_is_named_as_the_cause(cluster):
    script = "print(ready_group([CPU]).id.hex())"
    group_id = run_script(script, cluster.address)
    until(lambda: events(group_id)[-1:] == [("GROUP_REMOVED", [])])
    assert "because the group's owner ended" in rpg.history(group_id)[-2].text


def test_explain_says_how_long():
    pg, other = ready_group([CPU] * 2), ready_group([])
    actors = [started(pg, index) for index in (0, 1)]
    pg.remove_bundles([0], drain_timeout_s=500)
    pg.transfer_bundles([1], to=other, drain_timeout_s=700)
    deadlines = [each.deadline for each in pg.bundles()]
    until_equal(lambda: [e["deadline"] for e in pg.explain(as_data=True)["drains"]], deadlines)
    assert re.search(r"bundle 0 waits for actor .*, at most until .* (4\d\d|500) s", pg.explain())
    assert [each["deadline"] for each in other.explain(as_data=True)["bundles"]] == deadlines[1:]
    assert "It waits at most until" in other.explain()
    del actors


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"group": ""}, "Invalid group"),
        ({"group": 3}, "must come from"),
        ({"since": "yesterday"}, "since must be a number"),
        ({"since": float("nan")}, "Invalid since"),
        ({"actor_id": "zz"}, "Invalid actor_id"),
    ],
)
def test_bad_arguments_are_named(arguments, error):
    with pytest.raises((TypeError, ValueError), match=error):
        rpg.history(**arguments)


def test_decisions_are_shown_to_no_driver(cluster):
    forget_service()
    script = f"""
        ray.init(address={cluster.address!r})
        pg = ready_group([CPU])
        pid = endpoint().pid
        logs = Path(process.worker.node.get_logs_dir_path())
        until(lambda: any("was ready" in f.read_text() for f in logs.glob(f"worker-*-{{pid}}.out")))
        seen = []
        ray._private.worker.global_worker_stdstream_dispatcher.add_handler("test", seen.append)
        ray.get(launch.find_actor().__ray_call__.remote(lambda _: print("last", file=sys.stderr)))
        until(lambda: any("last" in each["lines"] for each in seen))
    """
    assert "was ready" not in run_script(script)


@pytest.mark.slow
def test_the_actors_of_a_lost_node_are_named(cluster):
    node = cluster.add_node(num_cpus=2, resources={"disk": 1})
    pg = ready_group([{"CPU": 2, "disk": 1}])
    actors = [started(pg, 0, max_restarts=restarts)[0] for restarts in (0, -1)]
    cluster.kill_node(node)
    assert {(e.event, e.node_id) for e in map(end_of, actors)} == {("LOST", node.node_id)}
