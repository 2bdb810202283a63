"""Every release opens what earlier ones stored. Add a sample for each format, and change none."""

import base64
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_pg_resize import _core
from ray_pg_resize.bundle import fields_of, settings_of
from ray_pg_resize.protocol import ids
from ray_pg_resize.protos import broker_pb2, core_pb2, records_pb2, service_pb2
from ray_pg_resize.service import records


def sample(version):
    stored = json.loads(Path(__file__).with_name(f"format_{version}.json").read_text())
    return stored["now_ms"], {int(n): base64.b64decode(v) for n, v in stored["records"].items()}


NOW_MS, VALUES = sample(1)


def ask(core, request):
    (reply,) = (e for e in core.request(NOW_MS, 1, request) if isinstance(e, core_pb2.Reply))
    assert not reply.refusal, reply.message
    return getattr(reply, reply.WhichOneof("body"))


def load(values):
    core, replay, left = _core.Core(1), records.Replay(), dict(values)
    for number in sorted(values):
        replay.add(records.Record.take(number, left))
    if why := core.load(NOW_MS, replay.entries()):
        raise records.UnreadableStoreError(why)
    return core


def show_no_nodes(core):
    (poll,) = (
        e
        for e in core.tell(NOW_MS + 10**11, core_pb2.Tick())
        if isinstance(e, core_pb2.ReadCluster)
    )
    core.tell(NOW_MS, core_pb2.ClusterReading(op=poll.op))


def tables(core):
    found = {}
    for summary in ask(core, service_pb2.ListGroupsRequest()).groups:
        request = service_pb2.GetGroupRequest(group_id=summary.group.id, with_removed=True)
        update = ask(core, request).update
        found[update.group.settings.name] = update
    return found


def test_format_1_opens_whole():
    core = load(VALUES)
    groups = tables(core)
    assert {name: each.group.State.Name(each.group.state) for name, each in groups.items()} == {
        "mixed": "CREATED",
        "waiting": "PENDING",
        "gone": "REMOVED",
        "managed": "CREATED",
    }
    mixed = groups["mixed"]
    assert [
        (each.State.Name(each.state), dict(each.spec.parts[0].resources))
        for each in mixed.bundles[-4:]
    ] == [
        ("READY", {"CPU": 1}),
        ("DRAINING", {"CPU": 0.5, "memory": 1 << 20}),
        ("REMOVED", {"CPU": 1}),
        ("PENDING", {"GPU": 8}),
    ]
    assert mixed.bundles[-1].spec.parts[0].label_selector == {"zone": "in(a,b)"}
    assert mixed.bundles[-3].drain_deadline_ms > NOW_MS
    assert (mixed.group.settings.strategy, mixed.group.settings.topology_label) == (1, "rack")
    (parts,) = groups["managed"].bundles
    assert (len(parts.spec.parts), len(parts.node_ids)) == (2, 2)
    retry = service_pb2.AddBundlesRequest(group_id=mixed.group.id, request_id="sample")
    assert ask(core, retry).added == [mixed.bundles[-1].index]


def test_format_2_opens_whole():
    (group,) = tables(load(sample(2)[1])).values()
    assert [(each.State.Name(each.state), each.generation) for each in group.bundles] == [
        ("READY", 0),
        ("READY", 1),
        ("PENDING", 1),
    ]


def test_format_3_opens_whole():
    (group,) = tables(load(sample(3)[1])).values()
    (shape,) = group.shapes
    assert shape.parts[0].label_selector == {"zone": f"in({','.join(f'z{n}' for n in range(100))})"}
    assert [(each.State.Name(each.state), each.shape) for each in group.bundles] == [
        ("READY", 0),
        ("READY", 1),
        ("PENDING", 1),
        ("REMOVED", 0),
    ]


def test_format_4_opens_whole():
    core = load(sample(4)[1])
    groups = tables(core)
    found = {
        name: [
            (each.State.Name(each.state), each.transfer.Stage.Name(each.transfer.stage))
            for each in group.bundles
        ]
        for name, group in groups.items()
    }
    assert found == {
        "from": [("REMOVED", "LEAVING"), ("DRAINING", "LEAVING")],
        "closing": [("DRAINING", "EVICTED")],
        "to": [("READY", "ARRIVED"), ("PENDING", "ARRIVING"), ("PENDING", "ARRIVING")],
    }
    assert groups["closing"].group.closing
    carrier = groups["to"].bundles[0].transfer.carrier
    assert (
        ask(core, service_pb2.FindBundleRequest(carrier_id=carrier)).group_id
        == groups["to"].group.id
    )


def test_format_5_opens_whole():
    core = load(sample(5)[1])
    groups = tables(core)
    batch = groups["batch"]
    assert settings_of(batch.group.sharing) == {
        "priority": -1,
        "preemptible": True,
        "min_bundles": 1,
        "notice_s": 600,
    }
    found = [(each["state"], each["drain_reason"]) for each in map(fields_of, batch.bundles)]
    assert found == [*[("DRAINING", "PREEMPTED")] * 3, ("READY", None), *[("PENDING", None)] * 4]
    assert [each.replaces.index for each in batch.bundles[4:]] == [2, 1, 0, 3]
    assert batch.bundles[7].replaces.drain_timeout_s == 60
    assert groups["alike"].bundles[0].transfer.index == 2
    queue = ask(core, service_pb2.SurveyRequest()).queue
    assert [(each.group_id, each.preempts) for each in queue] == [
        (groups[name].group.id, name != "batch") for name in ("larger", "alike", "batch")
    ]


def test_format_6_opens_whole():
    (group,) = tables(load(sample(6)[1])).values()
    old, new = group.bundles
    assert (fields_of(old)["drain_reason"], old.device) == ("MOVED", 1)
    assert (fields_of(new)["state"], new.succeeds.index) == ("PENDING", 0)
    assert new.succeeds.carrier == ids.carrier_id(group.group.id, 0)


def test_format_7_opens_whole():
    values = sample(7)[1]
    core, replay = load(values), records.Replay()
    (group,) = tables(core).values()
    bundle = group.bundles[-1]
    assert fields_of(bundle)["state"] == "READY"
    assert ids.group_of(bundle.reused_carrier) == group.group.id
    assert bundle.reused_carrier != ids.carrier_id(group.group.id, bundle.index)
    for number in sorted(values):
        replay.add(records.Record.take(number, values))
    first, *_, last = replay.history
    assert (first.event, first.group.name) == (first.GROUP_CREATED, "churning")
    assert last.event == last.NODE_DRAINED
    assert ask(core, service_pb2.ResumeNodeRequest(node_id=last.node_ids[0])).was_drained


def test_format_8_opens_whole():
    core = load(sample(8)[1])
    (group,) = tables(core).values()
    assert settings_of(group.group.sharing)["queue"] == "batch"
    show_no_nodes(core)
    batch = ask(core, service_pb2.ListQueuesRequest()).queues[0]
    own = batch.settings
    assert (own.name, own.guarantee, own.limit) == ("batch", {"GPU": 1}, {"GPU": 2})
    assert (own.weight, own.priority, own.max_notice_s) == (3, -1, 30)
    assert (batch.held, batch.waiting) == ({"GPU": 2}, {"GPU": 1})


def test_format_9_opens_whole():
    core = load(sample(9)[1])
    groups = tables(core)
    work = next(each.group for name, each in groups.items() if name.startswith("job-"))
    assert (work.settings.role, ids.is_work_group(work.id)) == (records_pb2.WORK, True)
    assert settings_of(work.sharing)["limit"] == {"CPU": 3}
    assert groups["resizable"].group.settings.role == records_pb2.RESIZABLE
    replacement = groups["fixed"].bundles[-1]
    assert (replacement.index, replacement.HasField("origin"), replacement.origin) == (2, True, 0)
    show_no_nodes(core)
    job = ask(core, service_pb2.GetJobRequest(group_id=work.id))
    assert (job.other_groups, job.in_other_groups) == (2, {"CPU": 2, "GPU": 1})


@pytest.mark.parametrize(
    ("change", "version"),
    [
        ({"bundles": [{}]}, 1),
        ({"bundles": [{}, {"generation": 1}]}, 2),
        ({"bundles": [{"generation": 1}], "shapes": [{}]}, 3),
        ({"left": ["x" * records.PIECE_BYTES]}, 3),
        ({"bundles": [{"transfer": {}}], "left": ["x" * records.PIECE_BYTES]}, 4),
        ({"group": {"closing": True}}, 4),
        ({"group": {"settings": {"role": "FIXED"}, "sharing": {"queue": "a"}}}, 9),
        ({"group": {"sharing": {"priority": 1}}}, 5),
        ({"group": {"rest": {}}}, 5),
        ({"bundles": [{"nominated_nodes": ["a"]}]}, 5),
        ({"bundles": [{"replaces": {}}, {"transfer": {}}]}, 5),
        ({"bundles": [{"replaces": {}}, {"succeeds": {}}]}, 6),
        ({"bundles": [{"succeeds": {}}, {"reused_carrier": "a"}]}, 7),
        ({"group": {"sharing": {"queue": "a"}}, "bundles": [{"reused_carrier": "a"}]}, 8),
    ],
)
def test_a_record_has_the_oldest_format_that_can_hold_it(change, version):
    value, _ = records.encode("w", [{}, {"changes": [{}, change]}])
    assert records_pb2.StoredRecord.FromString(value).format_version == version


def test_a_missing_record_is_noticed():
    number = sorted(VALUES)[-2]
    with pytest.raises(records.UnreadableStoreError, match=f"record {number} is missing"):
        load({n: value for n, value in VALUES.items() if n != number})


@settings(max_examples=200)
@given(st.sampled_from(sorted(VALUES)), st.floats(0, 1), st.binary(max_size=4), st.integers(0, 8))
def test_a_damaged_record_is_refused_or_means_the_same(number, where, inserted, dropped):
    at = int(where * len(VALUES[number]))
    damaged = VALUES[number][:at] + inserted + VALUES[number][at + dropped :]
    try:
        core = load({**VALUES, number: damaged})
    except records.UnreadableStoreError:
        return
    assert tables(core) == tables(load(VALUES))


def test_the_brokers_record_opens_whole():
    stored = bytes.fromhex(Path(__file__).with_name("broker_record.hex").read_text())
    record = broker_pb2.BrokerRecord.FromString(stored)
    assert (record.host, record.port, record.run, record.moves) == ("10.0.0.1", 7001, 3, {"": 1})
    (each,) = record.autoscaled
    assert (each.id, each.group_id, each.owner.worker_id) == ("a", "b", "c")
    assert (each.min_bundles, each.max_bundles, each.idle_timeout_s) == (1, 8, 30)
    assert each.spec.parts[0].resources == {"GPU": 1}
