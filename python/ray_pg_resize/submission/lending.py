"""Tells the broker for how long a job's task is blocked, so that other work may have its CPUs."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

from ray_pg_resize import errors
from ray_pg_resize.compat import blocking, process
from ray_pg_resize.protocol import ids

# It goes by samples, so that a short wait costs no call, and a task that polls counts as blocked.
_SAMPLE_EVERY_S = 0.01
_CHECK_CALL_EVERY_S = 0.5


class Lender:
    def __init__(self) -> None:
        self._waits = 0
        self._changed = threading.Event()
        self._lease_id = b""
        self._call: Any = None
        threading.Thread(target=self._run, name="rpg-lending", daemon=True).start()
        blocking.count_waits(self._add)

    def _add(self, step: int) -> None:
        self._waits += step
        if (step > 0 or self._lease_id) and not self._changed.is_set():
            self._changed.set()

    def _sample(self) -> bool:
        time.sleep(_SAMPLE_EVERY_S)
        return self._waits > 0

    def _run(self) -> None:
        while True:
            self._changed.wait(_CHECK_CALL_EVERY_S if self._lease_id else None)
            self._changed.clear()
            if (blocked := self._sample()) != self._sample():
                self._changed.set()
                continue
            # Ray lends no CPUs of an actor, and itself lends those of a task in a group.
            lease_id = process.own_job_lease() if blocked else b""
            if lease_id != self._lease_id or (lease_id and (not self._call or self._call.done())):
                with contextlib.suppress(errors.ResizeError, ValueError):
                    self._lend(lease_id)
                if blocked != (self._waits > 0):
                    self._changed.set()

    def _lend(self, lease_id: bytes) -> None:
        from ray_pg_resize.client import session  # Most tasks never block.
        from ray_pg_resize.protos import broker_pb2

        failed = self._call is not None and not self._call.cancel()
        self._lease_id, self._call = lease_id, None
        if lease_id:
            broker = session.current().broker
            if failed:
                broker.reconnect()
            group_id = ids.work_group_of(process.job_id())
            request = broker_pb2.LendRequest(group_id=group_id, lease_id=lease_id)
            self._call = broker.start_call(request)
