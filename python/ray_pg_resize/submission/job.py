"""Whether this code works for a job that has settings of its own.

The driver has them from its environment. A worker learns of them as it loads the job's work. Every
worker in a group imports this, so it imports little.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ray_pg_resize.compat import process
from ray_pg_resize.protocol import JOB_VARIABLE, pickles

if TYPE_CHECKING:
    from ray_pg_resize.client.job import Job
    from ray_pg_resize.protos.service_pb2 import GetJobReply

_settings = ""
# In a worker: the limit that the job began with.
_limit: dict[str, float] | None = None


def begin_in_driver(settings: str) -> None:
    global _settings
    _settings = settings


def begin_in_worker(limit: dict[str, float]) -> None:
    global _limit
    _limit = limit


def is_on() -> bool:
    if not _settings:
        return _limit is not None
    if process.is_ray_client():
        raise process.RayClientError(
            f"{JOB_VARIABLE} does not work over Ray Client (ray://). Set it on the cluster's "
            "nodes, or run the script with Ray Jobs."
        )
    return not process.is_rays_own_job()


def _current() -> Job:
    from ray_pg_resize.client import job  # Most workers never need it.

    return job.current()


def first_limit() -> dict[str, float]:
    """The one that the job began with. A driver's first call enrols the job."""
    return _current().enrol(_settings) if _settings else _limit or {}


def enrolled() -> Job:
    first_limit()
    return _current()


def carrying(value: Any) -> Any:
    """What to pickle for a worker, in place of a function or of a class's note."""
    return pickles.in_a_job(value, first_limit()) if is_on() else value


class ForLibraries:
    def room(self) -> GetJobReply | None:
        return enrolled().room() if is_on() else None

    def has_preempted(self, actor_id: str) -> bool:
        return is_on() and process.worker.connected and enrolled().has_preempted(actor_id)
