"""The same with a sharded state, of which each shard is the list of the steps that it has had."""

import collections
from dataclasses import replace

from ray_pg_resize.torch import resharding
from ray_pg_resize.torch.effects import Fail, Send
from ray_pg_resize.torch.messages import Join, Save, Sharers
from ray_pg_resize.torch.resharding import Sharding
from tests.training.world import RAISED, TOTAL, World

MIRROR_EVERY = 4


class ShardedWorld(World):
    def __init__(self, seed, faults):
        super().__init__(seed, faults)
        self.sharers, self.written = Sharers(), collections.defaultdict(dict)
        #: The latest step that every shard has two copies of, and the workers that have them.
        self.mirrored = 0, []

    def goes_back(self, worker):
        """The step has changed its shard."""
        worker.trained = None

    def completed(self, worker, halt):
        if halt.outcome is RAISED and worker.phase == "stepping" and self.happens(0.3):
            self.goes_back(worker)
        if (join := worker.trained) and worker.phase != "ending":
            sharding = Sharding(len(worker.steps), join.epoch, join.world_size)
            worker.shards.setdefault(sharding, {})[join.rank] = worker.steps
        held = {sharding: frozenset(each) for sharding, each in worker.shards.items()}
        assert all(len(each) <= 2 * resharding.MOST_MIRRORED for each in held.values())
        step = len(worker.steps) if worker.trained and worker.phase != "ending" else None
        return replace(halt, step=step, builds=True, shards=held)

    def load(self, source):
        pass

    def share_state(self, succeeded):
        join = self.group[0].join
        made = {each: self.resharded(each, join.reshard) for each in succeeded if join.reshard}
        for each in succeeded:
            if made.get(each):
                each.shards[join.reshard.target] = made[each]
            elif not join.hands_over:
                if join.sharding:
                    (each.steps,) = {x.shards[join.sharding][x.join.rank] for x in self.group}
                elif not join.keeps_group:
                    each.steps = self.copy if join.loads else ()
                assert join.keeps_group or len(self.group) >= self.min_workers
                each.trained = each.trained if join.keeps_group else each.join
            self.go_on(each)

    def resharded(self, worker, plan):
        def given(old):
            return self.group[plan.giver(old, worker.join.rank)].shards[plan.source][old]

        (steps,) = set(map(given, range(plan.source.parts)))
        return dict.fromkeys(plan.wanted[worker.join.rank], steps)

    def step(self, succeeded):
        super().step(succeeded)
        going_on = [each for each in succeeded if each.phase == "stepping"]
        if going_on == self.group and len(going_on[0].steps) % MIRROR_EVERY == 0:
            join, steps = going_on[0].join, going_on[0].steps
            sharding = Sharding(len(steps), join.epoch, join.world_size)
            for each, indexes in zip(going_on, resharding.to_train(join.mirrors), strict=True):
                each.shards = {sharding: dict.fromkeys(indexes, steps)}
            self.mirrored = (len(steps), going_on) if going_on[1:] else (0, [])

    def has_written(self, worker, order, shards):
        written = self.written[order.sharding, order.attempt]
        written.update(shards)
        if len(written) == order.sharding.parts:
            (steps,) = set(written.values())
            self.keep(steps)
        self.coordinator.has_written(worker)

    def carry_out(self, effect):
        match effect:
            case Send(worker, Save() as order):
                shards = {each: worker.shards[order.sharding][each] for each in order.indexes}
                if not worker.dead:
                    worker.news.append(lambda: self.has_written(worker, order, shards))
                return
            case Send(worker, Join(keeps_group=True)):
                assert worker.trained and worker.trained.rank == effect.order.rank
            case Send(worker, Join(reshard=plan, sharding=sharding)):
                worker.trained = worker.steps = None
                worker.shards = {
                    each: held
                    for each, held in worker.shards.items()
                    if (plan.keeps(each) if plan else each == sharding)
                }
        super().carry_out(effect)
        match effect:
            case Send(_, Join(hands_over=False, keeps_group=False, sharding=sharding) as join):
                if len(self.group) == join.world_size:
                    resumes_at = sharding.step if sharding else len(self.copy or ())
                    step, keepers = self.mirrored
                    assert resumes_at >= step or sum(each.dead for each in keepers) > 1
                    self.mirrored = (
                        (resumes_at, self.group) if sharding and self.group[1:] else (0, [])
                    )

    def check(self):
        everything = tuple(range(self.breaks_at or TOTAL))
        assert (self.copy or ()) == everything[: len(self.copy or ())]
        if len(self.raised) > self.max_failures:
            assert self.ending == Fail(RAISED)
            return
        assert self.ending.content == everything
        assert not self.saves or self.faults != ["drain"] or self.copy == everything
        assert self.faults != ["drain"] or self.applied == list(everything)
