"""A group's events, for ``for`` and ``async for``.

A watcher holds only a version, and asks the service for what came after it. So it needs no
thread or buffer, and may be read as slowly as its user likes.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import time
from collections import deque
from typing import Any

import grpc

from ray_pg_resize.bundle import BundleEvent, BundleState, fields_of, is_handed_back
from ray_pg_resize.client import remote, session
from ray_pg_resize.client.connection import LONGEST_POLL_S, Client, NoAnswerError
from ray_pg_resize.errors import ServiceUnavailableError
from ray_pg_resize.protos import service_pb2

logger = logging.getLogger("ray_pg_resize")

# How long creating a watch may hold up an event loop.
_QUICK_S = 0.5
# Between attempts to start a service that cannot start.
_REST_S = 5.0


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@remote.on_cluster
def _call_service(method: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(session.current().client, method)(*args, **kwargs)


class OverRayClient:
    """What a watch needs of a Client."""

    closed, connection = False, None
    call = staticmethod(functools.partial(_call_service, "call"))
    poll = staticmethod(functools.partial(_call_service, "poll"))


class Watch:
    """It starts from the moment that it is created, not from its first read, unless the service is
    away just then. With no time-out it outlasts any absence of the service."""

    def __init__(
        self, client: Client | OverRayClient, group_id: str, since: int, timeout_s: float
    ) -> None:
        self._client = client
        self._group_id = group_id
        self._version = since
        self._deadline = time.monotonic() + timeout_s
        self._events: deque[BundleEvent] = deque()
        self._live: dict[int, BundleEvent] = {}
        self._started = self._ended = False
        self._waiting = False
        self._caught_up = False
        if not _in_event_loop():
            self._take(self._ask(wait=False))
        else:
            with contextlib.suppress(NoAnswerError):
                self._take(client.call(self._request(wait=False), _QUICK_S, start=False))

    def _request(self, *, wait: bool) -> service_pb2.GetGroupRequest:
        return service_pb2.GetGroupRequest(
            group_id=self._group_id,
            since=self._version,
            with_removed=self._version > 0,
            wait_for_change=wait,
        )

    def _take(self, answer: service_pb2.TableReply | None) -> None:
        self._caught_up = answer is not None
        if answer is None:
            return
        if self._waiting:
            self._waiting = False
            logger.warning("The watch of placement group %s goes on.", self._group_id)
        self._started, update = True, answer.update
        since = self._version if self._version <= update.group.version else 0
        records = list(update.bundles)
        if update.whole:
            # Oldest first, so that resuming from any of these events leaves out none of the rest.
            records.sort(key=lambda record: record.version)
            records = [r for r in records if r.state != r.REMOVED or r.version > since]
            for index in sorted(self._live.keys() - {record.index for record in records}):
                gone = {"state": BundleState.REMOVED, "version": since, "snapshot": True}
                self._events.append(dataclasses.replace(self._live.pop(index), **gone))  # type: ignore[arg-type]
        for record in itertools.filterfalse(is_handed_back, records):
            version = max(record.version, since)
            event = BundleEvent(
                **fields_of(record), idle=False, version=version, snapshot=update.whole
            )
            self._events.append(event)
            self._live[event.index] = event
            if event.state == BundleState.REMOVED:
                del self._live[event.index]
        self._version = update.group.version
        self._ended = update.group.state == update.group.REMOVED

    def _poll_s(self) -> float:
        return min(self._deadline - time.monotonic(), LONGEST_POLL_S)

    def _is_over(self) -> bool:
        return self._ended or (self._started and self._poll_s() <= 0)

    def _ask(self, *, wait: bool) -> service_pb2.TableReply | None:
        """Not waiting is for the start and after a quiet poll, and notices a silent service."""
        request = self._request(wait=wait)
        try:
            answer: service_pb2.TableReply | None = (
                self._client.poll(request, self._poll_s()) if wait else self._client.call(request)
            )
            return answer
        except ServiceUnavailableError as error:
            if self._deadline != math.inf or self._client.closed:
                raise
            if not self._waiting:
                self._waiting = True
                why = error.why if isinstance(error, NoAnswerError) else error
                logger.warning("The watch of placement group %s waits. %s", self._group_id, why)
            time.sleep(0 if isinstance(error, NoAnswerError) else _REST_S)
            return None

    def __iter__(self) -> Watch:
        return self

    def __next__(self) -> BundleEvent:
        while not self._events:
            if self._is_over():
                raise StopIteration
            self._take(self._ask(wait=self._caught_up))
        return self._events.popleft()

    def __aiter__(self) -> Watch:
        return self

    async def __anext__(self) -> BundleEvent:
        while not self._events:
            if self._is_over():
                raise StopAsyncIteration
            if self._caught_up and self._client.connection is not None:
                self._take(await self._poll_without_blocking(self._poll_s()))
            else:
                self._take(await asyncio.to_thread(self._ask, wait=self._caught_up))
        return self._events.popleft()

    async def _poll_without_blocking(self, poll_s: float) -> service_pb2.TableReply | None:
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(done.set)

        request, connection = self._request(wait=True), self._client.connection
        assert connection is not None
        try:
            call = connection.start_call(request, poll_s)
            try:
                call.add_done_callback(wake)
                await done.wait()
                answer: service_pb2.TableReply = call.result()
                return answer
            finally:
                call.cancel()
        except (grpc.RpcError, ValueError):
            return None
