"""Grows a group with this process's backlog, and drains the bundles that stay idle."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ray_pg_resize import errors
from ray_pg_resize._core import check_group
from ray_pg_resize.bundle import Bundle, BundleState
from ray_pg_resize.client import _view, arguments, session
from ray_pg_resize.client.sizing import Difference, Shape, Sizer, SizingThread, shape_of
from ray_pg_resize.protos import records_pb2, service_pb2
from ray_pg_resize.submission import dispatcher, routing

logger = logging.getLogger("ray_pg_resize")

_GROW_AT_MOST_EVERY_S = 0.05
_REST_AFTER_REFUSAL_S = 10


class Autoscaling:
    def __init__(
        self,
        queue: dispatcher.Queue,
        bundle: Mapping[str, float] | None,
        sizes: range,
        idle_timeout_s: float,
    ) -> None:
        self._queue, self._group, self._sizer = queue, queue.group, Sizer(queue.group)
        self._sizes, self._idle_timeout_s = sizes, idle_timeout_s
        self._infeasible = session.current().infeasible
        specs = list(map(records_pb2.BundleSpec.FromString, set(self._sizer.shapes().values())))
        if bundle is not None:
            resources = {name: amount for name, amount in bundle.items() if amount}
            specs = [each for each in specs if each.parts[0].resources == resources]
            specs = specs or [records_pb2.BundleSpec(parts=[{"resources": resources}])]
        if len(specs) != 1:
            raise ValueError(
                f"The group has {'several shapes or selectors' if specs else 'no bundles'}, so it "
                "is not clear what to add. Name the shape, as in bundle={'CPU': 1}."
            )
        self._shape, self._resources = shape_of(specs[0]), dict(specs[0].parts[0].resources)
        self._added: set[int] = set()
        self._idle_since: dict[int, float] = {}
        self._thread, self._closers = SizingThread(self._run_round), session.current().closers
        self._closers.append(self.stop)
        self.wake()  # This starts the thread, so it comes before the dispatcher can call it.
        with queue.lock:
            queue.size_with([*queue.sizings, self])

    def wake(self) -> None:
        self._thread.wake()

    def stop(self) -> None:
        """Adds what the backlog still needs, or gives back what is idle without more waiting."""
        if self._thread.stopping:
            return
        self._queue.dispatcher.catch_up()
        self._thread.stop()
        self._closers.remove(self.stop)
        with self._queue.lock:
            self._queue.size_with([each for each in self._queue.sizings if each is not self])

    def may_come(self, need: _view.Need) -> bool:
        return self._share_of_a_bundle(need) is not None

    def _share_of_a_bundle(self, need: _view.Need) -> float | None:
        """None if the need does not fit the shape."""
        fit = [self._resources.get(name, 0) / each for name, each in need.amounts.items() if each]
        at_once = math.floor(min(fit) + 1e-9) if fit else math.inf
        return 1 / at_once if at_once else None

    def _run_round(self) -> float:
        try:
            added = self._sizer.reconcile(self._difference)
            self._added.update(added)
            self._infeasible.note_added(self._group.id, added)
        except errors.ResizeError:
            pass  # It passes with time, or the group is gone and the backlog fails.
        except ValueError as error:
            logger.warning(
                "Autoscaling could not resize placement group %s: %s", self._group.id, error
            )
            return _REST_AFTER_REFUSAL_S
        return _GROW_AT_MOST_EVERY_S

    def _difference(self, shapes: dict[int, Shape]) -> Difference:
        bundles = (self._group.bundle(i) for i, shape in shapes.items() if shape == self._shape)
        own, (needs, version) = [each for each in bundles if each], self._queue.demand
        for index in self._queue.last_used.keys() - shapes.keys():
            del self._queue.last_used[index]
        self._added &= shapes.keys()
        stale = needs and version != self._group.view.version and not self._thread.stopping
        if self._group.view.removed or stale:
            # A bundle may have turned ready since. The dispatcher is about to look again.
            return Difference(Counter())
        demand = sum((self._share_of_a_bundle(need) or 0) * n for need, n in needs.items())
        waiting = any(map(self.may_come, needs))
        # A task waits only if every ready bundle is full.
        ready = sum(each.state == BundleState.READY for each in own)
        wanted = max(ready + math.ceil(demand - 1e-9), 1) if waiting else 0
        least = self._sizes.start
        if self._thread.stopping and any(map(self.may_come, self._queue.needs())):
            least = max(least, 1)  # Nothing will add one for work that still waits for arguments.
        wanted = min(max(wanted, least), self._sizes.stop - 1)
        if waiting or len(own) <= least:
            self._idle_since.clear()
            return Difference(Counter({self._shape: wanted - len(own)}))
        return Difference(Counter(), self._surplus(own, least))

    def _surplus(self, own: list[Bundle], least: int) -> list[int]:
        """Those that have been idle for long enough, the first to go first."""
        request = service_pb2.GetGroupRequest(group_id=self._group.id, with_idle=True)
        answer = self._group.call(request)
        now, idle, records = time.monotonic(), set(answer.idle), answer.update.bundles
        # A replacement is left alone for as long as the bundle that it stands for is there.
        live = {each.index for each in records}
        stand_ins = [r for r in records if r.HasField("replaces") and r.replaces.index in live]
        idle -= {each.index for each in stand_ins}
        moves = {each.index for each in stand_ins if each.replaces.off_node_ids}
        own = [each for each in own if each.index not in moves]
        self._idle_since = {
            each.index: max(
                self._idle_since.get(each.index, now),
                min(self._queue.last_used.get(each.index, 0), now),
            )
            for each in own
            if each.index in idle
        }
        quiet_s = 0 if self._thread.stopping else self._idle_timeout_s
        quiet = {index for index, since in self._idle_since.items() if now - since >= quiet_s}
        # Another group is draining for these, and is spared if they go in time.
        quiet |= self._added & {
            r.index for r in records if r.aimed_at and (r.index in idle or not r.used)
        }
        own.sort(key=lambda each: (each.state == BundleState.READY, -each.index))
        return [each.index for each in own if each.index in quiet][: max(len(own) - least, 0)]


def start(
    group_id: str, min_bundles: Any, max_bundles: Any, bundle: Any, idle_timeout_s: Any
) -> Autoscaling:
    group = routing.join(group_id)
    specs = arguments.bundle_specs([bundle], None) if bundle is not None else []
    if why := check_group(group.settings, specs):
        raise ValueError(why)
    if max_bundles is None:
        raise ValueError("min_bundles and bundle need max_bundles, which turns sizing on.")
    least = 0 if min_bundles is None else arguments.integer(min_bundles, "min_bundles")
    most = arguments.integer(max_bundles, "max_bundles")
    if not 0 <= least <= most <= arguments.MOST_BUNDLES or most == 0:
        raise ValueError(
            f"Invalid min_bundles {least} and max_bundles {most}: max_bundles must be 1 to "
            f"{arguments.MOST_BUNDLES}, and min_bundles 0 to max_bundles."
        )
    quiet_s = arguments.seconds(idle_timeout_s, "idle_timeout_s")
    return Autoscaling(dispatcher.queue_of(group), bundle, range(least, most + 1), quiet_s)
