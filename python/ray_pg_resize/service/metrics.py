"""The service's metrics, which Ray exports with its own."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import time
from collections.abc import Iterable
from urllib.parse import quote

from ray.util.metrics import Counter, Gauge, Histogram

from ray_pg_resize import jobs
from ray_pg_resize.bundle import BundleState, counts_of, queues_data
from ray_pg_resize.compat.async_gcs import AsyncGcs, GcsError
from ray_pg_resize.protos import records_pb2, service_pb2
from ray_pg_resize.service.host import Host

Decision = records_pb2.Decision
# Ray drops a gauge that is not set again between two of its reports, which are 10 s apart.
_UPDATE_EVERY_S = 5
_COUNT_RECORDS_EVERY_S = 60
_LOSSES = Decision.PREEMPTED, Decision.MOVED, Decision.LOST
_OTHER = "(other)"


def _label(name: str) -> str:
    return quote(name, safe="/:@ ")[:100] or "(unnamed)"


class Labels:
    """Gives only so many names a label of their own at a time, and the rest one between them."""

    def __init__(self, most: int, kept_s: float) -> None:
        self._most, self._kept_s = most, kept_s
        self._used_at: dict[str, float] = {}

    def of(self, name: str) -> str:
        label = _label(name)
        if label not in self._used_at and len(self._used_at) >= self._most:
            return _OTHER
        self._used_at[label] = time.monotonic()
        return label

    def in_use(self) -> set[str]:
        """Frees the others."""
        oldest = time.monotonic() - self._kept_s
        self._used_at = {label: at for label, at in self._used_at.items() if at > oldest}
        return {*self._used_at, _OTHER}


class GroupMetrics:
    """They are all gauges, because Ray would keep a counter's labels for ever."""

    def __init__(self) -> None:
        self._groups, self._resources = Labels(100, kept_s=60), Labels(16, kept_s=60)
        self._bundles = Gauge("pg_resize_group_bundles", "Bundles.", ("Group", "State"))
        self._held = Gauge("pg_resize_group_held", "In placed bundles.", ("Group", "Resource"))
        self._wanted = Gauge("pg_resize_group_wanted", "In waiting bundles.", ("Group", "Resource"))
        self._waited = Gauge("pg_resize_group_wait_seconds", "The longest wait.", ("Group",))
        self._losses = Gauge(
            "pg_resize_group_losses", "Bundles preempted, moved or lost so far.", ("Group", "Event")
        )
        self._lost: collections.Counter[tuple[str, int]] = collections.Counter()

    def record(self, decision: Decision) -> None:
        if decision.event in _LOSSES:
            self._lost[self._groups.of(decision.group.name), decision.event] += len(
                decision.indexes
            )

    def update(self, summaries: Iterable[service_pb2.GroupSummary]) -> None:
        sums: dict[tuple[Gauge, str, str, str], float] = collections.defaultdict(float)
        waited_s: dict[str, float] = {}
        for summary in summaries:
            group = self._groups.of(summary.group.settings.name)
            waited_s[group] = max(waited_s.get(group, 0), summary.waited_s)
            for state, count in counts_of(summary.bundles_by_state).items():
                sums[self._bundles, group, "State", state.value] += count
            for name in sorted({*summary.held, *summary.wanted}):
                if not name.startswith("node:") and (label := self._resources.of(name)) != _OTHER:
                    sums[self._held, group, "Resource", label] += summary.held.get(name, 0)
                    sums[self._wanted, group, "Resource", label] += summary.wanted.get(name, 0)
        self._resources.in_use()
        # Each starts at zero, or Prometheus would not see its first rise.
        lost = {(g, e): self._lost[g, e] for g in self._groups.in_use() for e in _LOSSES}
        self._lost = collections.Counter(lost)
        for (group, event), count in lost.items():
            self._losses.set(count, {"Group": group, "Event": Decision.Event.Name(event)})
        for (gauge, group, key, label), amount in sums.items():
            gauge.set(amount, {"Group": group, key: label})
        for group, seconds in waited_s.items():
            self._waited.set(seconds, {"Group": group})


class QueueMetrics:
    def __init__(self) -> None:
        self._queues = Labels(100, kept_s=60)
        described = {
            "guarantee": "What it is guaranteed.",
            "limit": "The most that it may hold.",
            "share": "What it may reclaim up to.",
            "held": "In placed bundles.",
            "borrowed": "Held beyond its guarantee.",
            "waiting": "In waiting bundles.",
        }
        self._gauges = {
            name: Gauge(f"pg_resize_queue_{name}", text, ("Queue", "Resource"))
            for name, text in described.items()
        }

    def update(self, answer: service_pb2.QueuesReply) -> None:
        sums: dict[tuple[str, str, str], float] = collections.defaultdict(float)
        for queue, data in queues_data(answer).items():
            label = self._queues.of(queue)
            for name in self._gauges:
                for resource, amount in data[name].items():
                    sums[name, label, _label(resource)] += amount
        self._queues.in_use()
        for (name, queue, resource), amount in sums.items():
            self._gauges[name].set(amount, {"Queue": queue, "Resource": resource})


class Metrics:
    def __init__(self, host: Host, gcs: AsyncGcs) -> None:
        self._host, self._gcs = host, gcs
        #: Requests that added or removed bundles since the last update.
        self.resizes = 0
        self._record_count: int | None = None
        self._by_group, self._priorities = GroupMetrics(), Labels(50, kept_s=float("inf"))
        self._by_queue = QueueMetrics()
        self._bundles = Gauge("pg_resize_bundles", "Bundles, by state.", ("State",))
        self._groups = Gauge("pg_resize_groups", "Resizable placement groups.")
        self._records = Gauge("pg_resize_gcs_records", "Native groups that the GCS remembers.")
        self._recoveries = Counter(
            "pg_resize_recoveries", "Bundles placed again, and restarts of the service.", ("Of",)
        )
        self._resizes = Counter("pg_resize_resizes", "Requests that added or removed bundles.")
        self._to_ready = Histogram(
            "pg_resize_time_to_ready_seconds",
            "From adding a bundle until it is ready.",
            boundaries=[0.005, 0.02, 0.1, 0.5, 2, 10, 60, 300, 1800],
            tag_keys=("Priority",),
        )
        self._by_event: dict[int, Counter] = {
            Decision.PREEMPTED: Counter(
                "pg_resize_preemptions", "Bundles preempted.", ("Priority",)
            ),
            Decision.MOVED: Counter("pg_resize_moves", "Bundles moved.", ("Priority",)),
        }

    def record(self, decision: Decision) -> None:
        self._by_group.record(decision)
        tags = {"Priority": self._priorities.of(str(decision.group.priority))}
        if decision.event in self._by_event:
            self._by_event[decision.event].inc(len(decision.indexes), tags)
        elif decision.HasField("waited_s"):
            for _ in decision.indexes:
                self._to_ready.observe(decision.waited_s, tags)
        elif decision.event == Decision.READY:
            self._recoveries.inc(len(decision.indexes), {"Of": "bundle"})

    def record_restart(self) -> None:
        self._recoveries.inc(1, {"Of": "service"})

    async def keep_counting_records(self) -> None:
        """The GCS reads them all for this, so it is given at most a hundredth of its time."""
        while True:
            began = time.monotonic()
            with contextlib.suppress(GcsError):
                self._record_count = await self._gcs.count_groups()
            await asyncio.sleep(max(_COUNT_RECORDS_EVERY_S, 100 * (time.monotonic() - began)))

    async def keep_current(self) -> None:
        while True:
            reply = await self._host.request(service_pb2.ListGroupsRequest())
            live = [
                summary
                for summary in reply.list_groups.groups
                if summary.group.state != records_pb2.GroupRecord.REMOVED
            ]
            live = jobs.folded(live)
            self._by_group.update(live)
            self._by_queue.update(
                (await self._host.request(service_pb2.ListQueuesRequest())).queues
            )
            self._groups.set(len(live))
            counts = [counts_of(summary.bundles_by_state) for summary in live]
            for state in set(BundleState) - {BundleState.REMOVED}:
                self._bundles.set(sum(each[state] for each in counts), {"State": state.value})
            if self.resizes:
                self._resizes.inc(self.resizes)
                self.resizes = 0
            if self._record_count is not None:
                self._records.set(self._record_count)
            await asyncio.sleep(_UPDATE_EVERY_S)
