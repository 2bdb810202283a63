"""Tune forgives a preempted trial, except while the trial is being restored. This does that too."""

from __future__ import annotations

from typing import Any

from ray.exceptions import RayActorError

from ray_pg_resize.compat.libraries import share


def forgive_preempted_restores(module: Any, job: share.Job) -> None:
    trial = module.Trial
    count, count_unless_preempted = trial._handle_restore_error, trial._handle_ray_actor_error

    def handle_restore_error(self: Any, error: Any) -> None:
        preempted = isinstance(error, RayActorError) and error.preempted
        (count_unless_preempted if preempted else count)(self, error)

    trial._handle_restore_error = handle_restore_error
