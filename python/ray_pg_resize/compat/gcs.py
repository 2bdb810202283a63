"""The GCS calls that a user's process makes, and the pieces that the service's calls share."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import grpc
import ray
from ray.exceptions import RaySystemError

from ray_pg_resize.compat import ray_names, transport
from ray_pg_resize.compat.process import worker

with ray_names():
    from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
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


class Autoscaler(NamedTuple):
    """What the cluster autoscaler says. Ray does not publish the node types that it may add."""

    #: Whether there is one that can add nodes.
    present: bool
    #: The types of the nodes that it is adding.
    adding: list[str]
    #: The requests for which it has said that it can add no node. Version 1 never says.
    refused: list[dict[str, float]]

    def cannot_supply(self, need: Mapping[str, float]) -> bool:
        wanted = {name: amount for name, amount in need.items() if amount}
        # While it adds nodes, a refusal may only mean that it cannot add enough of them.
        return not self.present or (not self.adding and wanted in self.refused)


def _has_version_1_autoscaler() -> bool:
    status = json.loads(
        worker.gcs_client.internal_kv_get(DEBUG_AUTOSCALING_STATUS.encode(), None, timeout=5)
        or "{}"
    )
    # On a fixed cluster it only watches, and makes up a type named "node_<id>" for each node.
    types = (status.get("autoscaler_report") or {}).get("active_nodes") or {}
    return any(not name.startswith("node_") for name in types)


class Gcs:
    def __init__(self) -> None:
        self._channel = transport.open_gcs_channel()
        self._groups = gcs_service_pb2_grpc.PlacementGroupInfoGcsServiceStub(self._channel)

    def close(self) -> None:
        self._channel.close()

    def _call(self, method: Any, request: Any, patience_s: float = _PATIENCE_S) -> Any:
        deadline = time.monotonic() + patience_s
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
            if status is not None and status.code != 0:
                raise RaySystemError(status.message)
            return reply

    def create_anchor(self, group_id: str, name: str, *, detached: bool) -> None:
        """With the name and the lifetime that a native group created here would have."""
        context = ray.get_runtime_context()
        actor_id = context.get_actor_id()
        lifetime: dict[str, Any] = {"is_detached": detached, "creator_actor_dead": not actor_id}
        if actor_id:
            lifetime["creator_actor_id"] = bytes.fromhex(actor_id)
            # A group goes once both its creators are dead. A detached actor outlives its job.
            lifetime["creator_job_dead"] = self._actor(actor_id).is_detached
        part = {"resources": {HEAD_RESOURCE: 0.0001}, "label_selector": {}}
        self._call(
            self._groups.CreatePlacementGroup,
            creation_request(group_id, name, context.get_job_id(), [part], **lifetime),
        )

    def _actor(self, actor_id: str) -> Any:
        actors = gcs_service_pb2_grpc.ActorInfoGcsServiceStub(self._channel)
        request = messages.GetActorInfoRequest(actor_id=bytes.fromhex(actor_id))
        return self._call(actors.GetActorInfo, request).actor_table_data

    def placement_of_actor(self, actor_id: str) -> str:
        """The id of its native placement group, if it has one."""
        return str(self._actor(actor_id).placement_group_id.hex())

    def autoscaler(self) -> Autoscaler:
        stub = autoscaler_pb2_grpc.AutoscalerStateServiceStub(self._channel)
        status = self._call(stub.GetClusterStatus, autoscaler.GetClusterStatusRequest(), 5)
        state = status.autoscaling_state
        # Version 2 knows each node by the id that its cloud gave it.
        managed = any(node.instance_id for node in status.cluster_resource_state.node_states)
        adding = [*state.pending_instance_requests, *state.pending_instances]
        refused = list(state.infeasible_resource_requests)
        for gang in state.infeasible_gang_resource_requests:
            refused += gang.requests
        return Autoscaler(
            managed or _has_version_1_autoscaler(),
            sorted({each.ray_node_type_name for each in adding}),
            [dict(each.resources_bundle) for each in refused],
        )
