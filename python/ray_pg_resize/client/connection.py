"""Calls the service, through its restarts."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

import grpc
from ray.exceptions import RayError

from ray_pg_resize import errors, protocol
from ray_pg_resize.client import launch
from ray_pg_resize.compat import transport
from ray_pg_resize.compat.gcs import Gcs
from ray_pg_resize.protocol import refusals
from ray_pg_resize.protos import records_pb2, service_pb2

# A service that is frozen, or whose machine has vanished, is given up within 7 s.
PINGING = (
    ("grpc.keepalive_time_ms", 4000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.http2.ping_timeout_ms", 3000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.min_reconnect_backoff_ms", 4000),  # Despite its name, how long connecting may take.
)
_METHODS = service_pb2.DESCRIPTOR.services_by_name["ResizeService"].methods_by_name
_LOOK_UP_S = 1.5
_ADVICE = " A resize may or may not have been applied: read pg.bundles(), or repeat a resize()."
#: A long wait is cut into such pieces, so that it can tell a slow group from a silent service.
LONGEST_POLL_S = 10.0


class NoAnswerError(errors.ServiceUnavailableError):
    """The service may only be restarting."""

    @property
    def why(self) -> str:
        return str(self).removesuffix(_ADVICE)


class ProtocolError(errors.ServiceUnavailableError):
    """The service and this process cannot talk until the older of the two is restarted."""

    @classmethod
    def against(cls, endpoint: service_pb2.Endpoint) -> ProtocolError:
        cure = (
            "Install this release on every node, then run: ray-pg-resize restart-service"
            if endpoint.protocol < protocol.PROTOCOL
            else "Its running work is untouched. Restart it on the service's release."
        )
        return cls(
            f"The ray-pg-resize service runs release {endpoint.package_version} (protocol "
            f"{endpoint.protocol}), and this process runs {protocol.RELEASE} (protocol "
            f"{protocol.PROTOCOL}). {cure}"
        )


class Connection:
    """A channel to one run of the service."""

    def __init__(self, endpoint: service_pb2.Endpoint, job_id: str = "") -> None:
        self.endpoint = endpoint
        self.channel = transport.open_channel(endpoint.address, PINGING)
        self._methods: dict[type, Any] = {}
        self._job = protocol.JOB_KEY, job_id

    def call(self, request: Any, timeout_s: float) -> Any:
        """One attempt at the RPC that takes this request."""
        return self._method(request)(request, timeout_s, (self._job, *transport.metadata()))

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
                getattr(service_pb2, _METHODS[name].output_type.name).FromString,
            )
        return method

    def subscribe(self, requests: Any) -> Any:
        return self.channel.stream_stream(
            f"/{protocol.SERVICE_NAME}/Subscribe",
            service_pb2.SubscribeRequest.SerializeToString,
            records_pb2.Update.FromString,
        )(requests, metadata=transport.metadata())


class Client:
    def __init__(self, job_id: str = "") -> None:
        """The history names that job for this client's requests."""
        self._job_id = job_id
        #: How long a call waits for an answer. The service remembers a request for twice as long.
        self.patience_s = 30.0
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._closed = False
        # The service that was last found, if it has another protocol.
        self._stranger: service_pb2.Endpoint | None = None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._connection is not None:
                self._connection.channel.close()

    @property
    def connection(self) -> Connection | None:
        return self._connection

    def check_protocol(self) -> None:
        """For what acts on a view without a call: such a service no longer keeps views current."""
        if self._stranger is not None:
            self.locate(0, start=False)

    def _adopt(self, endpoint: service_pb2.Endpoint) -> Connection:
        with self._lock:
            self._refuse_if_closed()
            self._stranger = endpoint if endpoint.protocol != protocol.PROTOCOL else None
            if self._stranger is not None:
                raise ProtocolError.against(endpoint)
            old = self._connection
            if old is not None and old.endpoint.run_id == endpoint.run_id:
                return old
            self._connection = Connection(endpoint, self._job_id)
            if old is not None:
                old.channel.close()
            return self._connection

    @property
    def closed(self) -> bool:
        return self._closed

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise errors.ServiceUnavailableError("Ray was shut down in this process.")

    def _announced(self) -> service_pb2.Endpoint | None:
        """Raises RayError if the GCS is away."""
        with Gcs(_LOOK_UP_S) as gcs:
            stored = gcs.kv_get(protocol.ENDPOINT_KEY, protocol.NAMESPACE)
        return service_pb2.Endpoint.FromString(stored) if stored else None

    def locate(
        self, timeout_s: float, *, start: bool, failed: Connection | None = None
    ) -> Connection | None:
        """Looks up where the service listens now. Without ``start``, where it last did.

        ``failed`` gave no answer, so any other run is worth a try.
        """

        def another() -> service_pb2.Endpoint | None:
            with contextlib.suppress(RayError):
                return unless_failed(self._announced())
            return None

        def unless_failed(found: service_pb2.Endpoint | None) -> service_pb2.Endpoint | None:
            if found is None or failed is None:
                return None
            return found if found.run_id != failed.endpoint.run_id else None

        self._refuse_if_closed()
        try:
            endpoint = self._announced()
        except RayError:
            return None  # Ray's own calls would block until the GCS is back.
        if start:
            endpoint = unless_failed(endpoint) or launch.start(timeout_s, another)
        return None if endpoint is None else self._adopt(endpoint)

    def _cause_of_silence(self) -> str:
        with contextlib.suppress(RayError), Gcs(_LOOK_UP_S) as gcs:
            if (last := self._announced()) and last.worker_id:
                if why := gcs.why_killed(last.worker_id):
                    return f" {why}."
                if last.last_exit:
                    return f" Before its latest start, {last.last_exit}."
        return ""

    def call(self, request: Any, patience_s: float | None = None, *, start: bool = True) -> Any:
        """Sends a request until it is answered. Raises the service's refusal, or NoAnswerError."""
        patience_s = self.patience_s if patience_s is None else patience_s
        deadline = time.monotonic() + patience_s
        connection = self._connection or self.locate(patience_s, start=False)
        trouble, pause_s, failed = "it has not started", 0.0, None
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
                failed = connection
            time.sleep(max(min(pause_s, deadline - time.monotonic()), 0))
            pause_s = min(2 * pause_s + 0.02, 0.5)
            if (left := deadline - time.monotonic()) > 0:
                connection = self.locate(left, start=start, failed=failed)
        # A poll that runs out is no sign of trouble.
        cause = self._cause_of_silence() if patience_s >= self.patience_s else ""
        raise NoAnswerError(
            f"The ray-pg-resize service gave no answer in {patience_s:g} s ({trouble}).{cause}"
            + _ADVICE
        )

    def poll(self, request: Any, timeout_s: float) -> Any:
        """For a request that the service holds until something happens. None if nothing did."""
        try:
            return self.call(request, timeout_s)
        except NoAnswerError:
            return None
