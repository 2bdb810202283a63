"""Gives this process's job its WORK group, and asks the service about the job."""

from __future__ import annotations

import math
import threading
import time
import weakref

from ray_pg_resize import errors
from ray_pg_resize.client import arguments, groups, job_settings, session
from ray_pg_resize.compat import process
from ray_pg_resize.protocol import DEFAULT_QUEUE, ids
from ray_pg_resize.protos import broker_pb2, records_pb2, service_pb2

_GOOD_FOR_S = 0.5
# Libraries ask in their scheduling loops, which go on with the last answer if the service is away.
_QUICK_CALL_S = 2.0
_PREEMPTED_WITHIN_S = 300
_OUSTED = records_pb2.Decision.PREEMPTED, records_pb2.Decision.MOVED


class Job:
    def __init__(self, here: session.Session) -> None:
        self._client = here.client
        self.group_id = ids.work_group_of(process.job_id())
        self._lock = threading.Lock()
        self._enrolled: dict[str, float] | Exception | None = None
        self._room: service_pb2.GetJobReply | None = None
        self._read_at = -math.inf

    def enrol(self, settings: str) -> dict[str, float]:
        """For the driver. It returns the limit that the job began with."""
        if self._enrolled is None:
            with self._lock:
                if self._enrolled is None:
                    self._enrolled = self._create_group(settings)
        if isinstance(self._enrolled, Exception):
            raise self._enrolled.with_traceback(None)
        return self._enrolled

    def _create_group(self, text: str) -> dict[str, float] | Exception:
        """Its id is given, and Ray takes an id only once. So a refusal is final."""
        given = job_settings.read(text)
        if (queue := arguments.queue_or_the_jobs(given.pop("queue", None))) not in (
            None,
            DEFAULT_QUEUE,
        ):
            given["queue"] = queue
        broker = session.current().broker
        broker.reconnect()  # It removes the group in the end, so it must be there first.
        settings = records_pb2.GroupSettings(name=f"job-{process.job_id()}", role=records_pb2.WORK)
        try:
            groups.create(settings, [], detached=True, sharing=arguments.sharing(**given))
            broker.call(broker_pb2.OpenJobRequest(group_id=self.group_id))
        except (errors.ResizeError, ValueError) as error:
            return error
        return dict(given.get("limit", {}))

    def room(self) -> service_pb2.GetJobReply:
        if self._room is None or time.monotonic() >= self._read_at + _GOOD_FOR_S:
            request = service_pb2.GetJobRequest(group_id=self.group_id, with_room=True)
            try:
                self._room = self._client.call(request, _QUICK_CALL_S if self._room else None)
            except errors.ServiceUnavailableError:
                if self._room is None:
                    raise
            self._read_at = time.monotonic()
        assert self._room is not None
        return self._room

    def has_preempted(self, actor_id: str) -> bool:
        since_ms = int(1000 * (time.time() - _PREEMPTED_WITHIN_S))
        request = service_pb2.GetHistoryRequest(actor_id=actor_id, since_ms=since_ms)
        try:
            return any(each.event in _OUSTED for each in self._client.call(request).decisions)
        except errors.ServiceUnavailableError:
            return False


_jobs: weakref.WeakKeyDictionary[session.Session, Job] = weakref.WeakKeyDictionary()


def current() -> Job:
    here = session.current()
    return _jobs.get(here) or _jobs.setdefault(here, Job(here))
