"""The actor that runs users' function in one bundle."""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any

from ray_pg_resize.torch import peers
from ray_pg_resize.torch.link import Link
from ray_pg_resize.torch.loop import Leaving, Run
from ray_pg_resize.torch.messages import GRACE_S, Left, Order, Report, Returned, Settings
from ray_pg_resize.torch.state import to_bytes


class Trainer:
    """It is async, so that it answers while the function runs in a thread."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._link = settings, Link()
        self._threads = concurrent.futures.ThreadPoolExecutor()
        self._outcome: concurrent.futures.Future[Returned | Left] | None = None

    async def train(self, function: Callable[[Run], Any]) -> Returned | Left:
        self._outcome = self._outcome or self._threads.submit(self._train, function)
        return await asyncio.wrap_future(self._outcome)

    def _train(self, function: Callable[[Run], Any]) -> Returned | Left:
        run = Run(self._link, self._settings)
        try:
            result = function(run)
        except Leaving as leaving:
            return Left(str(leaving))
        except (SystemExit, StopIteration) as error:  # Neither can pass through an event loop.
            raise RuntimeError(f"The function raised {error!r}.") from error
        threading.Timer(GRACE_S, peers.leave).start()  # Others may not have left the loop.
        counts = self._link.step is None or run.rank == 0
        return Returned(to_bytes(result) if counts else None, self._link.step)

    async def report(self, heard: int) -> Report:
        return await asyncio.wrap_future(self._threads.submit(self._link.report, heard))

    async def obey(self, order: Order, serial: int) -> None:
        self._link.obey(order, serial)

    async def interrupt(self, epoch: int, abort: bool) -> None:
        self._link.interrupt(epoch, abort)

    async def on_drain(self, deadline: float) -> None:
        """The driver sees the drain too, and kills the actor once it can do without it. But it
        never hears of one that came and went while it was busy."""
        if self._outcome is not None:
            await asyncio.Event().wait()
