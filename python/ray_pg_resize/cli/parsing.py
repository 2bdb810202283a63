"""Reads bundles, indexes and durations as people type them."""

from __future__ import annotations

import contextlib
import datetime
import json
import math
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import click

from ray_pg_resize.documents import once_each

_AMOUNT = re.compile(
    r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z]*)", re.ASCII | re.IGNORECASE
)
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_MOST_INDEXES = 1_000_000


def _scaled(text: str, units: dict[str, int]) -> float | None:
    match = _AMOUNT.fullmatch(text.strip())
    if match is None or match[2].lower() not in units:
        return None
    return float(match[1]) * units[match[2].lower()]


def _pairs(text: str, example: str) -> Iterator[tuple[str, Any]]:
    if text.lstrip().startswith("{"):
        try:
            yield from json.loads(text, object_pairs_hook=list)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"it is not valid JSON ({error})") from None
        return
    # Commas inside brackets belong to a selector's in(a,b).
    for item in re.findall(r"(?:[^,(]|\([^()]*\)|\()+", text):
        name, equals, value = item.partition("=")
        if item.strip() and not equals:
            raise ValueError(f"{item.strip()!r} has no '='. Write it like {example}, or as JSON")
        if equals:
            yield name.strip(), value.strip()


def amount_of(name: str, value: object) -> float:
    in_bytes = name.lower() in ("memory", "object_store_memory")
    amount = _scaled(str(value), _BYTES if in_bytes else {"": 1})
    if amount is None or not 0 <= amount < math.inf:
        wanted = "a size such as 512MiB or 4GB" if in_bytes else "a number"
        raise ValueError(f"{name!r} is {value!r}, but must be {wanted}, zero or more")
    return amount


def bundle(text: str) -> dict[str, float]:
    given = once_each(_pairs(text, "CPU=2,GPU=1,memory=4GiB"))
    resources = {name: amount_of(name, value) for name, value in given.items()}
    if not any(resources.values()):
        raise ValueError("it must reserve something, such as CPU=1")
    return resources


def limit(text: str) -> dict[str, float]:
    if text.strip().lower() == "none":
        return {}
    given = once_each(_pairs(text, "CPU=64,GPU=8"))
    if not given:
        raise ValueError("it must name a resource, such as GPU=8, or be none")
    return {name: amount_of(name, value) for name, value in given.items()}


def selector(text: str) -> dict[str, str]:
    return once_each(_pairs(text, "zone=a or 'zone=!in(a,b)'"))


def indexes(text: str) -> list[int]:
    result: list[int] = []
    for item in filter(str.strip, text.split(",")):
        match = re.fullmatch(r"\s*([0-9]{1,12})(?:-([0-9]{1,12}))?\s*", item)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span or len(result) + len(span) > _MOST_INDEXES:
            raise ValueError("it must be an index such as 3, or a range such as 2-5")
        result += span
    return result


def duration(text: str) -> float:
    seconds = math.inf if text.strip().lower() in ("inf", "infinity") else _scaled(text, _SECONDS)
    if seconds is None or seconds < 0:
        raise ValueError("it must be a time such as 90, 30s, 5m, 1h or inf")
    return seconds


def moment(text: str) -> float:
    """In Unix seconds."""
    with contextlib.suppress(ValueError):
        seconds = duration(text)  # One of over 30 years is itself a Unix time.
        return seconds if 1e9 < seconds < math.inf else max(time.time() - seconds, 0)
    try:
        return max(datetime.datetime.fromisoformat(text.strip()).timestamp(), 0)
    except (ValueError, OverflowError):
        raise ValueError(
            "it must be an age such as 30m, or a date such as 2026-03-01 14:00"
        ) from None


class Parsed(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = parse.__name__, parse

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(f"{value[:80]!r}: {error}.", param, ctx)
