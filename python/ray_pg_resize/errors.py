"""The package's errors. Bad arguments raise plain ValueError and TypeError."""

from typing import Any

from ray.exceptions import RaySystemError


class ResizeError(RaySystemError):
    """The base of the errors about resizable groups. It is a ``RaySystemError``.

    By itself, it means that the group belongs to Serve.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.args = (message,)

    def __str__(self) -> str:
        return str(self.client_exc)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.client_exc,)


class GroupSchedulingError(ResizeError):
    """The group cannot be resized yet, because its first bundles are not placed."""


class InvalidBundleIndexError(ResizeError, ValueError):
    """The bundle was removed, is draining, or never existed. It is also a ``ValueError``.

    Transferring or moving a bundle raises it too, if that is not READY or is being moved.
    """


class GroupRemovedError(ResizeError):
    """The group was removed."""


class ServiceUnavailableError(ResizeError):
    """The service did not answer in 30 s, cannot start, or has another protocol.

    It is also raised if the token is refused, or the broker cannot be reached. After no answer, the
    call may or may not have been applied: read ``pg.bundles()``, or repeat a ``resize``.
    """
