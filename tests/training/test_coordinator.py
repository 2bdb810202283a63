"""The coordinator among simulated workers."""

import os
import re

import pytest
from hypothesis import given, strategies

from ray_pg_resize.torch import coordinator, resharding
from ray_pg_resize.torch.coordinator import Coordinator
from ray_pg_resize.torch.effects import Fail, Send
from ray_pg_resize.torch.messages import (
    Halt,
    Save,
    Settings,
)
from tests.training.sharded_world import ShardedWorld
from tests.training.world import RAISED, TIMEOUT_S, TOTAL, World


@pytest.mark.parametrize(
    "faults",
    [["drain"], ["drain", "exception"], ["drain", "death", "freeze", "exception"]],
    ids="+".join,
)
@pytest.mark.parametrize("kind", [World, ShardedWorld])
def test_each_step_is_applied_once_and_no_healthy_worker_is_ended(kind, faults, monkeypatch):
    monkeypatch.setattr(coordinator, "MOST_SETBACKS", 100)
    for seed in range(1500 * int(os.environ.get("TRAINING_SEEDS", 1))):
        world = kind(seed, faults)
        try:
            world.run()
            world.check()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error


@given(strategies.lists(strategies.sampled_from("abcd"), min_size=2, max_size=12))
def test_each_shard_is_mirrored_on_another_node_as_far_as_those_have_room(nodes):
    mirrors = resharding.mirrors_on(nodes)
    assert all(mirror != rank for rank, mirror in enumerate(mirrors))
    assert max(map(mirrors.count, mirrors)) <= resharding.MOST_MIRRORED
    largest = max(map(nodes.count, nodes))
    at_home = sum(nodes[mirror] == node for node, mirror in zip(nodes, mirrors, strict=True))
    assert at_home == max(largest - resharding.MOST_MIRRORED * (len(nodes) - largest), 0)


def test_collectives_that_keep_failing_with_nobody_lost_end_the_run():
    decider = Coordinator(1, 0, Settings(TIMEOUT_S * 100, None, None), None)
    decider.arrived("only", 0, "node", has_gpu=True)
    decider.halted("only", Halt(None, TOTAL), 0)
    effects = []
    for _ in range(7):
        effects += decider.decide(0, False)
        decider.halted("only", Halt(None, TOTAL, "no route"), 0)
    joins = [each.order for each in effects if isinstance(each, Send)]
    assert re.search(r"5 times without .* past step 0.*: no route", str(effects[-1].error))
    assert [(each.backend, each.connect_s) for each in joins] == [
        ("nccl", seconds) for seconds in (10, 20, 40, 80, 160)
    ]


def test_the_first_step_waits_a_while_for_workers_that_are_starting():
    decider = Coordinator(1, 0, Settings(TIMEOUT_S, None, None), None)
    decider.arrived("quick", 0, "node", has_gpu=False)
    decider.halted("quick", Halt(None, TOTAL), 0)
    times = 0, coordinator.FIRST_WAIT_S - 1, coordinator.FIRST_WAIT_S
    assert [bool(list(decider.decide(now, True))) for now in times] == [False, False, True]


def test_a_worker_that_raises_while_it_saves_ends_the_run_at_once():
    decider = Coordinator(1, 0, Settings(TIMEOUT_S, 100, None), None)
    decider.arrived("only", 0, "node", has_gpu=False)
    decider.halted("only", Halt(None, TOTAL), 0)
    assert list(decider.decide(0, False))
    decider.halted("only", Halt(TOTAL, TOTAL), 0)
    assert list(decider.decide(0, False)) == [Send("only", Save())]
    decider.halted("only", Halt(None, TOTAL, outcome=RAISED), 0)
    assert list(decider.decide(0, False)) == [Fail(RAISED)]
