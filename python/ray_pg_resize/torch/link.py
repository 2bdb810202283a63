"""Passes messages between a worker's function and the driver's calls to its actor."""

from __future__ import annotations

import queue
import threading

from ray_pg_resize.torch.messages import Copy, Halt, Order, Report

_REPORT_EVERY_S = 1.0


class Link:
    def __init__(self) -> None:
        #: How many steps the worker's state has had. None until it has the run's.
        self.step: int | None = None
        self.orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
        self._stopped_epoch = self._aborted_epoch = 0
        self._news = threading.Condition()
        self._halt: Halt | None = None
        self._copy: Copy | None = None

    def halt(self, halt: Halt) -> Order:
        with self._news:
            self._halt = halt
            self._news.notify()
        return self.orders.get()

    def keep(self, copy: Copy) -> None:
        """It takes the place of one that the driver has been too slow to fetch."""
        with self._news:
            self._copy = copy
            self._news.notify()

    def report(self) -> Report:
        with self._news:
            self._news.wait_for(lambda: self._halt or self._copy, _REPORT_EVERY_S)
            report = Report(self.step, self._halt, self._copy)
            self._halt = self._copy = None
            return report

    def interrupt(self, epoch: int, abort: bool) -> None:
        """Calls may overtake each other, and the order to join."""
        with self._news:
            self._stopped_epoch = max(self._stopped_epoch, epoch)
            self._aborted_epoch = max(self._aborted_epoch, epoch if abort else 0)

    def should_stop(self, epoch: int) -> bool:
        return self._stopped_epoch >= epoch

    def should_abort(self, epoch: int) -> bool:
        return self._aborted_epoch >= epoch
