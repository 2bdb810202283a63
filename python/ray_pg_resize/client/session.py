"""All that the package holds in a process between ray.init() and ray.shutdown()."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import ray

from ray_pg_resize import protocol
from ray_pg_resize.client.autoscaler import Autoscaler
from ray_pg_resize.client.broker_link import BrokerLink
from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.client.connection import Client
from ray_pg_resize.client.infeasible import InfeasibleWarnings
from ray_pg_resize.client.readiness import Readiness
from ray_pg_resize.client.subscription import Subscription
from ray_pg_resize.compat import process, tasks
from ray_pg_resize.compat.gcs import Gcs
from ray_pg_resize.protos import records_pb2, service_pb2


class Session:
    def __init__(self, worker_id: str | None = None, first_sequence: int = 0) -> None:
        """A process that takes over another's id must number its reports after that one's."""
        self._first_sequence = first_sequence
        self.process = records_pb2.Process(
            worker_id=worker_id or process.worker_id(),
            node_id=ray.get_runtime_context().get_node_id(),
            protocol=protocol.PROTOCOL,
        )
        # The broker acts for every job, and not for the one that happened to start it.
        self.client = Client("" if worker_id else process.job_id())
        #: By id, until each is removed.
        self.groups: dict[str, CachedGroup] = {}
        self.subscription = Subscription(self.client, self.process.worker_id, self.groups)
        self.readiness = Readiness(self.client, self.process.worker_id)
        self.infeasible = InfeasibleWarnings(self.client, self.groups, self.autoscaler)
        #: Each is called, from any thread, when a bundle of any group has lost its carrier.
        self.on_carrier_lost: list[Callable[[], None]] = []
        #: Each is called once when Ray shuts down in this process, while calls still work.
        self.before_closing: list[Callable[[], None]] = []
        #: Each is then called once, the last first.
        self.closers: list[Callable[[], None]] = [self.subscription.stop, self.infeasible.stop]
        self._labels: dict[str, dict[str, str]] = {}
        self._lock, self._closing = threading.Lock(), threading.Lock()

    @functools.cached_property
    def gcs(self) -> Gcs:
        gcs = Gcs()
        self.closers.append(gcs.close)
        return gcs

    def autoscaler(self) -> Autoscaler:
        connection = self.client.connection
        if connection is not None and connection.endpoint.autoscaler_only_watches:
            return Autoscaler(0, [], [])
        return Autoscaler.read(self.gcs)

    @functools.cached_property
    def broker(self) -> BrokerLink:
        link = BrokerLink(self.client)
        self.closers.append(link.close)
        return link

    def labels_of(self, node_id: str) -> dict[str, str]:
        if node_id not in self._labels:
            self._labels = {node["NodeID"]: node["Labels"] for node in ray.nodes()}
        return self._labels.setdefault(node_id, {})

    @contextlib.contextmanager
    def while_open(self) -> Iterator[bool]:
        """For a thread that nobody joins: if this gives True, Ray stays up until the block ends."""
        with self._closing:
            yield not self.client.closed

    def close(self) -> None:
        for errand in self.before_closing:
            errand()
        with self._closing:
            self.client.close()
        for closer in self.closers[::-1]:
            closer()
        tasks.stop_waiting()

    def group(self, group_id: str) -> CachedGroup:
        """It is kept up to date from the first use on. To submit to it, ``join`` it."""
        group = self.groups.get(group_id)
        if group is None:
            request = service_pb2.GetGroupRequest(group_id=group_id)
            group = self.admit(self.client.call(request).update)
        return group

    def admit(self, update: records_pb2.Update, *, joined: bool = False) -> CachedGroup:
        with self._lock:
            group = self.groups.get(update.group.id) or CachedGroup(
                update,
                self.client,
                self.process,
                self._on_update,
                self.subscription.report_soon,
                self._first_sequence,
            )
            if joined:
                group.joined, group.joins = True, 1
            if not group.view.removed:
                self.groups[group.id] = group
                group.report_soon()
                self.subscription.start()
        group.apply(update)
        return group

    def _on_update(self, group: CachedGroup, lost: list[int]) -> None:
        for callback in self.on_carrier_lost if lost else ():
            callback()
        if group.view.removed:
            self.groups.pop(group.id, None)

    def call(self, request: Any, patience_s: float | None = None) -> Any:
        """Calls the service about a group, and keeps this process's copy, if any, up to date."""
        return (self.groups.get(request.group_id) or self.client).call(request, patience_s)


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


def begin(session: Session) -> None:
    """In place of the one that the first use would make."""
    global _session
    _session = session


def _close() -> None:
    global _session
    with _lock:
        session = _session
    if session is not None:
        session.close()
    _session = None


process.before_disconnect(_close)
