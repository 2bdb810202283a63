"""Turns the queues that users write into messages. An error names the place."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ray_pg_resize._core import check_queues
from ray_pg_resize.client import arguments
from ray_pg_resize.protos import records_pb2

_MOST_QUEUES = 5000
_DEFAULTS = {"weight": 1, "priority": 0, "max_notice_s": 300}


_READERS: dict[str, Callable[[Any, str], Any]] = {
    "guarantee": arguments.amounts,
    "limit": arguments.amounts,
    "weight": arguments.number,
    "priority": arguments.integer,
    "max_notice_s": arguments.number,
}
KEYS = tuple(_READERS)


def _queue(name: Any, given: Any) -> records_pb2.Queue:
    place = arguments.text(name, "A queue's name")[:100]
    if not isinstance(given, Mapping):
        raise TypeError(f"{place} must be a dict such as {{'guarantee': {{'GPU': 4}}}}.")
    arguments.check_keys(given, KEYS, place)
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
