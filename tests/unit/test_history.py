"""The history and the metrics' labels stay within their bounds."""

from ray_pg_resize.protos import records_pb2, service_pb2
from ray_pg_resize.service import metrics, records
from ray_pg_resize.service.history import History

Decision = records_pb2.Decision


def decision(number, event=Decision.ADDED, **fields):
    return Decision(number=number, event=event, group={"name": "g" * 200}, **fields)


def test_routine_resizes_push_out_only_each_other():
    history = History()
    history.add([decision(1, Decision.PREEMPTED), decision(2, Decision.REMOVED, actor_ids=["ab"])])
    history.add(decision(number) for number in range(3, 20_000))
    numbers = [each.number for each in history]
    assert numbers[:2] == [1, 2] and numbers[2:] == list(range(numbers[2], 20_000))
    assert 1 << 19 < sum(each.ByteSize() for each in history) < (1 << 20) + 1000
    (found,) = history.matching(service_pb2.GetHistoryRequest(actor_id="ab"))
    assert found.number == 2


def test_a_compaction_carries_the_history_and_nothing_is_read_twice():
    def entry(number, **fields):
        return records_pb2.Entry(decisions=[decision(number)], **fields)

    values = [
        records.encode("w", [entry(1)])[0],
        records.encode("w", [entry(2), entry(3, compaction=True)], [decision(1)])[0],
        records.encode("w", [entry(4)])[0],
    ]
    for first in (0, 1):  # Before the old record is deleted, and after.
        replay = records.Replay()
        for number in range(first, 3):
            replay.add(records.Record.take(number, dict(enumerate(values))))
        assert [each.number for each in replay.history] == [1, 2, 3, 4]


def test_only_so_many_names_have_a_label_until_some_are_no_longer_used():
    labels = metrics.Labels(2, kept_s=-1)
    assert list(map(labels.of, ["a", "", "c", "a"])) == ["a", "(unnamed)", "(other)", "a"]
    assert labels.in_use() == {"(other)"} and labels.of("c") == "c"
