"""Has Ray Data plan by the job's share, and ask the autoscaler for no more than its limit."""

from __future__ import annotations

import time
import weakref
from typing import Any

from ray_pg_resize.compat.libraries import share

_PLANNED = "CPU", "GPU", "memory"
# Data reads its share once a second, and an actor is dear to start again.
_SHRINKS_AFTER_S = 3


def size_to_the_share(module: Any, job: share.Job) -> None:
    coordinator = module.DefaultAutoscalingCoordinator
    reserved, request = coordinator.get_reserved_resources, coordinator.request_resources
    cancel = coordinator.cancel_request
    running: weakref.WeakSet[Any] = weakref.WeakSet()  # One for each of this process's datasets.

    def get_reserved_resources(self: Any) -> Any:
        natively = reserved(self)
        if not natively or (room := job.room()) is None:
            return natively
        running.add(self)
        whole = share.whole(room, natively if self._subcluster_selector else None)
        own = share.total(natively.values())
        for name in _PLANNED:
            left = max(whole.get(name, 0) - room.in_other_groups.get(name, 0), 0)
            own[name] = left / len(running)
        # With none it would submit nothing, and so never be in line for room.
        return {next(iter(natively)): {**own, "CPU": max(own["CPU"], 1)}}

    def request_resources(self: Any, resources: Any, *args: Any, **kwargs: Any) -> None:
        if resources and (room := job.room()) is not None:
            left, count = dict(room.most), 0
            for bundle in resources:
                if any(left[name] <= 0 for name in left if bundle.get(name)):
                    break
                left, count = {name: n - bundle.get(name, 0) for name, n in left.items()}, count + 1
            resources = resources[:count]
            if kwargs.get("label_selectors"):
                kwargs["label_selectors"] = kwargs["label_selectors"][:count]
        request(self, resources, *args, **kwargs)

    def cancel_request(self: Any) -> None:
        running.discard(self)
        cancel(self)

    coordinator.get_reserved_resources = get_reserved_resources
    coordinator.request_resources, coordinator.cancel_request = request_resources, cancel_request


def fit_pools_in_the_share(module: Any, job: share.Job) -> None:
    """Data keeps a pool that its share has shrunk under. Idle actors then hold the room for which
    the reads wait, and so do the restarting actors that have the blocks."""
    scaler, request = module.DefaultActorAutoscaler, module.ActorPoolScalingRequest
    derive = scaler._derive_target_scaling_config
    over_since: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()

    def derive_target_scaling_config(self: Any, actor_pool: Any, op: Any, op_state: Any) -> Any:
        natively = derive(self, actor_pool, op, op_state)
        if natively.delta < 0 or job.room() is None:
            return natively
        manager, each = self._resource_manager, actor_pool.per_actor_resource_usage()
        left = manager.get_global_limits().subtract(manager.get_global_usage())
        used = [name for name in ("cpu", "gpu", "memory") if getattr(each, name)]
        size, now = actor_pool.current_size(), time.monotonic()
        if not any(getattr(left, name) < 0 for name in used):
            over_since.pop(actor_pool, None)
        elif size > 1 and now >= over_since.setdefault(actor_pool, now) + _SHRINKS_AFTER_S:
            return request.downscale(delta=-1, force=True, reason="it is above the job's share")
        if not 0 < size < actor_pool.min_size():
            return natively
        # It grows back as far as leaves a CPU for the reads.
        reading = any(earlier.num_active_tasks() for earlier in op.input_dependencies)
        kept = {"cpu": not (op._inputs_complete or reading)}
        if all(getattr(left, name) >= getattr(each, name) + kept.get(name, 0) for name in used):
            return request.upscale(delta=1, reason="the job's share has grown")
        return request.no_op(reason="the job's share is too small")

    scaler._derive_target_scaling_config = derive_target_scaling_config


def forgive_preempted_starts(module: Any, job: share.Job) -> None:
    """Data takes any death of a starting actor for a broken constructor. The pool replaces it."""
    operator = module.ActorPoolMapOperator
    count = operator._on_actor_init_death

    def on_actor_init_death(self: Any, error: Exception) -> None:
        if not getattr(error, "preempted", False):
            count(self, error)

    operator._on_actor_init_death = on_actor_init_death
