"""This process's copy of one group's table, the work that it has there, and its reports."""

from __future__ import annotations

import logging
import random
import threading
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import ray
from ray.util.placement_group import PlacementGroup

from ray_pg_resize.bundle import STATES, Bundle, fields_of, shares_of, total_of, why_placed_anew
from ray_pg_resize.client import _view
from ray_pg_resize.client.connection import Client
from ray_pg_resize.decisions import cause_in_words
from ray_pg_resize.protocol import ids
from ray_pg_resize.protos import records_pb2, service_pb2
from ray_pg_resize.text import bundles_named, printable

logger = logging.getLogger("ray_pg_resize")

# A report whose only news is a longer or shorter queue is sent no more often than this.
_RECOUNT_EVERY_S = 0.5
_MOST_GONE = 1000
# The service reuses the ids of removed bundles once it has heard that no work is left for them.
_LOSSES_IN_A_REPORT = 16


class BrokeredWork(Protocol):
    """A process's any-bundle work in a group, as far as the view does not count it."""

    def holds(self) -> Iterable[int]:
        """The bundles that it keeps busy. Any thread may ask."""

    def count_waiting(self) -> tuple[int, int]:
        """The tasks and the actors that wait for room."""

    def flush(self) -> None:
        """Has the service hear of it."""


class CachedGroup:
    """``on_update`` is told of each update, with the bundles that went or moved, and
    ``report_soon`` whenever the next report may differ from the last. Any thread may call them."""

    def __init__(
        self,
        update: records_pb2.Update,
        client: Client,
        process: records_pb2.Process,
        on_update: Callable[[CachedGroup, list[int]], None],
        report_soon: Callable[[CachedGroup], None],
        first_sequence: int = 0,
    ) -> None:
        self.id = update.group.id
        self._client, self._process = client, process
        self._on_update, self._report_soon = on_update, report_soon
        self.settings = records_pb2.GroupSettings()
        self.settings.CopyFrom(update.group.settings)
        self.sharing = records_pb2.Sharing.FromString(update.group.sharing.SerializeToString())
        self.view = _view.View(random.SystemRandom().randrange(1, 1 << 32))
        self.view.apply(update, True)
        #: Called from any thread with each update, once the view has it.
        self.listeners: list[Callable[[records_pb2.Update], object]] = []
        #: How the latest bundles went, by index: "removed", "preempted" and so on.
        self.how_gone: dict[int, str] = {}
        #: Whether the service is known to count this process among the group's submitters.
        self.joined = False
        #: How often it has asked to be. From the first time on, drains may wait for its reports.
        self.joins = 0
        self.brokered: BrokeredWork | None = None
        self._waiting, self._counted_at = (0, 0), 0.0
        # The bundles in which this process has created actors, and whether any may restart.
        self._own_actors: dict[int, bool] = {}
        self._joining = threading.Lock()
        self._carriers: dict[int, tuple[PlacementGroup, int]] = {}
        # Orders reports against the new actors that they must include.
        self._lock = threading.Lock()
        self._sequence = first_sequence
        self._reported: tuple[list[int], int, int] | None = None
        self._losses = self._losses_cleared = 0
        self._unsent_actors: list[service_pb2.ActorCreated] = []
        # A call can overtake the stream, so it repeats the actors that may still be on their way.
        self._recent_actors: deque[service_pb2.ActorCreated] = deque(maxlen=64)

    def join(self) -> None:
        """Before the first submission. The view then has every drain that began before it."""
        with self._joining:
            if self.joined:
                return
            request = service_pb2.GetGroupRequest(
                group_id=self.id, since=self.view.version, process=self._process, with_loads=True
            )
            try:
                self.apply(self._client.call(request).update, in_order=True)
                self.joined = True
            finally:
                # A call that got no answer may have been applied.
                self.joins += 1
                self.report_soon()

    def apply(self, update: records_pb2.Update, *, in_order: bool = False) -> None:
        """The loads are taken only if ``in_order``, because an answer can overtake the stream."""
        for record in update.bundles:
            if (why := why_placed_anew(record)) and self.view.is_arriving(record.index):
                where = f"Bundle {record.index} of placement group {self.id}"
                logger.warning("%s is being placed anew, because %s.", where, why)
            if record.state == record.REMOVED or record.transfer.stage == record.transfer.EVICTED:
                self._note_gone(record)
        if self._own_actors:
            self._say_why_actors_end(update)
        if update.group.version > self.view.version:
            self.sharing = records_pb2.Sharing.FromString(update.group.sharing.SerializeToString())
        lost = self.view.apply(update, in_order)
        for index in lost:
            if not self.view.is_live(index):
                self._own_actors.pop(index, None)
            self._carriers.pop(index, None)
        self._losses += len(lost)
        if self.view.has_draining or lost:
            self.report_soon()
        self._on_update(self, lost)
        for listener in tuple(self.listeners):
            listener(update)

    def _note_gone(self, record: records_pb2.BundleRecord) -> None:
        reason = fields_of(record)["drain_reason"] or "REQUESTED"
        with self._lock:
            self.how_gone[record.index] = "removed" if reason == "REQUESTED" else reason.lower()
            if len(self.how_gone) > _MOST_GONE:
                del self.how_gone[next(iter(self.how_gone))]

    @property
    def title(self) -> str:
        if self.settings.role == records_pb2.WORK:
            return f"job {self.settings.job_id}"
        name = f"{self.settings.name!r} ({self.id})" if self.settings.name else self.id
        return f"placement group {name}"

    def _say_why_actors_end(self, update: records_pb2.Update) -> None:
        """Ray's error names only a carrier, or says that the actor was killed."""
        whole = update.group.state == update.group.REMOVED
        ended: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        restartable = {index for index, restarts in self._own_actors.items() if restarts}
        for record in update.bundles:
            evicted = record.transfer.stage == record.transfer.EVICTED
            if record.index not in self._own_actors or not (
                evicted or record.state == record.REMOVED
            ):
                continue
            restarts = self._own_actors.pop(record.index, False)
            was_idle = not (evicted or whole) and record.drain_deadline_ms > 1000 * (
                time.time() + 1
            )
            if self.view.actors_in(record.index) and not was_idle and (restarts or not whole):
                how = self.how_gone.get(record.index, "removed")
                why = cause_in_words(record.cause, transferred=how == "transferred")
                ended[how, printable(why)].append(record.index)
        for (how, why), indexes in ended.items():
            logger.warning(
                "%s of %s %s %s at %s%s, which ends this process's actors there.%s",
                bundles_named(sorted(indexes)).capitalize(),
                self.title,
                "were" if indexes[1:] else "was",
                how,
                time.strftime("%H:%M:%S"),
                why,
                " Those with a restart left may return in the replacement."
                if restartable.intersection(indexes) and how in ("preempted", "moved")
                else "",
            )

    def note_own_actor(self, index: int, *, restarts: bool) -> None:
        self._own_actors[index] = restarts or self._own_actors.get(index, False)

    def refresh(self) -> None:
        request = service_pb2.GetGroupRequest(group_id=self.id, since=self.view.version)
        self.apply(self._client.call(request).update)

    def call(self, request: Any, patience_s: float | None = None) -> Any:
        """Calls the service about this group, and applies what the answer says of it."""
        # GetGroup's caller wants the whole table, which does as well for the view.
        if not isinstance(request, service_pb2.GetGroupRequest):
            request.since = self.view.version
        reports = self.joins and hasattr(request, "report")
        if reports:
            if self.brokered is not None:
                self.brokered.flush()
            request.report.CopyFrom(self._call_report())
        try:
            answer = self._client.call(request, patience_s)
        finally:
            if reports:
                self.report_soon()
        self.apply(answer.update)
        return answer

    def change(self, request: Any) -> service_pb2.ChangeReply:
        """A new request, in the name of the group's manager if it has one."""
        request.group_id, request.manager = self.id, self.settings.manager
        request.request_id = uuid.uuid4().hex
        answer: service_pb2.ChangeReply = self.call(request)
        return answer

    def bundle(self, index: int) -> Bundle | None:
        # In this order, so that a drain which starts in between is not seen without its reason.
        found, record = self.view.find(index), self.view.eventful_record(index)
        if record is not None:
            return Bundle(**fields_of(records_pb2.BundleRecord(**record)), idle=False)
        if found is None:
            return None
        parts, state, node_ids, draining = found
        node_id = node_ids[0] if node_ids else None
        shares = shares_of(parts, node_ids)
        return Bundle(
            index, total_of(parts), STATES[state], node_id, draining, False, by_node=shares
        )

    @property
    def is_fixed(self) -> bool:
        """Whether it stands in for a native group, so that a replacement has the old index."""
        return self.settings.role == records_pb2.FIXED

    def specs(self) -> list[dict[str, float]]:
        """Each bundle's resources, at the index that it answers to."""
        view = self.view
        bundles = filter(None, map(self.bundle, view.indexes(True)))
        found = {view.origin(each.index): each.resources for each in bundles}
        count = max(found, default=-1) + 1 if self.is_fixed else view.next_index
        return [found.get(index, {}) for index in range(count)]

    def replaced_by(self, index: int) -> int | None:
        """The index of the bundle that this one was added to take the place of."""
        replaces = (self.view.eventful_record(index) or {}).get("replaces")
        return None if replaces is None else int(replaces.get("index", 0))

    def was_asked_for(self, index: int) -> bool:
        """Whether it is the new bundle of a move that the group's owner asked for."""
        replaces = (self.view.eventful_record(index) or {}).get("replaces") or {}
        return replaces.get("drain_timeout_s") is not None and not replaces.get("node_drains")

    def surely_has(self, index: int, carrier: str) -> bool:
        """No carrier is transferred before each of its group's submitters has seen it drain."""
        found = self.view.find(index)
        if not self.joined or found is None or STATES[found[1]] == "DRAINING":
            return False
        return carrier == self.view.carrier(index)

    def carrier(self, index: int, need: _view.Need) -> tuple[PlacementGroup, int]:
        """The bundle's carrier, and its generation."""
        generation = self.view.generation(index) or 0
        known = self._carriers.get(index)
        if known is None or known[1] != generation:
            found = self.view.find(index)
            native_id = self.view.carrier(index) or ids.carrier_id(self.id, index, generation)
            # If the bundle has just gone, the work is submitted all the same, and then ended.
            parts = found[0] if found else [need.amounts]
            known = PlacementGroup(ray.PlacementGroupID.from_hex(native_id), parts), generation
            if found:
                self._carriers[index] = known
        return known

    def release(self, index: int, need: _view.Need) -> None:
        self.view.release(index, need)
        self.report_soon()

    def report_soon(self) -> None:
        self._report_soon(self)

    def note_actor(
        self, actor: service_pb2.ActorCreated, held: _view.Need, claimed_at: int = 0
    ) -> None:
        """The service counts a claimed actor from the report that went with the claim."""
        with self._lock:
            self._unsent_actors.append(actor)
            self._recent_actors.append(actor)
            if actor.actor_id:
                self.view.add_actor(actor.index, held, claimed_at or self._sequence + 1)
        self.report_soon()

    def _busy(self) -> list[int]:
        # In this order, because brokered work is counted in the view before it stops being held.
        held = set(self.brokered.holds()) if self.brokered else set()
        return sorted(held.union(self.view.busy()))

    def _count_waiting(self) -> tuple[int, int]:
        return self.brokered.count_waiting() if self.brokered else (0, 0)

    def _report(self, busy: list[int], **fields: Any) -> service_pb2.Report:
        self._sequence += 1
        self._waiting, self._counted_at = self._count_waiting(), time.monotonic()
        return service_pb2.Report(
            group_id=self.id,
            worker_id=self._process.worker_id,
            sequence=self._sequence,
            busy=busy,
            waiting_tasks=self._waiting[0],
            waiting_actors=self._waiting[1],
            **fields,
        )

    def stream_report(self, *, always: bool) -> service_pb2.Report | None:
        """The next report for the stream, if there is anything new to say."""
        with self._lock:
            # In this order. Work that is bound after the version is read avoids its drains, and
            # a new actor is noted before its binding is released.
            version, losses = self.view.version, self._losses
            clear_version, busy = self.view.clear_version, self._busy()
            actors, self._unsent_actors = self._unsent_actors, []
            if clear_version:
                self._losses_cleared = losses
            drains = version if self.view.has_draining else 0
            news = busy, drains, self._losses_cleared // _LOSSES_IN_A_REPORT
            if news == self._reported and not actors and not always:
                if self._count_waiting() == self._waiting:
                    return None
                if time.monotonic() < self._counted_at + _RECOUNT_EVERY_S:
                    self.report_soon()
                    return None
            self._reported = news
            for actor in actors:
                actor.sequence = self._sequence + 1
            return self._report(
                busy, version=version, clear_version=clear_version, created_actors=actors
            )

    def _call_report(self) -> service_pb2.Report:
        """A report to go with a call. It acknowledges no drain: the stream's next one does."""
        with self._lock:
            actors = list(self._recent_actors)
            self._recent_actors.clear()
            self._reported = None
            return self._report(self._busy(), created_actors=actors)
