"""Tells when this process waits in one of the calls for which Ray lends a task's CPUs."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import ray

from ray_pg_resize.compat import require
from ray_pg_resize.compat.process import worker
from ray_pg_resize.compat.redirect import Redirect

require(worker, "get_objects", "deserialize_objects")


def count_waits(add: Callable[[int], None]) -> None:
    """From now on, the sum of what ``add`` is given is the number of waits under way.

    As in Ray, only the main thread's count: a task may well compute while another thread waits.
    """

    def counting(function: Callable[..., Any], step: int) -> Callable[..., Any]:
        @functools.wraps(function)
        def counted(*args: Any, **kwargs: Any) -> Any:
            if threading.current_thread() is not threading.main_thread():
                return function(*args, **kwargs)
            add(step)
            try:
                return function(*args, **kwargs)
            finally:
                add(-step)

        return counted

    worker.get_objects = counting(worker.get_objects, 1)
    # The first calls it, and it computes.
    worker.deserialize_objects = counting(worker.deserialize_objects, -1)
    wait = Redirect(inspect.unwrap(ray.wait))
    wait.to(counting(wait.original, 1))
