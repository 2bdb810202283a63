"""The handle that users hold."""

from __future__ import annotations

import contextlib
import math
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, overload

import ray
from ray.util.placement_group import PlacementGroup

from ray_pg_resize.bundle import (
    Bundle,
    BundleState,
    Resized,
    fields_of,
    is_handed_back,
    settings_of,
)
from ray_pg_resize.client import arguments, explain, groups, remote, session
from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.client.connection import LONGEST_POLL_S, NoAnswerError
from ray_pg_resize.client.watch import OverRayClient, Watch
from ray_pg_resize.compat import process
from ray_pg_resize.errors import InvalidBundleIndexError
from ray_pg_resize.protocol import ids
from ray_pg_resize.protos import records_pb2, service_pb2
from ray_pg_resize.snapshot import GroupSnapshot
from ray_pg_resize.submission import hooks, members
from ray_pg_resize.submission.context import group_id_of

_SHORTEST_POLL_S = 0.05


class ResizablePlacementGroup(PlacementGroup):
    """A placement group that can grow and shrink. It can be pickled and used from any process.

    Get one from ``rpg.placement_group()`` or ``rpg.get_placement_group()``.

    ``wait``, ``ready``, ``bundles`` and Ray's table see every resize that was acknowledged before
    the call, from any process. The properties may be a moment behind.
    """

    def __init__(self, id: Any, bundle_cache: Any = None) -> None:
        self.id = id
        self._group_id: str = id.hex()
        if ids.kind_of(self._group_id) != ids.ANCHOR:
            raise ValueError(f"{self._group_id} is not the id of a resizable placement group.")
        hooks.activate(handle_for)

    @classmethod
    def from_hex(cls, group_id: str) -> ResizablePlacementGroup:
        """The handle for an id, as ``pg.id.hex()`` gives it."""
        if ids.kind_of(group_id) != ids.ANCHOR:
            raise ValueError(f"{group_id!r} is not the id of a resizable placement group.")
        return cls(ray.PlacementGroupID.from_hex(group_id))

    def __reduce__(self) -> tuple[Any, ...]:
        return ResizablePlacementGroup, (self.id,)

    def __repr__(self) -> str:
        return f"ResizablePlacementGroup({self._group_id})"

    def _cached(self) -> CachedGroup:
        group = session.current().group(self._group_id)
        if remote.for_a_client.get():
            group.refresh()
        return group

    def _change(self, request: Any) -> service_pb2.ChangeReply:
        request.group_id, request.request_id = self._group_id, uuid.uuid4().hex
        here = session.current()
        answer: service_pb2.ChangeReply = here.call(request)
        here.infeasible.note_added(self._group_id, list(answer.added))
        return answer

    @remote.on_cluster
    def add_bundles(
        self,
        bundles: Sequence[Mapping[str, float]],
        *,
        bundle_label_selector: Sequence[Mapping[str, str]] | None = None,
    ) -> list[int]:
        """Adds bundles and returns their indexes at once. They are placed together or not at all.

        Examples:
            >>> new = pg.add_bundles([{"CPU": 1}, {"CPU": 1}])
            >>> pg.wait(30, bundles=new)
            True
        """
        specs = arguments.bundle_specs(bundles, bundle_label_selector)
        return list(self._change(service_pb2.AddBundlesRequest(bundles=specs)).added)

    @remote.on_cluster
    def remove_bundles(
        self, bundles: Iterable[int | Bundle], *, drain_timeout_s: float = 0
    ) -> None:
        """Removes bundles, which ends their actors and tasks and no others.

        With ``drain_timeout_s`` they take no new work, and go when they are idle or the time is
        up. ``math.inf`` waits until they are idle. Either way the call returns at once.

        A pending bundle is cancelled, and one that is already removed is ignored.

        Examples:
            >>> pg.remove_bundles(pg.bundles(idle=True), drain_timeout_s=60)
        """
        request = service_pb2.RemoveBundlesRequest(
            indexes=arguments.indexes(bundles),
            drain_timeout_s=arguments.seconds(drain_timeout_s, "drain_timeout_s"),
        )
        self._change(request)

    @remote.on_cluster
    def transfer_bundles(
        self, bundles: Iterable[int | Bundle], to: PlacementGroup, *, drain_timeout_s: float = 0
    ) -> list[int]:
        """Transfers READY bundles to another group, and returns their indexes there at once.

        They drain here as for a removal, and are then READY there, on the same nodes and devices.
        Their room is never released, so nothing else can take it.

        Examples:
            >>> other = rpg.placement_group([])
            >>> other.wait(30, bundles=pg.transfer_bundles([0], to=other, drain_timeout_s=30))
            True
        """
        to_group_id = group_id_of(to)
        if to_group_id is None:
            raise TypeError(f"to must be a resizable placement group, not {to!r}.")
        request = service_pb2.TransferBundlesRequest(
            group_id=self._group_id,
            request_id=uuid.uuid4().hex,
            indexes=arguments.indexes(bundles),
            to_group_id=to_group_id,
            drain_timeout_s=arguments.seconds(drain_timeout_s, "drain_timeout_s"),
        )
        here = session.current()
        receiver = here.group(to_group_id)
        added = list(here.call(request).added)
        with contextlib.suppress(NoAnswerError):  # The events will tell it.
            receiver.refresh()
        return added

    @remote.on_cluster
    def move_bundles(
        self, bundles: Iterable[int | Bundle], *, drain_timeout_s: float | None = None
    ) -> list[int]:
        """Moves READY bundles off their nodes, and returns their replacements' indexes at once.

        Each drains only when its replacement is READY, by default for the group's ``notice_s``.

        Examples:
            >>> pg.move_bundles([0], drain_timeout_s=60)
            [1]
        """
        request = service_pb2.MoveBundlesRequest(indexes=arguments.indexes(bundles))
        if drain_timeout_s is not None:
            request.drain_timeout_s = arguments.seconds(drain_timeout_s, "drain_timeout_s")
        return list(self._change(request).added)

    @remote.on_cluster
    def configure(
        self,
        *,
        priority: int | None = None,
        preemptible: bool | None = None,
        min_bundles: int | None = None,
        notice_s: float | None = None,
        queue: str | None = None,
    ) -> None:
        """Changes the settings that are given. They are those of ``rpg.placement_group``.

        Examples:
            >>> pg.configure(priority=10, notice_s=60)
            >>> pg.sharing
            {'priority': 10, 'preemptible': False, 'min_bundles': 0, 'notice_s': 60.0}
        """
        given = {
            "priority": priority,
            "preemptible": preemptible,
            "min_bundles": min_bundles,
            "notice_s": notice_s,
            "queue": queue,
        }
        sharing = arguments.sharing(**{name: v for name, v in given.items() if v is not None})
        groups.configure(self._group_id, sharing)

    @property
    @remote.on_cluster
    def sharing(self) -> dict[str, Any]:
        """The settings that ``configure`` takes, with ``queue`` only if the group names one."""
        request = service_pb2.GetGroupRequest(
            group_id=self._group_id, since=self._cached().view.version
        )
        return settings_of(session.current().call(request).update.group.sharing)

    @remote.on_cluster
    def resize(
        self,
        count: int,
        bundle: Mapping[str, float] | None = None,
        *,
        label_selector: Mapping[str, str] | None = None,
        drain_timeout_s: float = 0,
    ) -> Resized:
        """Reaches ``count`` bundles of one shape, in one step, so repeating it changes nothing.

        A shape is a bundle's resources and label selector. ``bundle`` may be left out if the group
        has, or last had, one shape. Other shapes and draining bundles are not counted or touched.
        Each new bundle is placed as soon as it fits.

        When it shrinks, pending bundles go first, then idle ones, then those that lost their node,
        then those on a draining node, and then those on the nodes where the group has fewest. One
        that a transfer is bringing goes last, and never counts as idle.

        Examples:
            >>> len(pg.resize(0, {"CPU": 0.5}).added), len(pg.resize(2, {"CPU": 0.5}).added)
            (0, 2)
        """
        request = arguments.count_of(count, bundle, label_selector)
        request.drain_timeout_s = arguments.seconds(drain_timeout_s, "drain_timeout_s")
        answer = self._change(request)
        return Resized(list(answer.added), list(answer.removed))

    @contextlib.contextmanager
    def autoscale(
        self,
        min_bundles: int = 0,
        max_bundles: int | None = None,
        *,
        bundle: Mapping[str, float] | None = None,
        idle_timeout_s: float = 30,
    ) -> Iterator[ResizablePlacementGroup]:
        """Within the block, grows the group with the any-bundle work that waits, from any process.

        It drains bundles that have been idle for ``idle_timeout_s``, or are at the end, down to
        ``min_bundles``. ``bundle`` is the shape to add. It may be left out if the group has one.
        ``max_bundles`` is required.

        Examples:
            >>> strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(pg)
            >>> task = ray.remote(lambda n: -n).options(scheduling_strategy=strategy)
            >>> with pg.autoscale(min_bundles=1, max_bundles=2):
            ...     ray.get([task.remote(n) for n in range(3)])
            [0, -1, -2]
        """
        from ray_pg_resize.submission import autoscaling  # Most workers never need it.

        sizes = min_bundles, max_bundles, bundle, idle_timeout_s
        sizing = autoscaling.Autoscaled(self._group_id, *sizes)
        try:
            yield self
        finally:
            sizing.stop()

    @remote.on_cluster
    def bundles(
        self, *, node_id: str | None = None, state: str | None = None, idle: bool | None = None
    ) -> list[Bundle]:
        """The bundles that are not removed, or those of them that match every argument given.

        Examples:
            >>> [bundle.index for bundle in pg.bundles(state="READY")]
            [0]
        """
        if isinstance(node_id, ray.NodeID):
            node_id = node_id.hex()
        if node_id is not None:
            node_id = arguments.text(node_id, "node_id").lower()
        if state is not None and (state := arguments.text(state, "state").upper()) not in set(
            BundleState
        ):
            raise ValueError(
                f"Invalid state {state!r}: it must be one of {', '.join(BundleState)}."
            )
        if idle not in (None, True, False):
            raise TypeError(f"idle must be True, False or None, not {idle!r}.")
        request = service_pb2.GetGroupRequest(group_id=self._group_id, with_idle=True)
        answer = session.current().call(request)
        idle_indexes = set(answer.idle)
        bundles = [
            Bundle(**fields_of(record), idle=record.index in idle_indexes)
            for record in answer.update.bundles
            if (node_id is None or node_id in record.node_ids) and not is_handed_back(record)
        ]
        return [
            each for each in bundles if state in (None, each.state) and idle in (None, each.idle)
        ]

    @remote.on_cluster
    def snapshot(self, bundles: Iterable[int | Bundle] | None = None) -> GroupSnapshot:
        """A fixed group of the bundles that are READY now, or of those named, numbered from 0.

        It suits code that expects a native group. Removing it ends no work and frees nothing.

        Examples:
            >>> _ = pg.wait(30, bundles=pg.add_bundles([{"CPU": 2}]))
            >>> pg.snapshot([1]).bundle_specs
            [{'CPU': 2.0}]
        """
        named = None if bundles is None else arguments.indexes(bundles)
        self.wait(0, bundles=named or [])  # It refuses a removed group, or a bundle that has gone.
        ready = {each.index: each.resources for each in self.bundles(state="READY")}
        indexes = tuple(ready if named is None else named)
        if unready := [index for index in indexes if index not in ready]:
            raise InvalidBundleIndexError(
                f"Invalid bundle index {unready[0]}: it is not READY. Wait for it first."
            )
        if len(set(indexes)) < len(indexes):
            raise ValueError("Invalid bundles: a snapshot has each bundle only once.")
        return GroupSnapshot(self, members.of(self._group_id, indexes, [ready[i] for i in indexes]))

    @property
    @remote.on_cluster
    def bundle_indexes(self) -> list[int]:
        """The indexes that take new work: those that are PENDING, READY or RESCHEDULING."""
        return self._cached().view.indexes(False)

    @property
    @remote.on_cluster
    def bundle_specs(self) -> list[dict[str, float]]:
        """Each bundle's resources, at its index. A removed bundle's are ``{}``."""
        return self._cached().specs()

    @property
    def bundle_cache(self) -> list[dict[str, float]]:  # type: ignore[override]
        """Programs for native groups read this in place of ``bundle_specs``."""
        return self.bundle_specs

    @property
    @remote.on_cluster
    def bundle_count(self) -> int:
        """The length of ``bundle_specs``, which counts removed bundles too."""
        group = self._cached()
        return len(group.specs()) if group.is_fixed else group.view.next_index

    @property
    @remote.on_cluster
    def name(self) -> str:
        """The name that it was created with, or the empty string."""
        return self._cached().settings.name

    @property
    @remote.on_cluster
    def strategy(self) -> str:
        """PACK, SPREAD, STRICT_PACK or STRICT_SPREAD."""
        return str(records_pb2.Strategy.Name(self._cached().settings.strategy))

    def _wait_request(self, bundles: Any, min_ready: Any) -> service_pb2.WaitReadyRequest:
        return service_pb2.WaitReadyRequest(
            group_id=self._group_id,
            named=bundles is not None,
            indexes=[] if bundles is None else arguments.indexes(bundles),
            counted=min_ready is not None,
            min_ready=0 if min_ready is None else arguments.integer(min_ready, "min_ready"),
        )

    @remote.on_cluster
    def wait(
        self,
        timeout_seconds: float = 30,
        *,
        bundles: Iterable[int | Bundle] | None = None,
        min_ready: int | None = None,
    ) -> bool:
        """Waits until every bundle that takes work is reserved, and returns whether they are.

        With ``bundles`` only those matter, and with ``min_ready`` that many of them are enough.

        Examples:
            >>> pg.wait(30, min_ready=1)
            True
        """
        request = self._wait_request(bundles, min_ready)
        here, heard = session.current(), time.monotonic()
        deadline = heard + arguments.seconds(timeout_seconds, "timeout_seconds")
        while True:
            left = deadline - time.monotonic()
            try:
                if left > _SHORTEST_POLL_S:
                    request.at_once = False
                    return bool(here.call(request, min(left, LONGEST_POLL_S)).ready)
            except NoAnswerError:
                left = deadline - time.monotonic()
            request.at_once = True
            try:
                ready: bool = here.call(request, min(max(left, 1), here.client.patience_s)).ready
            except NoAnswerError:
                if time.monotonic() >= heard + here.client.patience_s:
                    raise
                return False
            heard = time.monotonic()
            if ready or left <= _SHORTEST_POLL_S:
                return ready

    @remote.on_cluster
    def ready(
        self, *, bundles: Iterable[int | Bundle] | None = None, min_ready: int | None = None
    ) -> ray.ObjectRef[ResizablePlacementGroup]:
        """An ObjectRef that resolves to this group when ``wait`` would return True.

        Examples:
            >>> ray.get(pg.ready()) == pg
            True
        """
        request = self._wait_request(bundles, min_ready)
        ref: ray.ObjectRef[Any] = session.current().readiness.ref_for(request)
        return ref

    def watch(self, since: int | None = None, *, timeout_s: float | None = None) -> Watch:
        """For ``for`` and ``async for``: the current bundles, then each change in order.

        With ``since``, only the changes after that version. It ends when the group is removed
        or after ``timeout_s``.

        Examples:
            >>> [(event.index, event.state, event.snapshot) for event in pg.watch(timeout_s=0)]
            [(0, 'READY', True)]
        """
        since = 0 if since is None else arguments.integer(since, "since")
        if since < 0:
            raise ValueError(f"Invalid since {since}: it must be an event's version.")
        timeout = math.inf if timeout_s is None else arguments.seconds(timeout_s, "timeout_s")
        client = OverRayClient() if process.is_ray_client() else session.current().client
        return Watch(client, self._group_id, since, timeout)

    @overload
    def explain(self, *, as_data: Literal[False] = False) -> str: ...
    @overload
    def explain(self, *, as_data: Literal[True]) -> dict[str, Any]: ...
    @remote.on_cluster
    def explain(self, *, as_data: bool = False) -> str | dict[str, Any]:
        """Says why each waiting bundle waits, who has its room or drains for it, and what would
        help; what holds each drain; and how much work waits for room.

        With ``as_data`` it gives the same for programs, in types that JSON has.

        Examples:
            >>> print(pg.explain())
            No bundle is waiting.
            >>> pg.explain(as_data=True)["bundles"]
            []
        """
        here = session.current()
        if (group := here.groups.get(self._group_id)) and group.brokered:
            # For the report that goes with it.
            group.call(service_pb2.GetGroupRequest(group_id=group.id, since=group.view.version))
        found = explain.explain(self._group_id, here.client, here.gcs, here.autoscaler)
        return found if as_data else "\n".join(found["explanation"])


def handle_for(id: Any) -> PlacementGroup:
    """From the PlacementGroupID of a resizable group, or of a snapshot that this process knows."""
    if snapshot := members.find(id.hex()):
        return GroupSnapshot(ResizablePlacementGroup.from_hex(snapshot.group_id), snapshot)
    return ResizablePlacementGroup(id)
