"""Reads the errors of calls to actors."""

from __future__ import annotations

from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, RayError, RayTaskError

#: The actor or its result is gone, unless the error is a RayTaskError too: then the method raised.
LOSSES = RayActorError, OutOfMemoryError, ObjectLostError


def cause_of(error: BaseException) -> BaseException:
    """The exception that users' code raised, if Ray's wraps one. Ray's has the remote traceback."""
    wrapper = error.args[0] if isinstance(error, RayActorError) and error.args else error
    if not isinstance(wrapper, RayTaskError):
        return error
    cause: BaseException = wrapper.cause
    cause.__cause__ = RayError(str(wrapper))
    return cause
