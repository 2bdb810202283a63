"""The code that is generated from protos/ at install time, and the names for calling it."""

from ray_pg_resize.protocol import (
    ACTOR_NAME,
    ENDPOINT_KEY,
    MESSAGE_LIMITS,
    NAMESPACE,
    PORT_VARIABLE,
    PROTOCOL,
    SERVICE_NAME,
)

__all__ = [
    "ACTOR_NAME",
    "ENDPOINT_KEY",
    "MESSAGE_LIMITS",
    "NAMESPACE",
    "PORT_VARIABLE",
    "PROTOCOL",
    "SERVICE_NAME",
]
