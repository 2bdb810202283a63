"""Where a policy steps into the scheduling of replicas in Serve's controller."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import logging
import math
import operator
import types
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Protocol

from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ray_pg_resize.compat import process, ray_names, require

with ray_names():
    from ray.serve._private import common, default_impl, deployment_scheduler, deployment_state

    require(default_impl, "create_deployment_scheduler")
    require(deployment_state, "DeploymentStateManager", "ActorReplicaWrapper")
    require(
        deployment_state.DeploymentState,
        "record_replica_startup_failure",
        "migrate_replicas_on_draining_nodes",
        "_stop_or_update_outdated_version_replicas",
        "_stop_replica",
        "_get_target_replica_delta",
        "_terminally_failed",
    )
    require(
        types.SimpleNamespace(**deployment_scheduler.ReplicaSchedulingRequest.__dataclass_fields__),
        "replica_id",
        "actor_options",
        "actor_init_args",
        "gang_placement_group",
    )

logger = logging.getLogger("ray.serve")

#: The version of a deployment that exists only to show why it was refused.
PLACEHOLDER = "refused by ray-pg-resize"

# Of a scheduling request.
replica_of: Callable[[Any], Any] = operator.attrgetter("replica_id")
requested_options_of: Callable[[Any], dict[str, Any]] = operator.attrgetter("actor_options")


def gang_of(request: Any) -> object:
    """The same for the requests of one gang. A replica that is in none is its own."""
    return request.gang_placement_group or request.replica_id


def targets_of(manager: Any) -> dict[Any, tuple[Any, bool]]:
    """Each deployment's DeploymentInfo, and whether it is being deleted."""
    targets = {id: state._target_state for id, state in manager._deployment_states.items()}
    return {
        id: (each.info, each.deleting)
        for id, each in targets.items()
        if each.info and each.info.version != PLACEHOLDER
    }


class _OutsideAnyGroup:
    """Unpickles as the value, in a worker that from then on sees no placement group.

    A replica that asked for none would take its carrier for one that it can put more work in.
    """

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        def hide_group(value: Any) -> Any:  # Nested, because a replica may lack the package.
            import ray

            worker_class: Any = type(ray._private.worker.global_worker)
            worker_class.placement_group_id = property(lambda _: ray.PlacementGroupID.nil())
            return value

        return hide_group, (self._value,)


class Controller:
    """What a policy may ask of the controller. Its ids are Serve's DeploymentID and ReplicaID."""

    def __init__(self, manager: Any, scheduler: Any) -> None:
        self._manager, self._scheduler = manager, scheduler

    def deployments(self) -> dict[Any, tuple[Any, bool]]:
        return targets_of(self._manager)

    def has_failed(self, deployment_id: Any) -> bool:
        """Serve starts no more replicas for it."""
        return bool(self._manager._deployment_states[deployment_id]._terminally_failed())

    def shortfall(self, deployment_id: Any) -> int:
        """How many replicas Serve wants, and has yet to ask for."""
        state = self._manager._deployment_states[deployment_id]
        return max(int(state._get_target_replica_delta()), 0)

    def replicas(self, deployment_id: Any) -> dict[Any, str]:
        """The name of each one's state."""
        state = self._manager._deployment_states.get(deployment_id)
        replicas = state._replicas.get() if state else ()
        return {each.replica_id: each.actor_details.state.value for each in replicas}

    def draining_nodes(self) -> Collection[str]:
        return dict(self._manager._cluster_node_info_cache.get_draining_nodes())

    def compacting_node(self) -> str | None:
        compaction = getattr(self._scheduler, "_compacting_node", None)  # Since Ray 2.60.
        return compaction.target_node_id if compaction else None

    def call_off_compaction(self) -> None:
        self._scheduler._fail_compaction()

    def nodes_with_replicas(self) -> frozenset[str]:
        running = self._scheduler._running_replicas.values()
        return frozenset(node_id for nodes in running for node_id in nodes.values())

    def record_failure(self, deployment_id: Any, message: str) -> None:
        """After a few of these, Serve marks the deployment DEPLOY_FAILED with the message."""
        self._manager._deployment_states[deployment_id].record_replica_startup_failure(message)

    def launch(
        self, request: Any, group: PlacementGroup, captures: bool, created: Callable[[Any], None]
    ) -> bool:
        """Creates a scheduling request's actor in a native group, and calls back with it."""

        def on_scheduled(actor: Any, **_: Any) -> None:
            created(actor)
            # If Serve knew of the carrier, it would remove it with the replica.
            request.on_scheduled(actor, placement_group=None)

        index = 0
        if request.gang_placement_group is not None:
            gang = request.on_scheduled.__self__.gang_context
            index = gang.rank * group.bundle_count // gang.world_size
            # ray.serve.llm looks the gang's group up by this name.
            gang.pg_name = process.native_table(group.id)["name"]
        # The carrier is where the first two allow, and has none of the third.
        chosen = ("label_selector", "fallback_strategy", "object_store_memory")
        first, *others = request.actor_init_args
        plain = dataclasses.replace(
            request,
            actor_options={k: v for k, v in request.actor_options.items() if k not in chosen},
            actor_init_args=(first if captures else _OutsideAnyGroup(first), *others),
            placement_group_bundles=None,
            gang_placement_group=None,
            max_replicas_per_node=None,
            on_scheduled=on_scheduled,
        )
        strategy = PlacementGroupSchedulingStrategy(group, index, captures)
        pending = self._scheduler._pending_replicas[request.replica_id.deployment_id]
        pending[request.replica_id] = plain
        try:
            return self._scheduler._schedule_replica(plain, strategy) is not False
        finally:
            pending.pop(request.replica_id, None)


class Policy(Protocol):
    """Schedules some deployments' replicas in Serve's stead. No method may block."""

    def schedules(self, deployment_id: Any) -> bool: ...

    def take(self, requests: Iterable[Any]) -> list[Any]:
        """Called at every tick, with the new scheduling requests. Returns those left to Serve."""

    def run(self) -> list[Any]:
        """Called at every tick, last. Returns the replicas that can never start."""

    def first_to_stop(self, deployment_id: Any, count: int) -> list[Any]:
        """At most ``count`` replicas, in whole gangs. Serve chooses the rest."""

    def evictions(self, deployment_id: Any) -> dict[Any, float]:
        """The replicas that must leave their bundles, each with the Unix time to be gone by."""

    def may_update(self, deployment_id: Any) -> int:
        """How many outdated replicas may be stopped now, though new ones are waiting."""

    def fixed_nodes(self) -> set[str]:
        """Those that compaction could not empty."""

    def on_replica_stopping(self, replica_id: Any) -> None: ...
    def on_replica_recovering(self, replica_id: Any) -> None: ...


class Guard:
    """Calls methods that must not raise, because that would stall every deployment."""

    def __init__(self, target: object) -> None:
        self._target = target
        self._logged: set[tuple[str, type]] = set()

    def __call__(self, method: str, *args: Any) -> Any:
        """None if it failed."""
        try:
            return getattr(self._target, method)(*args)
        except Exception as error:
            if (method, type(error)) not in self._logged:
                self._logged.add((method, type(error)))
                logger.exception("ray-pg-resize failed in %s. Plain deployments go on.", method)
            return None


def _require_overridable(scheduler: Any) -> None:
    """Serve calls the overrides for plain deployments too, so they must take its arguments."""
    require(scheduler, "_pending_replicas", "_schedule_replica", "_get_replicas_to_stop")
    for method, expected in (
        ("schedule", ["upscales", "downscales"]),
        ("schedule_gang_placement_groups", ["gang_requests"]),
        ("on_replica_stopping", ["replica_id"]),
        ("on_replica_recovering", ["replica_id"]),
    ):
        with ray_names():
            if list(inspect.signature(getattr(scheduler, method)).parameters) != expected:
                raise AttributeError(f"{method}({', '.join(expected)})")


def _gangs_without_groups(request: Any) -> Any:
    """Serve removes no group for a gang that names none."""
    ids = [uuid.uuid4().hex[:8] for _ in range(request.num_replicas_to_add // request.gang_size)]
    stand_ins: list[Any] = ids
    return common.GangReservationResult(
        success=True, gang_pgs=stand_ins, gang_ids=ids, gang_pg_names=[""] * len(ids)
    )


def _subclass(base: Any, ask: Guard, say_whether_on: Callable[[bool], None]) -> Any:
    class ElasticDeploymentScheduler(base):  # type: ignore[misc]
        _is_on = True
        _fixed_nodes: Collection[str] = ()

        def schedule(self, upscales: dict[Any, list[Any]], downscales: Any) -> Any:
            requests = [request for each in upscales.values() for request in each]
            others = ask("take", requests)
            if self._is_on != (others is not None):
                self._is_on = not self._is_on
                say_whether_on(self._is_on)
            left: dict[Any, list[Any]] = {}
            for request in requests if others is None else others:
                left.setdefault(request.replica_id.deployment_id, []).append(request)
            to_stop = super().schedule(left, downscales)
            for replica_id in {replica for replicas in to_stop.values() for replica in replicas}:
                ask("on_replica_stopping", replica_id)
            for replica_id in ask("run") or ():
                to_stop.setdefault(replica_id.deployment_id, set()).add(replica_id)
            return to_stop

        def schedule_gang_placement_groups(self, gang_requests: dict[Any, Any]) -> Any:
            own = {
                id: _gangs_without_groups(request)
                for id, request in gang_requests.items()
                if ask("schedules", id)
            }
            others = {id: request for id, request in gang_requests.items() if id not in own}
            return own | super().schedule_gang_placement_groups(others)

        def _get_replicas_to_stop(self, *args: Any, **kwargs: Any) -> Any:
            first = set((len(args) >= 2 and ask("first_to_stop", *args[:2])) or ())
            if not first:
                return super()._get_replicas_to_stop(*args, **kwargs)
            deployment_id, count, *more = args
            for replica_id in first:
                super().on_replica_stopping(replica_id)  # So that it is not chosen again.
            if len(first) == count:
                return first
            rest = super()._get_replicas_to_stop(deployment_id, count - len(first), *more, **kwargs)
            return first | set(rest)

        def _find_best_node_to_compact(self) -> Any:
            self._fixed_nodes = ask("fixed_nodes") or ()
            try:
                return super()._find_best_node_to_compact()
            finally:
                self._fixed_nodes = ()

        def _movable_replicas(self, replica_ids: set[Any]) -> Any:
            nodes = (self._running_replicas[each.deployment_id].get(each) for each in replica_ids)
            if self._fixed_nodes and any(node in self._fixed_nodes for node in nodes):
                return set()  # Serve passes over a node with nothing to move.
            return super()._movable_replicas(replica_ids)

        def on_replica_stopping(self, replica_id: Any) -> None:
            super().on_replica_stopping(replica_id)
            ask("on_replica_stopping", replica_id)

        def on_replica_recovering(self, replica_id: Any) -> None:
            super().on_replica_recovering(replica_id)
            ask("on_replica_recovering", replica_id)

    return ElasticDeploymentScheduler


@contextlib.contextmanager
def _on_nodes_of_their_own(
    state: Any, deadlines: Mapping[Any, float]
) -> Iterator[dict[str, float]]:
    """Serve migrates replicas node by node. Yields the made-up nodes' deadlines."""
    real, made_up = [], {}
    for replica_id, deadline in deadlines.items():
        if (replica := state._replicas.get_by_id(replica_id)) is not None:
            real.append((replica._actor, replica.actor_node_id))
            replica._actor._node_id = f"the bundle of {replica_id.unique_id}"
            made_up[replica._actor._node_id] = deadline * 1000
    try:
        yield made_up
    finally:
        for actor, node_id in real:
            actor._node_id = node_id


def _migrate_evicted_replicas(ask: Guard) -> None:
    state_class: Any = deployment_state.DeploymentState
    migrate = state_class.migrate_replicas_on_draining_nodes

    @functools.wraps(migrate)
    def with_evictions(self: Any, draining_nodes: Mapping[str, float], **options: Any) -> None:
        compacting = options.get("compacting_node_id")
        if compacting and ask("schedules", self._id):
            # The policy moves the bundles, and their replicas follow.
            draining_nodes = {id: at for id, at in draining_nodes.items() if id != compacting}
            options["compacting_node_id"] = None
        with _on_nodes_of_their_own(self, ask("evictions", self._id) or {}) as made_up:
            migrate(self, {**draining_nodes, **made_up}, **options)

    state_class.migrate_replicas_on_draining_nodes = with_evictions


def _drain_outdated_migrants(ask: Guard) -> None:
    """An update would kill a replica that awaits its migration, though it serves meanwhile."""
    state_class: Any = deployment_state.DeploymentState
    update = state_class._stop_or_update_outdated_version_replicas

    @functools.wraps(update)
    def gently(self: Any, *args: Any, **kwargs: Any) -> Any:
        def stop(replica: Any, graceful_stop: bool = True) -> None:
            migrates = replica.actor_details.state == common.ReplicaState.PENDING_MIGRATION
            state_class._stop_replica(self, replica, graceful_stop or migrates)

        if not ask("evictions", self._id):
            return update(self, *args, **kwargs)
        self._stop_replica = stop
        try:
            return update(self, *args, **kwargs)
        finally:
            del self._stop_replica

    state_class._stop_or_update_outdated_version_replicas = gently


def _update_in_the_room_there_is(ask: Guard) -> None:
    """Serve stops no further replica while a new one waits, though that one waits for its room."""
    state_class: Any = deployment_state.DeploymentState
    update = state_class._stop_or_update_outdated_version_replicas

    @functools.wraps(update)
    def at_least(self: Any, max_to_stop: float = math.inf, *args: Any, **kwargs: Any) -> Any:
        return update(self, max_to_stop or ask("may_update", self._id) or 0, *args, **kwargs)

    state_class._stop_or_update_outdated_version_replicas = at_least


def _keep_carriers_of_gangs() -> None:
    """A restarted controller learns each gang's group from its replicas, and would remove it."""
    wrapper_class: Any = deployment_state.ActorReplicaWrapper
    if remove := getattr(wrapper_class, "remove_gang_placement_group", None):  # Since Ray 2.60.
        wrapper_class.remove_gang_placement_group = staticmethod(
            lambda pg_name: None if pg_name.startswith("rpg/") else remove(pg_name)
        )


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
            scheduler.policy = make_policy(Controller(managers.pop(), scheduler))
        except Exception:
            logger.exception("Elastic deployments will be scheduled as plain ones.")
            say_whether_on(False)
        else:
            ask = Guard(scheduler.policy)
            scheduler.__class__ = _subclass(type(scheduler), ask, say_whether_on)
            _migrate_evicted_replicas(ask)
            _drain_outdated_migrants(ask)
            _update_in_the_room_there_is(ask)
            _keep_carriers_of_gangs()
            say_whether_on(True)
        return scheduler

    manager_class.__init__ = remember_manager
    default_impl.create_deployment_scheduler = create_scheduler
