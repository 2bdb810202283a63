"""Passes messages between a worker's function and the driver's calls to its actor.

A call is repeated if its connection breaks, so each has the same effect however often it comes.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable

from ray_pg_resize.torch.messages import GRACE_S, Copy, Halt, Order, Report

_REPORT_EVERY_S = 1.0


class Link:
    def __init__(self) -> None:
        #: How many steps the worker's state has had. None until it has the run's.
        self.step: int | None = None
        self._orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
        self._stopped_epoch = self._aborted_epoch = 0
        self._news = threading.Condition()
        self._halt: Halt | None = None
        self._copy: Copy | None = None
        self._reported, self._obeyed = Report(0, None, None, None), 0

    def halt(self, halt: Halt, if_slow: Callable[[], None]) -> Order:
        with self._news:
            self._halt = halt
            self._news.notify_all()
        with contextlib.suppress(queue.Empty):
            return self._orders.get(timeout=GRACE_S)
        if_slow()
        return self._orders.get()

    def obey(self, order: Order, serial: int) -> None:
        with self._news:
            if serial > self._obeyed:
                self._obeyed = serial
                self._orders.put(order)

    def keep(self, copy: Copy) -> None:
        """It takes the place of one that the driver has been too slow to fetch."""
        with self._news:
            self._copy = copy
            self._news.notify_all()

    def report(self, heard: int) -> Report:
        """The one after that serial."""

        def is_made() -> bool:
            return self._reported.serial > heard

        with self._news:
            self._news.wait_for(lambda: is_made() or self._halt or self._copy, _REPORT_EVERY_S)
            if not is_made():
                self._reported = Report(heard + 1, self.step, self._halt, self._copy)
                self._halt = self._copy = None
                self._news.notify_all()
            return self._reported

    def interrupt(self, epoch: int, abort: bool) -> None:
        """Calls may overtake each other, and the order to join."""
        with self._news:
            self._stopped_epoch = max(self._stopped_epoch, epoch)
            self._aborted_epoch = max(self._aborted_epoch, epoch if abort else 0)

    def should_stop(self, epoch: int) -> bool:
        return self._stopped_epoch >= epoch

    def should_abort(self, epoch: int) -> bool:
        return self._aborted_epoch >= epoch
