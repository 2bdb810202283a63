"""The shards that a worker has in host memory, and their ways to other workers."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

import torch

from ray_pg_resize.torch import transfer
from ray_pg_resize.torch.backup import Copy, to_host
from ray_pg_resize.torch.peers import Peers
from ray_pg_resize.torch.resharding import Held, Reshard, Sharding


@dataclasses.dataclass
class Holding:
    """Of one sharding."""

    common: Copy
    #: By index: that shard of each DTensor.
    shards: dict[int, list[torch.Tensor]] = dataclasses.field(default_factory=dict)

    def empty_shard(self, index: int, parts: int) -> list[torch.Tensor]:
        return [each.empty_shard(index, parts) for each in self.common.forms]


class Shards(dict[Sharding, Holding]):
    def held(self) -> Held:
        return {sharding: frozenset(each.shards) for sharding, each in self.items()}

    def add(self, sharding: Sharding, index: int, copy: Copy) -> None:
        self.setdefault(sharding, Holding(copy.without_shards())).shards[index] = copy.shards

    def keep_only(self, sharding: Sharding | None) -> None:
        for each in self.keys() - {sharding}:
            del self[each]

    def mirror(self, peers: Peers, live: Copy) -> Sharding:
        """The last mirror is given up only when every rank has the next."""
        join = peers.join
        sharding = Sharding(live.step, join.epoch, join.world_size)
        holding = Holding(to_host(live.without_shards()))
        for rank, mirror in enumerate(join.mirrors):
            if mirror == join.rank != rank:
                holding.shards[rank] = holding.empty_shard(rank, join.world_size)
        if join.world_size > 1:
            peers.shuffle({join.mirrors[join.rank]: live.shards}, holding.shards)
        self[sharding] = holding
        peers.exchange(None)
        self.keep_only(sharding)
        holding.shards[join.rank] = to_host(live.with_tensors([])).shards
        return sharding

    def reshard(self, peers: Peers, plan: Reshard) -> None:
        """Each rank gets only the rows that it is to have. The source stays until they train."""
        join, source, target = peers.join, plan.source, plan.target
        for each in [each for each in self if not plan.keeps(each)]:
            del self[each]
        own = self.get(source)
        common = transfer.spread(peers, own.common if own and join.rank == join.source else None)
        made = Holding(common or self[source].common)
        sends: defaultdict[int, list[torch.Tensor]] = defaultdict(list)
        receives: defaultdict[int, list[torch.Tensor]] = defaultdict(list)
        for receiver, wanted in enumerate(plan.wanted):
            as_they_are = wanted & plan.held[receiver] if source.parts == target.parts else set()
            if receiver == join.rank:
                made.shards |= {each: self[source].shards[each] for each in as_they_are}
            for new in sorted(wanted - as_they_are):
                if receiver == join.rank:
                    made.shards[new] = made.empty_shard(new, target.parts)
                for old in range(source.parts):
                    if join.rank not in (receiver, giver := plan.giver(old, receiver)):
                        continue
                    for place, form in enumerate(made.common.forms):
                        had, has = form.rows(old, source.parts), form.rows(new, target.parts)
                        if not (rows := range(max(had.start, has.start), min(had.stop, has.stop))):
                            continue
                        if giver == join.rank:
                            sends[receiver].append(_cut(self[source].shards[old][place], had, rows))
                        if receiver == join.rank:
                            receives[giver].append(_cut(made.shards[new][place], has, rows))
        for room, given in zip(receives.pop(join.rank, ()), sends.pop(join.rank, ()), strict=True):
            room.copy_(given)
        peers.shuffle(sends, receives)
        if made.shards:
            self[target] = made


def _cut(shard: torch.Tensor, its_rows: range, rows: range) -> torch.Tensor:
    return shard[rows.start - its_rows.start : rows.stop - its_rows.start]
