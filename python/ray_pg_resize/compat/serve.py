"""Serve's private names: its controller's scheduler, and its client."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import logging
import operator
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, Protocol

import ray

from ray_pg_resize.compat import ray_names, require

with ray_names():
    from ray._raylet import node_labels_match_selector  # type: ignore[attr-defined]
    from ray.serve._private import common, default_impl, deployment_scheduler, deployment_state
    from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE
    from ray.serve.context import _get_global_client, _set_global_client

    require(default_impl, "create_deployment_scheduler")
    require(deployment_state, "DeploymentStateManager")
    require(deployment_state.DeploymentState, "record_replica_startup_failure")
    for _class, _fields in (
        (deployment_scheduler.ReplicaSchedulingRequest, ("replica_id", "actor_options")),
        (common.ReplicaID, ("deployment_id",)),
        (common.DeploymentID, ("name", "app_name")),
    ):
        require(types.SimpleNamespace(**_class.__dataclass_fields__), *_fields)

logger = logging.getLogger("ray.serve")

CALLBACK_VARIABLE = "RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH"

matches: Callable[[dict[str, str], dict[str, str]], bool] = node_labels_match_selector

# Of a scheduling request, of a replica's id, and of a deployment's id.
replica_of: Callable[[Any], Any] = operator.attrgetter("replica_id")
requested_options_of: Callable[[Any], dict[str, Any]] = operator.attrgetter("actor_options")
deployment_of: Callable[[Any], Any] = operator.attrgetter("deployment_id")
app_and_name_of: Callable[[Any], tuple[str, str]] = operator.attrgetter("app_name", "name")


class ReplicaOptions(NamedTuple):
    """What a deployment asks for each of its replicas."""

    actor_options: dict[str, Any]
    bundles: list[dict[str, float]] | None
    bundle_strategy: str
    bundle_selectors: list[dict[str, str]] | None
    #: Which of Serve's other options that bear on placement are in use.
    placement_options: list[str]
    max_replicas: int | None


def actor_options_of(info: Any) -> dict[str, Any]:
    """From a DeploymentInfo."""
    return dict(info.replica_config.ray_actor_options)


def replica_options_of(info: Any) -> ReplicaOptions:
    """From a DeploymentInfo."""
    replica, config = info.replica_config, info.deployment_config
    options = {
        "max_replicas_per_node": replica.max_replicas_per_node,
        "fallback_strategy": replica.ray_actor_options.get("fallback_strategy"),
        "placement_group_fallback_strategy": replica.placement_group_fallback_strategy,
        "gang_scheduling_config": config.gang_scheduling_config,
        "max_surge_percent": getattr(config, "max_surge_percent", None),
        "ingress_request_router": getattr(info, "ingress_request_router", None),
    }
    return ReplicaOptions(
        actor_options_of(info),
        replica.placement_group_bundles,
        replica.placement_group_strategy or "PACK",
        replica.placement_group_bundle_label_selector,
        [name for name, value in options.items() if value],
        config.autoscaling_config and config.autoscaling_config.max_replicas,
    )


class Controller:
    """What a policy may ask of the controller. Its ids are Serve's DeploymentID and ReplicaID."""

    def __init__(
        self, manager: Any, launch: Callable[[Any, Any, Callable[[Any], None]], bool]
    ) -> None:
        self._manager = manager
        #: Creates the actor for a scheduling request, with a scheduling strategy, and calls back
        #: with its handle.
        self.launch = launch

    def deployments(self) -> dict[Any, tuple[Any, bool]]:
        """Each one's DeploymentInfo, and whether it is being deleted."""
        targets = {
            id: state._target_state for id, state in self._manager._deployment_states.items()
        }
        return {id: (each.info, each.deleting) for id, each in targets.items() if each.info}

    def draining_nodes(self) -> Collection[str]:
        return dict(self._manager._cluster_node_info_cache.get_draining_nodes())

    def is_launching(self, replica_id: Any) -> bool:
        """Its actor has been created, and is not running yet."""
        launching = self._manager._deployment_scheduler._launching_replicas
        return replica_id in launching.get(replica_id.deployment_id, ())

    def record_failure(self, deployment_id: Any, message: str) -> None:
        """After a few of these, Serve marks the deployment DEPLOY_FAILED with the message."""
        self._manager._deployment_states[deployment_id].record_replica_startup_failure(message)


class Policy(Protocol):
    """Schedules some deployments' replicas in Serve's stead. No method may block."""

    def take(self, requests: Iterable[Any]) -> list[Any]:
        """Called at every tick, with the new scheduling requests. Returns those left to Serve."""

    def run(self) -> list[Any]:
        """Called at every tick, last. Returns the replicas that can never start."""

    def first_to_stop(self, deployment_id: Any, count: int) -> list[Any]:
        """At most ``count`` replicas. Serve chooses the rest."""

    def on_replica_stopping(self, replica_id: Any) -> None: ...
    def on_replica_recovering(self, replica_id: Any) -> None: ...


class _Guarded:
    """A policy that cannot raise, because that would stall every deployment."""

    def __init__(self, policy: Policy, say_whether_on: Callable[[bool], None]) -> None:
        self._policy, self._say_whether_on = policy, say_whether_on
        self._logged: set[tuple[str, type]] = set()
        self._on = True

    def _try(self, method: str, *args: Any) -> Any:
        try:
            return getattr(self._policy, method)(*args)
        except Exception as error:
            if (method, type(error)) not in self._logged:
                self._logged.add((method, type(error)))
                logger.exception("ray-pg-resize failed in %s. Plain deployments go on.", method)
            return None

    def take(self, requests: Iterable[Any]) -> list[Any]:
        listed = list(requests)
        left: list[Any] | None = self._try("take", listed)
        if self._on != (left is not None):
            self._on = not self._on
            self._say_whether_on(self._on)
        return listed if left is None else left

    def run(self) -> list[Any]:
        return self._try("run") or []

    def first_to_stop(self, deployment_id: Any, count: int) -> list[Any]:
        return self._try("first_to_stop", deployment_id, count) or []

    def on_replica_stopping(self, replica_id: Any) -> None:
        self._try("on_replica_stopping", replica_id)

    def on_replica_recovering(self, replica_id: Any) -> None:
        self._try("on_replica_recovering", replica_id)


def _require_overridable(scheduler: Any) -> None:
    """Serve calls the overrides for plain deployments too, so they must take its arguments."""
    require(scheduler, "_pending_replicas", "_schedule_replica", "_get_replicas_to_stop")
    for method, expected in (
        ("schedule", ["upscales", "downscales"]),
        ("on_replica_stopping", ["replica_id"]),
        ("on_replica_recovering", ["replica_id"]),
    ):
        with ray_names():
            if list(inspect.signature(getattr(scheduler, method)).parameters) != expected:
                raise AttributeError(f"{method}({', '.join(expected)})")


def _subclass(base: Any) -> Any:
    class ElasticDeploymentScheduler(base):  # type: ignore[misc]
        policy: Policy

        def schedule(self, upscales: dict[Any, list[Any]], downscales: Any) -> Any:
            left: dict[Any, list[Any]] = {}
            for request in self.policy.take(r for each in upscales.values() for r in each):
                left.setdefault(request.replica_id.deployment_id, []).append(request)
            to_stop = super().schedule(left, downscales)
            stopping = {replica for replicas in to_stop.values() for replica in replicas}
            for replica_id in stopping:
                self.policy.on_replica_stopping(replica_id)
            for replica_id in self.policy.run():
                to_stop.setdefault(replica_id.deployment_id, set()).add(replica_id)
            return to_stop

        def launch(self, request: Any, strategy: Any, on_created: Callable[[Any], None]) -> bool:
            def on_scheduled(actor: Any, **_: Any) -> None:
                on_created(actor)
                # If Serve knew of the carrier, it would remove it with the replica.
                request.on_scheduled(actor, placement_group=None)

            plain = dataclasses.replace(
                request,
                placement_group_bundles=None,
                max_replicas_per_node=None,
                on_scheduled=on_scheduled,
            )
            pending = self._pending_replicas[request.replica_id.deployment_id]
            pending[request.replica_id] = plain
            try:
                return self._schedule_replica(plain, strategy) is not False
            finally:
                pending.pop(request.replica_id, None)

        def _get_replicas_to_stop(self, *args: Any, **kwargs: Any) -> Any:
            first = set(self.policy.first_to_stop(*args[:2]) if len(args) >= 2 else ())
            if not first:
                return super()._get_replicas_to_stop(*args, **kwargs)
            deployment_id, count, *more = args
            if len(first) == count:
                return first
            rest = super()._get_replicas_to_stop(deployment_id, count - len(first), *more, **kwargs)
            return first | set(rest)

        def on_replica_stopping(self, replica_id: Any) -> None:
            super().on_replica_stopping(replica_id)
            self.policy.on_replica_stopping(replica_id)

        def on_replica_recovering(self, replica_id: Any) -> None:
            super().on_replica_recovering(replica_id)
            self.policy.on_replica_recovering(replica_id)

    return ElasticDeploymentScheduler


def install_policy(
    make_policy: Callable[[Controller], Policy], say_whether_on: Callable[[bool], None]
) -> None:
    """Must run before the controller builds its DeploymentStateManager, as its callback does."""
    manager_class: Any = deployment_state.DeploymentStateManager
    create, initialize = default_impl.create_deployment_scheduler, manager_class.__init__
    managers: list[Any] = []

    @functools.wraps(initialize)
    def remember_manager(self: Any, *args: Any, **kwargs: Any) -> None:
        managers.append(self)
        initialize(self, *args, **kwargs)

    def create_scheduler(*args: Any, **kwargs: Any) -> Any:
        scheduler: Any = create(*args, **kwargs)
        try:
            _require_overridable(scheduler)
            subclass = _subclass(type(scheduler))
            controller = Controller(managers.pop(), types.MethodType(subclass.launch, scheduler))
            scheduler.policy = _Guarded(make_policy(controller), say_whether_on)
        except Exception:
            logger.exception("Elastic deployments will be scheduled as plain ones.")
            say_whether_on(False)
        else:
            scheduler.__class__ = subclass
            say_whether_on(True)
        return scheduler

    manager_class.__init__ = remember_manager
    default_impl.create_deployment_scheduler = create_scheduler


def _actor_id(name: str) -> str | None:
    try:
        return str(ray.get_actor(name, namespace=SERVE_NAMESPACE)._actor_id.hex())
    except ValueError:
        return None


def replica_actor_id(replica_id: Any) -> str | None:
    """None once it is dead."""
    return _actor_id(replica_id.to_full_id_str())


def controller_id() -> str | None:
    return _actor_id(SERVE_CONTROLLER_NAME)


def applications() -> dict[str, Any]:
    """By name, as the REST API describes them. Empty if Serve is not running."""
    if controller_id() is None:
        return {}
    return dict(_client().get_serve_details()["applications"])


def _client() -> Any:
    client: Any = _get_global_client()
    if client._controller._actor_id.hex() != controller_id():
        _set_global_client(None)  # Another process has replaced the controller.
        client = _get_global_client()
    return client


def deployed_options(app: str, deployment: str) -> ReplicaOptions | None:
    try:
        return replica_options_of(_client().get_deployment_info(deployment, app)[0])
    except KeyError:
        return None


def wait_for_proxies() -> None:
    client, options = _client(), {}
    if hasattr(client._controller, "get_routing_config_version"):
        version = ray.get(client._controller.get_routing_config_version.remote())
        options["expected_routing_config_version"] = version
    client.wait_for_proxies_serving(wait_for_applications_running=True, **options)
