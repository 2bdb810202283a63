"""A stand-in for the handle of an actor that does not exist yet."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple, Protocol

import ray
from ray.actor import ActorHandle

from ray_pg_resize.compat import ray_names, values

with ray_names():
    from ray._common.signature import flatten_args
    from ray.core.generated.gcs_pb2 import ActorTableData


class Method(NamedTuple):
    signature: list[inspect.Parameter]
    num_returns: Any

    def check_call(self, args: Any, kwargs: Any) -> None:
        flatten_args(self.signature, args, kwargs)


class Outline(NamedTuple):
    class_name: str
    methods: dict[str, Method]
    restarts: bool


def can_stand_in_for(cls: Any, options: dict[str, Any]) -> bool:
    """Not if the actor must be found, or live on, without this process's help."""
    meta = cls.__ray_metadata__
    return not (
        options.get("name") is not None
        or options.get("lifetime") == "detached"
        or meta.is_cross_language
        or meta.enable_tensor_transport
    )


def check_creation(cls: Any, args: Any, kwargs: Any) -> None:
    flatten_args(cls.__ray_metadata__.method_meta.signatures["__init__"], args or (), kwargs or {})


def _bare(parameter: inspect.Parameter) -> inspect.Parameter:
    """Without what might not pickle."""
    default = parameter.empty if parameter.default is parameter.empty else None
    return parameter.replace(default=default, annotation=parameter.empty)


def outline_of(cls: Any, options: dict[str, Any]) -> Outline:
    meta, methods = cls.__ray_metadata__.method_meta, {}
    for name, signature in meta.signatures.items():
        returns = meta.num_returns.get(name)
        if returns is None:
            returns = "streaming" if meta.method_is_generator.get(name) else 1
        methods[name] = Method(list(map(_bare, signature)), returns)
    return Outline(cls.__ray_metadata__.class_name, methods, bool(options.get("max_restarts")))


class Behind(Protocol):
    """What a stand-in passes its uses on to."""

    outline: Outline
    #: The same in every copy.
    birth: Any

    def outcome(self) -> Any:
        """The real handle, or the error that there is in its place, or else None."""

    def insist(self) -> Any:
        """Waits for the real handle."""

    def method(self, name: str) -> Any: ...
    def kill(self, no_restart: bool) -> None: ...


class StandIn(ActorHandle):  # type: ignore[type-arg]
    """It has one name of its own, because any other may be that of one of the actor's methods."""

    def __init__(self, behind: Behind) -> None:
        self._ray_pg_resize = behind

    def __del__(self) -> None:
        """Ray counts only the real handle."""

    def __reduce__(self) -> tuple[Any, ...]:
        return StandIn, (self._ray_pg_resize,)

    def __hash__(self) -> int:
        return hash(self._ray_pg_resize.birth)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, StandIn):
            return bool(self._ray_pg_resize.birth == other._ray_pg_resize.birth)
        return isinstance(other, ActorHandle) and bool(self._ray_pg_resize.outcome() == other)

    def __repr__(self) -> str:
        found = self._ray_pg_resize.outcome()
        if isinstance(found, ActorHandle):
            return repr(found)
        return f"Actor({self._ray_pg_resize.outline.class_name}, not created)"

    def __dir__(self) -> list[str]:
        return list(self._ray_pg_resize.outline.methods)

    def __getattr__(self, name: str) -> Any:
        if name in self._ray_pg_resize.outline.methods:
            return self._ray_pg_resize.method(name)
        if name.startswith("_ray_") or name == "_method_shells":
            return getattr(self._ray_pg_resize.insist(), name)
        raise AttributeError(f"'ActorHandle' object has no attribute {name!r}")

    def _get_local_state(self) -> Any:
        found = self._ray_pg_resize.outcome()
        if isinstance(found, ActorHandle):
            return found._get_local_state()
        return ActorTableData.PENDING_CREATION if found is None else ActorTableData.DEAD


def _kill(actor: Any, *, no_restart: bool = True) -> None:
    if isinstance(actor, StandIn):
        return actor._ray_pg_resize.kill(no_restart)
    _rays_kill.original(actor, no_restart=no_restart)


_rays_kill = values.redirect(ray.kill)
_rays_kill.to(_kill)
values.pickle_as_an_object(StandIn)
