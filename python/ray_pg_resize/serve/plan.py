"""What a deployment's settings and options come to: its group, and the bundles that would do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ray_pg_resize._core import check_group
from ray_pg_resize.client import arguments
from ray_pg_resize.client.sizing import Shape, shape_of
from ray_pg_resize.compat import submission
from ray_pg_resize.compat.serve import ReplicaOptions
from ray_pg_resize.protos import records_pb2
from ray_pg_resize.serve import settings
from ray_pg_resize.serve.settings import Settings

#: The shapes that would do for a replica or a gang, the best first.
Kind = tuple[Shape, ...]

_MOST_PARTS = 1024


@dataclass(frozen=True)
class Plan:
    settings: Settings
    replica: ReplicaOptions
    group_name: str
    kind: Kind

    @property
    def replicas_per_bundle(self) -> int:
        return self.replica.gang_size or 1

    @property
    def captures(self) -> bool:
        """Whether a replica's children run in its bundle."""
        return bool(self.replica.bundles or self.replica.gang_size)

    @property
    def most_per_node(self) -> int:
        return self.settings.most_per_node(self.replica.most_per_node)


def _spec(
    replica: ReplicaOptions, bundles: Any, selectors: Any, own: Any
) -> records_pb2.BundleSpec:
    if not bundles:
        bundles = [submission.actor_resources(replica.actor_options)[1]]
    selectors = selectors or [{}]
    selectors = selectors * len(bundles) if len(selectors) == 1 else selectors
    parts = [
        # A bundle cannot be empty, so a replica that needs nothing reserves one byte.
        records_pb2.Part(
            resources={name: n for name, n in spec.parts[0].resources.items() if n}
            or {"memory": 1},
            label_selector=spec.parts[0].label_selector,
        )
        for spec in arguments.bundle_specs(bundles, selectors)
    ]
    parts[0].label_selector.update(arguments.label_selector(own, "the replica"))
    parts *= min(replica.gang_size or 1, _MOST_PARTS + 1)
    strategy = replica.gang_strategy if replica.gang_size else replica.bundle_strategy
    return records_pb2.BundleSpec(
        parts=parts, strategy=arguments.strategy_number(strategy if parts[1:] else "PACK")
    )


def _entries(given: Any, option: str, *keys: str) -> Iterator[Mapping[str, Any]]:
    for entry in given or ():
        if not isinstance(entry, Mapping) or not entry.keys() <= set(keys):
            raise ValueError(f"Each entry of {option} must be a dict of {' and '.join(keys)}.")
        yield entry


def bundle_specs(replica: ReplicaOptions) -> list[records_pb2.BundleSpec]:
    """The bundle for one replica or gang, as the service keeps it, and then its fallbacks."""
    options = replica.actor_options
    fallbacks = _entries(options.get("fallback_strategy"), "fallback_strategy", "label_selector")
    own_selectors = [each.get("label_selector") for each in (options, *fallbacks)]
    layouts = [(replica.bundles, replica.bundle_selectors)] + [
        (each.get("bundles") or replica.bundles, each.get("bundle_label_selector"))
        for each in _entries(
            replica.bundle_fallbacks,
            "placement_group_fallback_strategy",
            "bundles",
            "bundle_label_selector",
        )
    ]
    return [
        _spec(replica, bundles, selectors, own)
        for bundles, selectors in layouts
        for own in own_selectors
    ]


def _refusal(own: Settings, replica: ReplicaOptions) -> str | None:
    strict = own.strategy.startswith("STRICT")
    for variable, value in settings.variables_of(replica.actor_options).items():
        if not isinstance(variable, str) or not (
            isinstance(value, str) or settings.meant_by(variable)
        ):
            return f"Ray takes only strings in env_vars. Put quotes around {variable!r}'s value."
    if replica.surges and own.strategy == "STRICT_SPREAD":
        return (
            "max_surge_percent cannot be used with STRICT_SPREAD: the update would wait for ever "
            "for a spare node."
        )
    if own.most_per_node(replica.most_per_node) and strict:
        return "max_replicas_per_node cannot be used with STRICT_PACK, which has only one node."
    if own.most_per_node(replica.most_per_node) and own.group:
        return (
            "max_replicas_per_node cannot be used in a shared group, whose bundles pass between "
            "deployments. Give the deployment a group of its own, or use STRICT_SPREAD."
        )
    if replica.gang_size > 1 and strict:
        return f"gang_scheduling_config cannot be used with {own.strategy}: a gang may span nodes."
    return None


def _check_bundle(own: Settings, replica: ReplicaOptions, spec: records_pb2.BundleSpec) -> None:
    strategy = arguments.strategy_number(own.strategy)
    why = check_group(records_pb2.GroupSettings(strategy=strategy, manager="Ray Serve"), [spec])
    if why:
        named = "placement_group_bundles and placement_group_strategy" * bool(replica.bundles)
        raise ValueError(
            f"The {'gang' if replica.gang_size else 'replica'}'s {named or 'resources'} cannot be "
            f"a bundle: {why.partition(': ')[2]}"
        )
    if replica.bundle_fallbacks:  # Serve has checked the others.
        for name, amount in submission.actor_resources(replica.actor_options)[1].items():
            if amount > spec.parts[0].resources.get(name, 0):
                raise ValueError(
                    f"The replica needs {amount:g} of {name!r}, which is more than the first "
                    "bundle of an entry of placement_group_fallback_strategy has."
                )


def plan_for(app: str, deployment: str, replica: ReplicaOptions) -> Plan | None:
    """None if it is plain. What a resizable group cannot honour raises ValueError, by name."""
    own = settings.read(settings.variables_of(replica.actor_options))
    if own is None or replica.is_router:
        return None
    if why := _refusal(own, replica):
        raise ValueError(why)
    try:
        specs = bundle_specs(replica)
    except TypeError as error:
        raise ValueError(str(error)) from None
    for spec in specs:
        _check_bundle(own, replica, spec)
    name = own.group_name(app, deployment, replica.most_per_node)
    return Plan(own, replica, name, tuple(dict.fromkeys(map(shape_of, specs))))


def conflict(own: Settings, other: Settings, app: str, deployment: str) -> str | None:
    """Why it cannot share its group with that deployment."""
    if own.group is None or own.group != other.group:
        return None
    if own.queue != other.queue:
        return (
            f"Conflicting queues for group {own.group!r}: this deployment names another than "
            f"{deployment!r} of application {app!r}. Deployments that share a group share a queue."
        )
    if own.strategy == other.strategy:
        return None
    return (
        f"Conflicting strategies for group {own.group!r}: this deployment asks for {own.strategy}, "
        f"but {deployment!r} of application {app!r} uses {other.strategy}. Deployments that share "
        "a group must name the same strategy."
    )
