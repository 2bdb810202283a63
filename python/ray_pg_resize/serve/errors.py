from __future__ import annotations

from typing import Any


class DeploymentException(RuntimeError):
    """An application did not come up. Like the errors of ``serve.run``, it is a RuntimeError."""


class DeploymentTimeout(DeploymentException, TimeoutError):
    """It was not running when the time was up. Serve keeps trying. It is a TimeoutError too."""


class InsufficientResources(DeploymentException):
    """No node, and none that the cluster autoscaler can add, could ever hold a replica.

    It has the ``application``, the ``deployment``, and a replica's ``request``.
    """

    def __init__(
        self, application: str, deployment: str, request: dict[str, float], resource: str, why: str
    ) -> None:
        super().__init__(
            f"Deployment {deployment!r} of application {application!r} can never start: each "
            f"replica needs {request} on one node, and {why}. Ask for less or add such a node. "
            "Serve keeps trying until the application is deleted, and fail_fast=False waits for it."
        )
        self.application, self.deployment, self.request = application, deployment, request
        #: The scarce resource, or the label that rules out the nodes that are large enough.
        self.resource = resource
        self._why = why

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (
            self.application,
            self.deployment,
            self.request,
            self.resource,
            self._why,
        )


class FailedDeployment(DeploymentException):
    """A constructor kept failing, or a setting was refused.

    It has the ``application``, the ``deployment`` and the ``traceback``. ``deployment`` is None if
    the application failed before it had any, as on an import error.
    """

    def __init__(self, application: str, deployment: str | None, traceback: str) -> None:
        subject = f"Deployment {deployment!r} of application" if deployment else "Application"
        super().__init__(f"{subject} {application!r} failed: {traceback}")
        self.application, self.deployment, self.traceback = application, deployment, traceback

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.application, self.deployment, self.traceback)
