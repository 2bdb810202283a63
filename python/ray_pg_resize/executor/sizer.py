"""Grows a group with an executor's backlog, and drains the bundles that stay idle."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ray_pg_resize import errors
from ray_pg_resize.bundle import Bundle, BundleState
from ray_pg_resize.protos import records_pb2, service_pb2
from ray_pg_resize.worker import _view
from ray_pg_resize.worker.membership import Membership

if TYPE_CHECKING:
    from ray_pg_resize.executor.dispatcher import Dispatcher
    from ray_pg_resize.group import ResizablePlacementGroup

logger = logging.getLogger("ray_pg_resize")

_ROUND_EVERY_S = 0.5
_GROW_AT_MOST_EVERY_S = 0.05


class Sizer:
    def __init__(
        self,
        group: ResizablePlacementGroup,
        membership: Membership,
        bundle: Mapping[str, float] | None,
        sizes: range,
        idle_timeout_s: float,
    ) -> None:
        self._group, self._membership = group, membership
        self._sizes, self._idle_timeout_s = sizes, idle_timeout_s
        parts = list(self._parts().values())
        if bundle is not None:
            shape = {name: amount for name, amount in bundle.items() if amount}
            parts = [each for each in parts if each.resources == shape]
            parts = parts or [records_pb2.Part(resources=shape)]
        if not parts or any(each != parts[0] for each in parts):
            raise ValueError(
                f"The group has {'several shapes or selectors' if parts else 'no bundles'}, so the "
                "executor cannot tell what to add. Name the shape, as in bundle={'CPU': 1}."
            )
        self._part, self._shape = parts[0], dict(parts[0].resources)
        # Whether each bundle has that shape and selector. The view knows no selectors.
        self._is_own: dict[int, bool] = {}
        self._idle_since: dict[int, float] = {}
        self._woken = threading.Event()
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def share_of_a_bundle(self, need: _view.Need) -> float | None:
        """None if the need does not fit the shape."""
        fit = [self._shape.get(name, 0) / amount for name, amount in need.amounts.items() if amount]
        at_once = math.floor(min(fit) + 1e-9) if fit else math.inf
        return 1 / at_once if at_once else None

    def start(self, dispatcher: Dispatcher) -> None:
        self._thread = threading.Thread(
            target=self._run, args=[dispatcher], name="rpg-sizer", daemon=True
        )
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        """Gives back what is idle, without waiting for the quiet time."""
        self._stopped.set()
        self._woken.set()
        if self._thread is not None:
            self._thread.join()

    def _run(self, dispatcher: Dispatcher) -> None:
        while True:
            last = self._stopped.is_set()
            self._woken.clear()
            try:
                self._adjust(dispatcher, 0 if last else self._idle_timeout_s)
            except errors.GroupRemovedError:
                return
            except (errors.GroupSchedulingError, errors.ServiceUnavailableError):
                pass  # Both pass with time.
            except ValueError as error:
                logger.warning("The executor could not resize its group: %s", error)
                self._stopped.wait(10)
            if last:
                return
            self._stopped.wait(_GROW_AT_MOST_EVERY_S)
            self._woken.wait(_ROUND_EVERY_S)

    def _parts(self) -> dict[int, records_pb2.Part]:
        request = service_pb2.GetGroupRequest(group_id=self._membership.group_id)
        records = self._membership.session.call(request).update.bundles
        return {each.index: each.spec.parts[0] for each in records if each.state != each.DRAINING}

    def _own(self) -> list[Bundle]:
        indexes = self._membership.view.indexes(False)
        if not self._is_own.keys() >= set(indexes):
            self._is_own = {index: part == self._part for index, part in self._parts().items()}
        bundles = (self._membership.bundle(index) for index in indexes if self._is_own.get(index))
        return [each for each in bundles if each]

    def _adjust(self, dispatcher: Dispatcher, quiet_s: float) -> None:
        own, (needs, version) = self._own(), dispatcher.backlog
        if needs and version != self._membership.view.version:
            return  # A bundle may have turned ready since. The dispatcher is about to look again.
        demand = sum((self.share_of_a_bundle(need) or 0) * n for need, n in needs)
        waiting = any(self.share_of_a_bundle(need) is not None for need, _ in needs)
        # A task waits only if every ready bundle is full.
        ready = sum(each.state == BundleState.READY for each in own)
        wanted = max(ready + math.ceil(demand - 1e-9), 1) if waiting else 0
        wanted = min(max(wanted, self._sizes.start), self._sizes.stop - 1)
        if wanted > len(own):
            # With a drain, in case someone else has grown the group further meanwhile.
            selector = self._part.label_selector
            self._group.resize(
                wanted, self._shape, label_selector=selector, drain_timeout_s=math.inf
            )
        if waiting or len(own) <= self._sizes.start:
            return self._idle_since.clear()

        now, indexes = time.monotonic(), {each.index for each in own}
        idle = [each for each in self._group.bundles(idle=True) if each.index in indexes]
        self._idle_since = {
            each.index: max(
                self._idle_since.get(each.index, now),
                min(dispatcher.last_used.get(each.index, 0), now),
            )
            for each in idle
        }
        quiet = [each for each in idle if now - self._idle_since[each.index] >= quiet_s]
        quiet.sort(key=lambda each: (each.state == BundleState.READY, -each.index))
        if quiet:
            surplus = quiet[: len(own) - self._sizes.start]
            self._group.remove_bundles(surplus, drain_timeout_s=math.inf)
