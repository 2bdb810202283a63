"""Turns the queues that users write into messages. An error names the place."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping
from typing import Any

from ray_pg_resize._core import check_queues
from ray_pg_resize.client import arguments
from ray_pg_resize.protos import records_pb2

_MOST_QUEUES, _MOST_RESOURCES = 5000, 16
_DEFAULTS = {"weight": 1, "priority": 0, "max_notice_s": 300}


def _amounts(given: Any, place: str) -> dict[str, float]:
    if not isinstance(given, Mapping):
        raise TypeError(f"{place} must be a dict such as {{'GPU': 4}}.")
    if len(given) > _MOST_RESOURCES:
        raise ValueError(f"{place} names more than {_MOST_RESOURCES} resources.")
    for name in given:
        if (usual := arguments.usual_name(arguments.text(name, f"A resource in {place}"))) != name:
            raise ValueError(
                f"{place} names {name!r}, but names are matched exactly. Did you mean {usual!r}?"
            )
    return {name: arguments.number(n, f"{place}.{name[:80]}") for name, n in given.items()}


_READERS: dict[str, Callable[[Any, str], Any]] = {
    "guarantee": _amounts,
    "limit": _amounts,
    "weight": arguments.number,
    "priority": arguments.integer,
    "max_notice_s": arguments.number,
}
KEYS = tuple(_READERS)


def _queue(name: Any, given: Any) -> records_pb2.Queue:
    place = arguments.text(name, "A queue's name")[:100]
    if not isinstance(given, Mapping):
        raise TypeError(f"{place} must be a dict such as {{'guarantee': {{'GPU': 4}}}}.")
    for key in given:
        if key not in _READERS:
            close = difflib.get_close_matches(str(key)[:80].lower(), KEYS, 1)
            advice = f"Did you mean {close[0]}?" if close else f"Use {', '.join(KEYS)}."
            raise ValueError(f"Unknown key {place}.{str(key)[:80]}. {advice}")
    values = {key: _READERS[key](v, f"{place}.{key}") for key, v in {**_DEFAULTS, **given}.items()}
    return records_pb2.Queue(name=name, **values)


def messages(queues: Any) -> list[records_pb2.Queue]:
    if not isinstance(queues, Mapping):
        raise TypeError("The queues must be a dict from each queue's name to its settings.")
    if len(queues) > _MOST_QUEUES:
        raise ValueError(f"Too many queues: the limit is {_MOST_QUEUES}.")
    made = [_queue(name, given) for name, given in queues.items()]
    if why := check_queues(made):
        raise ValueError(why)
    return made
