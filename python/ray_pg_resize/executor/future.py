from __future__ import annotations

import concurrent.futures
import threading
import time
from typing import Any, TypeVar

import ray
from ray.exceptions import GetTimeoutError, RayError

T = TypeVar("T")


class TaskFuture(concurrent.futures.Future[T]):
    """A future whose value stays in Ray's object store until ``result()`` asks for it."""

    def __init__(self) -> None:
        super().__init__()
        self._ref: Any = None
        self._fetched: tuple[Any, BaseException | None] | None = None
        self._beginning = threading.Lock()
        self._begun: bool | None = None

    def begin(self) -> bool:
        """False if it was cancelled, of which this tells those who wait for it."""
        with self._beginning:
            if self._begun is None:
                self._begun = self.set_running_or_notify_cancel()
            return self._begun

    def finish(self, ref: Any, error: BaseException | None) -> None:
        if not self.begin() or self.done():
            return
        self._ref = ref
        if error is None:
            self.set_result(ref)
        else:
            self.set_exception(error)

    def object_ref(self, timeout: float | None = None) -> Any:
        """Waits for the task, and returns its ObjectRef without fetching the value.

        There is none sooner, because a task that is resubmitted gets a new one. A task that
        failed has one too. For a task that never ran, this raises what ``result()`` does.
        """
        error = super().exception(timeout)
        if self._ref is None and error is not None:
            raise error
        return self._ref

    def _fetch(self, timeout: float | None) -> tuple[Any, BaseException | None]:
        start = time.monotonic()
        if (error := super().exception(timeout)) is not None:
            return None, error
        if self._fetched is None:
            # Even with no time left, a value that is at hand is returned.
            left = None if timeout is None else max(start + timeout - time.monotonic(), 0.1)
            try:
                self._fetched = ray.get(self._ref, timeout=left), None
            except GetTimeoutError:
                raise concurrent.futures.TimeoutError from None
            except RayError as lost:
                self._fetched = None, lost
        return self._fetched

    def result(self, timeout: float | None = None) -> T:
        value: T
        value, error = self._fetch(timeout)
        if error is not None:
            raise error
        return value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        # It fetches too, because asyncio trusts that result() will not raise if this gives None.
        return self._fetch(timeout)[1]
