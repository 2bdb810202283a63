"""One stream to the service: events come down it into the views, and reports go up."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import grpc

from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.client.connection import Client
from ray_pg_resize.errors import ServiceUnavailableError
from ray_pg_resize.protos import service_pb2

# However many tasks start and end, a process reports no more often than this.
_REPORT_EVERY_S = 0.05
_RECONNECT_AFTER_S = 0.2


class Subscription:
    """It follows whichever groups are in ``groups``, from the first ``report_soon`` of each."""

    def __init__(self, client: Client, worker_id: str, groups: Mapping[str, CachedGroup]) -> None:
        self._client, self._worker_id, self._groups = client, worker_id, groups
        self._news: set[CachedGroup] = set()
        self._woken = threading.Event()
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="rpg-subscription", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        """The client must be closed first, which ends the stream."""
        self._stopped.set()
        if self._thread is not None:
            self._thread.join()

    def report_soon(self, group: CachedGroup) -> None:
        if group not in self._news:
            self._news.add(group)
            self._woken.set()

    def _run(self) -> None:
        client, resumed = self._client, False
        connection = client.connection
        while True:
            if connection is not None:
                self._follow(connection, resumed)
                resumed = True
            if self._stopped.wait(_RECONNECT_AFTER_S):
                return
            with contextlib.suppress(ServiceUnavailableError):
                connection = client.locate(1, start=False)

    def _follow(self, connection: Any, resumed: bool) -> None:
        ended = threading.Event()
        # A new event, so that the last stream's sender cannot take this one's wake-ups.
        woken = self._woken = threading.Event()
        try:
            for update in connection.subscribe(self._requests(resumed, woken, ended)):
                if group := self._groups.get(update.group.id):
                    group.apply(update, streamed=True)
        except (grpc.RpcError, ValueError):
            pass  # The service is restarting, or the channel was closed.
        finally:
            ended.set()
            woken.set()

    def _requests(
        self, resumed: bool, woken: threading.Event, ended: threading.Event
    ) -> Iterator[service_pb2.SubscribeRequest]:
        request = service_pb2.SubscribeRequest(worker_id=self._worker_id, resumed=resumed)
        self._news.update(list(self._groups.values()))
        followed: weakref.WeakSet[CachedGroup] = weakref.WeakSet()
        while not ended.is_set():
            woken.clear()
            for group in list(self._news):
                self._news.discard(group)
                new = group not in followed
                if new:
                    followed.add(group)
                    request.groups[group.id] = group.view.version
                if report := group.stream_report(always=new):
                    request.reports.append(report)
            if request.ByteSize():
                yield request
                request = service_pb2.SubscribeRequest()
            # Also after a round with nothing to say, or every task would wake this thread.
            if not ended.wait(_REPORT_EVERY_S):
                woken.wait()
