"""The actor that runs users' function in one bundle."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray_pg_resize.torch.link import Link
from ray_pg_resize.torch.loop import Leaving, Run
from ray_pg_resize.torch.messages import Order, Report, Settings


@dataclass(frozen=True)
class Left:
    """In place of a result."""

    why: str


class Trainer:
    """It is async, so that it answers while the function runs in a thread."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._link = settings, Link()
        self._threads = concurrent.futures.ThreadPoolExecutor(2)

    async def train(self, function: Callable[[Run], Any]) -> Any:
        return await asyncio.wrap_future(self._threads.submit(self._train, function))

    def _train(self, function: Callable[[Run], Any]) -> Any:
        try:
            return function(Run(self._link, self._settings))
        except Leaving as leaving:
            return Left(str(leaving))
        except (SystemExit, StopIteration) as error:  # Neither can pass through an event loop.
            raise RuntimeError(f"The function raised {error!r}.") from error

    async def report(self) -> Report:
        return await asyncio.wrap_future(self._threads.submit(self._link.report))

    async def obey(self, order: Order) -> None:
        self._link.orders.put(order)

    async def interrupt(self, epoch: int, abort: bool) -> None:
        self._link.interrupt(epoch, abort)

    async def on_drain(self, deadline: float) -> None:
        """The driver sees the drain too, and kills the actor once it can do without it."""
        await asyncio.Event().wait()
