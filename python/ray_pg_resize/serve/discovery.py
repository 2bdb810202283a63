"""What a user's process can tell about the running controller."""

from __future__ import annotations

import contextlib
from typing import Any

from ray_pg_resize import protocol
from ray_pg_resize.client import remote
from ray_pg_resize.client.groups import summaries
from ray_pg_resize.compat import process, serve
from ray_pg_resize.protos import service_pb2
from ray_pg_resize.serve import settings
from ray_pg_resize.serve.controller.groups import manager_name
from ray_pg_resize.serve.controller.start import ENABLED_KEY, enabled_mark
from ray_pg_resize.serve.errors import DeploymentException

CALLBACK = "ray_pg_resize.serve.enable"
NOT_ENABLED = (
    "Serve's controller is running without ray-pg-resize, so elastic deployments would be "
    "scheduled as plain ones. Install the package on the head node, and restart the controller, "
    "which keeps its replicas: ray-pg-resize serve restart-controller. If it stays off, "
    f"{serve.CALLBACK_VARIABLE} is set to nothing there, or its log says why."
)
OUTDATED = (
    "Serve's controller runs a release of ray-pg-resize with another protocol, so it can start no "
    "elastic replica. Restart it, which keeps its replicas: ray-pg-resize serve restart-controller"
)


def why_off() -> str:
    """Empty if the integration is on, or if there is no controller."""
    controller_id = serve.controller_id()
    mark = process.kv_get(ENABLED_KEY, protocol.NAMESPACE, 30) or b""
    if controller_id is None or mark == enabled_mark(controller_id):
        return ""
    return OUTDATED if mark.startswith(controller_id.encode()) else NOT_ENABLED


def require_integration() -> None:
    if why := why_off():
        raise DeploymentException(why)


@remote.on_cluster
def is_outdated() -> bool:
    return why_off() == OUTDATED


@remote.on_cluster
def restart_controller() -> None:
    """On the release that the head now has."""
    if serve.controller_id() is None:
        raise ValueError("Serve is not running.")
    serve.restart_controller()
    if is_outdated():
        raise ValueError(
            "Serve's controller has restarted, but not on this release. Install release "
            f"{protocol.RELEASE} on the head node, and in the controller's runtime environment."
        )
    if why_off():
        raise ValueError(
            "Serve's controller has restarted, but without ray-pg-resize. Either the head node "
            f"lacks the package, {serve.CALLBACK_VARIABLE} is empty, or its log says why."
        )


def groups() -> dict[str, service_pb2.GroupSummary]:
    """The controller's, by name."""
    manager = manager_name(serve.controller_id() or "")
    own = (each for each in summaries() if each.group.settings.manager == manager)
    return {each.group.settings.name: each for each in own}


def group_name(app: str, deployment: dict[str, Any]) -> str | None:
    """For a deployment as the REST API describes it. None unless it is validly elastic."""
    with contextlib.suppress(ValueError):
        config = deployment["deployment_config"]
        if found := settings.read(settings.variables_of(config.get("ray_actor_options"))):
            return found.group_name(app, deployment["name"], config.get("max_replicas_per_node"))
    return None


def find_deployment(app: str, deployment: str) -> dict[str, Any]:
    """As the REST API describes it."""
    require_integration()
    applications = serve.applications()
    if app not in applications:
        raise ValueError(f"There is no application {app!r}. Serve has {sorted(applications)}.")
    deployments: dict[str, dict[str, Any]] = applications[app]["deployments"]
    if deployment not in deployments:
        raise ValueError(f"{app!r} has no deployment {deployment!r}, only {sorted(deployments)}.")
    return deployments[deployment]


@remote.on_cluster
def application_names() -> list[str]:
    return list(serve.applications())


@remote.on_cluster
def groups_named(name: str) -> list[service_pb2.GroupSummary] | None:
    """Those of an application, or of APP/DEPLOYMENT. None if Serve has no such thing."""
    names = [
        group_name(app, each)
        for app, described in serve.applications().items()
        for each in described["deployments"].values()
        if name in (app, f"{app}/{each['name']}")
    ]
    return [summary for key, summary in groups().items() if key in names] if names else None


@remote.on_cluster
def deployments_in(name: str) -> list[str]:
    """Those that use the group of that name, each as APP/DEPLOYMENT."""
    return [
        f"{app}/{each['name']}"
        for app, described in serve.applications().items()
        for each in described["deployments"].values()
        if group_name(app, each) == name
    ]
