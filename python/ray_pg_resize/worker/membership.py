"""This process's part in one group: its view, the work that it has there, and its reports."""

from __future__ import annotations

import contextlib
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import ray
from ray.util.placement_group import PlacementGroup

from ray_pg_resize import errors
from ray_pg_resize.bundle import STATES, Bundle, total_of
from ray_pg_resize.protos import records_pb2, service_pb2
from ray_pg_resize.worker import _view
from ray_pg_resize.worker.client import PATIENCE_S

if TYPE_CHECKING:
    from ray_pg_resize.worker.session import Session


class Membership:
    def __init__(self, session: Session, update: records_pb2.Update) -> None:
        self.session = session
        self.group_id = update.group.id
        self.settings = records_pb2.GroupSettings()
        self.settings.CopyFrom(update.group.settings)
        self.view = _view.View(random.SystemRandom().randrange(1, 1 << 32))
        self.view.apply(update)
        self.view.apply_loads(update)
        #: Called from any thread when room may have changed, with the bundles that went or moved.
        self.listeners: list[Callable[[list[int]], None]] = []
        #: The task whose own resources the view leaves out of its bundle.
        self.own_task: object = None
        self._carriers: dict[int, tuple[PlacementGroup, int]] = {}
        # Orders reports against the births that they must include.
        self._lock = threading.Lock()
        self._sequence = 0
        self._reported: tuple[list[int], int] | None = None
        self._unsent_births: list[service_pb2.Birth] = []
        # A call can overtake the stream, so it repeats the births that may still be on their way.
        self._recent_births: deque[service_pb2.Birth] = deque(maxlen=64)

    def apply(self, update: records_pb2.Update, *, streamed: bool = False) -> None:
        lost = self.view.apply(update)
        if streamed:  # Only the stream's loads come in order.
            self.view.apply_loads(update)
        for index in lost:
            self._carriers.pop(index, None)
        if lost:
            self.session.tracker.wake()
        if self.view.has_draining:
            self.session.feed.report_soon(self)
        if self.view.removed:
            self.session.forget(self)
        for listener in tuple(self.listeners):
            listener(lost)

    def refresh(self, patience_s: float = PATIENCE_S) -> None:
        request = service_pb2.GetGroupRequest(group_id=self.group_id, since=self.view.version)
        self.apply(self.session.client.call(request, patience_s).update)

    def bundle(self, index: int) -> Bundle | None:
        found = self.view.find(index)
        if found is None:
            return None
        parts, state, node_ids, draining = found
        node_id = node_ids[0] if node_ids else None
        return Bundle(index, total_of(parts), STATES[state], node_id, draining, idle=False)

    def carrier(self, index: int, need: _view.Need) -> tuple[PlacementGroup, int]:
        """The bundle's carrier, and its generation."""
        generation = self.view.generation(index) or 0
        known = self._carriers.get(index)
        if known is None or known[1] != generation:
            found = self.view.find(index)
            native_id = _view.carrier_id(self.group_id, index, generation)
            # If the bundle has just gone, the work is submitted all the same, and then ended.
            parts = found[0] if found else [need.amounts]
            known = PlacementGroup(ray.PlacementGroupID.from_hex(native_id), parts), generation
            if found:
                self._carriers[index] = known
        return known

    def bind(self, index: int, need: _view.Need, what: Callable[[], str]) -> int:
        """Counts a piece of work in the bundle that it names, or for -1 in the best one."""
        outcome, bound = self.view.bind(index, need, False)
        fresh = False
        while outcome != _view.BOUND:
            if outcome == _view.BOUND_UNPLACED:
                if self._use(bound, need):
                    break
                self.refresh()
            elif fresh or outcome in (_view.INVALID_INDEX, _view.GROUP_REMOVED):
                raise self.refusal(outcome, index, need, what())
            else:
                self.refresh()  # The bundle may have been added a moment ago.
                fresh = True
            outcome, bound = self.view.bind(index, need, False)
        return bound

    def _use(self, index: int, need: _view.Need) -> bool:
        try:
            self.session.call(service_pb2.UseBundleRequest(group_id=self.group_id, index=index))
        except BaseException as error:
            self.release(index, need)
            if isinstance(error, errors.InvalidBundleIndexError):
                return False
            raise
        self.view.mark_used(index)
        return True

    def release(self, index: int, need: _view.Need) -> None:
        self.view.release(index, need)
        self.announce_room()

    def announce_room(self) -> None:
        self.session.feed.report_soon(self)
        for listener in tuple(self.listeners):
            listener([])

    def refusal(self, outcome: int, index: int, need: _view.Need, what: str) -> Exception:
        if outcome == _view.GROUP_REMOVED:
            return errors.GroupRemovedError(
                f"Cannot schedule {what}: the placement group {self.group_id} was removed."
            )
        if outcome != _view.TOO_LARGE:
            return errors.InvalidBundleIndexError(self.view.why_invalid(index))
        return self.too_large(index, need, what)

    def too_large(self, index: int, need: _view.Need, what: str) -> ValueError:
        indexes = self.view.indexes(False) if index == -1 else [index]
        shapes = {str(b.resources): None for i in indexes if (b := self.bundle(i))}
        where = "any bundle of the group" if index == -1 else f"bundle {index}"
        have = ", ".join(list(shapes)[:5]) or "no bundles"
        return ValueError(
            f"Cannot schedule {what}: it needs {need.amounts}, which cannot fit into {where} "
            f"({have}). Add a bundle that is large enough, or ask for less."
        )

    def note_birth(self, birth: service_pb2.Birth, held: _view.Need, claimed_at: int = 0) -> None:
        """The service counts a claimed actor from the report that went with the claim."""
        with self._lock:
            self._unsent_births.append(birth)
            self._recent_births.append(birth)
            if birth.actor_id:
                self.view.add_actor(birth.index, held, claimed_at or self._sequence + 1)
        self.session.feed.report_soon(self)

    def _report(self, busy: list[int], **fields: Any) -> service_pb2.Report:
        self._sequence += 1
        return service_pb2.Report(
            group_id=self.group_id,
            worker_id=self.session.process.worker_id,
            sequence=self._sequence,
            busy=busy,
            **fields,
        )

    def stream_report(self, *, always: bool) -> service_pb2.Report | None:
        """The next report for the stream, if there is anything new to say."""
        with self._lock:
            # In this order. Work that is bound after the version is read avoids its drains, and
            # an actor's birth is noted before its binding is released.
            version = self.view.version
            busy = self.view.busy()
            births, self._unsent_births = self._unsent_births, []
            news = busy, version if self.view.has_draining else 0
            if news == self._reported and not births and not always:
                return None
            self._reported = news
            for birth in births:
                birth.sequence = self._sequence + 1
            return self._report(busy, version=version, births=births)

    @contextlib.contextmanager
    def call_report(self) -> Iterator[service_pb2.Report]:
        """A report to go with a call. It acknowledges no drain: the stream's next one does."""
        with self._lock:
            births = list(self._recent_births)
            self._recent_births.clear()
            self._reported = None
            report = self._report(self.view.busy(), births=births)
        try:
            yield report
        finally:
            self.session.feed.report_soon(self)
