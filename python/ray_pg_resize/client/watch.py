"""A group's events, for ``for`` and ``async for``.

A watcher holds only a version, and asks the service for what came after it. So it needs no
thread or buffer, and may be read as slowly as its user likes.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import time
from collections import deque

import grpc

from ray_pg_resize.bundle import BundleEvent, BundleState, fields_of
from ray_pg_resize.client.connection import Client
from ray_pg_resize.protos import records_pb2, service_pb2

_LONGEST_POLL_S = 10.0


class Watch:
    """It starts from the moment that it is created, not from its first read."""

    def __init__(self, client: Client, group_id: str, since: int, timeout_s: float) -> None:
        self._client = client
        self._group_id = group_id
        self._version = since
        self._deadline = time.monotonic() + timeout_s
        self._events: deque[BundleEvent] = deque()
        self._live: dict[int, BundleEvent] = {}
        self._ended = False
        self._take(client.call(self._request(wait=False)).update)

    def _request(self, *, wait: bool) -> service_pb2.GetGroupRequest:
        return service_pb2.GetGroupRequest(
            group_id=self._group_id,
            since=self._version,
            with_removed=self._version > 0,
            wait_for_change=wait,
        )

    def _take(self, update: records_pb2.Update) -> None:
        since = self._version if self._version <= update.group.version else 0
        records = list(update.bundles)
        if update.snapshot:
            # Oldest first, so that resuming from any of these events leaves out none of the rest.
            records.sort(key=lambda record: record.version)
            records = [r for r in records if r.state != r.REMOVED or r.version > since]
            for index in sorted(self._live.keys() - {record.index for record in records}):
                gone = {"state": BundleState.REMOVED, "version": since, "snapshot": True}
                self._events.append(dataclasses.replace(self._live.pop(index), **gone))  # type: ignore[arg-type]
        for record in records:
            version = max(record.version, since)
            event = BundleEvent(
                **fields_of(record), idle=False, version=version, snapshot=update.snapshot
            )
            self._events.append(event)
            self._live[event.index] = event
            if event.state == BundleState.REMOVED:
                del self._live[event.index]
        self._version = update.group.version
        self._ended = update.group.state == update.group.REMOVED

    def _poll_s(self) -> float:
        return min(self._deadline - time.monotonic(), _LONGEST_POLL_S)

    def _catch_up(self) -> None:
        """After a quiet poll. This is what notices a service that has stopped answering."""
        if self._poll_s() > 0:
            self._take(self._client.call(self._request(wait=False)).update)

    def __iter__(self) -> Watch:
        return self

    def __next__(self) -> BundleEvent:
        while not self._events:
            if self._ended or (poll_s := self._poll_s()) <= 0:
                raise StopIteration
            answer = self._client.poll(self._request(wait=True), poll_s)
            if answer is None:
                self._catch_up()
            else:
                self._take(answer.update)
        return self._events.popleft()

    def __aiter__(self) -> Watch:
        return self

    async def __anext__(self) -> BundleEvent:
        while not self._events:
            if self._ended or (poll_s := self._poll_s()) <= 0:
                raise StopAsyncIteration
            answer = await self._poll_without_blocking(poll_s)
            if answer is None and self._poll_s() > 0:
                answer = await asyncio.to_thread(self._client.call, self._request(wait=False))
            if answer is not None:
                self._take(answer.update)
        return self._events.popleft()

    async def _poll_without_blocking(self, poll_s: float) -> service_pb2.Answer | None:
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
                answer: service_pb2.Answer = call.result()
                return answer
            finally:
                call.cancel()
        except (grpc.RpcError, ValueError):
            return None
