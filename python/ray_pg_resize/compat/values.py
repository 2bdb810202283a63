"""How Ray pickles and fetches values, and where to step in."""

from __future__ import annotations

import functools
import inspect
import pickle
from collections.abc import Callable, Iterable
from typing import Any

import ray
from ray import cloudpickle

from ray_pg_resize.compat import ray_names, require
from ray_pg_resize.compat.process import worker, worker_module
from ray_pg_resize.compat.redirect import Redirect

with ray_names():
    from ray._private.serialization import SerializationContext

    _reducers: Any = cloudpickle.CloudPickler.dispatch

require(SerializationContext, "add_contained_object_ref", "get_and_clear_contained_object_refs")

#: Ray's default for the largest value that it sends with a task.
MOST_INLINE_BYTES = 100 * 1024

#: Ray's own. It takes the worker, the refs and a timeout, and returns the values and a breakpoint.
get_objects: Callable[..., Any] = worker_module.Worker.get_objects


def pickled(value: Any) -> tuple[bytes, list[pickle.PickleBuffer], set[Any]]:
    """As Ray would: the pickle, the buffers that it shares with the value, and the refs inside."""
    context, buffers = worker.get_serialization_context(), list[pickle.PickleBuffer]()
    context.set_in_band_serialization()
    try:
        data = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    finally:
        context.set_out_of_band_serialization()
        refs = context.get_and_clear_contained_object_refs()
    return data, buffers, refs


def declare_inside(refs: Iterable[Any]) -> None:
    """Tells Ray that the value which it is pickling has these refs inside."""
    for ref in refs:
        worker.get_serialization_context().add_contained_object_ref(
            ref, allow_out_of_band_serialization=True
        )


def pickle_like_a_ref(subclass: type, convert: Callable[[Any], Any]) -> None:
    """Ray knows refs by their exact type. ``convert`` gets the plain ref where it is unpickled."""

    def reduce(ref: Any) -> tuple[Any, ...]:
        return convert, (_AsPlainRef(ref),)

    _reducers[subclass] = reduce


class _AsPlainRef:
    def __init__(self, ref: Any) -> None:
        self._ref = ref

    def __reduce__(self) -> Any:
        return _reducers[ray.ObjectRef](self._ref)


def pickle_as_an_object(subclass: type) -> None:
    """For a subclass of ActorHandle, which Ray would send as an actor's id if it stood alone."""
    serialize = SerializationContext.serialize

    @functools.wraps(serialize)
    def serialize_boxed(self: Any, value: Any) -> Any:
        return serialize(self, _Boxed(value) if type(value) is subclass else value)

    SerializationContext.serialize = serialize_boxed  # type: ignore[method-assign]


class _Boxed:
    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> Any:
        return self._value.__reduce__()


def fetch(ref: Any) -> Any:
    """The value, or the error as a value."""
    return get_objects(worker, [ref], return_exceptions=True)[0][0]


def route_gets(get: Callable[..., Any]) -> None:
    worker_module.Worker.get_objects = get  # type: ignore[method-assign]


def redirect(function: Any) -> Redirect:
    """For ``ray.cancel`` and ``ray.kill``, inside their decorators."""
    return Redirect(inspect.unwrap(function))
