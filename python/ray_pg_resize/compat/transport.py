"""gRPC channels and servers with the cluster's token authentication and TLS."""

from collections.abc import Sequence
from typing import Any

import ray

from ray_pg_resize.compat import ray_names
from ray_pg_resize.compat.process import worker

with ray_names():
    from ray._common.network_utils import build_address
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray._private.gcs_utils import create_gcs_channel
    from ray._private.grpc_utils import create_grpc_server_with_interceptors, init_grpc_channel
    from ray._private.ray_constants import GLOBAL_GRPC_OPTIONS

Options = Sequence[tuple[str, Any]]


def open_channel(address: str, options: Options = (), *, aio: bool = False) -> Any:
    return init_grpc_channel(address, [*GLOBAL_GRPC_OPTIONS, *options], asynchronous=aio)


def open_gcs_channel(*, aio: bool = False) -> Any:
    return create_gcs_channel(worker.gcs_client.address, aio=aio)


def gcs_metadata() -> tuple[tuple[str, str], ...]:
    return (("ray_cluster_id", worker.gcs_client.cluster_id.hex()),)


def join_address(host: str, port: int) -> str:
    return str(build_address(host, port))


def bind_server(port: int, options: Options) -> tuple[Any, str]:
    """An asyncio server on the address that this Ray node uses, and where it listens."""
    server = create_grpc_server_with_interceptors(options=options, asynchronous=True)
    host = ray.util.get_node_ip_address()
    return server, join_address(host, add_port_to_grpc_server(server, join_address(host, port)))
