"""Has ``ray.util.placement_group`` make groups of ours.

After ``install`` they are resizable, for all but Ray's own libraries. In a job that has settings of
its own, the others stand in for native ones.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import ray

from ray_pg_resize.compat.redirect import Redirect
from ray_pg_resize.submission import hooks, job

Create = Callable[..., Any]

_rays_own = Redirect(ray.util.placement_group)
_resizable: Create | None = None
_fixed: Create | None = None


def _by_caller(*args: Any, **kwargs: Any) -> Any:
    # Frame 1 is ray.util.placement_group itself.
    caller = sys._getframe(2).f_globals.get("__name__", "")
    if _resizable and caller.partition(".")[0] != "ray":
        return _resizable(*args, **kwargs)
    return (_fixed if _fixed and job.is_on() else _rays_own.original)(*args, **kwargs)


def install(create: Create, make_handle: hooks.MakeHandle) -> None:
    global _resizable
    hooks.activate(make_handle)
    _resizable = create
    _rays_own.to(_by_caller)


def install_for_a_job(create: Create) -> None:
    global _fixed
    _fixed = create
    _rays_own.to(_by_caller)


def uninstall() -> None:
    global _resizable
    _resizable = None
    if _fixed is None:
        _rays_own.undo()
