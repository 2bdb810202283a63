"""The service's calls to the GCS and the raylets. Each is one attempt: the core retries."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

import grpc
from ray.exceptions import RayError

from ray_pg_resize.compat import process, ray_names, require, transport
from ray_pg_resize.compat.gcs import (
    LIVE_ACTOR_STATES,
    NOT_FOUND,
    common,
    creation_request,
    messages,
    why_killed,
)
from ray_pg_resize.protocol import ids
from ray_pg_resize.protos import records_pb2
from ray_pg_resize.protos.core_pb2 import (
    ActorInfo,
    ActorList,
    Backlog,
    ClusterReading,
    DeathsMissed,
    NativeInfo,
    NativeSpec,
    ProcessDied,
)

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
    _Group: Any = gcs_pb2.PlacementGroupTableData
    _Stats: Any = gcs_pb2.PlacementGroupStats
    _Actor: Any = gcs_pb2.ActorTableData

require(raylet_messages, "RemovePlacementGroupBundlesRequest")
require(stubs, "ControlPlanePubSubGcsServiceStub")

# Shorter than the core's own timeout, so that it never has two of one call in flight.
DEADLINE_S = 10
_PERMANENT = ("RESOURCE_EXHAUSTED", "INVALID_ARGUMENT", "UNIMPLEMENTED")
_PARKED = (_Stats.NO_RESOURCES, _Stats.INFEASIBLE, _Stats.FAILED_TO_COMMIT_RESOURCES)
_RESERVATION = "bundle_group_"
_ID_DIGITS = 36


class GcsError(Exception):
    """A call failed, and may or may not have been applied."""

    def __init__(self, message: str, *, permanent: bool = False) -> None:
        super().__init__(message)
        #: The same call can never succeed.
        self.permanent = permanent


def _own_resources(resources: Mapping[str, float]) -> dict[str, float]:
    """Without the ones that Ray makes up for placement groups' reservations."""
    return {
        name: resources[name]
        for name in resources
        if "_group_" not in name or len(name.rpartition("_")[2]) != _ID_DIGITS
    }


def _lost_its_room(dead_actor: Any) -> bool:
    cause = dead_actor.death_cause.actor_died_error_context
    return cause.reason == cause.NODE_DIED or "placement group was removed" in cause.error_message


def _actor(data: Any) -> ActorInfo:
    # Ray has renamed what the actor needs to "CPU_group_<id>" and "CPU_group_0_<id>".
    suffix = f"_group_{data.placement_group_id.hex()}"
    resources = {
        name.removesuffix(suffix): amount
        for name, amount in data.required_resources.items()
        if name.endswith(suffix) and not name.startswith(_RESERVATION)
    }
    return ActorInfo(
        actor_id=data.actor_id.hex(),
        dead=data.state == _Actor.DEAD,
        placement_group_id=data.placement_group_id.hex(),
        resources=resources,
        may_restart=data.max_restarts != 0,
        starting=data.state != _Actor.ALIVE and not data.address.worker_id,
        lost_its_room=data.state == _Actor.DEAD and _lost_its_room(data),
        revived=data.num_restarts_due_to_lineage_reconstruction > 0,
    )


class AsyncGcs:
    def __init__(self) -> None:
        channel = transport.open_gcs_channel(aio=True)
        self._kv = stubs.InternalKVGcsServiceStub(channel)
        self._groups = stubs.PlacementGroupInfoGcsServiceStub(channel)
        self._resources = stubs.NodeResourceInfoGcsServiceStub(channel)
        self._nodes = stubs.NodeInfoGcsServiceStub(channel)
        self._actors = stubs.ActorInfoGcsServiceStub(channel)
        self._jobs = stubs.JobInfoGcsServiceStub(channel)
        self._workers = stubs.WorkerInfoGcsServiceStub(channel)
        self._pubsub = stubs.ControlPlanePubSubGcsServiceStub(channel)
        # The live nodes' entries, and their total resources. Both rarely change.
        self._node_info: dict[bytes, Any] = {}
        self._totals: dict[bytes, dict[str, float]] = {}

    async def _call(
        self, method: Any, request: Any, timeout: float | None = DEADLINE_S, allow: int = 0
    ) -> Any:
        try:
            reply = await method(request, metadata=transport.gcs_metadata(), timeout=timeout)
        except grpc.RpcError as error:
            code = error.code().name
            raise GcsError(f"{code}: {error.details()}", permanent=code in _PERMANENT) from None
        status = getattr(reply, "status", None)
        if status is not None and status.code not in (0, allow):
            raise GcsError(status.message)
        return reply

    # The key-value store.

    def put_blocking(
        self, namespace: bytes, key: bytes, value: bytes, overwrite: bool, timeout_s: float
    ) -> bool:
        """As ``put``, through Ray's own client."""
        try:
            client = process.worker.gcs_client
            return bool(client.internal_kv_put(key, value, overwrite, namespace, timeout_s))
        except RayError as error:
            raise GcsError(str(error)) from None

    async def put(self, namespace: bytes, key: bytes, value: bytes, overwrite: bool) -> bool:
        """Returns whether the key is new."""
        request = messages.InternalKVPutRequest(
            namespace=namespace, key=key, value=value, overwrite=overwrite
        )
        return bool((await self._call(self._kv.InternalKVPut, request)).added)

    async def get(self, namespace: bytes, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        request = messages.InternalKVMultiGetRequest(namespace=namespace, keys=keys)
        reply = await self._call(self._kv.InternalKVMultiGet, request)
        return {_as_bytes(entry.key): _as_bytes(entry.value) for entry in reply.results}

    async def get_large(self, namespace: bytes, key: bytes) -> bytes | None:
        """Through Ray's own client, which copies a value less often than gRPC's for Python."""
        found: list[bytes | None] = []  # A future would keep the value after its caller is done.
        try:
            await asyncio.to_thread(
                lambda: found.append(process.kv_get(key, namespace.decode(), 6 * DEADLINE_S))
            )
            return found.pop()
        except (RayError, TimeoutError) as error:
            raise GcsError(str(error)) from None

    async def keys(self, namespace: bytes, prefix: bytes) -> list[bytes]:
        request = messages.InternalKVKeysRequest(namespace=namespace, prefix=prefix)
        return list((await self._call(self._kv.InternalKVKeys, request)).results)

    async def delete(self, namespace: bytes, key: bytes, by_prefix: bool) -> None:
        request = messages.InternalKVDelRequest(
            namespace=namespace, key=key, del_by_prefix=by_prefix
        )
        await self._call(self._kv.InternalKVDel, request)

    # Native placement groups.

    async def create_group(self, group_id: str, spec: NativeSpec) -> None:
        label = spec.topology_label
        request = creation_request(
            group_id,
            spec.name,
            spec.job_id,
            spec.parts,
            strategy=records_pb2.Strategy.Name(spec.strategy),
            topology_strategy={label: common.STRICT_PACK} if label else {},
            soft_target_node_id=bytes.fromhex(spec.soft_target_node_id),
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

    async def count_groups(self) -> int:
        """Removed ones too."""
        request = messages.GetAllPlacementGroupRequest(limit=1)
        return int((await self._call(self._groups.GetAllPlacementGroup, request)).total)

    async def _group_data(self, group_id: str) -> Any:
        request = messages.GetPlacementGroupRequest(placement_group_id=bytes.fromhex(group_id))
        return (
            await self._call(self._groups.GetPlacementGroup, request)
        ).placement_group_table_data

    async def read_group(self, group_id: str, *, with_parts: bool = False) -> NativeInfo:
        data = await self._group_data(group_id)
        stats = data.stats
        if not data.placement_group_id:
            state = NativeInfo.ABSENT
        elif data.state in (_Group.CREATED, _Group.REMOVED):
            state = NativeInfo.PLACED if data.state == _Group.CREATED else NativeInfo.REMOVED
        elif data.state == _Group.PREPARED:
            state = NativeInfo.PLACING
        else:
            state = NativeInfo.PARKED if stats.scheduling_state in _PARKED else NativeInfo.QUEUED
        node_ids = [
            bundle.node_id.hex() for bundle in data.bundles if bundle.node_id.strip(b"\xff")
        ]
        took_us = stats.end_to_end_creation_latency_us  # Until it was last placed, rounded down.
        placed_ns = stats.creation_request_received_ns + 1000 * (took_us + 1)
        described = data.bundles if with_parts and state != NativeInfo.PLACED else ()
        return NativeInfo(
            state=state,
            node_ids=node_ids,
            settled=took_us != 0 and stats.scheduling_started_time_ns < placed_ns,
            job_id=data.creator_job_id.hex(),
            ray_namespace=data.ray_namespace,
            was_placed=took_us != 0,
            retry_ms=int(stats.highest_retry_delay_ms),
            pinned=state == NativeInfo.PLACED
            and all(
                each.label_selector.get("ray.io/node-id") == each.node_id.hex()
                for each in data.bundles
            ),
            parts=[records_pb2.Part(label_selector=each.label_selector) for each in described],
        )

    async def release_leak(self, group_id: str, node_ids: Iterable[str]) -> None:
        """Has raylets drop what they still hold of a group that the GCS has removed."""
        data = await self._group_data(group_id)
        if data.state != _Group.REMOVED:
            return
        for node_id in map(bytes.fromhex, set(node_ids)):
            if (address := await self.raylet_address(node_id.hex())) is None:
                continue
            request = raylet_messages.RemovePlacementGroupBundlesRequest(
                placement_group_id=data.placement_group_id,
                bundle_specs=[bundle for bundle in data.bundles if bundle.node_id == node_id],
            )
            async with transport.open_channel(address, aio=True) as channel:
                raylet = node_manager_pb2_grpc.NodeManagerServiceStub(channel)
                await self._call(raylet.RemovePlacementGroupBundles, request)

    async def _read_queues(self) -> tuple[list[str], Backlog]:
        """The ids of the groups that wait, and what others' groups, tasks and actors wait for."""
        request = messages.GetAllResourceUsageRequest()
        usage = (await self._call(self._resources.GetAllResourceUsage, request)).resource_usage_data
        waiting = {
            data.placement_group_id.hex(): data
            for data in usage.placement_group_load.placement_group_data
        }
        asked = [each.shape for each in usage.resource_load_by_shape.resource_demands]
        for group_id, data in waiting.items():
            if ids.kind_of(group_id) == ids.FOREIGN:
                asked += [bundle.unit_resources for bundle in data.bundles]
        return list(waiting), Backlog(resources={name for each in asked for name in each})

    # Nodes.

    async def _live_node(self, node_id: bytes) -> Any:
        request = messages.GetAllNodeInfoRequest(node_selectors=[{"node_id": node_id}])
        found = (await self._call(self._nodes.GetAllNodeInfo, request)).node_info_list
        return next((node for node in found if node.state == node.ALIVE), None)

    async def raylet_address(self, node_id: str) -> str | None:
        """None unless the node is alive."""
        node = await self._live_node(bytes.fromhex(node_id))
        return node and transport.join_address(node.node_manager_address, node.node_manager_port)

    async def announce(self, host: str, port: int, alive: str, dead: Iterable[str]) -> None:
        """Of nodes that the GCS's own table never hears of. Only those who listen now learn it."""
        address = {"node_manager_address": host, "node_manager_port": port}
        news = [
            {
                "channel_type": pubsub.GCS_NODE_ADDRESS_AND_LIVENESS_CHANNEL,
                "key_id": bytes.fromhex(node_id),
                "node_address_and_liveness_message": {
                    "node_id": bytes.fromhex(node_id),
                    "state": "ALIVE" if node_id == alive else "DEAD",
                    "object_manager_port": port,
                    **address,
                },
            }
            for node_id in (alive, *dead)
        ]
        await self._call(self._pubsub.GcsPublish, messages.GcsPublishRequest(pub_messages=news))

    async def live_nodes_among(self, node_ids: Iterable[str]) -> set[str]:
        asked = list(node_ids)
        request = messages.CheckAliveRequest(node_ids=map(bytes.fromhex, asked))
        answers = (await self._call(self._nodes.CheckAlive, request)).raylet_alive
        return {node_id for node_id, alive in zip(asked, answers, strict=True) if alive}

    async def _refresh_nodes(self, node_ids: Iterable[bytes]) -> None:
        if any(node_id not in self._node_info for node_id in node_ids):
            request = messages.GetAllNodeInfoRequest(state_filter="ALIVE")
            nodes = (await self._call(self._nodes.GetAllNodeInfo, request)).node_info_list
            self._node_info = {node.node_id: node for node in nodes}
        request = messages.GetAllTotalResourcesRequest()
        totals = (await self._call(self._resources.GetAllTotalResources, request)).resources_list
        self._totals = {each.node_id: _own_resources(each.resources_total) for each in totals}

    async def read_cluster(self, *, full: bool, with_backlog: bool) -> ClusterReading:
        """The live nodes as the GCS's scheduler sees them, and the groups that they hold."""
        waiting, backlog = await self._read_queues() if with_backlog else ([], None)
        reading = ClusterReading(full=full, waiting=waiting if full else (), backlog=backlog)
        resources = self._resources
        available, draining = await asyncio.gather(
            self._call(
                resources.GetAllAvailableResources, messages.GetAllAvailableResourcesRequest()
            ),
            self._call(resources.GetDrainingNodes, messages.GetDrainingNodesRequest()),
        )
        free = {each.node_id: each.resources_available for each in available.resources_list}
        if full or not free.keys() <= self._totals.keys() & self._node_info.keys():
            await self._refresh_nodes(free)
        leaving = {n.node_id: n.draining_deadline_timestamp_ms for n in draining.draining_nodes}
        length = len(_RESERVATION) + _ID_DIGITS
        for node_id in free.keys() & self._totals.keys() & self._node_info.keys():
            total, room = self._totals[node_id], free[node_id]
            reading.nodes.add(
                id=node_id.hex(),
                labels=self._node_info[node_id].labels,
                total=total,
                available={name: room.get(name, 0.0) for name in total},
                draining=node_id in leaving,
                deadline_ms=max(leaving.get(node_id, 0), 0),
            )
            reading.reserved.extend(
                name[-_ID_DIGITS:]
                for name in room
                if len(name) == length and name.startswith(_RESERVATION)
            )
        return reading

    # Actors and processes.

    async def read_actors(self, actor_ids: Iterable[str]) -> list[ActorInfo]:
        actors = []
        for actor_id in actor_ids:
            request = messages.GetActorInfoRequest(actor_id=bytes.fromhex(actor_id))
            reply = await self._call(self._actors.GetActorInfo, request, allow=NOT_FOUND)
            if reply.actor_table_data.actor_id:
                actors.append(_actor(reply.actor_table_data))
        return actors

    async def live_actors(self) -> list[ActorInfo]:
        """Those in placement groups. With show_dead_jobs the GCS would load its whole table."""
        actors = {}
        for state in LIVE_ACTOR_STATES:
            request = messages.GetAllActorInfoRequest(filters={"state": state})
            for data in (await self._call(self._actors.GetAllActorInfo, request)).actor_table_data:
                if data.placement_group_id.strip(b"\xff"):
                    actors[data.actor_id] = _actor(data)
        return list(actors.values())

    async def job_has_ended(self, job_id: str) -> bool:
        request = messages.GetAllJobInfoRequest(
            job_or_submission_id=job_id,
            skip_submission_job_info_field=True,
            skip_is_running_tasks_field=True,
        )
        found = (await self._call(self._jobs.GetAllJobInfo, request)).job_info_list
        return all(each.is_dead for each in found)

    async def has_detached_actors(self, job_id: str) -> bool:
        """Live ones, besides those that serve the whole cluster."""
        for state in LIVE_ACTOR_STATES:
            filters = {"state": state, "job_id": bytes.fromhex(job_id)}
            request = messages.GetAllActorInfoRequest(filters=filters)
            for data in (await self._call(self._actors.GetAllActorInfo, request)).actor_table_data:
                module = data.function_descriptor.python_function_descriptor.module_name
                if data.is_detached and not process.serves_the_cluster(module):
                    return True
        return False

    async def kill_actor(self, actor_id: str) -> None:
        request = messages.KillActorViaGcsRequest(
            actor_id=bytes.fromhex(actor_id), force_kill=True, no_restart=True
        )
        await self._call(self._actors.KillActorViaGcs, request, allow=NOT_FOUND)

    async def deaths(self) -> AsyncIterator[DeathsMissed | ActorList | ProcessDied]:
        """DeathsMissed once subscribed, then actors and workers as they die, and actors that are
        revived, until a call fails."""
        me = os.urandom(28)
        channels = pubsub.GCS_ACTOR_CHANNEL, pubsub.GCS_WORKER_DELTA_CHANNEL
        commands = [{"channel_type": channel, "subscribe_message": {}} for channel in channels]
        subscribe = messages.GcsSubscriberCommandBatchRequest(subscriber_id=me, commands=commands)
        await self._call(self._pubsub.GcsSubscriberCommandBatch, subscribe)
        yield DeathsMissed()
        poll = messages.GcsSubscriberPollRequest(subscriber_id=me)
        while True:
            reply = await self._call(self._pubsub.GcsSubscriberPoll, poll, timeout=None)
            if poll.publisher_id and reply.publisher_id not in (b"", poll.publisher_id):
                raise GcsError("the GCS has restarted")
            if not reply.pub_messages:
                continue
            poll.publisher_id = reply.publisher_id
            poll.max_processed_sequence_id = reply.pub_messages[-1].sequence_id
            actors, restarting = [], []
            for message in reply.pub_messages:
                if message.channel_type == pubsub.GCS_WORKER_DELTA_CHANNEL:
                    yield ProcessDied(worker_id=message.worker_delta_message.worker_id.hex())
                elif message.actor_message.state == _Actor.DEAD:
                    actors.append(
                        ActorInfo(
                            actor_id=message.key_id.hex(),
                            dead=True,
                            lost_its_room=_lost_its_room(message.actor_message),
                        )
                    )
                elif message.actor_message.state == _Actor.RESTARTING:
                    restarting.append(message.key_id.hex())
            if actors:
                yield ActorList(actors=actors)
            found = await self.read_actors(restarting)
            if revived := [each for each in found if each.revived and not each.dead]:
                yield ActorList(actors=revived)

    async def _worker(self, worker_id: str) -> Any:
        request = messages.GetWorkerInfoRequest(worker_id=bytes.fromhex(worker_id))
        return await self._call(self._workers.GetWorkerInfo, request, allow=NOT_FOUND)

    async def is_alive(self, worker_id: str) -> bool | None:
        """None if the GCS has no record of the worker, as once it has forgotten a dead one."""
        reply = await self._worker(worker_id)
        return reply.worker_table_data.is_alive if reply.HasField("worker_table_data") else None

    async def why_killed(self, worker_id: str) -> str:
        return why_killed((await self._worker(worker_id)).worker_table_data)


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value
