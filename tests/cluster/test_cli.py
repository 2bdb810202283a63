"""The command line, and the metrics."""

import json
import re
import subprocess

import pytest
import ray
import yaml

import ray_pg_resize as rpg
from ray_pg_resize.client import launch
from tests.support import *

NODES = TWO_NODES
pytestmark = pytest.mark.usefixtures("clean")


def test_reading_starts_nothing(cli, cli_process):
    forget_service()
    assert cli_process("list") == "No resizable groups.\n"
    assert "no resizable placement group 'x'" in cli("show", "x", code=1)
    assert launch.find_actor() is None


def test_with_no_cluster_one_line_says_so(cli_process):
    for address in (f"127.0.0.1:{free_port()}", "http://127.0.0.1:8265"):
        (line,) = cli_process("list", "--address", address, code=1).splitlines()
        assert address in line


def test_a_group_is_listed_shown_grown_and_explained(cli):
    name = "[red]x\x1b[2J"
    pg = ready_group([CPU], name=name, strategy="SPREAD")
    assert cli("add", name, "CPU=1,memory=64MiB", "-n", "2", "--wait") == "Adding bundles 1-2.\n"
    assert pg.bundles(state="READY")[2].resources == {"CPU": 1, "memory": 64 << 20}
    failure = cli("add", pg.id.hex()[:8], '{"CPU": 9}', "--wait", "--timeout", "1s", code=1)
    assert "Bundle 3 {'CPU': 9} waits: no node is large enough" in failure
    assert "no node is large enough" in cli("explain", name, "--namespace", "tests")

    listed, shown = cli("list"), cli("show", name)
    assert "3 ready, 1 pending" in listed
    assert shown.count("╭─ node ") == 2 and re.search(r"3 +PENDING +CPU=9", shown)
    for printed in (listed, shown):
        assert r"[red]x\x1b[2J" in printed and "\x1b" not in printed
    assert max(map(len, shown.splitlines())) <= 80 and len(listed.splitlines()) == 2
    assert yaml.safe_load(cli("list", "--format", "yaml"))[0]["name"] == name
    bundles = json.loads(cli("show", name, "--format", "JSON"))["bundles"]
    assert [bundle["node_id"] for bundle in bundles] == nodes_of(pg)


def test_mistakes_are_answered_in_the_command_lines_own_terms(cli):
    name = "a-group-with-a-name-that-is-far-too-long-for-its-column-" * 2
    ready_group([CPU, {"CPU": 2}], name=name)
    assert name in cli("list")
    assert "zero or more" in cli("add", name, "CPU=-1", code=2)
    assert "as in `resize GROUP 4 CPU=1`" in cli("resize", name, "3", code=1)
    assert "no node is large enough" in cli("add", name, "CPU=9", "--timeout", "1s", code=1)


def test_removing_asks_before_it_kills_work(cli):
    pg = ready_group([CPU] * 6, name="g", strategy="SPREAD")
    actors = [started(pg, index) for index in (0, 1)]
    assert "There is work in bundle 0. Kill it?" in cli(
        "remove", "g", "0", "2", answer="n\n", code=1
    )
    assert "Nothing was removed" in cli("resize", "g", "1", code=1)
    assert "Invalid bundle index 9" in cli("remove", "g", "2", "9", code=1)
    assert "Say which bundles" in cli("remove", "g", code=2)
    assert len(pg.bundle_indexes) == 6

    node = nodes_of(pg)[0]
    cli("remove", "g", "--idle", "--node", node[:8], "--wait")
    assert [bundle.index for bundle in pg.bundles(node_id=node)] == [0]
    assert json.loads(cli("resize", "g", "2", "--wait", "--format", "json"))["added"] == []
    cli("remove", "g", "0", "--drain", "inf")
    assert states(pg) == {0: "DRAINING", 1: "READY"}
    assert all(pid_of(actor) == pid for actor, pid in actors)
    cli("remove", "g", "0", answer="y\n")
    cli("resize", "g", "0", "--yes")
    assert pg.bundles() == []


def test_watch_prints_events_until_the_group_goes(cluster):
    pg = ready_group([CPU], name="g")
    command = [*CLI, "watch", "g", "--format", "json", "--address", cluster.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
        try:
            assert json.loads(watch.stdout.readline())["snapshot"]
        finally:
            ray.util.remove_placement_group(pg)
        assert [json.loads(line)["state"] for line in watch.stdout] == ["REMOVED"]
    assert watch.returncode == 0


def test_the_service_restarts_under_live_groups(cli_process):
    pg = ready_group([CPU])
    (actor, pid), ready, old = started(pg), pg.ready(min_ready=2), endpoint()
    assert f"release {rpg.__version__}" in cli_process("restart-service")
    assert endpoint().pid != old.pid and has_exited(old.pid)
    pg.resize(2)
    assert ray.get(ready, timeout=30) == pg
    assert pid_of(actor) == pid


def test_priorities_are_set_previewed_drawn_and_explained(cli):
    batch = ready_group([CPU] * 7, name="[red]batch\x1b")
    urgent, name = ready_group([], name="urgent", priority=5), batch.name
    assert "Nobody would be moved" in cli("add", "urgent", "CPU=1", "-n", "3", "--dry-run")
    assert cli("set", name, "--preemptible", "--min-bundles", "5", "--notice", "10m") == (
        "It now has priority 0, preemptible down to 5 with 600 s notice.\n"
    )
    assert "Invalid priority" in cli("set", name, "--priority", "9999999", code=1)
    preview = json.loads(cli("resize", "urgent", "5", "CPU=1", "--dry-run", "--format", "json"))
    (victims,) = preview["victims"]
    assert (len(victims["bundles"]), preview["would_wait"], urgent.bundles()) == (2, 2, [])

    actors = [started(batch, index) for index in range(7)]
    said = cli("add", "urgent", "CPU=1", "-n", "2", "--dry-run")
    (index,) = re.findall(r"Would preempt bundle (\d) of group '\[red\]batch\\x1b'", said)
    urgent.add_bundles([CPU] * 2)
    (victim,) = until(lambda: batch.bundles(state="DRAINING"))
    assert victim.index == int(index) and len(actors) == 7
    explained = json.loads(cli("explain", "urgent", "--format", "json"))
    assert explained["bundles"][0]["victims"][0]["deadline"] == victim.deadline
    drawn = cli("top")
    assert sorted("".join(re.findall(r" ([ABb.#]{4}) ", drawn))) == list("ABBBBBBb")
    assert re.search(r"A urgent +5 +0-1 .*room is being made\s+B \[red\]batch\\x1b +0 +7", drawn)
    queue = json.loads(cli("top", "--format", "json"))["queue"]
    assert [(each["priority"], each["bundles"]) for each in queue] == [(5, [0, 1]), (0, [7])]


def test_a_node_is_emptied_by_moving(cli):
    pg = ready_group([CPU] * 2, name="g")
    node = nodes_of(pg)[0]
    assert cli("move", "g", "--node", node[:8], "--wait") == "Moving bundles 0-1, to be 2-3.\n"
    assert states(pg) == {2: "READY", 3: "READY"} and node not in nodes_of(pg)


def test_metrics_reach_rays_prometheus_endpoint(cluster):
    url = f"http://127.0.0.1:{cluster.cluster.head_node.metrics_export_port}/metrics"

    def scraped():
        text = http("GET", url).text
        samples = re.findall(r"^ray_pg_resize_(\w+)\{(.*)\} (\S+)$", text, re.MULTILINE)
        return {
            (name, *re.findall(r'(?:State|Of|Priority)="(\w+)"', labels)): float(value)
            for name, labels, value in samples
            if worker_id in labels
        }

    pg = ready_group([])
    kill_service()
    pg.resize(3, CPU)
    assert pg.wait(30)
    pg.add_bundles([{"CPU": 9}])
    watch = pg.watch(since=list(pg.watch(timeout_s=0))[-1].version)
    remove_native(carriers(pg)[0])
    assert [next(watch).state for _ in range(2)] == ["RESCHEDULING", "READY"]
    batch = ready_group([{"CPU": 4}], priority=2, preemptible=True)
    ready_group([{"CPU": 4}], priority=3)
    ray.util.remove_placement_group(batch)
    worker_id = ray.get(launch.find_actor().__ray_call__.remote(lambda _: process.worker_id()))
    expected = {
        ("bundles", "READY"): 4,
        ("bundles", "PENDING"): 1,
        ("groups",): 2,
        ("resizes_total",): 2,
        ("time_to_ready_seconds_count", "0"): 3,
        ("time_to_ready_seconds_count", "3"): 1,
        ("preemptions_total", "2"): 1,
        ("recoveries_total", "bundle"): 1,
        ("recoveries_total", "service"): 1,
    }
    until_equal(
        lambda: {key: value for key, value in scraped().items() if key in expected}, expected, 60
    )


def test_a_service_that_was_killed_for_good_is_not_mistaken_for_no_groups(cli):
    pg = ready_group([CPU], name="kept")
    for revive in (lambda: cli("restart-service"), rpg.list_placement_groups):
        stop_service()
        assert "restart-service" in cli("list", code=1)
        revive()
        assert "kept" in cli("list")
    assert rpg.list_placement_groups() == [pg]
