"""Values that only the process which unpickles them builds, so the sender imports nothing."""

import pkgutil
from typing import Any


class _Named:
    """Unpickles as the function of that name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *args: Any) -> Any:
        return pkgutil.resolve_name(self._name)(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)


class _Call:
    def __init__(self, name: str, *args: Any) -> None:
        self._call = _Named(name), args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def activating(value: Any) -> Any:
    """Unpickles as ``value``, and activates the package in that process."""
    return _Call("ray_pg_resize.activation:arrive", value)


def inheriting(value: Any) -> Any:
    """The same, for work in a carrier whose id does not say which bundle has it."""
    return _Call("ray_pg_resize.submission.context:distrust_ids", activating(value))


def in_a_job(value: Any, limit: dict[str, float]) -> Any:
    """Unpickles as ``value``, in a worker whose own work then counts against its job's settings."""
    return _Call("ray_pg_resize.activation:arrive_in_a_job", value, limit)


def entering(members: Any) -> Any:
    """Unpickles as None, in an actor that then knows itself to be in that snapshot."""
    return _Call("ray_pg_resize.submission.members:enter_as_actor", members)


def group_handle(group_id: str) -> Any:
    """Unpickles as the group's ``ResizablePlacementGroup``."""
    return _Call("ray_pg_resize.group:ResizablePlacementGroup.from_hex", group_id)
