"""Gives vLLM's Ray executor a snapshot of the READY bundles of a group that has others too."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable
from typing import Any

import ray

from ray_pg_resize.compat.redirect import Redirect

logger = logging.getLogger("ray_pg_resize")

_RELEASES = ("0.36",)


def _ready_part_of(group: Any, config: Any, module: Any) -> Any:
    bundles = group.bundles()
    if all(each.state == "READY" for each in bundles):
        return group
    version = sys.modules["vllm"].__version__
    if ".".join(version.split(".")[:2]) not in _RELEASES:
        logger.warning(
            "ray-pg-resize knows vLLM %s, and this is %s, so vLLM may pick a bundle that is not "
            "READY. Give it pg.snapshot().",
            ", ".join(_RELEASES),
            version,
        )
        return group
    device = module.current_platform.ray_device_key
    usable = [each for each in bundles if each.resources.get(device) and each.state != "DRAINING"]
    enough = min(config.world_size, len(usable))
    group.wait(module.PG_WAIT_TIMEOUT, bundles=usable, min_ready=enough)
    return group.snapshot()


def use_ready_bundles(module: Any, is_resizable: Callable[[object], object]) -> None:
    redirect = Redirect(module.initialize_ray_cluster)

    def initialize_ray_cluster(parallel_config: Any, *args: Any, **kwargs: Any) -> Any:
        # Bundles that are named by their indexes must keep those.
        if ray.is_initialized() and not os.environ.get("VLLM_RAY_BUNDLE_INDICES"):
            group = parallel_config.placement_group or ray.util.get_current_placement_group()
            if is_resizable(group):
                parallel_config.placement_group = _ready_part_of(group, parallel_config, module)
        return redirect.original(parallel_config, *args, **kwargs)

    redirect.to(initialize_ray_cluster)
