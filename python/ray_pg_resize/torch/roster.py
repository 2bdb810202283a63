"""The workers as the coordinator knows them: who has which state, and who can give it to whom."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

from ray_pg_resize.torch import resharding
from ray_pg_resize.torch.fingerprint import Disagreement, are_identical, first_difference
from ray_pg_resize.torch.messages import Halt, Outcome, Returned
from ray_pg_resize.torch.resharding import Held, Reshard, Sharding


@dataclass
class Worker:
    bundle: int
    node_id: str
    has_gpu: bool
    leaving: bool = False
    #: In the latest process group, if it is in that.
    rank: int | None = None
    #: It was there when that formed. Without a rank it is a spare, which has no share of the batch.
    considered: bool = False
    #: It is in a process group that only hands the state over, and keeps its rank meanwhile.
    hands_over: bool = False
    #: The outcome that it had before then, and reports again.
    ended_with: Outcome | None = None
    halt: Halt | None = None
    #: It keeps nobody waiting in a collective, and will halt.
    halting: bool = False
    #: The step of the checkpoint that it has been asked for.
    saving: int | None = None
    #: Its connection to the driver has broken, and it has not been heard since.
    unreachable: bool = False
    beats: int | None = None
    #: When it counts as hung, unless it gets on.
    deadline: float = math.inf

    @property
    def running(self) -> bool:
        return self.is_needed and self.halt is None

    @property
    def is_needed(self) -> bool:
        return self.rank is not None or self.hands_over

    @property
    def shards(self) -> Held:
        return self.halt.shards if self.halt else {}

    @property
    def outcome(self) -> Outcome | None:
        return self.halt.outcome if self.halt else None

    @property
    def step(self) -> int:
        return -1 if self.halt is None or self.halt.step is None else self.halt.step


def check_alike(first: Worker, other: Worker) -> bool:
    """Whether their states are the same to the bit. It raises unless they are so to rounding."""
    ours, theirs = (each.halt.fingerprint if each.halt else None for each in (first, other))
    if ours is None or theirs is None:
        return True
    # A ``break`` passes over the rest of the loop's body.
    mixed = isinstance(first.outcome, Returned) != isinstance(other.outcome, Returned)
    if (name := first_difference(ours, theirs, only_trained=mixed)) is not None:
        raise Disagreement(
            f"After {first.step} steps, the workers in bundles {first.bundle} and {other.bundle} "
            f"disagree on {name}. Every rank must change the state alike: average the gradients "
            "before the update, and all_reduce whatever else depends on a rank's own data."
        )
    return are_identical(ours, theirs)


@dataclass(frozen=True)
class HandOver:
    """In order of rank. Those that are behind get all that is not sharded from the source."""

    workers: Roster
    source: int
    behind: frozenset[int]
    reshard: Reshard | None = None


class Roster(dict[Hashable, Worker]):
    def holdings(self) -> list[Held]:
        return [each.shards for each in self.values()]

    def mirrors(self) -> tuple[int, ...]:
        return resharding.mirrors_on([each.node_id for each in self.values()])

    def steps(self) -> set[int]:
        """After which they have a whole state, alone or between them."""
        alone = {each.step for each in self.values() if not each.shards}
        return alone | {each.step for each in resharding.whole(self.holdings())}

    def holders(self, step: int) -> Roster:
        """Those with the state after that step, which are checked to agree. A worker that can go
        on has run all of the loop's body, and comes first."""
        holders = [each for each in self.items() if 0 <= each[1].step == step]
        holders.sort(key=lambda each: each[1].outcome is not None)
        for _, other in holders[1:]:
            check_alike(holders[0][1], other)
        return Roster(holders)

    def sharding(self, step: int) -> Sharding | None:
        """Of the state after that step, if they have every shard."""
        return max((x for x in resharding.whole(self.holdings()) if x.step == step), default=None)

    def ready_with(self, step: int) -> Sharding | None:
        """The sharding from which just these can train, as each has its shard and its mirrors."""
        wanted, holdings = resharding.to_train(self.mirrors()), self.holdings()
        for each in resharding.whole(holdings):
            fits = (each.step, each.parts) == (step, len(self))
            if fits and resharding.has_all(each, holdings, wanted):
                return each
        return None

    def reshard(self, source: Sharding, takers: Roster, epoch: int, since: int) -> HandOver | None:
        """So that those can train, unless they can already. ``since`` is when any last did."""
        current = [each for each in takers.values() if each.step == source.step]
        if takers.ready_with(source.step) and all(check_alike(current[0], x) for x in current):
            return None
        target, wanted = Sharding(source.step, epoch, len(takers)), takers.mirrors()
        return self._give(source, target, takers, resharding.to_train(wanted), since)

    def leave_with(self, sharding: Sharding, staying: Roster, since: int) -> HandOver | None:
        """So that the others can go, unless they can already or those have no room."""
        wanted = resharding.to_keep(sharding, staying.holdings())
        if wanted is None or resharding.has_all(sharding, staying.holdings(), wanted):
            return None
        return self._give(sharding, sharding, staying, wanted, since)

    def _give(
        self,
        source: Sharding,
        target: Sharding,
        takers: Roster,
        wanted: list[frozenset[int]],
        since: int,
    ) -> HandOver:
        group = Roster(takers | {key: each for key, each in self.items() if source in each.shards})
        workers, nothing = list(group.values()), frozenset[int]()
        held = tuple(each.shards.get(source, nothing) for each in workers)
        first = next(rank for rank, indexes in enumerate(held) if indexes)

        def is_behind(rank: int) -> bool:
            are_current = workers[rank].step == workers[first].step == source.step
            return not held[rank] or (
                are_current and not check_alike(workers[first], workers[rank])
            )

        wanted = wanted + [nothing] * (len(group) - len(takers))
        plan = Reshard(source, target, held, tuple(wanted), since)
        return HandOver(group, first, frozenset(filter(is_behind, range(len(takers)))), plan)
