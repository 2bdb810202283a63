"""Keeps a worker that is being ended from cancelling its owner's queue.

A raylet ends the worker of a removed carrier with SIGTERM. If that comes between two tasks, Ray's
worker takes a while to exit, and meanwhile answers each task that it is sent as cancelled. The
owner retries none of those, and sends the next.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from types import FrameType

from ray_pg_resize.compat import process, require

require(process.worker_module.Worker, "main_loop")


def exit_at_once_between_tasks() -> None:
    """The owner then takes it for a worker that has died. A running task still gets SystemExit."""
    rays_own = signal.getsignal(signal.SIGTERM)
    if not (
        callable(rays_own)
        and getattr(rays_own, "__module__", "") == process.worker_module.__name__
        and process.in_worker()
        and threading.current_thread() is threading.main_thread()
    ):
        return

    def on_sigterm(number: int, frame: FrameType | None) -> None:
        is_waiting = frame and frame.f_code is process.worker_module.Worker.main_loop.__code__
        # It may have become an actor. The core worker, which could tell, may be gone by now.
        if is_waiting and not process.worker.actors:
            for child in process.psutil.Process().children():  # As Ray's own exit does.
                with contextlib.suppress(process.psutil.Error):
                    child.kill()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        rays_own(number, frame)

    signal.signal(signal.SIGTERM, on_sigterm)
