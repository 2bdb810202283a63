"""Turns users' arguments into messages. Types are checked here, and values by the core."""

from __future__ import annotations

import datetime
import difflib
import math
import numbers
import operator
import os
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import ray

from ray_pg_resize._core import check_batch_bytes, check_sharing
from ray_pg_resize.bundle import Bundle
from ray_pg_resize.errors import InvalidBundleIndexError
from ray_pg_resize.protocol import QUEUE_VARIABLE
from ray_pg_resize.protos import records_pb2, service_pb2

MOST_BUNDLES = 10_000
# The core would refuse more, but only after all of it had been converted and sent.
_MOST_KEYS, _MOST_NAME_BYTES, _MOST_NAMES_IN_A_BATCH = 64, 2048, 200_000
_MOST_AMOUNTS = 16
_LATEST_S = 1e12
_NODE_LABEL = "ray.io/node-id"
_USUAL_NAMES = {
    **dict.fromkeys(("cpu", "cpus", "num_cpus"), "CPU"),
    **dict.fromkeys(("gpu", "gpus", "num_gpus"), "GPU"),
    **dict.fromkeys(("memory", "mem"), "memory"),
    "tpu": "TPU",
}


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _users_stack_level() -> int:
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("ray_pg_resize.", "ray.")
    ):
        level, frame = level + 1, frame.f_back
    return level


def text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {_shown(value)}.")
    if not value.isascii() and any("\ud800" <= char <= "\udfff" for char in value):
        raise ValueError(f"{what} is not valid Unicode: {_shown(value)}.")
    return value


def number(value: Any, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, not {_shown(value)}.")
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf  # type: ignore[operator]


def seconds(value: Any, what: str) -> float:
    if not (result := number(value, what)) >= 0:
        raise ValueError(f"Invalid {what} {_shown(value)}: it must be zero or more.")
    return result


def integer(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an int, not {_shown(value)}.")
    if abs(result := operator.index(value)) >= 1 << 62:
        raise ValueError(f"Invalid {what}: it is far too large.")
    return result


def at_least(least: int, value: Any, what: str) -> int:
    if (result := integer(value, what)) < least:
        raise ValueError(f"Invalid {what} {result}: it must be {least or 'zero'} or more.")
    return result


def flag(value: Any, what: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{what} must be True or False, not {_shown(value)}.")
    return value


def usual_name(resource: str) -> str:
    """Ray's own resource, if that is probably what was meant."""
    return _USUAL_NAMES.get(resource.strip().lower(), resource)


def amounts(given: Any, place: str) -> dict[str, float]:
    """Of a limit or a guarantee."""
    if not isinstance(given, Mapping):
        raise TypeError(f"{place} must be a dict such as {{'GPU': 4}}.")
    if len(given) > _MOST_AMOUNTS:
        raise ValueError(f"{place} names more than {_MOST_AMOUNTS} resources.")
    for name in given:
        if (usual := usual_name(text(name, f"A resource in {place}"))) != name:
            raise ValueError(
                f"{place} names {name!r}, but names are matched exactly. Did you mean {usual!r}?"
            )
    return {name: number(n, f"{place}.{name[:80]}") for name, n in given.items()}


def check_keys(given: Iterable[Any], known: Sequence[str], place: str) -> None:
    for key in given:
        if key not in known:
            close = difflib.get_close_matches(str(key)[:80].lower(), known, 1)
            advice = f"Did you mean {close[0]}?" if close else f"Use {', '.join(known)}."
            raise ValueError(f"Unknown key {place}.{str(key)[:80]}. {advice}")


def part(resources: Any, selector: Any, what: str) -> records_pb2.Part:
    if not isinstance(resources, Mapping):
        raise TypeError(f"{what} must be a dict such as {{'CPU': 1}}, not {_shown(resources)}.")
    if len(resources) > _MOST_KEYS:
        raise ValueError(f"Invalid {what.removeprefix('the ')}: it names more than 64 resources.")
    if (
        sum(len(text(name, f"A resource's name in {what}")) for name in resources)
        > _MOST_NAME_BYTES
    ):
        raise ValueError(
            f"Invalid {what.removeprefix('the ')}: its resources' names have more than 2 KiB in "
            "all."
        )
    result = records_pb2.Part(label_selector=label_selector(selector, what))
    for name, amount in resources.items():
        result.resources[name] = number(amount, f"Resource {_shown(name)} in {what}")
        if name == "object_store_memory":
            warnings.warn(
                "A bundle's 'object_store_memory' reserves nothing, and Ray has deprecated it.",
                DeprecationWarning,
                stacklevel=_users_stack_level(),
            )
        if (usual := usual_name(name)) != name:
            warnings.warn(
                f"Resource {name!r} in {what} is a custom resource, because names are matched "
                f"exactly. Did you mean {usual!r}?",
                stacklevel=_users_stack_level(),
            )
    return result


def label_selector(selector: Any, what: str) -> dict[str, str]:
    if selector is None:
        return {}
    if not isinstance(selector, Mapping):
        raise TypeError(f"The label selector of {what} must be a dict, not {_shown(selector)}.")
    if len(selector) > _MOST_KEYS:
        raise ValueError(f"The label selector of {what} has more than 64 labels.")
    return {
        text(key, f"A label in the selector of {what}"): text(value, f"Label {key!r} of {what}")
        for key, value in selector.items()
    }


def bundle_specs(bundles: Any, selectors: Any) -> list[records_pb2.BundleSpec]:
    if not isinstance(bundles, list | tuple):
        raise TypeError(f"bundles must be a list such as [{{'CPU': 1}}], not {_shown(bundles)}.")
    if len(bundles) > MOST_BUNDLES:
        raise ValueError(f"Too many bundles: {len(bundles)}. A group holds at most {MOST_BUNDLES}.")
    if sum(len(each) for each in bundles if isinstance(each, Mapping)) > _MOST_NAMES_IN_A_BATCH:
        raise ValueError(
            f"The batch is too large: its bundles name more than {_MOST_NAMES_IN_A_BATCH} "
            "resources in all. A bundle may name 64."
        )
    if selectors is None:
        selectors = [None] * len(bundles)
    if not isinstance(selectors, list | tuple):
        raise TypeError(f"bundle_label_selector must be a list of dicts, not {_shown(selectors)}.")
    if len(selectors) != len(bundles):
        raise ValueError(
            f"Invalid bundle_label_selector: it has {len(selectors)} selectors for "
            f"{len(bundles)} bundles, but needs one each."
        )
    specs, selector_bytes = [], 0
    for position, (bundle, selector) in enumerate(zip(bundles, selectors, strict=True)):
        parts = [part(bundle, selector, f"the bundle at position {position}")]
        # As it goes, because one selector that is repeated takes no memory until it is copied.
        selector_bytes += sum(len(key) + len(text) for key, text in parts[0].label_selector.items())
        if why := check_batch_bytes(selector_bytes):
            raise ValueError(why)
        specs.append(records_pb2.BundleSpec(parts=parts))
    return specs


def indexes(bundles: Any) -> list[int]:
    if isinstance(bundles, str | bytes | Mapping) or not isinstance(bundles, Iterable):
        raise TypeError(f"bundles must be a list of indexes or Bundles, not {_shown(bundles)}.")
    result: list[int] = []
    for each in bundles:
        if len(result) == 100 * MOST_BUNDLES:
            raise ValueError("Too many bundles: one call names at most 1,000,000.")
        try:
            result.append(
                each.index if isinstance(each, Bundle) else integer(each, "A bundle index")
            )
        except ValueError:
            raise InvalidBundleIndexError("Invalid bundle index: it is far too large.") from None
    return result


def strategy_number(name: Any, what: str = "strategy") -> Any:
    known = records_pb2.Strategy.keys()
    if name not in known:
        raise ValueError(f"Invalid {what} {_shown(name)}: it must be one of {', '.join(known)}.")
    return records_pb2.Strategy.Value(name)


def group_settings(
    strategy: Any, name: Any, soft_target: Any, topology: Any
) -> records_pb2.GroupSettings:
    labels = dict(label_selector(topology, "topology_strategy"))
    if topology is not None and strategy is not None:
        raise ValueError(
            "Give strategy or topology_strategy, not both. topology_strategy takes the strategy "
            f"across nodes under the key {_NODE_LABEL!r}."
        )
    strategy = labels.pop(_NODE_LABEL, "PACK" if strategy is None else strategy)
    if len(labels) > 1 or any(value != "STRICT_PACK" for value in labels.values()):
        raise ValueError(
            f"Invalid topology_strategy {_shown(topology)}: beside {_NODE_LABEL!r} it takes one "
            "label, whose strategy must be STRICT_PACK."
        )
    return records_pb2.GroupSettings(
        name=text("" if name is None else name, "name"),
        strategy=strategy_number(strategy),
        topology_label=next(iter(labels), ""),
        soft_target_node_id=text(soft_target or "", "_soft_target_node_id").lower(),
    )


def sharing(**given: Any) -> records_pb2.Sharing:
    readers = {
        "priority": integer,
        "preemptible": flag,
        "min_bundles": integer,
        "notice_s": seconds,
        "queue": text,
        "limit": lambda value, what: {"resources": amounts(value, what)},
    }
    values: dict[str, Any] = {name: readers[name](value, name) for name, value in given.items()}
    result = records_pb2.Sharing(**values)
    if why := check_sharing(result):
        raise ValueError(why)
    return result


def queue_or_the_jobs(queue: str | None) -> str | None:
    if queue is not None:
        return queue
    # What ray.init is given does not reach the driver's own environment.
    given = (
        ray.get_runtime_context().runtime_env.get("env_vars", {}) if ray.is_initialized() else {}
    )
    return given.get(QUEUE_VARIABLE, os.environ.get(QUEUE_VARIABLE, "")).strip() or None


def unix_ms(value: Any, what: str) -> int:
    unix_s = value.timestamp() if isinstance(value, datetime.datetime) else value
    return int(1000 * min(seconds(unix_s, what), _LATEST_S))


def count_of(count: Any, bundle: Any, selector: Any) -> service_pb2.ResizeRequest:
    shape = part({} if bundle is None else bundle, selector, "bundle")
    if bundle is not None and not shape.resources:
        raise ValueError("Invalid bundle: it is empty, but must reserve something.")
    return service_pb2.ResizeRequest(count=integer(count, "count"), bundle=shape)
