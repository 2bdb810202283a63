"""How Ray submits tasks and actors: where to step in, and what the options mean."""

from __future__ import annotations

import copy
import functools
import inspect
import os
import threading
import types
import uuid
import weakref
from collections.abc import Callable
from typing import Any

from ray.actor import ActorClass
from ray.remote_function import RemoteFunction

from ray_pg_resize.compat import ray_names
from ray_pg_resize.compat.process import worker

with ray_names():
    from ray._common.signature import extract_signature
    from ray._common.utils import resources_from_ray_options
    from ray._raylet import PythonFunctionDescriptor  # type: ignore[attr-defined]
    from ray.remote_function import pickle_dumps
    from ray.util.tracing.tracing_helper import _inject_tracing_into_function

    #: Ray's own. Each takes the function or class, ``args``, ``kwargs`` and the options.
    submit_task: Callable[..., Any] = RemoteFunction._remote
    create_actor: Callable[..., Any] = ActorClass._remote
    submit_untraced: Callable[..., Any] = inspect.unwrap(submit_task)

_OPTIONS_FOR = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}

Options = dict[str, Any]
Router = Callable[[Any, Any, Any, Options], Any]


def route_submissions(task_router: Router, actor_router: Router) -> None:
    """Sends every ``.remote()`` of a function or class through a router."""

    @functools.wraps(submit_task)
    def task(self: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        return task_router(self, args, kwargs, options)

    @functools.wraps(create_actor)
    def actor(self: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        return actor_router(self, args, kwargs, options)

    RemoteFunction._remote = task  # type: ignore[method-assign]
    ActorClass._remote = actor  # type: ignore[method-assign]


def task_resources(options: Options) -> dict[str, float]:
    return dict(resources_from_ray_options({"num_cpus": 1, **options}))


def options_for(resources: dict[str, float]) -> Options:
    """For a task or an actor that needs just those."""
    options: Options = {"num_cpus": 0, "resources": {}}
    for name, amount in resources.items():
        if name in _OPTIONS_FOR:
            options[_OPTIONS_FOR[name]] = amount
        else:
            options["resources"][name] = amount
    return options


def takes_the_hooks(target: Any) -> bool:
    """Whether its worker loads it from a pickle. Otherwise the package is not active there."""
    meta = getattr(target, "__ray_metadata__", None)
    foreign = target._is_cross_language if meta is None else meta.is_cross_language
    return not (foreign or worker.load_code_from_local)


def actor_resources(options: Options) -> tuple[dict[str, float], dict[str, float]]:
    """What an actor needs free in order to start, and what it holds from then on."""
    held = dict(resources_from_ray_options(options))
    if held.keys() <= {"memory", "object_store_memory"}:
        return {**held, "CPU": 1}, held
    held.setdefault("CPU", 1)
    return held, held


def max_retries(options: Options) -> int:
    given = options.get("max_retries")
    return int(os.environ.get("RAY_TASK_MAX_RETRIES", 3) if given is None else given)


def spills(node_affinity: Any) -> bool:
    """Whether its work goes elsewhere when the node is merely busy."""
    return bool(node_affinity._spill_on_unavailable)


def captures_by_default() -> bool:
    return bool(worker.should_capture_child_tasks_in_placement_group)


def is_remote_function(target: Any) -> bool:
    """Also true of what ``.options()`` returns."""
    return (
        isinstance(target, RemoteFunction) or type(target).__module__ == RemoteFunction.__module__
    )


def is_actor_class(target: Any) -> bool:
    """Also true of what ``.options()`` returns."""
    return isinstance(target, ActorClass) or type(target).__name__ == "ActorOptionWrapper"


def body_of(function: Any) -> Any:
    return function._function


def name_of(target: Any) -> str:
    if isinstance(target, RemoteFunction):
        return str(target._function.__name__)
    return str(target.__ray_metadata__.class_name)


def module_of(cls: Any) -> str:
    return str(cls.__ray_metadata__.actor_creation_function_descriptor.module_name)


def with_body(function: Any, tag: str, wrap: Callable[[Any], Any]) -> Any:
    """A copy of a remote function, with its body wrapped. The tag tells it from other copies."""
    if function._is_cross_language:
        return function
    changed = copy.copy(function)
    changed.remote = None  # It refers to the original, which could then never be collected.
    changed._uuid = uuid.uuid5(function._uuid, tag)
    changed._function = wrap(function._function)
    return changed


def with_note(cls: Any, note: object) -> Any:
    """A copy of an actor class, whose actors unpickle the note as they load it."""
    kind: Any = type(cls)
    changed = kind.__new__(kind)
    vars(changed).update(vars(cls), _ray_pg_resize_note=note)
    return changed


class Exports:
    """Exports functions and classes a second time, each pickled inside what ``wrap`` returns.

    The originals, and so all work that is submitted through them, are left as they are.
    """

    def __init__(self, wrap: Callable[[Any], Any]) -> None:
        self._wrap = wrap
        self._salt = uuid.uuid4().hex
        self._lock = threading.RLock()
        self._copies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def clear(self) -> None:
        self._copies.clear()

    def of(self, target: Any) -> Any:
        exported, job = self._copies.get(target, (None, None))
        # Ray would export a copy from an earlier job again, without the wrapping.
        if job != worker.current_cluster_and_job:
            with self._lock:
                is_function = isinstance(target, RemoteFunction)
                exported = self._function(target) if is_function else self._class(target)
                if exported is not target:
                    self._copies[target] = exported, worker.current_cluster_and_job
        return exported

    def _function(self, original: Any) -> Any:
        if original._is_cross_language:
            return original
        exported = copy.copy(original)
        del exported.remote  # It refers to the original, which could then never be collected.
        exported._uuid = uuid.uuid5(original._uuid, self._salt)
        if exported._function_signature is None:
            exported._function = _inject_tracing_into_function(exported._function)
            exported._function_signature = extract_signature(exported._function)
        exported._function_descriptor = PythonFunctionDescriptor.from_function(
            exported._function, exported._uuid
        )
        exported._pickled_function = pickle_dumps(
            self._wrap(exported._function),
            f"Could not serialize the function {exported._function_descriptor.repr}",
        )
        exported._last_export_cluster_and_job = worker.current_cluster_and_job
        worker.function_actor_manager.export(exported)
        return exported

    def _class(self, original: Any) -> Any:
        meta = copy.copy(original.__ray_metadata__)
        if meta.is_cross_language:
            return original
        cls = meta.modified_class
        meta.actor_creation_function_descriptor = PythonFunctionDescriptor.from_class(
            cls.__ray_actor_class__
        )
        # Ray made this class, so it is pickled by value, attributes and all.
        cls._ray_pg_resize = self._wrap(vars(original).get("_ray_pg_resize_note"))
        try:
            worker.function_actor_manager.export_actor_class(
                cls, meta.actor_creation_function_descriptor, meta.method_meta.methods.keys()
            )
        finally:
            del cls._ray_pg_resize
        meta.last_export_cluster_and_job = worker.current_cluster_and_job
        return _creatable(meta)


def _creatable(meta: Any) -> Any:
    exported = types.SimpleNamespace(__ray_metadata__=meta)
    # For get_if_exists, which calls back into the class.
    exported._remote = functools.partial(create_actor, exported)
    return exported


def concurrency_groups(cls: Any) -> list[str]:
    """The names of an actor class's own."""
    names = cls.__ray_metadata__.concurrency_groups or ()
    return [name for name in names if not name.startswith("_ray_system")]


def with_keyword(exported: Any, name: str) -> Any:
    """A copy of an exported actor class, for which Ray accepts one more keyword argument."""
    meta = copy.copy(exported.__ray_metadata__)
    methods = meta.method_meta = object.__new__(type(meta.method_meta))
    vars(methods).update(vars(exported.__ray_metadata__.method_meta))
    extra = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
    signature = sorted([*methods.signatures["__init__"], extra], key=lambda each: each.kind)
    methods.signatures = {**methods.signatures, "__init__": signature}
    return _creatable(meta)


def actor_id_of(handle: Any) -> str:
    return str(handle._actor_id.hex())
