"""The refs of work that is bound late. It also runs in any process that is sent one.

A small result is copied into such a ref. A large one stays where it is, and the ref holds a
forward: a pickle that fetches it. Ray unpickles for ``await`` on the very thread that a fetch
needs, and ``ray.get`` gives unpickling no timeout, so both are taught to follow a forward later.
"""

from __future__ import annotations

import contextvars
import functools
import time
from collections.abc import Callable
from typing import Any

import ray

from ray_pg_resize.compat import signals, tasks, values
from ray_pg_resize.errands import Errands

_follows_later: contextvars.ContextVar[bool] = contextvars.ContextVar("follows", default=False)


class Forward:
    def __init__(self, real: Any) -> None:
        self.real = real

    def __reduce__(self) -> tuple[Any, ...]:
        return _follow, (self.real,)


def _follow(real: Any) -> Any:
    if _follows_later.get():
        return Forward(real)
    with signals.while_unpickling():
        return values.fetch(real)  # Ray raises an error that it finds in place of a value.


@functools.cache
def _callbacks() -> Errands:
    return Errands("rpg-callbacks")


class LateRef(ray.ObjectRef):  # type: ignore[type-arg]
    # Only the owner's first copy has these: what cancels its work, and a large result's own ref.
    __slots__ = ("cancel", "real")
    cancel: Callable[[bool, bool], None] | None
    real: Any

    __hash__ = ray.ObjectRef.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ray.ObjectRef) and self.binary() == other.binary()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return f"ObjectRef({self.hex()})"

    def _on_completed(self, py_callback: Callable[[Any], None]) -> None:
        tasks.on_ready(self, _callbacks().later(self._call_back, py_callback))

    def _call_back(self, callback: Callable[[Any], None]) -> None:
        _follows_later.set(True)
        found = values.fetch(self)
        if isinstance(found, Forward):
            found.real._on_completed(callback)
        else:
            callback(found)


def behind(argument: Any) -> Any:
    return getattr(argument, "real", argument) if type(argument) is LateRef else argument


def late_ref(object_id: bytes, owner: Any) -> LateRef:
    return LateRef(object_id, owner)


def _arrive(plain: Any) -> LateRef:
    return LateRef(plain.binary(), plain.owner_address(), plain.call_site())


def _get_objects(worker: Any, object_refs: Any, timeout: Any = None, *more: Any, **how: Any) -> Any:
    if LateRef not in map(type, object_refs):
        return values.get_objects(worker, object_refs, timeout, *more, **how)
    start, token = time.monotonic(), _follows_later.set(True)
    try:
        with signals.while_unpickling():
            found, stop_at = values.get_objects(worker, object_refs, timeout, *more, **how)
    finally:
        _follows_later.reset(token)
    if large := {i: each.real for i, each in enumerate(found or ()) if type(each) is Forward}:
        if timeout not in (None, -1):
            timeout = max(start + timeout - time.monotonic(), 0)
        fetched, _ = values.get_objects(worker, list(large.values()), timeout, *more, **how)
        for position, each in zip(large, fetched, strict=True):
            found[position] = each
    return found, stop_at


def _cancel(ray_waitable: Any, *, force: bool = False, recursive: bool = True) -> None:
    if type(ray_waitable) is not LateRef:
        _rays_cancel.original(ray_waitable, force=force, recursive=recursive)
    elif cancel := getattr(ray_waitable, "cancel", None):
        cancel(force, recursive)
    else:
        tasks.cancel(ray_waitable, force=force, recursive=recursive)


_rays_cancel = values.redirect(ray.cancel)
_rays_cancel.to(_cancel)
values.route_gets(_get_objects)
values.pickle_like_a_ref(LateRef, _arrive)
