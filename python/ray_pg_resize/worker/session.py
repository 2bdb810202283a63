"""All that the package holds in a process between ray.init() and ray.shutdown()."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import ray

from ray_pg_resize.compat import process
from ray_pg_resize.compat.gcs import Gcs
from ray_pg_resize.protos import records_pb2, service_pb2
from ray_pg_resize.worker.client import PATIENCE_S, Client
from ray_pg_resize.worker.feed import Feed
from ray_pg_resize.worker.membership import Membership
from ray_pg_resize.worker.tracker import Tracker
from ray_pg_resize.worker.unfit import UnfitWarnings


class Session:
    def __init__(self) -> None:
        self.process = records_pb2.Process(
            worker_id=process.worker_id(),
            node_id=ray.get_runtime_context().get_node_id(),
            knows_generations=True,
        )
        self.client = Client()
        self.memberships: dict[str, Membership] = {}
        self.feed = Feed(self)
        self.unfit = UnfitWarnings(self)
        self.tracker = Tracker()
        #: Each is called once, when Ray shuts down in this process.
        self.closers: set[Callable[[], None]] = set()
        self._lock = threading.Lock()

    @functools.cached_property
    def gcs(self) -> Gcs:
        gcs = Gcs()
        self.closers.add(gcs.close)
        return gcs

    def close(self) -> None:
        self.client.close()
        for closer in list(self.closers):
            closer()
        self.unfit.stop()
        self.feed.stop()
        self.tracker.stop()

    def membership(self, group_id: str) -> Membership:
        """Joins the group on first use. From then on its drains wait for this process's word."""
        membership = self.memberships.get(group_id)
        if membership is None:
            request = service_pb2.GetGroupRequest(
                group_id=group_id, process=self.process, with_loads=True
            )
            membership = self.admit(self.client.call(request).update)
        return membership

    def admit(self, update: records_pb2.Update) -> Membership:
        with self._lock:
            membership = self.memberships.get(update.group.id) or Membership(self, update)
            if not membership.view.removed:
                self.memberships[membership.group_id] = membership
                self.feed.report_soon(membership)
                self.feed.start()
        membership.apply(update)
        return membership

    def forget(self, membership: Membership) -> None:
        self.memberships.pop(membership.group_id, None)

    def call(self, request: Any, patience_s: float = PATIENCE_S) -> service_pb2.Answer:
        """Calls the service about a group, and keeps this process's view of it up to date."""
        membership = self.memberships.get(request.group_id)
        if membership is None:
            return self.client.call(request, patience_s)
        # GetGroup's caller wants a snapshot, which does as well for the view.
        if not isinstance(request, service_pb2.GetGroupRequest):
            request.since = membership.view.version
        if hasattr(request, "report"):
            with membership.call_report() as report:
                request.report.CopyFrom(report)
                answer = self.client.call(request, patience_s)
        else:
            answer = self.client.call(request, patience_s)
        membership.apply(answer.update)
        return answer


_lock = threading.Lock()
_session: Session | None = None


def current() -> Session:
    global _session
    session = _session
    if session is None:
        process.connect()
        with _lock:
            session = _session = _session or Session()
    return session


def _close() -> None:
    global _session
    with _lock:
        session = _session
    if session is not None:
        session.close()
    _session = None


process.before_disconnect(_close)
