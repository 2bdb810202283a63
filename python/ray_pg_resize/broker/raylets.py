"""The broker's calls to raylets."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable
from typing import Any

import grpc

from ray_pg_resize.compat import leases, transport
from ray_pg_resize.compat.async_gcs import AsyncGcs, GcsError

_TRY_AGAIN_AFTER_S = 0.2
# How long the GCS may take to say that a node is dead, once its raylet has ceased to answer.
_DEATH_IS_KNOWN_IN_S = 5.0
_METHODS = (
    leases.REQUEST,
    leases.CANCEL,
    leases.RETURN,
    leases.WHY_FAILED,
    leases.LOAD,
    leases.WORKERS,
)


class RayletError(Exception):
    """A call failed, and may or may not have been applied."""


class Raylet:
    def __init__(self, gcs: AsyncGcs, node_id: str) -> None:
        self._gcs, self._node_id = gcs, node_id
        self._channel: Any = None
        self._methods: dict[str, Any] = {}
        #: Set once the GCS has said so.
        self.dead = asyncio.Event()

    async def _connect(self) -> None:
        address = await self._gcs.raylet_address(self._node_id)
        if address is None:
            await self.bury()
        elif self._channel is None and not self.dead.is_set():
            self._channel = transport.open_channel(address, aio=True)
            self._methods = {
                name: self._channel.unary_unary(f"/{leases.SERVICE}/{name}") for name in _METHODS
            }

    async def bury(self) -> None:
        """This ends the calls under way, which a machine that has vanished would not."""
        self.dead.set()
        if self._channel is not None:
            await self._channel.close()

    async def wait_for_its_death(self) -> None:
        """For a while. Ray spares a retry only if it knows by then that the node was preempted."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.dead.wait(), _DEATH_IS_KNOWN_IN_S)

    async def call(self, method: str, request: bytes, timeout_s: float | None = None) -> bytes:
        """One attempt."""
        try:
            if self._channel is None and not self.dead.is_set():
                await self._connect()
            if self.dead.is_set():
                raise RayletError("Its node is dead.")
            reply: bytes = await self._methods[method](
                request, metadata=transport.metadata(), timeout=timeout_s
            )
            return reply
        except (grpc.RpcError, GcsError) as error:
            raise RayletError(str(error)) from None
        except asyncio.CancelledError:
            if self.dead.is_set():
                raise RayletError("Its node has died.") from None
            raise

    async def insist(self, method: str, request: bytes) -> None:
        """Until it is applied, or the node is dead."""
        while not self.dead.is_set():
            with contextlib.suppress(RayletError):
                await self.call(method, request)
                return
            await asyncio.sleep(_TRY_AGAIN_AFTER_S)

    async def drop(self, lease_id: bytes) -> None:
        """Whatever it has under that id, on which no task runs."""
        await self.insist(leases.CANCEL, leases.cancellation(lease_id))
        await self.insist(leases.RETURN, leases.giving_back(lease_id))


class Raylets:
    def __init__(self, gcs: AsyncGcs) -> None:
        self._gcs = gcs
        self._known: dict[str, Raylet] = {}

    def __getitem__(self, node_id: str) -> Raylet:
        return self._known.get(node_id) or self._known.setdefault(
            node_id, Raylet(self._gcs, node_id)
        )

    def nodes(self) -> set[str]:
        return set(self._known)

    async def bury(self, node_ids: Iterable[str]) -> None:
        for node_id in node_ids:
            if raylet := self._known.pop(node_id, None):
                await raylet.bury()
