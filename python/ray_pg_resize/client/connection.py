"""Calls the service, through its restarts."""

from __future__ import annotations

import threading
import time
from typing import Any

import grpc
from ray.exceptions import RayError

from ray_pg_resize import errors, protocol
from ray_pg_resize.client import launch
from ray_pg_resize.compat import process, transport
from ray_pg_resize.protocol import refusals
from ray_pg_resize.protos import records_pb2, service_pb2


class NoAnswerError(errors.ServiceUnavailableError):
    """The service may only be restarting."""

    def __reduce__(self) -> tuple[Any, ...]:
        return errors.ServiceUnavailableError, self.args  # A path that every release has.


class Connection:
    """A channel to one run of the service."""

    def __init__(self, endpoint: service_pb2.Endpoint) -> None:
        if endpoint.protocol != protocol.PROTOCOL:
            raise errors.ServiceUnavailableError(
                f"The ray-pg-resize service (release {endpoint.package_version}) speaks protocol "
                f"{endpoint.protocol}, and this process speaks {protocol.PROTOCOL}. Install the "
                "same release on every node, then run: ray-pg-resize restart-service"
            )
        self.endpoint = endpoint
        self.channel = transport.open_channel(endpoint.address)
        self._methods: dict[type, Any] = {}

    def call(self, request: Any, timeout_s: float) -> service_pb2.Answer:
        """One attempt at the RPC that takes this request."""
        method = self._method(request)
        answer: service_pb2.Answer = method(request, timeout_s, transport.metadata())
        return answer

    def start_call(self, request: Any, timeout_s: float) -> Any:
        """The same, as a gRPC future."""
        return self._method(request).future(request, timeout_s, transport.metadata())

    def _method(self, request: Any) -> Any:
        method = self._methods.get(type(request))
        if method is None:
            name = type(request).__name__.removesuffix("Request")
            method = self._methods[type(request)] = self.channel.unary_unary(
                f"/{protocol.SERVICE_NAME}/{name}",
                type(request).SerializeToString,
                service_pb2.Answer.FromString,
            )
        return method

    def subscribe(self, requests: Any) -> Any:
        return self.channel.stream_stream(
            f"/{protocol.SERVICE_NAME}/Subscribe",
            service_pb2.SubscribeRequest.SerializeToString,
            records_pb2.Update.FromString,
        )(requests, metadata=transport.metadata())


class Client:
    def __init__(self) -> None:
        #: How long a call waits for an answer. The service remembers a request for twice as long.
        self.patience_s = 30.0
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._closed = False

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._connection is not None:
                self._connection.channel.close()

    @property
    def connection(self) -> Connection | None:
        return self._connection

    def _adopt(self, endpoint: service_pb2.Endpoint) -> Connection:
        with self._lock:
            self._refuse_if_closed()
            old = self._connection
            if old is not None and old.endpoint.run_id == endpoint.run_id:
                return old
            self._connection = Connection(endpoint)
            if old is not None:
                old.channel.close()
            return self._connection

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise errors.ServiceUnavailableError("Ray was shut down in this process.")

    def locate(self, timeout_s: float, *, start: bool) -> Connection | None:
        """Looks up where the service listens now. Without ``start``, where it last did."""
        self._refuse_if_closed()
        if start:
            endpoint = launch.start(timeout_s)
            return None if endpoint is None else self._adopt(endpoint)
        try:
            stored = process.kv_get(protocol.ENDPOINT_KEY, protocol.NAMESPACE, min(timeout_s, 1))
        except (RayError, TimeoutError):
            return None
        return self._adopt(service_pb2.Endpoint.FromString(stored)) if stored else None

    def call(
        self, request: Any, patience_s: float | None = None, *, start: bool = True
    ) -> service_pb2.Answer:
        """Sends a request until it is answered. Raises the service's refusal, or NoAnswerError."""
        patience_s = self.patience_s if patience_s is None else patience_s
        deadline = time.monotonic() + patience_s
        connection = self._connection or self.locate(patience_s, start=False)
        trouble, pause_s = "it has not started", 0.0
        while (left := deadline - time.monotonic()) > 0:
            if connection is not None:
                try:
                    # All the time that is left: a slow service would never finish short attempts.
                    return connection.call(request, left)
                except grpc.RpcError as error:
                    if error.code() in refusals.ERRORS:
                        raise refusals.ERRORS[error.code()](error.details() or "") from None
                    trouble = f"{connection.endpoint.address}: {error.details()}"
                except ValueError:  # Another thread has closed the channel.
                    trouble = "it has restarted"
            time.sleep(max(min(pause_s, deadline - time.monotonic()), 0))
            pause_s = min(2 * pause_s + 0.02, 0.5)
            if (left := deadline - time.monotonic()) > 0:
                connection = self.locate(left, start=start)
        raise NoAnswerError(
            f"The ray-pg-resize service gave no answer in {patience_s:g} s ({trouble}). A resize "
            "may or may not have been applied: read pg.bundles(), or repeat a resize()."
        )

    def poll(self, request: Any, timeout_s: float) -> service_pb2.Answer | None:
        """For a request that the service holds until something happens. None if nothing did."""
        try:
            return self.call(request, timeout_s)
        except NoAnswerError:
            return None
