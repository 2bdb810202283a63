"""Pieces of what is printed for people."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from ray_pg_resize.bundle import counts_of, settings_of, unix_seconds

if TYPE_CHECKING:
    from ray_pg_resize.protos import records_pb2, service_pb2


def printable(text: str) -> str:
    """With control characters spelled out, so that a name cannot steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def ranges(indexes: Iterable[int]) -> str:
    """Ascending indexes, as "0, 2-5"."""
    runs = itertools.groupby(enumerate(indexes), lambda pair: pair[1] - pair[0])
    spans = [[index for _, index in run] for _, run in runs]
    return ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def bundles_named(indexes: Iterable[int]) -> str:
    listed = list(indexes)
    return f"bundle{'s' * (len(listed) > 1)} {ranges(listed)}"


def group_named(name: str, group_id: str, priority: int, queue: str | None = None) -> str:
    in_queue = f"queue {queue!r}, " * bool(queue)
    return f"group {repr(name) if name else group_id[:12]} ({in_queue}priority {priority})"


def amounts_in_words(resources: Mapping[str, float]) -> str:
    return "{" + ", ".join(f"{name!r}: {resources[name]:.14g}" for name in sorted(resources)) + "}"


def queue_in_words(queue: records_pb2.Queue) -> str:
    limit = f"limit {amounts_in_words(queue.limit)}, " * bool(queue.limit)
    return (
        f"guarantee {amounts_in_words(queue.guarantee)}, {limit}weight {queue.weight:g}, "
        f"priority {queue.priority} and at most {queue.max_notice_s:g} s notice"
    )


def sharing_in_words(sharing: records_pb2.Sharing) -> str:
    """Such as "priority 2, preemptible down to 4 with 60 s notice"."""
    own = settings_of(sharing)
    floor = f" down to {own['min_bundles']}" if own["min_bundles"] else ""
    yields = f", preemptible{floor} with {own['notice_s']:g} s notice"
    queue = f"queue {sharing.queue!r}, " * bool(sharing.queue)
    limit = f", limit {amounts_in_words(own['limit'])}" if "limit" in own else ""
    return f"{queue}priority {own['priority']}{yields * own['preemptible']}{limit}"


def until(time_ms: int) -> str:
    """Such as "until 14:03:20, 42 s from now", in local time."""
    if (at := unix_seconds(time_ms)) is None:
        return "until idle"
    clock = time.strftime("%H:%M:%S", time.localtime(at))
    return f"until {clock}, {max(at - time.time(), 0):.0f} s from now"


def state_counts(summary: service_pb2.GroupSummary) -> str:
    """Such as "3 ready, 1 pending"."""
    counts = counts_of(summary.bundles_by_state)
    in_order = sorted(counts, key=lambda state: state != "READY")
    return ", ".join(f"{counts[s]} {s.lower()}" for s in in_order if counts[s]) or "none"


def waiting_work(waiting: service_pb2.WaitingWork) -> str:
    """Such as "12 tasks and 1 actor". Empty if there is none."""
    counts = {"task": waiting.tasks, "actor": waiting.actors}
    return " and ".join(f"{n:,} {kind}{'s' * (n > 1)}" for kind, n in counts.items() if n)
