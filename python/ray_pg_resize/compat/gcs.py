"""The GCS calls that a user's process makes, and the pieces that the service's calls share."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import grpc
import ray
from ray.exceptions import RaySystemError

from ray_pg_resize.compat import ray_names, transport

with ray_names():
    from ray._private.state import state as global_state
    from ray.core.generated import (
        autoscaler_pb2,
        autoscaler_pb2_grpc,
        common_pb2,
        gcs_service_pb2,
        gcs_service_pb2_grpc,
    )

# Typed as Any, because Ray's generated code has no stubs.
messages: Any = gcs_service_pb2
common: Any = common_pb2
autoscaler: Any = autoscaler_pb2

HEAD_RESOURCE = "node:__internal_head__"
_PATIENCE_S = 30


def creation_request(
    group_id: str, name: str, job_id: str, parts: Sequence[Mapping[str, Any]], **spec: Any
) -> Any:
    """The request for a native group with an id of our choice."""
    binary = bytes.fromhex(group_id)
    bundles = [
        {
            "bundle_id": {"placement_group_id": binary, "bundle_index": index},
            "unit_resources": part["resources"],
            "label_selector": part["label_selector"],
        }
        for index, part in enumerate(parts)
    ]
    spec.setdefault("creator_actor_id", ray.ActorID.nil().binary())
    return messages.CreatePlacementGroupRequest(
        placement_group_spec=dict(
            placement_group_id=binary,
            name=name,
            bundles=bundles,
            creator_job_id=bytes.fromhex(job_id),
            soft_target_node_id=ray.NodeID.nil().binary(),
            **spec,
        )
    )


class NodeType(NamedTuple):
    """A kind of node that the cluster autoscaler may add."""

    name: str
    resources: dict[str, float]
    #: How many more of it the autoscaler may add, and how many it is adding now.
    may_add: int
    adding: int


class Gcs:
    def __init__(self) -> None:
        self._channel = transport.open_gcs_channel()
        self._metadata = transport.gcs_metadata()
        self._groups = gcs_service_pb2_grpc.PlacementGroupInfoGcsServiceStub(self._channel)

    def close(self) -> None:
        self._channel.close()

    def _call(self, method: Any, request: Any, patience_s: float = _PATIENCE_S) -> Any:
        deadline = time.monotonic() + patience_s
        while True:
            left = deadline - time.monotonic()
            try:
                reply = method(request, metadata=self._metadata, timeout=left, wait_for_ready=True)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE or left < 0.1:
                    raise RaySystemError(f"The GCS did not answer: {error.details()}") from None
                time.sleep(0.1)
                continue
            status = getattr(reply, "status", None)
            if status is not None and status.code != 0:
                raise RaySystemError(status.message)
            return reply

    def create_anchor(self, group_id: str, name: str, *, detached: bool) -> None:
        """With the name and the lifetime that a native group created here would have."""
        context = ray.get_runtime_context()
        actor_id = context.get_actor_id()
        lifetime: dict[str, Any] = {"is_detached": detached, "creator_actor_dead": not actor_id}
        if actor_id:
            actors = gcs_service_pb2_grpc.ActorInfoGcsServiceStub(self._channel)
            request = messages.GetActorInfoRequest(actor_id=bytes.fromhex(actor_id))
            lifetime["creator_actor_id"] = request.actor_id
            # Ray removes a group once both its creators are dead. A detached actor outlives its job.
            actor = self._call(actors.GetActorInfo, request).actor_table_data
            lifetime["creator_job_dead"] = actor.is_detached
        part = {"resources": {HEAD_RESOURCE: 0.0001}, "label_selector": {}}
        self._call(
            self._groups.CreatePlacementGroup,
            creation_request(group_id, name, context.get_job_id(), [part], **lifetime),
        )

    def actor_placement(self, actor_id: str) -> tuple[bool, str]:
        """Whether the actor is dead or unknown, and its native placement group's id."""
        actors = gcs_service_pb2_grpc.ActorInfoGcsServiceStub(self._channel)
        request = messages.GetActorInfoRequest(actor_id=bytes.fromhex(actor_id))
        actor = self._call(actors.GetActorInfo, request).actor_table_data
        return actor.state == actor.DEAD, actor.placement_group_id.hex()

    def node_types(self) -> list[NodeType]:
        """Empty on a cluster with no autoscaler, or one that has not said what it may add."""
        config = global_state.get_cluster_config()
        if config is None or not config.node_group_configs:
            return []
        stub = autoscaler_pb2_grpc.AutoscalerStateServiceStub(self._channel)
        status = self._call(stub.GetClusterStatus, autoscaler.GetClusterStatusRequest(), 5)
        state, nodes = status.autoscaling_state, status.cluster_resource_state.node_states
        types = []
        for group in config.node_group_configs:
            alive = sum(n.ray_node_type_name == group.name and n.status != autoscaler.DEAD for n in nodes)
            adding = sum(i.ray_node_type_name == group.name for i in state.pending_instances)
            adding += sum(
                r.count for r in state.pending_instance_requests if r.ray_node_type_name == group.name
            )
            most = group.max_count if group.max_count >= 0 else 1 << 30
            types.append(NodeType(group.name, dict(group.resources), max(most - alive, 0), adding))
        return types
