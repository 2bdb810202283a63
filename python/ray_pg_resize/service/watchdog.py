"""Kills a process whose event loop is frozen, so that Ray restarts it. Ray takes it for alive.

The watcher is this file, as a script that imports only the standard library. It counts its own
looks rather than the time, so a pause of the whole machine kills nothing.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys

_BEAT_EVERY_S = 1.0
_LOOK_EVERY_S = 0.5
# A loop that is running, or waiting for a CPU or the disk, is only slow, unless it never returns.
_MOST_IDLE_LOOKS, _MOST_LOOKS = 24, 240


def start(name: str) -> None:
    """For the event loop of this thread."""
    import asyncio
    import subprocess
    import threading

    watcher = subprocess.Popen(
        [
            sys.executable,
            "-I",
            "-S",
            __file__,
            name,
            f"{os.getpid()}",
            f"{threading.get_native_id()}",
        ],
        stdin=subprocess.PIPE,
        start_new_session=True,
    )
    pipe = watcher.stdin
    assert pipe is not None
    os.set_blocking(pipe.fileno(), False)

    def beat() -> None:
        with contextlib.suppress(OSError):  # The watcher is stopped, or has gone.
            os.write(pipe.fileno(), b".")
        asyncio.get_running_loop().call_later(_BEAT_EVERY_S, beat)

    beat()


def _is_working(pid: int, thread_id: int) -> bool:
    with open(f"/proc/{pid}/task/{thread_id}/stat", "rb") as stat:
        return stat.read().rpartition(b")")[2].split()[0] in (b"R", b"D")


def _watch(name: str, pid: int, thread_id: int) -> None:
    looks = idle_looks = 0
    while idle_looks < _MOST_IDLE_LOOKS and looks < _MOST_LOOKS:
        if not select.select([0], [], [], _LOOK_EVERY_S)[0]:
            looks, idle_looks = looks + 1, 0 if _is_working(pid, thread_id) else idle_looks + 1
        elif os.read(0, 4096):
            looks = idle_looks = 0
        else:
            return
    if os.getppid() == pid:
        why = f"has been frozen for {looks * _LOOK_EVERY_S:g} s"
        print(f"The ray-pg-resize {name} {why}. Restarting it.", file=sys.stderr, flush=True)
        os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
        _watch(sys.argv[1], *map(int, sys.argv[2:]))
