"""An adaptor for each library that would size itself by the whole cluster, or misread a group.

Each is applied when its library is imported. It is off, with a message, if it does not know the
release.
"""

from __future__ import annotations

import functools
import importlib
import logging
from collections.abc import Callable
from types import ModuleType
from typing import Any

import ray

from ray_pg_resize.compat.importing import when_imported

logger = logging.getLogger("ray_pg_resize")

# By the library's module: the adaptor, and what the library does without it.
_FOR_A_JOB = {
    "ray._private.state": ("core:cap_resources", "Ray shows the whole cluster's resources"),
    "ray.exceptions": ("core:tell_preemptions", "a preemption counts as a failure"),
    "ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator": (
        "data:size_to_the_share",
        "Ray Data sizes itself to the whole cluster",
    ),
    "ray.data._internal.actor_autoscaler.default_actor_autoscaler": (
        "data:fit_pools_in_the_share",
        "a pool of actors may leave Ray Data's tasks no room",
    ),
    "ray.data._internal.execution.operators.actor_pool_map_operator": (
        "data:forgive_preempted_starts",
        "an actor that is preempted as it starts fails its dataset",
    ),
    "ray.train.v2._internal.execution.scaling_policy.elastic": (
        "train:size_to_the_share",
        "Ray Train sizes itself to the whole cluster",
    ),
    "ray.train.v2._internal.execution.preemption": (
        "train:pass_on_notices",
        "Ray Train hears of no notice",
    ),
    "ray.tune.experiment.trial": (
        "tune:forgive_preempted_restores",
        "a trial that is preempted as it is restored counts as failed",
    ),
}


# What these read has another form in each of Ray's releases, which a name does not show.
_RAY_FOR = {"data": ("2.61",), "train": ("2.61",)}


def _apply(adaptor: str, without: str, given: Any, library: ModuleType) -> None:
    module, _, function = adaptor.partition(":")
    release = ".".join(ray.__version__.split(".")[:2])
    try:
        if release not in _RAY_FOR.get(module, (release,)):
            raise ImportError(f"it knows Ray {', '.join(_RAY_FOR[module])}, and not {release}")
        getattr(importlib.import_module(f"{__name__}.{module}"), function)(library, given)
    except (AttributeError, ImportError) as error:
        logger.warning(
            "ray-pg-resize cannot adapt %s (%s), so %s.", library.__name__, error, without
        )


def adapt_to_a_job(job: Any) -> None:
    """``job`` is a ``share.Job``."""
    for name, (adaptor, without) in _FOR_A_JOB.items():
        when_imported(name, functools.partial(_apply, adaptor, without, job))


def adapt_to_resizable_groups(is_resizable: Callable[[object], object]) -> None:
    without = "vLLM may pick a bundle that is not READY"
    apply = functools.partial(_apply, "vllm:use_ready_bundles", without, is_resizable)
    when_imported("vllm.v1.executor.ray_utils", apply)
