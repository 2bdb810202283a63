"""Marking deployments elastic, and running them."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Sequence
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from ray_pg_resize.client import arguments
from ray_pg_resize.compat import process
from ray_pg_resize.compat import serve as compat
from ray_pg_resize.group import ResizablePlacementGroup
from ray_pg_resize.serve import discovery, settings
from ray_pg_resize.serve.errors import DeploymentException
from ray_pg_resize.serve.waiting import wait_for_deployment

# A deployment that Serve has just accepted gets its group within a few of the controller's ticks.
_GROUP_APPEARS_WITHIN_S = 10


def elastic(
    *misplaced: object, strategy: str = "PACK", headroom: int = 0, group: str | None = None
) -> Callable[[serve.Deployment], serve.Deployment]:
    """Puts a deployment's replicas in a resizable group, one bundle each.

    It goes above ``@serve.deployment``, and works by setting the replicas' environment variables.
    So a later ``.options(ray_actor_options=...)`` undoes it.

    Args:
        strategy: How the replicas are placed: PACK, SPREAD, STRICT_PACK or STRICT_SPREAD.
        headroom: How many spare bundles to keep reserved for the next replicas.
        group: Deployments that name the same group share it, in one application or several.
    """
    if misplaced:
        raise TypeError("Write @rserve.elastic(), with brackets and keyword arguments only.")
    variables = {
        settings.STRATEGY: arguments.text(strategy, "strategy"),
        settings.HEADROOM: str(arguments.integer(headroom, "headroom")),
    }
    if group is not None:
        variables[settings.GROUP] = arguments.text(group, "group")
    settings.read(variables)

    def decorate(deployment: serve.Deployment) -> serve.Deployment:
        if not isinstance(deployment, serve.Deployment):
            raise TypeError(
                f"rserve.elastic() takes a deployment, not {deployment!r}. Put it above "
                "@serve.deployment."
            )
        options = copy.deepcopy(deployment.ray_actor_options or {})
        runtime_env = options["runtime_env"] = dict(options.get("runtime_env") or {})
        others = (runtime_env.get("env_vars") or {}).items()
        runtime_env["env_vars"] = {
            k: v for k, v in others if not settings.is_setting(k)
        } | variables
        return deployment.options(ray_actor_options=options)

    return decorate


def start(*, controller_options: Any = None, **options: Any) -> None:
    """``serve.start``, with the integration on.

    Raises DeploymentException if a controller is already running without it.
    """
    process.refuse_ray_client()
    if hasattr(controller_options, "model_dump"):
        controller_options = controller_options.model_dump()
    given = dict(controller_options or {})
    runtime_env = dict(given.get("runtime_env") or {})
    variables = {compat.CALLBACK_VARIABLE: discovery.CALLBACK, **runtime_env.get("env_vars", {})}
    given["runtime_env"] = {**runtime_env, "env_vars": variables}
    serve.start(controller_options=given, **options)
    if discovery.lacks_integration():
        raise DeploymentException(discovery.NOT_ENABLED)


def run_many(
    targets: Sequence[serve.RunTarget],
    *,
    blocking: bool = False,
    timeout_s: float | None = None,
    fail_fast: bool = True,
    controller_options: Any = None,
) -> list[DeploymentHandle[Any]]:
    """Starts the applications in parallel, waits for them, and returns a handle to each.

    ``timeout_s`` and ``fail_fast`` are those of ``wait_for_deployment``, whose errors this raises.
    """
    if timeout_s is not None:
        arguments.seconds(timeout_s, "timeout_s")
    start(proxy_location="EveryNode", controller_options=controller_options)
    handles = serve.run_many(
        targets, wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
    )
    wait_for_deployment([each.name for each in targets], timeout_s=timeout_s, fail_fast=fail_fast)
    while blocking:
        time.sleep(3600)
    return list(handles)


def run(
    target: serve.Application,
    blocking: bool = False,
    name: str = "default",
    route_prefix: str | None = "/",
    logging_config: Any = None,
    *,
    external_scaler_enabled: bool = False,
    timeout_s: float | None = None,
    fail_fast: bool = True,
    controller_options: Any = None,
) -> DeploymentHandle[Any]:
    """``serve.run``, with the integration on and with errors that say what to do."""
    (handle,) = run_many(
        [serve.RunTarget(target, name, route_prefix, logging_config, external_scaler_enabled)],
        blocking=blocking,
        timeout_s=timeout_s,
        fail_fast=fail_fast,
        controller_options=controller_options,
    )
    return handle


def placement_group_of(deployment: str, app: str = "default") -> ResizablePlacementGroup:
    """The group of an elastic deployment. Anyone may read it. Only Serve may change it."""
    process.connect()
    if discovery.lacks_integration():
        raise DeploymentException(discovery.NOT_ENABLED)
    deadline = time.monotonic() + _GROUP_APPEARS_WITHIN_S
    while True:
        applications = compat.applications()
        if app not in applications:
            raise ValueError(f"There is no application {app!r}. Serve has {sorted(applications)}.")
        deployments = applications[app]["deployments"]
        if deployment not in deployments:
            raise ValueError(
                f"{app!r} has no deployment {deployment!r}, only {sorted(deployments)}."
            )
        name = discovery.group_name(app, deployments[deployment])
        if summary := discovery.groups().get(name or ""):
            return ResizablePlacementGroup.from_hex(summary.group.id)
        if name is None or time.monotonic() > deadline:
            why = "has no group: see print_app_status()" if name else "is not elastic"
            raise ValueError(f"Deployment {deployment!r} of application {app!r} {why}.")
        time.sleep(0.1)
