"""Finds the broker, has it started, and makes sure that Ray knows the way there from here."""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
import time
from typing import Any

import grpc
import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ray_pg_resize import errors, protocol
from ray_pg_resize.client import wishes
from ray_pg_resize.client.connection import Client
from ray_pg_resize.compat import leases, process, signals, submission, transport
from ray_pg_resize.compat.gcs import Gcs
from ray_pg_resize.protocol import refusals
from ray_pg_resize.protos import broker_pb2, service_pb2

#: The broker's refusal of a trial has this in it.
TRIAL_PASSED = "The ray-pg-resize broker was reached."

_CONNECT_S = 2.0


@ray.remote(num_cpus=0, max_retries=0)
def _trial() -> None:
    """It is always refused."""


def stored_record() -> broker_pb2.BrokerRecord | None:
    with contextlib.suppress(RayError), Gcs(_CONNECT_S) as gcs:
        if stored := gcs.kv_get(protocol.BROKER_KEY, protocol.NAMESPACE):
            return broker_pb2.BrokerRecord.FromString(stored)
    return None


def strategy_for(
    group_id: str, resources: dict[str, float], capture: bool | None, index: int
) -> Any:
    """Names the group itself. Ray checks work against a handle's bundles, so this one fits it."""
    handle = PlacementGroup(ray.PlacementGroupID.from_hex(group_id), [resources])
    return PlacementGroupSchedulingStrategy(handle, index, capture)


class BrokerLink:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._channel: Any = None
        self._address = self._nodes = ""
        self._proven = False

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()

    def labels(self, terms: broker_pb2.Terms, group_id: str) -> dict[str, str]:
        """The selector that sends a task's requests for workers to the broker."""
        if not self._proven:
            with signals.while_unpickling(), self._lock:
                self._prove(group_id)
        return self._labels(terms)

    def _labels(self, terms: broker_pb2.Terms) -> dict[str, str]:
        label = wishes.label_for(terms)
        return {leases.NODE_LABEL: self._nodes, **({leases.TERMS_LABEL: label} if label else {})}

    def _prove(self, group_id: str) -> None:
        """A process listens for nodes only once it has submitted something, and its own raylet
        fails a task for a node that it has not heard of."""
        deadline = time.monotonic() + self._client.patience_s
        while not self._proven:
            self._connect(deadline)
            self._proven = self._passes(group_id, deadline - time.monotonic(), flush=False)

    def _passes(self, group_id: str, timeout_s: float, *, flush: bool) -> bool:
        ref = submission.submit_untraced(
            _trial,
            scheduling_strategy=strategy_for(group_id, {}, False, -1),
            label_selector=self._labels(broker_pb2.Terms(trial=True, flush=flush)),
            num_cpus=0,
            max_retries=0,
            enable_task_events=False,
        )
        # Unlike ray.get, this neither lends the caller's CPUs nor complains in an async actor.
        with signals.while_unpickling(), contextlib.suppress(concurrent.futures.TimeoutError):
            return TRIAL_PASSED in str(ref.future().exception(max(timeout_s, 0)))
        return False

    def flush(self, group_id: str, timeout_s: float) -> bool:
        """Whether the service has now heard of all the requests that this process had made."""
        return not self._proven or self._passes(group_id, timeout_s, flush=True)

    def _connect(self, deadline: float) -> None:
        trouble = "it has not started"
        while (left := deadline - time.monotonic()) > 0:
            if (record := stored_record()) and record.protocol == protocol.PROTOCOL:
                # The GCS's name follows a head that moves, and leases must find their way back.
                gcs_host = transport.split_address(process.gcs_address())[0]
                for host in dict.fromkeys([gcs_host, record.host]):
                    try:
                        return self._announce(host, record.port)
                    except grpc.RpcError as error:
                        trouble = f"{transport.join_address(host, record.port)}: {error.details()}"
            self._client.call(service_pb2.StartBrokerRequest(), max(left, 1))
            time.sleep(0.01 if record is None else 0.1)
        raise errors.ServiceUnavailableError(
            f"The ray-pg-resize broker gave no answer ({trouble}). Every node must reach "
            f"its port, which {protocol.BROKER_PORT_VARIABLE} on the head fixes."
        )

    def _announce(self, host: str, port: int) -> None:
        address = transport.join_address(host, port)
        channel = self._channel if address == self._address else transport.open_channel(address)
        node_ids = _call(channel, broker_pb2.AnnounceRequest(host=host), _CONNECT_S).node_ids
        if channel is not self._channel:
            self.close()
        self._address, self._channel = address, channel
        self._nodes = self._nodes if self._proven else f"in({','.join(node_ids)})"

    def reconnect(self) -> None:
        with self._lock:
            self._connect(time.monotonic() + self._client.patience_s)

    def call(self, request: Any) -> Any:
        """One of the broker's own methods, which can all be repeated."""
        deadline = time.monotonic() + self._client.patience_s
        while True:
            try:
                if self._channel is not None:
                    return _call(self._channel, request, deadline - time.monotonic())
            except grpc.RpcError as error:
                if error.code() in refusals.ERRORS:
                    raise refusals.ERRORS[error.code()](error.details() or "") from None
            except ValueError:
                pass  # Another thread has closed the channel.
            with self._lock:
                self._connect(deadline)

    def take_ticket(self) -> float:
        """A place in line ahead of whatever this process asks for next. Zero if none was given."""
        with contextlib.suppress(grpc.RpcError, ValueError):
            return float(_call(self._channel, broker_pb2.TakeTicketRequest(), _CONNECT_S).ticket)
        return 0

    def start_call(self, request: Any) -> Any:
        """One attempt at one of the broker's own methods, with no deadline, as a gRPC future."""
        if self._channel is None:
            self.reconnect()
        return _method(self._channel, request).future(request, metadata=transport.metadata())

    def start_as_owner(self, method: str, request: bytes) -> Any:
        """One attempt at a call that Ray would make to a raylet, as a gRPC future."""
        if self._channel is None:
            self.reconnect()
        call = self._channel.unary_unary(f"/{leases.SERVICE}/{method}")
        return call.future(request, metadata=transport.metadata())


def _method(channel: Any, request: Any) -> Any:
    name = type(request).__name__.removesuffix("Request")
    return channel.unary_unary(
        f"/{protocol.BROKER_SERVICE_NAME}/{name}",
        type(request).SerializeToString,
        getattr(broker_pb2, f"{name}Reply").FromString,
    )


def _call(channel: Any, request: Any, timeout_s: float) -> Any:
    return _method(channel, request)(request, timeout_s, transport.metadata())
