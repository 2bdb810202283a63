"""Creates a group from the arguments of ``ray.util.placement_group``."""

from __future__ import annotations

from typing import Any

from ray_pg_resize.client import arguments, groups
from ray_pg_resize.group import ResizablePlacementGroup
from ray_pg_resize.protos import records_pb2
from ray_pg_resize.submission import job


def create(
    role: records_pb2.Role,
    sharing: records_pb2.Sharing | None,
    bundles: Any,
    strategy: Any = None,
    name: Any = "",
    lifetime: Any = None,
    _soft_target_node_id: Any = None,
    bundle_label_selector: Any = None,
    topology_strategy: Any = None,
) -> ResizablePlacementGroup:
    if lifetime not in (None, "detached"):
        raise ValueError(f"Invalid lifetime {lifetime!r}: it must be None or 'detached'.")
    try:
        settings = arguments.group_settings(strategy, name, _soft_target_node_id, topology_strategy)
        specs = arguments.bundle_specs(bundles, bundle_label_selector)
    except TypeError as error:  # As Ray's own does.
        raise ValueError(str(error)) from None
    if role == records_pb2.FIXED and not specs:
        raise ValueError("Invalid bundles: a placement group needs at least one.")
    if role != records_pb2.ALONE:
        job.enrolled()
    settings.role = role
    group_id = groups.create(settings, specs, detached=lifetime == "detached", sharing=sharing)
    return ResizablePlacementGroup.from_hex(group_id)


def fixed_group(*args: Any, **kwargs: Any) -> ResizablePlacementGroup:
    """What a job that has settings of its own gets in place of a native group."""
    return create(records_pb2.FIXED, None, *args, **kwargs)
