"""Emptying a node, and the commands that create and delete groups."""

import json
import re

import pytest
import ray

import ray_pg_resize as rpg
from tests.support import *

NODES = TWO_NODES


@pytest.fixture(autouse=True)
def nodes(clean):
    yield sorted(node["NodeID"] for node in ray.nodes() if node["Alive"])
    resume_nodes()


def only_on(node_id):
    return {"ray.io/node-id": node_id}


def group_on(node_id, other_id, bundles, **options):
    """It is not tied to the node."""
    rpg.drain_node(other_id)
    pg = ready_group(bundles, **options)
    rpg.resume_node(other_id)
    assert set(nodes_of(pg)) == {node_id}
    return pg


def test_a_drained_node_is_emptied_and_stays_empty_through_a_restart(nodes, cli):
    going, staying = nodes
    pg = group_on(going, staying, [CPU] * 2, name="workers", notice_s=1)
    actor, pid = started(pg, 0, max_restarts=1)

    assert "Bundles 0-1 of group 'workers' (priority 0) will move" in cli(
        "drain-node", going[:8], "--dry-run"
    )
    assert "The node was not drained" in cli("drain-node", going[:8], answer="n\n", code=1)
    assert states(pg) == {0: "READY", 1: "READY"}
    cli("drain-node", going[:8], "--wait", answer="y\n")
    assert pg.wait(30) and nodes_of(pg) == [staying] * 2
    until(lambda: actor_state(actor) == "ALIVE" and run_in(actor, own_node) == staying)
    (entry,) = rpg.history(actor_id=actor._actor_id)
    assert entry.event == "MOVED" and "to empty the node at the request of job" in entry.text

    # Beside a rival they wait in Ray's queue, and Ray sees an empty node.
    kill_service()
    rival_for()
    pg.resize(5)
    gang = rpg.placement_group([CPU] * 2)
    until_equal(lambda: len(natives(ids.CARRIER, ids.PROBE, state="PENDING")), 2)
    until_equal(lambda: nodes_of(pg), [staying] * 4 + [None])
    assert "(drain-node)" in cli("top") and not gang.wait(0)
    assert "takes bundles again" in cli("resume-node", going[:8])
    assert pg.wait(30) and gang.wait(30) and nodes_of(gang) == [going] * 2
    assert not rpg.resume_node(going)
    assert pid != pid_of(actor)


def test_what_cannot_move_is_listed_and_left_alone(nodes, cli):
    going, staying = nodes
    packed = group_on(going, staying, [CPU], name="packed", strategy="STRICT_PACK")
    large = group_on(going, staying, [{"CPU": 1.5}], name="large")
    tied = ready_group([{"CPU": 0.5}], name="tied", bundle_label_selector=[only_on(going)])
    native = ray.util.placement_group([CPU], name="native", bundle_label_selector=[only_on(going)])
    plain = Worker.options(name="plain", num_cpus=0, label_selector=only_on(going)).remote()
    lower = yielding([{"CPU": 4}], priority=-1, notice_s=0)
    actors = [started(pg, 0, num_cpus=0) for pg in (packed, large, tied)]
    assert native.wait(30) and pid_of(plain)

    said = cli("drain-node", going, "--drain", "0", "--yes", "--timeout", "1", code=1)
    for line in (
        "'packed' .* because the group is STRICT_PACK",
        "'tied' .* because the label selector allows no other node",
        "'large' .* until there is room elsewhere",
        "actors are outside resizable groups.* plain",
        "native groups are outside resizable groups.* native",
    ):
        assert re.search(line, said), said
    assert states(large) == {0: "READY", 1: "PENDING"} and large.wait(0)
    assert rpg.resume_node(going) and states(large) == {0: "READY"}
    assert states(lower) == {0: "READY"} and all(pid_of(actor) == pid for actor, pid in actors)

    ray.util.remove_placement_group(lower)
    assert "The node is not empty" in cli("drain-node", going, "-y", "--drain=0", "--wait", code=1)
    assert nodes_of(large) == [staying]
    ray.kill(plain)


def test_a_second_drain_can_shorten_the_first(nodes):
    going, staying = nodes
    pg = group_on(going, staying, [CPU])
    actor, pid = started(pg, 0)
    rpg.drain_node(going, drain_timeout_s=float("inf"))
    until_equal(lambda: states(pg), {0: "DRAINING", 1: "READY"})
    assert pid_of(actor) == pid
    (left,) = rpg.drain_node(going, drain_timeout_s=0)["groups"]
    assert (left["outlook"], left["busy"], states(pg)) == ("DRAINS", True, {1: "READY"})


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"node_id": "abc"}, "56 hex digits"),
        ({"node_id": "a" * 56}, "no live node"),
        ({"drain_timeout_s": -1}, "zero or more"),
    ],
)
def test_a_bad_drain_changes_nothing(nodes, arguments, error):
    with pytest.raises(ValueError, match=error):
        rpg.drain_node(**{"node_id": nodes[0], **arguments})
    assert not rpg.resume_node(nodes[0])


def test_a_group_is_created_listed_and_deleted(cli, cli_process):
    created = cli_process("create", "made", "CPU=1", "-n", "2", "--priority", "3", "--wait")
    pg = rpg.get_placement_group("made", namespace="default")
    assert pg.id.hex() in created and states(pg) == {0: "READY", 1: "READY"}
    assert re.search(r"made +default +PACK +2 ready +CPU=2 +3 +job [0-9a-f]{8}", cli("list"))
    assert re.match(r"\d\d:\d\d:\d\d  \d+: bundle 0", cli("watch", "made", "--timeout", "0"))
    actor, pid = started(pg, 0)
    assert "There is work in bundle 0" in cli("delete", "made", code=1)
    assert pid_of(actor) == pid
    assert cli("delete", "made", "--drain", "0.5", "--yes") == "Deleted made.\n"
    assert rpg.list_placement_groups() == []


def test_delete_kills_no_work_in_the_bundles_that_come_while_it_drains(cli, tmp_path):
    pg, gate = ready_group([CPU], name="growing"), Gate(tmp_path)

    def grow():
        gate()
        until_equal(lambda: states(pg), {0: "DRAINING"})
        return pg.add_bundles([CPU])

    task = call.options(**within(pg, 0)).remote(grow)
    until(gate.arrivals)
    gate.open()
    assert "has grown again" in cli("delete", "growing", "--drain", "inf", code=1)
    assert list(states(pg)) == ray.get(task)


def test_growth_asks_before_it_preempts_work(cli):
    low = yielding([{"CPU": 4}] * 2, name="low", notice_s=0)
    high = ready_group([], name="high", priority=1)
    actor, pid = started(low, 0)
    cli("add", "high", "CPU=4", "--wait")  # The idle one goes unasked.
    for command in (
        ("add", "high", "CPU=4"),
        ("resize", "high", "2"),
        ("create", "new", "CPU=4", "--priority", "1"),
    ):
        assert "would preempt bundle 0 of group 'low'" in cli(*command, code=1)
    assert high.bundle_count == 1 and pid_of(actor) == pid and len(rpg.list_placement_groups()) == 2
    assert json.loads(cli("resize", "high", "2", "-y", "--wait", "--format", "json"))["added"] == [
        1
    ]


def test_piped_lines_are_not_wrapped(cli):
    pg = rpg.placement_group([{"CPU": 9, "a-resource-with-a-long-name" * 3: 1}], name="n" * 90)
    until(lambda: "no node is large enough" in pg.explain())
    assert cli("explain", "n" * 90) == f"{pg.explain()}\n"
    for command in (("show", "n" * 90), ("top",)):
        printed = cli(*command)
        assert "n" * 90 in printed and max(map(len, printed.splitlines())) < 300
