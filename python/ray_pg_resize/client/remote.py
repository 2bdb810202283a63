"""Over Ray Client, a call runs as a task on the cluster, as Ray's own placement-group calls do."""

from __future__ import annotations

import contextvars
import functools
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import ray
from ray.exceptions import RayTaskError

from ray_pg_resize.compat import process

P = ParamSpec("P")
T = TypeVar("T")

#: Set in such a task. The client's last call may have gone through another worker.
for_a_client = contextvars.ContextVar("for_a_client", default=False)


def _run(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    found: Any = pkgutil.resolve_name(name)
    token = for_a_client.set(True)
    try:
        return getattr(found, "fget", found)(*args, **kwargs)
    finally:
        for_a_client.reset(token)


@functools.cache
def _task() -> Any:
    # Each attempt would be a request of its own, so a retry could resize twice.
    return ray.remote(num_cpus=0, max_retries=0, max_calls=0)(_run)


def _picklable(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value


def _submit(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    name = f"{function.__module__}:{function.__qualname__}"
    given = {key: _picklable(value) for key, value in kwargs.items()}
    return _task().options(name=function.__name__).remote(name, list(map(_picklable, args)), given)


def on_cluster(function: Callable[P, T]) -> Callable[P, T]:
    """For a module's function, or a group's method or property."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not process.is_ray_client():
            return function(*args, **kwargs)
        try:
            result: T = ray.get(_submit(function, *args, **kwargs))
        except RayTaskError as error:
            raise error.cause from None
        return result

    return call
