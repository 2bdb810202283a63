"""Keeps the notes of Ray's C++ side, which no Python logger reaches, out of the output."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def starting_ray() -> Iterator[None]:
    """Ray logs to standard output, where it would spoil JSON, unless a variable says otherwise.

    It then announces that variable on standard error, so this shuts that while Ray starts.
    """
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
