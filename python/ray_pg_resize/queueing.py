"""Queues, which guarantee each team its part of the cluster, and what each has used."""

from __future__ import annotations

import datetime
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ray_pg_resize.bundle import queues_data
from ray_pg_resize.client import arguments, groups, launch, queue_settings, remote, session
from ray_pg_resize.compat import process
from ray_pg_resize.protos import service_pb2

_HOUR_S = 3600


@remote.on_cluster
def replace(queues: Any, *, dry_run: bool) -> service_pb2.QueuesReply:
    request = service_pb2.SetQueuesRequest(queues=queue_settings.messages(queues), dry_run=dry_run)
    answer: service_pb2.QueuesReply = session.current().client.call(request)
    return answer


def set_queues(queues: Mapping[str, Mapping[str, Any]]) -> None:
    """Replaces all the cluster's queues in one step. With ``{}`` there are none.

    A queue that has groups cannot be left out. Each queue may have these settings:

    - ``guarantee``: what it can always have, by resource.
    - ``limit``: the most that it may hold, by resource.
    - ``priority``: what is not guaranteed goes to higher priorities first. The default is 0.
    - ``weight``: queues of equal priority divide that by weight. The default is 1.
    - ``max_notice_s``: the longest notice that its groups get. The default is 300.

    Examples:
        >>> rpg.set_queues({"batch": {"guarantee": {"CPU": 2}, "limit": {"CPU": 4}}})
        >>> rpg.queues()["batch"]["limit"]
        {'CPU': 4.0}
        >>> rpg.set_queues({})
    """
    replace(queues, dry_run=False)


def queues() -> dict[str, dict[str, Any]]:
    """By name: each queue's settings, and its ``share``, ``held``, ``borrowed`` and ``waiting``.

    The queue "default" is among them, unless no queues are set.

    Examples:
        >>> rpg.queues()
        {}
    """
    return queues_data(groups.queue_statuses())


@remote.on_cluster
def usage(
    since: float | datetime.datetime | None = None, *, by: str = "queue"
) -> list[dict[str, Any]]:
    """The resource-hours that bundles have held, with a row for each queue and resource.

    ``hours`` is the sum of ``guaranteed`` and ``borrowed``. ``idle`` is the part of it in which the
    bundles had no actor or task.

    Args:
        since: In Unix seconds, or as a datetime. It is rounded down to the minute within the last
            3 hours, to the hour within the last 8 days, and otherwise to the day in UTC.
        by: With "group", there is a row for each group's name too.

    Examples:
        >>> sorted(rpg.usage(by="group")[0])
        ['borrowed', 'group', 'guaranteed', 'hours', 'idle', 'queue', 'resource']
    """
    if by not in ("queue", "group"):
        raise ValueError(f"Invalid by {by!r}: it must be 'queue' or 'group'.")
    request = service_pb2.GetUsageRequest(
        since_ms=0 if since is None else arguments.unix_ms(since, "since")
    )
    process.connect()
    rows = session.current().client.call(request).rows if launch.has_ever_run() else ()
    keys = ("queue", "group", "resource") if by == "group" else ("queue", "resource")
    sums: defaultdict[tuple[str, ...], defaultdict[str, float]] = defaultdict(
        lambda: defaultdict(float)
    )
    for row in rows:
        total = sums[tuple(getattr(row, key) for key in keys)]
        total["hours"] += row.held / _HOUR_S
        total["guaranteed"] += (row.held - row.borrowed) / _HOUR_S
        total["borrowed"] += row.borrowed / _HOUR_S
        total["idle"] += row.idle / _HOUR_S
    return [{**dict(zip(keys, names, strict=True)), **sums[names]} for names in sorted(sums)]
