"""Runs the core: gives it inputs and the time, and carries out its effects in order."""

from __future__ import annotations

import asyncio
import itertools
import random
import time
from collections.abc import Callable, Coroutine
from typing import Any, cast

from google.protobuf.message import Message

from ray_pg_resize._core import Core
from ray_pg_resize.compat.async_gcs import AsyncGcs
from ray_pg_resize.protos import core_pb2, records_pb2
from ray_pg_resize.service.journal import Journal
from ray_pg_resize.service.ray_effects import RayEffect, RayEffects


class Host:
    """``on_fatal`` is called when this service must not go on. It is not expected to return."""

    def __init__(
        self, gcs: AsyncGcs, journal: Journal, on_fatal: Callable[[BaseException], None]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._journal = journal
        self._ray = RayEffects(gcs, self._hear)
        self._on_fatal = on_fatal
        self._core = Core(0)
        # The wall clock, but one that never jumps.
        self._clock_offset_s = time.time() - time.monotonic()
        self._calls = itertools.count(1)
        self._replies: dict[int, asyncio.Future[core_pb2.Reply]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_ms = 0
        # Entries that wait for their turn, and the effects held back by the latest entry.
        self._unstored: list[records_pb2.Entry] = []
        self._held: list[Message] | None = None
        self.on_publish: Callable[[core_pb2.Publish], None] = lambda news: None
        self.on_process_died: Callable[[str], None] = lambda worker_id: None
        self.on_decision: Callable[[records_pb2.Decision], None] = lambda decision: None

    def _now_ms(self) -> int:
        return int((time.monotonic() + self._clock_offset_s) * 1000)

    async def start(self) -> None:
        def load(entries: list[records_pb2.Entry]) -> str:
            self._core = Core(random.SystemRandom().getrandbits(64))
            return self._core.load(self._now_ms(), entries)

        await self._journal.take_over(load)
        self.spawn(self._ray.follow_deaths())
        self.tell(core_pb2.Tick())

    @property
    def had_predecessor(self) -> bool:
        return len(self._journal.seals) > 1

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_fatal(error)

    async def request(self, body: Message, job_id: str = "") -> core_pb2.Reply:
        """The core's Reply, once everything that it rests on is stored."""
        call = next(self._calls)
        reply: asyncio.Future[core_pb2.Reply] = self._loop.create_future()
        self._replies[call] = reply
        try:
            self._step(self._core.request, call, body, job_id)
            return await reply
        finally:
            if self._replies.pop(call, None) is not None:
                self.tell(core_pb2.Abandon(call=call, group_id=getattr(body, "group_id", "")))

    def tell(self, news: Message) -> None:
        self._step(self._core.tell, news)

    def _hear(self, news: Message) -> None:
        self.tell(news)
        if isinstance(news, core_pb2.ProcessDied):
            self.on_process_died(news.worker_id)

    def _step(self, step: Callable[..., list[Message]], *given: Any) -> None:
        try:
            self._take(step(self._now_ms(), *given))
        except Exception as error:
            # The step may be half done, and only the store is still sure to be whole.
            self._on_fatal(error)

    def _take(self, effects: list[Message]) -> None:
        for effect in effects:
            if isinstance(effect, core_pb2.Store):
                if self._held is None:
                    self.spawn(self._store())
                if not self._unstored:
                    self._held = []
                self._unstored.append(effect.entry)
            elif self._held is not None:
                self._held.append(effect)
            else:
                self._carry_out(effect)
        wake_ms = self._core.next_wake_ms()
        if self._timer is None or wake_ms < self._timer_ms:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_ms = wake_ms
            self._timer = self._loop.call_later((wake_ms + 1 - self._now_ms()) / 1000, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self.tell(core_pb2.Tick())

    async def _store(self) -> None:
        """Entries that arrive during one write share the next."""
        while self._unstored:
            entries, self._unstored = self._unstored, []
            held = self._held or []
            self._held = held
            await self._journal.append(entries)
            for effect in held:
                self._carry_out(effect)
            for decision in (each for entry in entries for each in entry.decisions):
                self.on_decision(decision)
        self._held = None

    def _carry_out(self, effect: Message) -> None:
        match effect:
            case core_pb2.Reply():
                reply = self._replies.pop(effect.call, None)
                if reply is not None and not reply.done():
                    reply.set_result(effect)
            case core_pb2.Publish():
                self.on_publish(effect)
            case _:
                self.spawn(self._ray.carry_out(cast(RayEffect, effect)))
