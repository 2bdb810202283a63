"""The service's calls to the GCS and the raylets. Each is one attempt: the core retries."""

from __future__ import annotations

import asyncio
import enum
import os
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any, NamedTuple

import grpc
from ray.exceptions import RayError

from ray_pg_resize.compat import process, ray_names, require, transport
from ray_pg_resize.compat.gcs import common, creation_request, messages

with ray_names():
    from ray.core.generated import (
        gcs_pb2,
        gcs_service_pb2_grpc,
        node_manager_pb2,
        node_manager_pb2_grpc,
        pubsub_pb2,
    )

    stubs: Any = gcs_service_pb2_grpc
    raylet_messages: Any = node_manager_pb2
    pubsub: Any = pubsub_pb2
    _Group: Any = gcs_pb2.PlacementGroupTableData  # type: ignore[attr-defined]
    _Stats: Any = gcs_pb2.PlacementGroupStats  # type: ignore[attr-defined]
    _Actor: Any = gcs_pb2.ActorTableData  # type: ignore[attr-defined]

require(raylet_messages, "RemovePlacementGroupBundlesRequest")
require(stubs, "ControlPlanePubSubGcsServiceStub")

# Shorter than the core's own timeout, so that it never has two of one call in flight.
_DEADLINE_S = 10
# A put may block the event loop for this long. One that would take longer does not block it.
_QUICK_PUT_S = 0.1
_QUICK_PUT_BYTES = 1 << 16
_NOT_FOUND = 17
_PARKED = (_Stats.NO_RESOURCES, _Stats.INFEASIBLE, _Stats.FAILED_TO_COMMIT_RESOURCES)
_RESERVATION = "bundle_group_"
_ID_DIGITS = 36


class GcsError(Exception):
    """A call failed, and may or may not have been applied."""


class NativeState(enum.IntEnum):
    ABSENT = 0
    PLACING = 1
    PARKED = 2
    PLACED = 3
    REMOVED = 4


class Native(NamedTuple):
    state: NativeState
    node_ids: list[str]
    attempts: int
    job_id: str
    namespace: str
    was_placed: bool
    retry_ms: int


class Node(NamedTuple):
    id: str
    labels: dict[str, str]
    total: dict[str, float]
    available: dict[str, float]
    draining: bool


class Actor(NamedTuple):
    actor_id: str
    dead: bool
    placement_group_id: str
    resources: dict[str, float]


def _own_resources(resources: Mapping[str, float]) -> dict[str, float]:
    """Without the ones that Ray makes up for placement groups' reservations."""
    return {
        name: resources[name]
        for name in resources
        if "_group_" not in name or len(name.rpartition("_")[2]) != _ID_DIGITS
    }


def _actor(data: Any) -> Actor:
    # Ray has renamed what the actor needs to "CPU_group_<id>" and "CPU_group_0_<id>".
    suffix = f"_group_{data.placement_group_id.hex()}"
    resources = {
        name.removesuffix(suffix): amount
        for name, amount in data.required_resources.items()
        if name.endswith(suffix) and not name.startswith(_RESERVATION)
    }
    dead = data.state == _Actor.DEAD
    return Actor(data.actor_id.hex(), dead, data.placement_group_id.hex(), resources)


class AsyncGcs:
    def __init__(self, kv_namespace: str) -> None:
        channel = transport.open_gcs_channel(aio=True)
        self._kv_namespace = kv_namespace.encode()
        self._quick_puts_from = 0.0
        self._kv = stubs.InternalKVGcsServiceStub(channel)
        self._groups = stubs.PlacementGroupInfoGcsServiceStub(channel)
        self._resources = stubs.NodeResourceInfoGcsServiceStub(channel)
        self._nodes = stubs.NodeInfoGcsServiceStub(channel)
        self._actors = stubs.ActorInfoGcsServiceStub(channel)
        self._workers = stubs.WorkerInfoGcsServiceStub(channel)
        self._pubsub = stubs.ControlPlanePubSubGcsServiceStub(channel)
        # The live nodes' entries, and their total resources. Both rarely change.
        self._node_info: dict[bytes, Any] = {}
        self._totals: dict[bytes, dict[str, float]] = {}

    async def _call(
        self, method: Any, request: Any, timeout: float | None = _DEADLINE_S, allow: int = 0
    ) -> Any:
        try:
            reply = await method(request, metadata=transport.gcs_metadata(), timeout=timeout)
        except grpc.RpcError as error:
            raise GcsError(f"{error.code().name}: {error.details()}") from None
        status = getattr(reply, "status", None)
        if status is not None and status.code not in (0, allow):
            raise GcsError(status.message)
        return reply

    # The key-value store.

    async def put(self, key: bytes, value: bytes, *, overwrite: bool) -> bool:
        """Returns whether the key is new."""
        if len(value) < _QUICK_PUT_BYTES and time.monotonic() >= self._quick_puts_from:
            # Ray's own client is done in less time than an asyncio call takes to be sent.
            try:
                client = process.worker.gcs_client
                return bool(
                    client.internal_kv_put(key, value, overwrite, self._kv_namespace, _QUICK_PUT_S)
                )
            except RayError as error:
                self._quick_puts_from = time.monotonic() + _DEADLINE_S
                raise GcsError(str(error)) from None
        request = messages.InternalKVPutRequest(
            namespace=self._kv_namespace, key=key, value=value, overwrite=overwrite
        )
        return bool((await self._call(self._kv.InternalKVPut, request)).added)

    async def get(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        request = messages.InternalKVMultiGetRequest(namespace=self._kv_namespace, keys=keys)
        reply = await self._call(self._kv.InternalKVMultiGet, request)
        return {_as_bytes(entry.key): _as_bytes(entry.value) for entry in reply.results}

    async def keys(self, prefix: bytes) -> list[bytes]:
        request = messages.InternalKVKeysRequest(namespace=self._kv_namespace, prefix=prefix)
        return list((await self._call(self._kv.InternalKVKeys, request)).results)

    async def delete(self, key: bytes, *, by_prefix: bool) -> None:
        request = messages.InternalKVDelRequest(
            namespace=self._kv_namespace, key=key, del_by_prefix=by_prefix
        )
        await self._call(self._kv.InternalKVDel, request)

    # Native placement groups.

    async def create_group(self, group_id: str, spec: Mapping[str, Any]) -> None:
        label = spec["topology_label"]
        request = creation_request(
            group_id,
            spec["name"],
            spec["job_id"],
            spec["parts"],
            strategy=spec["strategy"],  # Our numbers are Ray's.
            topology_strategy={label: common.STRICT_PACK} if label else {},
            is_detached=True,
        )
        await self._call(self._groups.CreatePlacementGroup, request)

    async def await_group(self, group_id: str) -> None:
        request = messages.WaitPlacementGroupUntilReadyRequest(
            placement_group_id=bytes.fromhex(group_id)
        )
        await self._call(self._groups.WaitPlacementGroupUntilReady, request, timeout=None)

    async def remove_group(self, group_id: str) -> None:
        request = messages.RemovePlacementGroupRequest(placement_group_id=bytes.fromhex(group_id))
        await self._call(self._groups.RemovePlacementGroup, request)

    async def _group_data(self, group_id: str) -> Any:
        request = messages.GetPlacementGroupRequest(placement_group_id=bytes.fromhex(group_id))
        return (
            await self._call(self._groups.GetPlacementGroup, request)
        ).placement_group_table_data

    async def read_group(self, group_id: str) -> Native:
        data = await self._group_data(group_id)
        if not data.placement_group_id:
            state = NativeState.ABSENT
        elif data.state in (_Group.CREATED, _Group.REMOVED):
            state = NativeState.PLACED if data.state == _Group.CREATED else NativeState.REMOVED
        elif data.state != _Group.PREPARED and data.stats.scheduling_state in _PARKED:
            state = NativeState.PARKED
        else:
            state = NativeState.PLACING
        node_ids = [
            bundle.node_id.hex() for bundle in data.bundles if bundle.node_id.strip(b"\xff")
        ]
        return Native(
            state,
            node_ids,
            data.stats.scheduling_attempt,
            data.creator_job_id.hex(),
            data.ray_namespace,
            was_placed=data.stats.end_to_end_creation_latency_us != 0,
            retry_ms=int(data.stats.highest_retry_delay_ms),
        )

    async def mend_group(self, group_id: str, node_ids: Iterable[str]) -> None:
        """Has raylets drop what they still hold of a group that the GCS has removed."""
        data = await self._group_data(group_id)
        if data.state != _Group.REMOVED:
            return
        for node_id in map(bytes.fromhex, set(node_ids)):
            node = await self._live_node(node_id)
            if node is None:
                continue
            request = raylet_messages.RemovePlacementGroupBundlesRequest(
                placement_group_id=data.placement_group_id,
                bundle_specs=[bundle for bundle in data.bundles if bundle.node_id == node_id],
            )
            address = transport.join_address(node.node_manager_address, node.node_manager_port)
            async with transport.open_channel(address, aio=True) as channel:
                raylet = node_manager_pb2_grpc.NodeManagerServiceStub(channel)
                await self._call(raylet.RemovePlacementGroupBundles, request)

    async def waiting_groups(self) -> list[str]:
        request = messages.GetAllResourceUsageRequest()
        usage = (await self._call(self._resources.GetAllResourceUsage, request)).resource_usage_data
        return [
            data.placement_group_id.hex()
            for data in usage.placement_group_load.placement_group_data
        ]

    # Nodes.

    async def _live_node(self, node_id: bytes) -> Any:
        request = messages.GetAllNodeInfoRequest(node_selectors=[{"node_id": node_id}])
        found = (await self._call(self._nodes.GetAllNodeInfo, request)).node_info_list
        return next((node for node in found if node.state == node.ALIVE), None)

    async def _refresh_nodes(self, node_ids: Iterable[bytes]) -> None:
        if any(node_id not in self._node_info for node_id in node_ids):
            request = messages.GetAllNodeInfoRequest(state_filter="ALIVE")
            nodes = (await self._call(self._nodes.GetAllNodeInfo, request)).node_info_list
            self._node_info = {node.node_id: node for node in nodes}
        request = messages.GetAllTotalResourcesRequest()
        totals = (await self._call(self._resources.GetAllTotalResources, request)).resources_list
        self._totals = {each.node_id: _own_resources(each.resources_total) for each in totals}

    async def survey(self, *, thorough: bool) -> tuple[list[Node], list[str]]:
        """The live nodes as the GCS's scheduler sees them, and the groups that they hold."""
        resources = self._resources
        available, draining = await asyncio.gather(
            self._call(
                resources.GetAllAvailableResources, messages.GetAllAvailableResourcesRequest()
            ),
            self._call(resources.GetDrainingNodes, messages.GetDrainingNodesRequest()),
        )
        free = {each.node_id: each.resources_available for each in available.resources_list}
        if thorough or not free.keys() <= self._totals.keys() & self._node_info.keys():
            await self._refresh_nodes(free)
        leaving = {node.node_id for node in draining.draining_nodes}
        nodes, reserved = [], []
        length = len(_RESERVATION) + _ID_DIGITS
        for node_id in free.keys() & self._totals.keys() & self._node_info.keys():
            total, room = self._totals[node_id], free[node_id]
            labels = dict(self._node_info[node_id].labels)
            own_room = {name: room.get(name, 0.0) for name in total}
            nodes.append(Node(node_id.hex(), labels, total, own_room, node_id in leaving))
            reserved += [
                name[-_ID_DIGITS:]
                for name in room
                if len(name) == length and name.startswith(_RESERVATION)
            ]
        return nodes, reserved

    # Actors and processes.

    async def read_actors(self, actor_ids: Iterable[str]) -> list[Actor]:
        actors = []
        for actor_id in actor_ids:
            request = messages.GetActorInfoRequest(actor_id=bytes.fromhex(actor_id))
            reply = await self._call(self._actors.GetActorInfo, request, allow=_NOT_FOUND)
            if reply.actor_table_data.actor_id:
                actors.append(_actor(reply.actor_table_data))
        return actors

    async def live_actors(self) -> list[Actor]:
        """Those in placement groups. Listing by state leaves out the GCS's store of dead ones."""
        actors = {}
        # In the order that actors go through them, so that none slips between two lists.
        for state in ("DEPENDENCIES_UNREADY", "PENDING_CREATION", "ALIVE", "RESTARTING", "ALIVE"):
            request = messages.GetAllActorInfoRequest(show_dead_jobs=True, filters={"state": state})
            for data in (await self._call(self._actors.GetAllActorInfo, request)).actor_table_data:
                if data.placement_group_id.strip(b"\xff"):
                    actors[data.actor_id] = _actor(data)
        return list(actors.values())

    async def kill_actor(self, actor_id: str) -> None:
        request = messages.KillActorViaGcsRequest(
            actor_id=bytes.fromhex(actor_id), force_kill=True, no_restart=True
        )
        await self._call(self._actors.KillActorViaGcs, request, allow=_NOT_FOUND)

    async def actor_deaths(self) -> AsyncIterator[list[Actor]]:
        """Yields nothing at first, once subscribed, then actors as they die, until a call fails."""
        me = os.urandom(28)
        command = {"channel_type": pubsub.GCS_ACTOR_CHANNEL, "subscribe_message": {}}
        subscribe = messages.GcsSubscriberCommandBatchRequest(subscriber_id=me, commands=[command])
        await self._call(self._pubsub.GcsSubscriberCommandBatch, subscribe)
        yield []
        poll = messages.GcsSubscriberPollRequest(subscriber_id=me)
        while True:
            reply = await self._call(self._pubsub.GcsSubscriberPoll, poll, timeout=None)
            if poll.publisher_id and reply.publisher_id not in (b"", poll.publisher_id):
                raise GcsError("the GCS has restarted")
            if not reply.pub_messages:
                continue
            poll.publisher_id = reply.publisher_id
            poll.max_processed_sequence_id = reply.pub_messages[-1].sequence_id
            yield [
                Actor(message.key_id.hex(), True, "", {})
                for message in reply.pub_messages
                if message.actor_message.state == _Actor.DEAD
            ]

    async def has_died(self, worker_id: str, node_id: str) -> bool:
        request = messages.GetWorkerInfoRequest(worker_id=bytes.fromhex(worker_id))
        reply = await self._call(self._workers.GetWorkerInfo, request, allow=_NOT_FOUND)
        if reply.HasField("worker_table_data") and not reply.worker_table_data.is_alive:
            return True
        # Nobody reports the workers of a node that died.
        return await self._live_node(bytes.fromhex(node_id)) is None


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value
