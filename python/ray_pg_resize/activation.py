"""How the package becomes active in a process whose own code may never import it."""

import functools
from typing import Any, TypeVar

from ray_pg_resize.compat import libraries, process, sigterm
from ray_pg_resize.submission import context, hooks, job

T = TypeVar("T")


def handle_for(group_id: Any) -> Any:
    from ray_pg_resize import group  # Most workers never need it.

    return group.handle_for(group_id)


def arrive(value: T) -> T:
    """Runs in a worker as it loads a function or class for a resizable group."""
    hooks.activate(handle_for)
    context.note_work_sent()
    sigterm.exit_at_once_between_tasks()
    return value


def _fixed_group(*args: Any, **kwargs: Any) -> Any:
    from ray_pg_resize import creating  # Most workers never need it.

    return creating.fixed_group(*args, **kwargs)


@functools.cache
def activate_for_a_job() -> None:
    from ray_pg_resize.submission import installing, lending

    hooks.activate(handle_for)
    installing.install_for_a_job(_fixed_group)
    libraries.adapt_to_a_job(job.ForLibraries())
    if process.in_worker() and not process.in_actor():
        lending.Lender()


def arrive_in_a_job(value: T, limit: dict[str, float]) -> T:
    """Runs in a worker as it loads a job's function, or with None a class.

    A class is also loaded by whoever is given an actor's handle, who may be in another job.
    """
    if value is not None or process.is_loading_own_class():
        job.begin_in_worker(limit)
        activate_for_a_job()
        sigterm.exit_at_once_between_tasks()
    return value
