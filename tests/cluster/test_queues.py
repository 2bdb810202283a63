"""Queues guarantee each team its GPUs, lend the idle ones, and account for them."""

import csv
import io
import json
import math

import pytest

from tests.support import *

NODES = TWELVE_GPUS
pytestmark = pytest.mark.usefixtures("clean")
GPU = {"GPU": 1}
TEAMS = "serving", "training", "batch"


def guarantee(*counts, **more):
    rpg.set_queues(
        {
            name: {"guarantee": {"GPU": count}, "max_notice_s": 1, **more.get(name, {})}
            for name, count in zip(TEAMS, counts, strict=True)
        }
    )


def team(queue, **options):
    return ready_group([], **{"queue": queue, "name": queue, "preemptible": True, **options})


def split(*groups):
    return "/".join(str(len(each.bundles(state="READY"))) for each in groups)


def held():
    found = rpg.queues()
    return "/".join(f"{found[name]['held']['GPU']:g}" for name in TEAMS)


def losses():
    return sum(len(e.bundles) for e in rpg.history() if e.event == "PREEMPTED")


def test_a_borrower_cannot_keep_what_it_has_borrowed_and_the_rest_goes_by_share():
    guarantee(4, 4, 4)
    serving, training = team("serving"), team("training")
    batch = team("batch", priority=1_000_000, min_bundles=12, notice_s=math.inf)
    batch.resize(12, GPU)
    assert batch.wait(30)
    kept = [started(batch, index, num_cpus=0, num_gpus=1)[0] for index in (0, 11)]
    training.resize(12, GPU)
    until_equal(held, "0/6/6")
    serving.resize(6, GPU)
    kill_service()
    until_equal(held, "4/4/4")
    assert "this group's queue would be above its share" in serving.explain()
    serving.resize(0)
    guarantee(4, 4, 4, training={"weight": 3})
    until_equal(held, "0/7/5")
    guarantee(2, 4, 2, serving={"priority": 1})
    serving.resize(6)
    until_equal(held, "6/4/2")
    serving.resize(2)
    until_equal(held, "2/6/4")
    assert [actor_state(each) for each in kept] == ["ALIVE"] * 2  # Idle bundles went first.
    expected = {
        "guarantee": {"GPU": 4},
        "limit": {},
        "weight": 1,
        "priority": 0,
        "max_notice_s": 1,
        "share": {"GPU": 6},
        "held": {"GPU": 6},
        "borrowed": {"GPU": 2},
        "waiting": {"GPU": 6},
    }
    until_equal(lambda: rpg.queues()["training"], expected)  # Shares follow the raylets' reports.


def test_an_odd_gpu_stays_where_it_is_and_native_groups_are_no_capacity():
    assert ray.util.placement_group([GPU] * 2).wait(30)
    guarantee(0, 0, 0)
    groups = [team(name) for name in TEAMS]
    for group, expected in zip(groups, ("10/0/0", "5/5/0", "4/3/3"), strict=True):
        group.resize(12, GPU)
        until_equal(lambda: "/".join(sorted(split(*groups).split("/"), key=int)[::-1]), expected)
    before = losses()
    kill_service()
    for group in groups * 3:
        group.explain()  # Each waits for a pass over all the batches.
    assert losses() == before
    assert rpg.queues()["batch"]["share"]["GPU"] == pytest.approx(10 / 3, abs=0.001)


def test_a_victim_that_has_been_told_cannot_opt_out():
    guarantee(12, 0, 0, batch={"max_notice_s": 600})
    batch, serving = team("batch", notice_s=math.inf), team("serving", preemptible=False)
    batch.resize(3, {"GPU": 4})
    assert batch.wait(30)
    actors = [started(batch, index, num_cpus=0, num_gpus=1)[0] for index in range(3)]
    serving.resize(1, {"GPU": 4})
    (victim,) = until(lambda: batch.bundles(state="DRAINING"))
    assert 500 < victim.deadline - time.time() <= 600
    batch.configure(priority=99, min_bundles=3)
    with pytest.raises(ValueError, match="not preemptible get bundles only within"):
        batch.configure(preemptible=False)
    assert "PREEMPTED, draining until" in serving.explain()
    assert batch.bundles(state="DRAINING") == [victim]
    guarantee(12, 0, 0)
    assert serving.wait(30)
    until_equal(lambda: sorted(map(actor_state, actors)), ["ALIVE", "ALIVE", "DEAD"])
    (entry,) = [each for each in rpg.history(queue="batch") if each.actor_ids]
    assert "for group 'serving' (queue 'serving', priority 0)" in entry.text


def test_there_is_no_way_round_a_limit_or_a_guarantee():
    guarantee(2, 0, 0, batch={"limit": {"GPU": 3}})
    serving, training, batch = team("serving", preemptible=False), team("training"), team("batch")
    for group, count in (serving, 4), (training, 2), (batch, 5):
        group.resize(count, GPU)
    until_equal(held, "2/2/3")
    assert "not preemptible get bundles only within their queue's guarantee" in serving.explain()
    assert "queue 'batch' would be above its limit of 3 'GPU'" in batch.explain()
    assert natives(ids.PROBE, state="PENDING") == natives(ids.CARRIER, state="PENDING") == {}
    for refused in (
        lambda: training.transfer_bundles([0], to=batch),
        lambda: training.configure(queue="batch"),
    ):
        with pytest.raises(ValueError, match="above its limit"):
            refused()
    with pytest.raises(ValueError, match="is guaranteed 2 'GPU'"):
        training.transfer_bundles([0], to=serving)
    urgent = team("batch", name="urgent", priority=1)
    urgent.resize(2, GPU)
    until_equal(lambda: split(urgent, batch), "2/1")
    assert held() == "2/2/3"


def test_a_group_is_in_the_queue_that_it_or_its_job_names(cluster, monkeypatch):
    assert rpg.queues() == {}
    with pytest.raises(ValueError, match=r"There is no queue 'batch'.* No queues are set"):
        rpg.placement_group([], queue="batch")
    guarantee(4, 4, 1)
    assert rpg.queues()["default"]["guarantee"] == {"GPU": 3}
    plain = ready_group([GPU])
    monkeypatch.setenv("RAY_PG_RESIZE_QUEUE", "training")
    assert [ready_group([GPU], **o).sharing["queue"] for o in ({}, {"queue": "batch"})] == [
        "training",
        "batch",
    ]
    script = """
        ray.init(runtime_env={"env_vars": {"RAY_PG_RESIZE_QUEUE": "batch"}})
        queue = lambda: rpg.placement_group([]).sharing["queue"]
        print(queue(), ray.get(ray.remote(num_cpus=0)(queue).remote()))
    """
    assert "batch batch" in run_script(script, RAY_ADDRESS=cluster.address)
    plain.configure(queue="serving")
    until_equal(held, "1/1/1")
    before = rpg.queues()
    with pytest.raises(ValueError, match="Cannot remove queue"):
        rpg.set_queues({"serving": {}})
    with pytest.raises(ValueError, match="The queues are 'default', 'batch', 'serving'"):
        plain.configure(queue="Batch")
    assert rpg.queues() == before


def test_the_command_line_applies_a_file_and_shows_the_queues(cli, tmp_path):
    assert cli("queues") == "No queues are set.\n"
    file = tmp_path / "queues.yaml"
    file.write_bytes(b"\xef\xbb\xbfbatch:\r\n  guarantee: {GPU: 4}\r\n  max_notice_s: 1m\r\n")
    assert "Nothing was changed" in cli("queues", "apply", str(file), "--dry-run")
    assert rpg.queues() == {}
    cli("queues", "apply", str(file))
    cli("create", "jobs", "GPU=1", "-n", "6", "--queue", "batch", "--preemptible", "--wait")
    row = ["batch", "GPU", "4", "-", "6", "6", "2", "0", "1", "0"]
    for command in "queues", "top":
        assert row in [line.split() for line in cli(command).splitlines()]
    assert json.loads(cli("queues", "--format", "json"))["batch"]["max_notice_s"] == 60
    assert cli("list").split()[-1] == "batch"
    assert "Queue 'batch' was set" in cli("history", "--queue", "batch")
    file.write_text("batch: {gaurantee: {GPU: 1}}")
    assert "batch.gaurantee. Did you mean guarantee?" in cli("queues", "apply", str(file), code=1)
    file.write_text("{}")
    assert "group 'jobs' is in it" in cli("queues", "apply", str(file), code=1)
    assert rpg.queues()["batch"]["guarantee"] == {"GPU": 4}


def test_usage_outlives_the_service_and_names_stay_text(cli):
    rpg.set_queues({"=1+1": {"guarantee": {"GPU": 4}}})

    def used():
        return next((row for row in rpg.usage(by="group") if row["group"] == "@us"), {"hours": 0})

    group = ready_group([{"GPU": 4}] * 3, name="@us", queue="=1+1", preemptible=True)
    _busy = started(group, 0, num_cpus=0, num_gpus=1)
    first = until(lambda: (row := used())["hours"] > 0 and row)
    last = until(lambda: (row := used())["hours"] > first["hours"] + 24 / 3600 and row)
    hours = last["hours"] - first["hours"]
    for part, share in ("guaranteed", 1 / 3), ("borrowed", 2 / 3), ("idle", 2 / 3):
        assert last[part] - first[part] == pytest.approx(hours * share)
    ray.util.remove_placement_group(group)
    last = used()
    kill_service()
    assert used() == last
    assert rpg.usage(time.time() + 120) == []
    rows = csv.DictReader(io.StringIO(cli("usage", "--by", "group", "--format", "csv")))
    (row,) = (each for each in rows if each["queue"] == "'=1+1")
    assert (row["group"], float(row["hours"])) == ("'@us", pytest.approx(last["hours"], abs=1e-6))
    assert "=1+1" in cli("usage", "--since", "1h")
