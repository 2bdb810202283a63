"""A job's bundles, each cut to one task or actor, and the leases that fill them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ray_pg_resize.broker.lanes import Place

# A bundle must name something, and this reserves nothing.
_NO_RESOURCES = (("object_store_memory", 1.0),)


class Cut(NamedTuple):
    """What a bundle is cut to. Work takes only a bundle of its own cut."""

    resources: tuple[tuple[str, float], ...]
    selector: tuple[tuple[str, str], ...] = ()
    #: It was placed by its work's preference, and not packed.
    choosy: bool = False

    @property
    def cpus(self) -> float:
        return dict(self.resources).get("CPU", 0)

    @property
    def is_only_cpus(self) -> bool:
        return self.resources == _NO_RESOURCES or self.resources == (("CPU", self.cpus),)

    def less(self, cpus: float) -> Cut:
        left = {**dict(self.resources), "CPU": round(self.cpus - cpus, 4)}
        kept = tuple((name, amount) for name, amount in sorted(left.items()) if amount)
        return self._replace(resources=kept or _NO_RESOURCES)

    def most_within(self, limit: Mapping[str, float]) -> float:
        fits = [limit[name] / amount for name, amount in self.resources if name in limit]
        return math.floor(min(fits) + 1e-9) if fits else math.inf


@dataclass(eq=False, slots=True)
class Pool:
    """The bundles of one cut, and the work that wants one. Each dict is oldest first."""

    cut: Cut
    waiting: dict[Tenancy, None] = field(default_factory=dict)
    #: Tasks that have woken from a block, and run with no bundle.
    owing: dict[Tenancy, None] = field(default_factory=dict)
    slots: set[Slot] = field(default_factory=set)
    #: Those of them that have no work: the ones that are ready, and the ones still to be placed.
    idle: dict[Slot, None] = field(default_factory=dict)
    coming: dict[Slot, None] = field(default_factory=dict)
    #: How many have been asked for in a call that is under way, and when it may be called again.
    adding: int = 0
    rests_until: float = 0
    #: How many tasks the latest owner to ask still has.
    backlog: int = 0


@dataclass(eq=False, slots=True)
class Slot:
    index: int
    #: When it was first seen, or last placed, and when it last had work.
    since: float
    used_at: float
    #: None for one that this broker did not add, which it gives to nobody.
    pool: Pool | None = None
    #: Whoever added it is taken to have put its work there by then.
    expects_work_until: float = 0
    node_id: str | None = None
    first_choice: str = ""
    tenancy: Tenancy | None = None
    #: Only the service knows for sure when such a one is empty.
    may_have_actors: bool = True
    retired: bool = False


@dataclass(eq=False, slots=True)
class Tenancy:
    """A lease, from the owner's request until the raylet has it back."""

    id: bytes
    needs: Cut
    since: float
    #: For whoever carries out the ledger's decisions. None if an earlier broker granted it.
    call: Any = None
    is_actor: bool = False
    #: The function that it is for, and how deeply that is nested.
    kind: bytes = b""
    depth: int = 0
    #: The same for all the requests of one queue, if they wait at the raylet for large arguments.
    pulls: bytes = b""
    prefers: str = ""
    #: That node seems to have room, so a new bundle there is worth a moment's wait.
    insists: bool = False
    #: The CPUs that it borrows from blocked tasks whose bundles cannot be given back.
    borrowed: float = 0
    #: Where it waits, or owes.
    pool: Pool | None = None
    slot: Slot | None = None
    #: Its node, and the bundle that it last had.
    place: Place | None = None
    asked_at: float = 0
    withdrawn: bool = False
    granted: bool = False
    blocked: bool = False
    evicted: bool = False

    @property
    def cut(self) -> Cut:
        return self.needs.less(self.borrowed) if self.borrowed else self.needs

    @property
    def is_in_carrier(self) -> bool:
        """Otherwise the worker runs beside its bundle, which can then go without harming it."""
        return not self.needs.is_only_cpus
