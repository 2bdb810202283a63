"""A thread that does what it is handed, in order."""

from __future__ import annotations

import functools
import logging
import queue
import threading
from collections.abc import Callable
from typing import Any

logger = logging.getLogger("ray_pg_resize")


class Errands:
    """Unlike a ThreadPoolExecutor, it never holds up the interpreter's exit, and Ray's own thread
    and finalizers may hand it work."""

    def __init__(self, name: str) -> None:
        self._inbox: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._stopped = False
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)
        self.thread.start()

    def post(self, errand: Callable[..., object], *args: Any) -> None:
        self._inbox.put((errand, *args))

    def later(self, errand: Callable[..., object], *args: Any) -> Callable[[Any], None]:
        """A callback for Ray that posts the errand. It is cheap, as it runs no Python."""
        # ``put`` takes the callback's argument for its ``block``, which it ignores.
        return functools.partial(self._inbox.put, (errand, *args))

    def stop(self) -> None:
        """Once what was posted before is done."""
        self.post(setattr, self, "_stopped", True)
        if threading.current_thread() is not self.thread:
            self.thread.join()

    def between(self) -> float | None:
        """Runs after each few errands. Returns how soon it must run again even without any."""
        return None

    def _run(self) -> None:
        timeout_s = None
        while not self._stopped:
            try:
                self._do_some(timeout_s)
                timeout_s = None if self._stopped else self.between()
            except Exception:
                logger.exception("ray-pg-resize failed at a task of its own, and goes on.")
                timeout_s = 0.1

    def _next(self, timeout_s: float | None) -> tuple[Any, ...]:
        # Unless the queue was last found empty, CPython's timed get takes a turn that can use up a
        # short time-out, and then waits without one.
        try:
            return self._inbox.get_nowait()
        except queue.Empty:
            return self._inbox.get(timeout=timeout_s)

    def _do_some(self, timeout_s: float | None) -> None:
        try:
            errand, *args = self._next(timeout_s)
        except queue.Empty:
            return
        errand(*args)
        for _ in range(self._inbox.qsize()):
            errand, *args = self._inbox.get_nowait()
            errand(*args)
