"""Puts the service together and starts it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import uuid
from collections import deque

from ray_pg_resize import compat, protocol
from ray_pg_resize.compat import process
from ray_pg_resize.compat.async_gcs import AsyncGcs, GcsError
from ray_pg_resize.decisions import entry_of
from ray_pg_resize.protos import records_pb2, service_pb2
from ray_pg_resize.service import watchdog
from ray_pg_resize.service.host import Host
from ray_pg_resize.service.journal import Journal, ReplacedError
from ray_pg_resize.service.keeper import BrokerKeeper
from ray_pg_resize.service.kv import KeyValues
from ray_pg_resize.service.listening import CannotStartError, ask_the_kernel_for_room, bind
from ray_pg_resize.service.metrics import Metrics
from ray_pg_resize.service.records import UnreadableStoreError
from ray_pg_resize.service.server import Server
from ray_pg_resize.service.streams import Streams
from ray_pg_resize.service.usage import Accountant
from ray_pg_resize.service.waiters import Waiters

logger = logging.getLogger(__name__)

_CHECK_STORE_EVERY_S = 3
_LOG_EVERY_S = 0.25


def _die(error: BaseException) -> None:
    """Ray restarts the process, which recovers from the store."""
    if isinstance(error, ReplacedError):
        logger.error("Another ray-pg-resize service has taken over the store. Exiting.")
    else:
        logger.error("The ray-pg-resize service failed. Exiting.", exc_info=error)
    os._exit(1)


class Service:
    def __init__(self, ports: dict[str, str]) -> None:
        compat.check_ray_version()
        ask_the_kernel_for_room()
        watchdog.start("service")
        self._grpc_server, address = bind(protocol.PORT_VARIABLE, ports[protocol.PORT_VARIABLE])
        self.endpoint = service_pb2.Endpoint(
            address=address,
            protocol=protocol.PROTOCOL,
            package_version=protocol.RELEASE,
            pid=os.getpid(),
            run_id=uuid.uuid4().hex,
            worker_id=process.worker_id(),
            autoscaler_only_watches=process.runs_a_watching_autoscaler(),
            gcs_persists=process.gcs_may_persist(),
        )
        self._gcs = AsyncGcs()
        self._kv = KeyValues(self._gcs, protocol.NAMESPACE)
        self._journal = Journal(self._kv, self.endpoint.run_id)
        self._host = Host(self._gcs, self._journal, _die)
        self._decided: deque[records_pb2.Decision] = deque()
        self._waiters = Waiters(self._host)
        self._keeper = BrokerKeeper(self._kv, ports[protocol.BROKER_PORT_VARIABLE])

    async def start(self) -> None:
        host = self._host
        streams, metrics = Streams(host), Metrics(host, self._gcs)
        host.on_publish, host.on_decision = streams.publish, self._decided.append
        host.on_process_died = self._waiters.on_process_died
        try:
            await host.start()
        except UnreadableStoreError as error:
            raise CannotStartError(
                f"it cannot read its records in the GCS, and has left them untouched: {error}"
            ) from None
        accountant = Accountant(host, self._journal, self._kv)
        server = Server(
            host, self._gcs, streams, self._keeper, self._journal.history, metrics, accountant
        )
        self._grpc_server.add_generic_rpc_handlers([server.handler()])
        await self._grpc_server.start()
        await self._note_last_exit()
        await self._announce()
        host.spawn(self._stay_the_only_one())
        host.spawn(self._keeper.keep())
        host.spawn(accountant.keep_storing())
        host.spawn(metrics.keep_current())
        host.spawn(metrics.keep_counting_records())
        host.spawn(self._tell_of_decisions(metrics))
        if host.had_predecessor:
            metrics.record_restart()

    async def _tell_of_decisions(self, metrics: Metrics) -> None:
        """A moment later, because a resize is waiting for the event loop."""
        # The job that started the service would be shown everyone's.
        with contextlib.suppress(OSError):  # The disk is full.
            process.keep_standard_output_from_drivers()
        while True:
            await asyncio.sleep(_LOG_EVERY_S)
            lines = []
            while self._decided:
                metrics.record(decision := self._decided.popleft())
                lines.append(f"{entry_of(decision)}\n")
            if lines:
                with contextlib.suppress(OSError):
                    print("".join(lines), end="", flush=True)

    async def _announced(self) -> service_pb2.Endpoint:
        found = await self._kv.get([protocol.ENDPOINT_KEY])
        return service_pb2.Endpoint.FromString(found.get(protocol.ENDPOINT_KEY, b""))

    async def _announce(self) -> None:
        await self._kv.put(protocol.ENDPOINT_KEY, self.endpoint.SerializeToString(), overwrite=True)

    async def _note_last_exit(self) -> None:
        try:
            if worker_id := (await self._announced()).worker_id:
                self.endpoint.last_exit = await self._gcs.why_killed(worker_id)
        except GcsError as error:
            logger.warning("The GCS did not say how the service's last run ended: %s", error)
        if self.endpoint.last_exit:
            logger.warning("The service has restarted: %s", self.endpoint.last_exit)

    async def _stay_the_only_one(self) -> None:
        """One that has been replaced must let its subscribers go, even if it never writes again."""
        while True:
            await asyncio.sleep(_CHECK_STORE_EVERY_S)
            announced = await self._announced()
            await self._journal.check_still_held()
            if announced.run_id != self.endpoint.run_id:
                await self._announce()  # The last word was that of a service on its way out.

    async def wait_ready(self, request: bytes) -> None:
        await self._waiters.wait(service_pb2.WaitReadyRequest.FromString(request))
