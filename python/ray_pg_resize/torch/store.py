"""The store in which ranks find each other. It is reached by Ray's calls, and so needs Ray's token.

Rank 0's actor keeps a list of all changes. Each rank applies them in order to a store of its own.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from ray.exceptions import RayError

from ray_pg_resize.torch.messages import Join

_LOOK_EVERY_S = 0.05
_LONGEST_POLL_S = 1.0
#: The rank and its own serial, a method of a store, and its arguments.
Change = tuple[tuple[int, int], str, tuple[Any, ...]]


class Changes:
    """Those of the latest epoch. It lives on the actor's event loop."""

    def __init__(self) -> None:
        self._epoch, self._grown = 0, asyncio.Event()
        self._changes: dict[tuple[int, int], Change] = {}

    async def sync(self, epoch: int, change: Change | None, seen: int, wait: bool) -> list[Change]:
        """Adds the change, once however often it comes, and returns those after ``seen``."""
        if epoch > self._epoch:
            self._epoch, self._changes = epoch, {}
        if change is not None and epoch == self._epoch:
            self._changes[change[0]] = change
            self._grown.set()
            self._grown = asyncio.Event()
        if wait and len(self._changes) <= seen:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._grown.wait(), _LONGEST_POLL_S)
        if epoch != self._epoch:
            raise RuntimeError("The workers have changed.")
        return list(itertools.islice(self._changes.values(), seen, None))


class RayStore(dist.Store):
    def __init__(self, join: Join, should_abort: Callable[[], bool]) -> None:
        super().__init__()
        self._join, self._should_abort = join, should_abort
        self._own, self._seen = dist.HashStore(), 0
        self._serials = itertools.count()
        self._lock = threading.Lock()  # NCCL's monitor has a thread of its own.
        self.timeout_s = join.connect_s

    def _sync(self, change: Change | None = None, *, wait: bool = False) -> Any:
        """Returns what the change does."""
        deadline, result = time.monotonic() + self.timeout_s, None
        with self._lock:
            method = self._join.store.sync_store.options(
                enable_task_events=False, max_task_retries=-1
            )
            call = method.remote(self._join.epoch, change, self._seen, wait)
            for key, name, arguments in self._await(call.future(), deadline):
                returned = getattr(self._own, name)(*arguments)
                result = returned if change and key == change[0] else result
                self._seen += 1
        return result

    def _await(
        self, call: concurrent.futures.Future[list[Change]], deadline: float
    ) -> list[Change]:
        """Not with ``ray.get``, which would warn that it blocks this async actor."""
        while not self._should_abort() and time.monotonic() < deadline:
            try:
                return list(call.result(_LOOK_EVERY_S))
            except concurrent.futures.TimeoutError:
                continue
            except RayError as error:
                raise dist.DistStoreError(f"Rank 0 cannot be reached: {error}") from None
        raise dist.DistStoreError("Another worker did not connect.")

    def _change(self, name: str, *arguments: Any) -> Any:
        return self._sync(((self._join.rank, next(self._serials)), name, arguments))

    def set(self, key: str, value: Any) -> None:
        self._change("set", key, value)

    def add(self, key: str, value: int) -> Any:
        return self._change("add", key, value)

    def compare_set(self, key: str, expected_value: Any, desired_value: Any) -> Any:
        return self._change("compare_set", key, expected_value, desired_value)

    def delete_key(self, key: str) -> Any:
        return self._change("delete_key", key)

    def check(self, keys: list[str]) -> bool:
        self._sync()
        return self._own.check(keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        deadline = time.monotonic() + (timeout.total_seconds() if timeout else self.timeout_s)
        while not self._own.check(keys):
            if time.monotonic() > deadline:
                raise dist.DistStoreError("Another worker did not connect.")
            self._sync(wait=True)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._own.get(key)

    def clone(self) -> RayStore:
        return self
