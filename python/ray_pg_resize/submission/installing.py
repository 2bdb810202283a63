"""Has ``ray.util.placement_group`` make resizable groups, for all but Ray's own libraries."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import ray

from ray_pg_resize.compat.redirect import Redirect
from ray_pg_resize.submission import hooks

_rays_own = Redirect(ray.util.placement_group)

uninstall: Callable[[], None] = _rays_own.undo


def install(create: Callable[..., Any], make_handle: hooks.MakeHandle) -> None:
    def by_caller(*args: Any, **kwargs: Any) -> Any:
        # Frame 1 is ray.util.placement_group itself.
        caller = sys._getframe(2).f_globals.get("__name__", "")
        return (_rays_own.original if caller.partition(".")[0] == "ray" else create)(
            *args, **kwargs
        )

    hooks.activate(make_handle)
    _rays_own.to(by_caller)
