"""The GCS calls that a user's process makes, and the pieces that the service's calls share."""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import grpc
import ray
from ray.exceptions import RaySystemError

from ray_pg_resize.compat import ray_names, transport
from ray_pg_resize.compat.process import worker
from ray_pg_resize.protocol import ids
from ray_pg_resize.protos import records_pb2

with ray_names():
    from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
    from ray.core.generated import (
        autoscaler_pb2,
        autoscaler_pb2_grpc,
        common_pb2,
        core_worker_pb2,
        gcs_service_pb2,
        gcs_service_pb2_grpc,
    )

# Typed as Any, because Ray's generated code has no stubs.
messages: Any = gcs_service_pb2
common: Any = common_pb2
autoscaler: Any = autoscaler_pb2
_workers: Any = core_worker_pb2

HEAD_RESOURCE = "node:__internal_head__"
NOT_FOUND = 17
# A driver's worker id begins with its job's.
_JOB_ID_DIGITS = 8
#: In the order that actors go through them, so that none slips between two listings.
LIVE_ACTOR_STATES = ("DEPENDENCIES_UNREADY", "PENDING_CREATION", "ALIVE", "RESTARTING", "ALIVE")


def _reservable(resources: Mapping[str, float]) -> Mapping[str, float]:
    """Object store memory cannot be reserved, and giving it back can crash the raylet."""
    if "object_store_memory" not in resources:
        return resources
    return {name: resources[name] for name in resources if name != "object_store_memory"} or {
        "nothing": 0
    }


def creation_request(
    group_id: str, name: str, job_id: str, parts: Iterable[records_pb2.Part], **spec: Any
) -> Any:
    """The request for a native group with an id of our choice."""
    binary = bytes.fromhex(group_id)
    bundles = [
        {
            "bundle_id": {"placement_group_id": binary, "bundle_index": index},
            "unit_resources": _reservable(part.resources),
            "label_selector": part.label_selector,
        }
        for index, part in enumerate(parts)
    ]
    spec.setdefault("creator_actor_id", ray.ActorID.nil().binary())
    spec["soft_target_node_id"] = spec.get("soft_target_node_id") or ray.NodeID.nil().binary()
    return messages.CreatePlacementGroupRequest(
        placement_group_spec=dict(
            placement_group_id=binary,
            name=name,
            bundles=bundles,
            creator_job_id=bytes.fromhex(job_id),
            **spec,
        )
    )


def why_killed(data: Any) -> str:
    """From a worker's record. Empty unless Ray ended it for want of memory."""
    if data.is_alive or data.exit_type != common.NODE_OUT_OF_MEMORY:
        return ""
    return (
        f"Ray killed it (pid {data.pid}) because the head node was running out of memory. Give the "
        "head more memory, or keep work off it by starting it with --num-cpus=0"
    )


class ActorStatus(NamedTuple):
    restarting: bool
    runtime_env: dict[str, Any]


class AutoscalerStatus(NamedTuple):
    """What autoscaler version 2 has told the GCS."""

    has_reported: bool
    has_instance_ids: bool
    #: The types of the nodes that it is adding.
    adding: list[str]
    #: The requests that it calls infeasible.
    refused: list[dict[str, float]]


class Gcs:
    """Each has a connection of its own, so a new one is not held up by a head that has vanished."""

    def __init__(self, patience_s: float = 30) -> None:
        self._patience_s = patience_s
        self._channel = transport.open_gcs_channel()
        self._groups = gcs_service_pb2_grpc.PlacementGroupInfoGcsServiceStub(self._channel)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Gcs:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: Any, request: Any, patience_s: float = math.inf, allow: int = 0) -> Any:
        deadline = time.monotonic() + min(patience_s, self._patience_s)
        while True:
            left = deadline - time.monotonic()
            try:
                reply = method(
                    request, metadata=transport.gcs_metadata(), timeout=left, wait_for_ready=True
                )
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE or left < 0.1:
                    raise RaySystemError(f"The GCS did not answer: {error.details()}") from None
                time.sleep(0.1)
                continue
            status = getattr(reply, "status", None)
            if status is not None and status.code not in (0, allow):
                raise RaySystemError(status.message)
            return reply

    def kv_get(self, key: bytes, namespace: str) -> bytes:
        """Empty if there is none."""
        stub = gcs_service_pb2_grpc.InternalKVGcsServiceStub(self._channel)
        request = messages.InternalKVGetRequest(namespace=namespace.encode(), key=key)
        return bytes(self._call(stub.InternalKVGet, request, allow=NOT_FOUND).value)

    def create_group(
        self,
        group_id: str,
        name: str,
        resources: Mapping[str, float],
        *,
        node_id: str,
        detached: bool,
        creator_actor_id: str | None,
        outlives_job: bool,
    ) -> None:
        """A native group of one bundle, in this job, on that node if it has room."""
        # Unless it is detached, a group goes once both its creators are marked dead.
        spec: dict[str, Any] = {
            "strategy": common.STRICT_PACK,
            "soft_target_node_id": bytes.fromhex(node_id),
            "is_detached": detached,
            "creator_actor_dead": creator_actor_id is None,
            "creator_job_dead": outlives_job,
        }
        if creator_actor_id is not None:
            spec["creator_actor_id"] = bytes.fromhex(creator_actor_id)
        job_id, part = ray.get_runtime_context().get_job_id(), records_pb2.Part(resources=resources)
        request = creation_request(group_id, name, job_id, [part], **spec)
        self._call(self._groups.CreatePlacementGroup, request)

    def count_groups(self) -> int:
        """Removed ones too."""
        request = messages.GetAllPlacementGroupRequest(limit=1)
        return int(self._call(self._groups.GetAllPlacementGroup, request).total)

    def actors_on(self, node_id: str) -> list[dict[str, str]]:
        """The running ones: each one's id, name, class and placement group."""
        stub = gcs_service_pb2_grpc.ActorInfoGcsServiceStub(self._channel)
        request = messages.GetAllActorInfoRequest(filters={"state": "ALIVE"})
        return [
            {
                "actor_id": each.actor_id.hex(),
                "name": each.name,
                "class_name": each.class_name,
                "placement_group_id": each.placement_group_id.hex(),
            }
            for each in self._call(stub.GetAllActorInfo, request).actor_table_data
            if each.address.node_id.hex() == node_id
        ]

    def _actor(self, actor_id: str) -> Any:
        actors = gcs_service_pb2_grpc.ActorInfoGcsServiceStub(self._channel)
        request = messages.GetActorInfoRequest(actor_id=bytes.fromhex(actor_id))
        return self._call(actors.GetActorInfo, request, allow=NOT_FOUND).actor_table_data

    def actor_status(self, actor_id: str) -> ActorStatus:
        data = self._actor(actor_id)
        runtime_env = json.loads(data.serialized_runtime_env or "{}")
        return ActorStatus(
            data.state == data.RESTARTING, {key: each for key, each in runtime_env.items() if each}
        )

    def describe_actor(self, actor_id: str) -> str:
        data = self._actor(actor_id)
        return f"{data.name or data.class_name} ({actor_id[:12]})"

    def _worker(self, worker_id: str) -> Any:
        workers = gcs_service_pb2_grpc.WorkerInfoGcsServiceStub(self._channel)
        request = messages.GetWorkerInfoRequest(worker_id=bytes.fromhex(worker_id))
        return self._call(workers.GetWorkerInfo, request, allow=NOT_FOUND).worker_table_data

    def describe_process(self, worker_id: str) -> str:
        data = self._worker(worker_id)
        where = f"process {data.pid} on {data.worker_address.ip_address}" if data.pid else "process"
        return f"{where} (worker {worker_id[:12]})"

    def job_of_live_process(self, worker_id: str) -> str | None:
        """None once it is dead, and empty if Ray does not say."""
        data = self._worker(worker_id)
        if not data.is_alive:
            return None
        if data.worker_type == common.DRIVER:
            return worker_id[:_JOB_ID_DIGITS]
        # The GCS has a worker's job only once that is dead.
        address = transport.join_address(data.worker_address.ip_address, data.worker_address.port)
        request = _workers.GetCoreWorkerStatsRequest(
            intended_worker_id=data.worker_address.worker_id
        )
        with contextlib.suppress(grpc.RpcError), transport.open_channel(address) as channel:
            ask = channel.unary_unary("/ray.rpc.CoreWorkerService/GetCoreWorkerStats")
            reply = ask(request.SerializeToString(), 2, transport.metadata())
            stats = _workers.GetCoreWorkerStatsReply.FromString(reply).core_worker_stats
            return str(stats.job_id.hex())
        return ""

    def describe_job(self, job_id: str) -> dict[str, str]:
        request = messages.GetAllJobInfoRequest(
            job_or_submission_id=job_id,
            skip_submission_job_info_field=True,
            skip_is_running_tasks_field=True,
        )
        stub = gcs_service_pb2_grpc.JobInfoGcsServiceStub(self._channel)
        for data in self._call(stub.GetAllJobInfo, request).job_info_list if job_id else ():
            submission_id = data.config.metadata.get("job_submission_id", "")
            return {"submission_id": submission_id, "entrypoint": data.entrypoint}
        return {"submission_id": "", "entrypoint": ""}

    def why_killed(self, worker_id: str) -> str:
        return why_killed(self._worker(worker_id))

    def actor_stage(self, actor_id: str) -> str:
        """Its state's name. One that the GCS has forgotten is DEAD."""
        data = self._actor(actor_id)
        return str(data.ActorState.Name(data.state if data.actor_id else data.DEAD))

    def actors_awaiting_arguments(self) -> set[str]:
        actors = gcs_service_pb2_grpc.ActorInfoGcsServiceStub(self._channel)
        request = messages.GetAllActorInfoRequest(filters={"state": LIVE_ACTOR_STATES[0]})
        found = self._call(actors.GetAllActorInfo, request).actor_table_data
        return {data.actor_id.hex() for data in found}

    def creation_task_of(self, name: str, namespace: str | None) -> Any:
        """Only a named actor's can be read. None if there is no such actor."""
        actors = gcs_service_pb2_grpc.ActorInfoGcsServiceStub(self._channel)
        request = messages.GetNamedActorInfoRequest(
            name=name, ray_namespace=namespace or worker.namespace
        )
        reply = self._call(actors.GetNamedActorInfo, request, allow=NOT_FOUND)
        return reply.task_spec if reply.task_spec.task_id else None

    def start_creating_actor(self, task: Any) -> Any:
        """A gRPC future, which is done when the constructor has returned or the actor is dead."""
        return gcs_service_pb2_grpc.ActorInfoGcsServiceStub(self._channel).CreateActor.future(
            messages.CreateActorRequest(task_spec=task), metadata=transport.gcs_metadata()
        )

    def kill_actor(self, actor_id: str) -> None:
        actors = gcs_service_pb2_grpc.ActorInfoGcsServiceStub(self._channel)
        request = messages.KillActorViaGcsRequest(
            actor_id=bytes.fromhex(actor_id), force_kill=True, no_restart=True
        )
        self._call(actors.KillActorViaGcs, request, allow=NOT_FOUND)

    def is_detached(self, actor_id: str) -> bool:
        return bool(self._actor(actor_id).is_detached)

    def placement_of_actor(self, actor_id: str) -> str:
        """The id of its native placement group, if it has one."""
        return str(self._actor(actor_id).placement_group_id.hex())

    def kill_actors_in(self, group_ids: Collection[str]) -> set[str]:
        """Ends the actors of those native groups for good. Returns the groups that had any."""
        actors = gcs_service_pb2_grpc.ActorInfoGcsServiceStub(self._channel)
        found = {}
        for state in LIVE_ACTOR_STATES:
            request = messages.GetAllActorInfoRequest(filters={"state": state})
            for data in self._call(actors.GetAllActorInfo, request).actor_table_data:
                if data.placement_group_id.hex() in group_ids:
                    found[data.actor_id] = data.placement_group_id.hex()
        for actor_id in found:
            self.kill_actor(actor_id.hex())
        return set(found.values())

    def _shows_many(self, group_id: str) -> bool:
        if ids.kind_of(group_id) != ids.PROBE:
            return False
        request = messages.GetPlacementGroupRequest(placement_group_id=bytes.fromhex(group_id))
        data = self._call(self._groups.GetPlacementGroup, request, 5).placement_group_table_data
        return bool(data.name.rpartition("/")[2].startswith("beacon-of-many-"))

    def autoscaler_status(self) -> AutoscalerStatus:
        stub = autoscaler_pb2_grpc.AutoscalerStateServiceStub(self._channel)
        status = self._call(stub.GetClusterStatus, autoscaler.GetClusterStatusRequest(), 5)
        state = status.autoscaling_state
        adding = [*state.pending_instance_requests, *state.pending_instances]
        refused = list(state.infeasible_resource_requests)
        for gang in state.infeasible_gang_resource_requests:
            # Its verdict on many bundles together may only mean that a cap is near.
            if len(gang.requests) == 1 or not self._shows_many(gang.details.partition(":")[0]):
                refused += gang.requests
        return AutoscalerStatus(
            state.autoscaler_state_version > 0,
            any(node.instance_id for node in status.cluster_resource_state.node_states),
            sorted({each.ray_node_type_name for each in adding}),
            [dict(each.resources_bundle) for each in refused],
        )

    def version_1_node_types(self) -> list[str]:
        """The configured types of the nodes that autoscaler version 1 counts as active."""
        stored = worker.gcs_client.internal_kv_get(
            DEBUG_AUTOSCALING_STATUS.encode(), None, timeout=5
        )
        types = (json.loads(stored or "{}").get("autoscaler_report") or {}).get(
            "active_nodes"
        ) or {}
        # On a fixed cluster it only watches, and makes up a type named "node_<id>" for each node.
        return [name for name in types if not name.startswith("node_")]
