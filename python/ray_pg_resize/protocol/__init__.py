"""What the service and users' processes share, besides the messages in ``protos``."""

#: Here rather than in metadata, which a runtime environment's py_modules leaves behind.
RELEASE = "0.3.0"
#: A process and the service must have the same. Raise it with any change to what they exchange.
PROTOCOL = 4

#: With the protocol in each method's path, no call of another protocol is ever answered.
SERVICE_NAME = f"ray_pg_resize.v{PROTOCOL}.ResizeService"
#: Of the service's actor, and of its keys in the GCS.
NAMESPACE = "ray_pg_resize"
ACTOR_NAME = "ray-pg-resize-service"
ENDPOINT_KEY = b"endpoint"
JOB_KEY = "rpg-job-id"
PORT_VARIABLE = "RAY_PG_RESIZE_PORT"
BROKER_SERVICE_NAME = f"ray_pg_resize.v{PROTOCOL}.Broker"
BROKER_ACTOR_NAME = "ray-pg-resize-broker"
BROKER_KEY = b"broker"
BROKER_PORT_VARIABLE = "RAY_PG_RESIZE_BROKER_PORT"
INSTALL_VARIABLE = "RAY_PG_RESIZE_INSTALL"
JOB_VARIABLE = "RAY_PG_RESIZE_JOB"
QUEUE_VARIABLE = "RAY_PG_RESIZE_QUEUE"
DEFAULT_QUEUE = "default"

#: In each of the broker's messages about a task whose bundle went.
CUT_OFF = "while the task ran there"

# For a caller's channel. The answer about a large group passes gRPC's default of 4 MB.
MESSAGE_LIMITS = (
    ("grpc.max_send_message_length", 256 << 20),
    ("grpc.max_receive_message_length", 256 << 20),
)
