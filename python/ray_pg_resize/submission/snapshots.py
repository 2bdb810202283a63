"""Takes a call's arguments as they are now, for a submission that comes later."""

from __future__ import annotations

import pickle
from typing import Any

import ray

from ray_pg_resize.compat import values
from ray_pg_resize.compat.late_refs import behind

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_NO_KEYWORDS: dict[str, Any] = {}


def _restore(data: bytes, *buffers: Any) -> Any:
    return pickle.loads(data, buffers=buffers)


class _Snapshot:
    """Unpickles as the value."""

    __slots__ = ("_buffers", "_data", "_inside")

    def __init__(self, data: bytes, buffers: list[Any], inside: set[Any]) -> None:
        self._data, self._buffers, self._inside = data, tuple(buffers), tuple(inside)

    def __reduce__(self) -> tuple[Any, ...]:
        values.declare_inside(self._inside)
        return _restore, (self._data, *self._buffers)


def _take(value: Any, what: str) -> Any:
    kind = type(value)
    if value is None or kind in (int, float, bool) or isinstance(value, ray.ObjectRef):
        return value
    if kind in (str, bytes):
        return value if len(value) < values.MOST_INLINE_BYTES else ray.put(value)
    try:
        data, buffers, inside = values.pickled(value)
    except TypeError as error:
        raise TypeError(
            f"Could not serialize the argument {value!r} for {what}: {error}"
        ) from error
    if len(data) + sum(each.raw().nbytes for each in buffers) < values.MOST_INLINE_BYTES:
        return _Snapshot(data, [bytes(each.raw()) for each in buffers], inside)
    return ray.put(_Snapshot(data, buffers, inside))


def take(args: Any, kwargs: Any, what: str) -> Arguments:
    taken = {name: _take(each, what) for name, each in kwargs.items()} if kwargs else _NO_KEYWORDS
    return tuple([_take(each, what) for each in args or ()]), taken


def refs_in(args: Any, kwargs: Any) -> list[Any]:
    """The arguments that Ray waits for."""
    given = *(args or ()), *(kwargs or _NO_KEYWORDS).values()
    return [each for each in given if isinstance(each, ray.ObjectRef)]


def to_submit(arguments: Arguments) -> tuple[list[Any], dict[str, Any]]:
    """With each large result's own ref, so that Ray fetches it before the task takes a worker."""
    args, kwargs = arguments
    return list(map(behind, args)), {name: behind(each) for name, each in kwargs.items()}
