"""What a user's process can tell about the running controller."""

from __future__ import annotations

import contextlib
from typing import Any

from ray_pg_resize import protocol
from ray_pg_resize.client.groups import summaries
from ray_pg_resize.compat import process, serve
from ray_pg_resize.protos import service_pb2
from ray_pg_resize.serve import settings
from ray_pg_resize.serve.controller.groups import manager_name
from ray_pg_resize.serve.controller.start import ENABLED_KEY

CALLBACK = "ray_pg_resize.serve.enable"
NOT_ENABLED = (
    "Serve's controller is running without ray-pg-resize, so elastic deployments would be "
    "scheduled as plain ones. Stop it with serve.shutdown() or `serve shutdown`, which deletes its "
    "applications. Then start it with rserve.start(), or with "
    f"{serve.CALLBACK_VARIABLE}={CALLBACK} in controller_options.runtime_env.env_vars. If it has a "
    f"callback of its own, call {CALLBACK}() from that. If it was started so, its log says why "
    "it is off."
)


def lacks_integration() -> bool:
    controller_id = serve.controller_id()
    enabled_in = process.kv_get(ENABLED_KEY, protocol.NAMESPACE, 30)
    return controller_id is not None and enabled_in != controller_id.encode()


def groups() -> dict[str, service_pb2.GroupSummary]:
    """The controller's, by name."""
    manager = manager_name(serve.controller_id() or "")
    own = (each for each in summaries() if each.group.settings.manager == manager)
    return {each.group.settings.name: each for each in own}


def group_name(app: str, deployment: dict[str, Any]) -> str | None:
    """For a deployment as the REST API describes it. None unless it is validly elastic."""
    with contextlib.suppress(ValueError):
        options = deployment["deployment_config"].get("ray_actor_options") or {}
        if found := settings.of_actor_options(options):
            return found.group_name(app, deployment["name"])
    return None
