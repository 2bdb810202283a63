"""The package's errors. Bad arguments raise plain ValueError and TypeError."""

from typing import Any

from ray.exceptions import RaySystemError


class ResizeError(RaySystemError):
    """Base of the errors about resizable groups."""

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
    """The bundle was removed, is draining, or never existed."""


class GroupRemovedError(ResizeError):
    """The group was removed."""


class ServiceUnavailableError(ResizeError):
    """The service did not answer, cannot start, or speaks another protocol.

    After no answer, the call may or may not have been applied: read ``pg.bundles()``, or repeat a
    ``resize``.
    """
