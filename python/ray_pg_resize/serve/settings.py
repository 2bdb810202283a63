"""A deployment's settings, which travel as its replicas' environment variables."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from ray_pg_resize._core import check_group
from ray_pg_resize.client import arguments
from ray_pg_resize.compat import submission
from ray_pg_resize.compat.serve import ReplicaOptions
from ray_pg_resize.protocol import PORT_VARIABLE
from ray_pg_resize.protos import records_pb2

_PREFIX = "RAY_PG_RESIZE_"
STRATEGY, HEADROOM, GROUP = (_PREFIX + name for name in ("STRATEGY", "HEADROOM", "GROUP"))


@dataclass(frozen=True)
class Settings:
    strategy: str = "PACK"
    headroom: int = 0
    group: str | None = None

    def group_name(self, app: str, deployment: str) -> str:
        """With the strategy, because old and new groups overlap while that is being changed."""
        owner = self.group or f"{quote(app, safe='')}/{quote(deployment, safe='')}"
        return f"serve/{owner}/{self.strategy}"


def is_setting(variable: str) -> bool:
    name = variable.strip().upper()
    return name.startswith(_PREFIX) and name != PORT_VARIABLE


def read(variables: Mapping[str, str]) -> Settings | None:
    """None for a deployment that has not opted in."""
    given: dict[str, str] = {}
    for variable, value in variables.items():
        if not is_setting(variable):
            continue
        name = variable.strip().upper()
        if name not in (STRATEGY, HEADROOM, GROUP):
            raise ValueError(
                f"Unknown setting {variable!r}. Use {STRATEGY}, {HEADROOM} or {GROUP}."
            )
        if given.setdefault(name, value.strip().lower()) != value.strip().lower():
            raise ValueError(f"{name} is set twice, to different values.")
    if not given:
        return None
    strategy = given.get(STRATEGY, "pack").upper().replace("-", "_")
    arguments.strategy_number(strategy, STRATEGY)
    headroom, group = given.get(HEADROOM, "0"), given.get(GROUP)
    if not re.fullmatch(r"[0-9]{1,5}", headroom) or int(headroom) > arguments.MOST_BUNDLES:
        raise ValueError(
            f"Invalid {HEADROOM} {headroom[:80]!r}: it must be a whole number from 0 to "
            f"{arguments.MOST_BUNDLES}."
        )
    if group is not None and not re.fullmatch(r"[\w.-]{1,100}", group):
        raise ValueError(
            f"Invalid {GROUP} {group[:80]!r}: it must be 1 to 100 letters, digits, '_', '.' or '-'."
        )
    return Settings(strategy, int(headroom), group)


def of_actor_options(options: Mapping[str, Any]) -> Settings | None:
    return read((options.get("runtime_env") or {}).get("env_vars") or {})


def replica_spec(replica: ReplicaOptions) -> records_pb2.BundleSpec:
    """The bundle that one replica needs, in the form in which the service keeps it."""
    own_selector = replica.actor_options.get("label_selector") or {}
    if replica.bundles:
        shapes, selectors = replica.bundles, replica.bundle_selectors or [{}]
        selectors = selectors * len(shapes) if len(selectors) == 1 else selectors
    else:
        shapes, selectors = [submission.actor_resources(replica.actor_options)[1]], [{}]
    parts = [
        records_pb2.Part(
            # A bundle cannot be empty, so a replica that needs nothing reserves one byte.
            resources={name: amount for name, amount in shape.items() if amount} or {"memory": 1},
            label_selector=selector,
        )
        for shape, selector in zip(shapes, selectors, strict=True)
    ]
    parts[0].label_selector.update(own_selector)
    strategy = arguments.strategy_number(replica.bundle_strategy if parts[1:] else "PACK")
    return records_pb2.BundleSpec(parts=parts, strategy=strategy)


def check(settings: Settings, replica: ReplicaOptions) -> None:
    """Refuses, by name, what a resizable group cannot honour."""
    one_per_node = settings.strategy == "STRICT_SPREAD"
    for option in replica.placement_options:
        if option == "max_replicas_per_node" and not one_per_node:
            why = "works in an elastic deployment only with STRICT_SPREAD, which allows one"
        elif option == "max_surge_percent" and one_per_node:
            why = (
                "cannot be used with STRICT_SPREAD: the update would wait for ever for a spare node"
            )
        elif option not in ("max_replicas_per_node", "max_surge_percent"):
            why = "cannot be used in an elastic deployment"
        else:
            continue
        raise ValueError(f"{option} {why}.")
    strategy = arguments.strategy_number(settings.strategy)
    group = records_pb2.GroupSettings(strategy=strategy, manager="Ray Serve")
    if why := check_group(group, [replica_spec(replica)]):
        named = (
            "placement_group_bundles and placement_group_strategy"
            if replica.bundles
            else "resources"
        )
        raise ValueError(f"The replica's {named} cannot be a bundle: {why.partition(': ')[2]}")
