"""Marking deployments elastic, and running them."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from ray_pg_resize.client import arguments, remote
from ray_pg_resize.compat import process
from ray_pg_resize.compat import serve as compat
from ray_pg_resize.group import ResizablePlacementGroup
from ray_pg_resize.serve import discovery, settings
from ray_pg_resize.serve.waiting import wait_for_deployment

# A deployment that Serve has just accepted gets its group within a few of the controller's ticks.
_GROUP_APPEARS_WITHIN_S = 10


class _ElasticDeployment(serve.Deployment):
    """It keeps its settings when its ``ray_actor_options`` are replaced."""

    def options(self, *args: Any, **kwargs: Any) -> serve.Deployment:
        return _with_settings(
            super().options(*args, **kwargs), settings.variables_of(self.ray_actor_options)
        )

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return object.__new__, (serve.Deployment,), vars(self)  # A replica may lack the package.


def _with_settings(deployment: serve.Deployment, variables: settings.Variables) -> serve.Deployment:
    """Those that it names itself stand."""
    options = dict(deployment.ray_actor_options or {})
    settings.keep(variables, options)
    if options != deployment.ray_actor_options:
        deployment = serve.Deployment.options(deployment, ray_actor_options=options)
    deployment.__class__ = _ElasticDeployment
    return deployment


def _variables(**given: Any) -> dict[str, str]:
    """Checked, and without those that are None."""
    readers: dict[str, tuple[str, Callable[[Any, str], object]]] = {
        "strategy": (settings.STRATEGY, arguments.text),
        "headroom": (settings.HEADROOM, arguments.integer),
        "group": (settings.GROUP, arguments.text),
        "priority": (settings.PRIORITY, arguments.integer),
        "preemptible": (settings.PREEMPTIBLE, arguments.flag),
        "queue": (settings.QUEUE, arguments.text),
    }
    variables = {
        readers[name][0]: str(readers[name][1](value, name))
        for name, value in given.items()
        if value is not None
    }
    settings.read(variables)
    return variables


def elastic(
    *misplaced: object,
    strategy: str = "PACK",
    headroom: int = 0,
    group: str | None = None,
    priority: int = 0,
    preemptible: bool = False,
    queue: str | None = None,
) -> Callable[[serve.Deployment], serve.Deployment]:
    """Puts a deployment's replicas in a resizable group, one bundle for each replica or gang.

    It goes above ``@serve.deployment``, and works by setting the replicas' environment variables.

    Args:
        strategy: How the replicas are placed: PACK, SPREAD, STRICT_PACK or STRICT_SPREAD.
        headroom: How many spare bundles to keep reserved, each for a replica or a whole gang. There
            are none beyond ``max_replicas`` or ``target_capacity``, or for a failed deployment.
        group: Deployments that name the same group share it, in one application or several. They
            must name the same strategy. The group goes with the last of them.
        priority: It takes room from preemptible groups and deployments of a lower one.
        preemptible: Whether a higher priority may take its replicas beyond ``min_replicas``.
            Only such a deployment may have more than its queue's guarantee.
        queue: The queue that it is in. By default, the one that ``RAY_PG_RESIZE_QUEUE`` names.
    """
    if misplaced:
        raise TypeError("Write @rserve.elastic(), with brackets and keyword arguments only.")
    # Serve restarts replicas whose variables change, so these must stay as deployed ones have them.
    variables = _variables(
        strategy=arguments.text(strategy, "strategy"),
        headroom=arguments.integer(headroom, "headroom"),
        group=group,
        priority=arguments.integer(priority, "priority") or None,
        preemptible=arguments.flag(preemptible, "preemptible") or None,
        queue=arguments.queue_or_the_jobs(queue),
    )

    def decorate(deployment: serve.Deployment) -> serve.Deployment:
        if not isinstance(deployment, serve.Deployment):
            raise TypeError(
                f"rserve.elastic() takes a deployment, not {deployment!r}. Put it above "
                "@serve.deployment."
            )
        options = dict(deployment.ray_actor_options or {})
        others = {
            k: v for k, v in settings.variables_of(options).items() if not settings.is_setting(k)
        }
        options["runtime_env"] = {**(options.get("runtime_env") or {}), "env_vars": others}
        return _with_settings(
            serve.Deployment.options(deployment, ray_actor_options=options), variables
        )

    return decorate


@remote.on_cluster
def configure(
    deployment: str,
    app: str = "default",
    *,
    headroom: int | None = None,
    priority: int | None = None,
    preemptible: bool | None = None,
) -> dict[str, Any]:
    """Changes a running deployment's settings, and restarts no replica. Returns all of them.

    A change lasts until a deploy changes that setting, or the deployment is deleted.
    """
    given = {"headroom": headroom, "priority": priority, "preemptible": preemptible}
    read = settings.read(_variables(**given))
    changes = {name: getattr(read, name) for name, value in given.items() if value is not None}
    process.connect()
    discovery.find_deployment(app, deployment)
    now = compat.ask_policy("configure", app, deployment, changes)
    if not now:
        raise ValueError(f"Deployment {deployment!r} of application {app!r} is not elastic.")
    return dict(now)


def start(*, controller_options: Any = None, **options: Any) -> None:
    """``serve.start``, with the integration on.

    Raises DeploymentException if a controller is already running without it, or with a release
    of another protocol.
    """
    process.refuse_ray_client()
    if hasattr(controller_options, "model_dump"):
        controller_options = controller_options.model_dump()
    given = dict(controller_options or {})
    runtime_env = dict(given.get("runtime_env") or {})
    variables = {compat.CALLBACK_VARIABLE: discovery.CALLBACK, **runtime_env.get("env_vars", {})}
    given["runtime_env"] = {**runtime_env, "env_vars": variables}
    serve.start(controller_options=given, **options)
    discovery.require_integration()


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


@remote.on_cluster
def placement_group_of(deployment: str, app: str = "default") -> ResizablePlacementGroup:
    """The group of an elastic deployment. Anyone may read it. Only Serve may change it."""
    process.connect()
    deadline = time.monotonic() + _GROUP_APPEARS_WITHIN_S
    while True:
        name = discovery.group_name(app, discovery.find_deployment(app, deployment))
        if summary := discovery.groups().get(name or ""):
            return ResizablePlacementGroup.from_hex(summary.group.id)
        if name is None or time.monotonic() > deadline:
            why = "has no group: see print_app_status()" if name else "is not elastic"
            raise ValueError(f"Deployment {deployment!r} of application {app!r} {why}.")
        time.sleep(0.1)
