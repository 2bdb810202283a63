"""Passes messages between a worker's function and the driver's calls to its actor.

A call is repeated if its connection breaks, so each has the same effect however often it comes.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any

from ray_pg_resize.torch.logs import Record
from ray_pg_resize.torch.messages import GRACE_S, Content, Halt, Order, Piece, Report, Written

_REPORT_EVERY_S = 1.0


class Link:
    def __init__(self) -> None:
        #: How many steps the worker's state has had. None until it has the run's.
        self.step: int | None = None
        #: Whether the driver expects the worker to get on.
        self.timed = False
        self._beats = 0
        self._orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
        self._stopped_epoch = self._aborted_epoch = 0
        self._changed = threading.Condition()
        # Fields of the next report. If there is any, that goes at once.
        self._news: dict[str, Any] = {}
        self._records: list[Record] = []
        self._reported, self._obeyed = Report(0), 0

    def _post(self, **news: Any) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not news.keys() & self._news.keys())
            self._news |= news
            self._changed.notify_all()

    def beat(self) -> None:
        self._beats += 1

    def log(self, record: Record) -> None:
        with self._changed:
            self._records.append(record)

    def begin_to_halt(self) -> None:
        self.beat()
        self._post(halting=True)

    def halt(self, halt: Halt) -> None:
        self._post(halt=halt)

    def send(self, piece: Piece) -> None:
        """It waits until the driver has fetched the one before."""
        self.beat()
        self._post(piece=piece)

    def has_written(self, written: Written) -> None:
        self._post(written=written)

    def fetch(self, offset: int, size: int) -> bytes:
        self.beat()
        self._post(wanted=(offset, size))
        answer = self._orders.get()
        assert isinstance(answer, Content)
        return answer.content

    def next_order(self, if_slow: Callable[[], None]) -> Order:
        with contextlib.suppress(queue.Empty):
            return self._orders.get(timeout=GRACE_S)
        if_slow()
        return self._orders.get()

    def obey(self, order: Order, serial: int) -> None:
        with self._changed:
            if serial > self._obeyed:
                self._obeyed = serial
                self._orders.put(order)

    def report(self, heard: int) -> Report:
        """The one after that serial."""

        def is_made() -> bool:
            return self._reported.serial > heard

        with self._changed:
            self._changed.wait_for(lambda: is_made() or self._news, _REPORT_EVERY_S)
            if not is_made():
                beats = self._beats if self.timed else None
                records, self._records = tuple(self._records), []
                self._reported = Report(heard + 1, self.step, beats, records, **self._news)
                self._news = {}
                self._changed.notify_all()
            return self._reported

    def interrupt(self, epoch: int, abort: bool) -> None:
        """Calls may overtake each other, and the order to join."""
        with self._changed:
            self._stopped_epoch = max(self._stopped_epoch, epoch)
            self._aborted_epoch = max(self._aborted_epoch, epoch if abort else 0)

    def should_stop(self, epoch: int) -> bool:
        return self._stopped_epoch >= epoch

    def should_abort(self, epoch: int) -> bool:
        return self.timed and self._aborted_epoch >= epoch
