"""Puts the service together and starts it."""

from __future__ import annotations

import importlib.metadata
import logging
import os
import uuid
from typing import Any

from ray_pg_resize import protocol
from ray_pg_resize.compat import transport
from ray_pg_resize.compat.async_gcs import AsyncGcs
from ray_pg_resize.protocol import refusals
from ray_pg_resize.protos import service_pb2
from ray_pg_resize.service.host import Host
from ray_pg_resize.service.journal import Journal, ReplacedError, UnreadableStoreError
from ray_pg_resize.service.kv import KeyValues
from ray_pg_resize.service.metrics import Metrics
from ray_pg_resize.service.server import REFUSAL_CODES, Server

logger = logging.getLogger(__name__)


class CannotStartError(Exception):
    """Its message is for the user whose call started the service."""


def _die(error: BaseException) -> None:
    """Ray restarts the process, which recovers from the store."""
    if isinstance(error, ReplacedError):
        logger.error("Another ray-pg-resize service has taken over the store. Exiting.")
    else:
        logger.error("The ray-pg-resize service failed. Exiting.", exc_info=error)
    os._exit(1)


def _bind(port_text: str) -> tuple[Any, str]:
    text = port_text.strip() or "0"
    if not (text.isascii() and text.isdigit() and len(text) <= 5 and int(text) <= 65535):
        raise CannotStartError(f"{protocol.PORT_VARIABLE} is {port_text!r}, which is not a port")
    # gRPC would otherwise share a port that another cluster's service has.
    options = [*protocol.MESSAGE_LIMITS, ("grpc.so_reuseport", 0)]
    try:
        return transport.bind_server(int(text), options)
    except RuntimeError as error:
        raise CannotStartError(
            f"it cannot listen on port {text} of the head node. Free the port, or set "
            f"{protocol.PORT_VARIABLE} to another ({error})"
        ) from None


class Service:
    def __init__(self, port_text: str) -> None:
        self._grpc_server, address = _bind(port_text)
        self.endpoint = service_pb2.Endpoint(
            address=address,
            protocol=protocol.PROTOCOL,
            package_version=importlib.metadata.version("ray-pg-resize"),
            pid=os.getpid(),
            run_id=uuid.uuid4().hex,
        )
        self._gcs = AsyncGcs()
        self._kv = KeyValues(self._gcs, protocol.NAMESPACE)
        self._host = Host(self._gcs, Journal(self._kv, self.endpoint.run_id), _die)

    async def start(self) -> None:
        host = self._host
        server, metrics = Server(host, self._gcs), Metrics(host)
        host.on_publish, host.on_measure = server.publish, metrics.record
        try:
            await host.start()
        except UnreadableStoreError as error:
            raise CannotStartError(
                f"it cannot read its records in the GCS, and has left them untouched: {error}"
            ) from None
        self._grpc_server.add_generic_rpc_handlers([server.handler()])
        await self._grpc_server.start()
        endpoint = self.endpoint.SerializeToString()
        await self._kv.put(protocol.ENDPOINT_KEY, endpoint, overwrite=True)
        host.spawn(metrics.keep_current())
        if host.had_predecessor:
            metrics.record_restart()

    async def wait_ready(self, request: bytes) -> None:
        reply = await self._host.request(service_pb2.WaitReadyRequest.FromString(request))
        if reply.refusal:
            raise refusals.ERRORS[REFUSAL_CODES[reply.refusal]](reply.message)
