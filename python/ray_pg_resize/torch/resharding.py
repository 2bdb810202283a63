"""Plans where the shards of a state go. All of it is pure, and knows nothing of tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

#: Besides its own. So the host memory that a worker needs falls as there are more of them.
MOST_MIRRORED = 2
#: For each worker that stays through a pause.
MOST_KEPT = 2


class Sharding(NamedTuple):
    """The state after ``step`` steps, as it was cut into ``parts`` shards in that epoch.

    A step that is done again can give other bits, so only the shards of one sharding go together.
    """

    step: int
    epoch: int
    parts: int


#: The indexes of the shards that one worker has.
Held = Mapping[Sharding, frozenset[int]]


@dataclass(frozen=True)
class Reshard:
    source: Sharding
    target: Sharding
    #: By rank: the shards that it has of the source, and those that it is to have of the target.
    held: tuple[frozenset[int], ...]
    wanted: tuple[frozenset[int], ...]
    #: The last epoch that trained.
    trained_in: int

    def keeps(self, sharding: Sharding) -> bool:
        """Whether it may still be needed if a worker dies now. Earlier attempts are not."""
        is_a_mirror = sharding.epoch <= self.trained_in and sharding.step <= self.source.step
        return is_a_mirror or sharding == self.source

    def giver(self, index: int, receiver: int) -> int:
        """The rank from which the receiver gets its rows of that shard."""
        if index in self.held[receiver]:
            return receiver
        holders = [rank for rank, indexes in enumerate(self.held) if index in indexes]
        return holders[receiver % len(holders)]


def whole(holdings: Iterable[Held]) -> list[Sharding]:
    """Those of which every shard is somewhere, the latest last."""
    found: defaultdict[Sharding, set[int]] = defaultdict(set)
    for held in holdings:
        for sharding, indexes in held.items():
            found[sharding] |= indexes
    return sorted(each for each, indexes in found.items() if len(indexes) == each.parts)


def mirrors_on(node_ids: Sequence[str]) -> tuple[int, ...]:
    """For each rank, the one that keeps a copy of its shard: on another node, as far as those have
    room. A lone rank is its own."""
    by_node = defaultdict(list)
    for rank, node_id in enumerate(node_ids):
        by_node[node_id].append(rank)
    largest, *others = sorted(by_node.values(), key=len, reverse=True)
    rest, count = [rank for each in others for rank in each], len(node_ids)
    if len(largest) <= len(rest):
        ring = largest + rest
        mirrors = {rank: ring[(at + len(largest)) % count] for at, rank in enumerate(ring)}
    else:
        mirrors = dict(zip(largest, largest[1:] + largest[:1], strict=True))
        mirrors.update(zip(largest, rest * MOST_MIRRORED, strict=False))
        mirrors.update(zip(rest, largest, strict=False))
    return tuple(mirrors[rank] for rank in range(count))


def to_train(mirrors: Sequence[int]) -> list[frozenset[int]]:
    """What each rank must have before a step: its own shard, and those that it mirrors."""
    wanted = [{rank} for rank in range(len(mirrors))]
    for rank, mirror in enumerate(mirrors):
        wanted[mirror].add(rank)
    return list(map(frozenset, wanted))


def to_keep(sharding: Sharding, staying: Sequence[Held]) -> list[frozenset[int]] | None:
    """What each of those must have so that the others can go. None if that is too much for them."""
    wanted = [set(each.get(sharding, ())) for each in staying]
    missing = set(range(sharding.parts)).difference(*wanted)
    if missing and sharding.parts > MOST_KEPT * len(staying):
        return None
    for index in sorted(missing):
        min(wanted, key=len).add(index)
    return list(map(frozenset, wanted))


def has_all(sharding: Sharding, holdings: Sequence[Held], wanted: Sequence[frozenset[int]]) -> bool:
    return all(
        indexes <= held.get(sharding, frozenset())
        for held, indexes in zip(holdings, wanted, strict=True)
    )


def to_write(sharding: Sharding, holdings: Sequence[Held]) -> list[tuple[int, ...]]:
    """The shards that each one writes of a checkpoint."""
    shares: list[list[int]] = [[] for _ in holdings]
    for index in range(sharding.parts):
        able = [at for at, held in enumerate(holdings) if index in held.get(sharding, ())]
        shares[min(able, key=lambda at: len(shares[at]))].append(index)
    return list(map(tuple, shares))
