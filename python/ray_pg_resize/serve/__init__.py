"""Ray Serve deployments whose placement group follows their replica count.

    from ray import serve
    import ray_pg_resize.serve as rserve

    @rserve.elastic(strategy="STRICT_SPREAD", headroom=1)
    @serve.deployment(autoscaling_config={"min_replicas": 1, "max_replicas": 8})
    class Model: ...

    rserve.run(Model.bind(), name="app")

controller/ runs in Serve's controller. The rest runs in users' processes.
"""

try:
    from ray.serve import RunTarget
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(
        f"ray_pg_resize.serve needs Ray Serve: pip install 'ray-pg-resize[serve]' ({missing})"
    ) from missing

from ray_pg_resize.compat import UnsupportedRayError
from ray_pg_resize.serve.controller.start import enable
from ray_pg_resize.serve.errors import (
    DeploymentException,
    DeploymentTimeout,
    FailedDeployment,
    InsufficientResources,
)

try:
    from ray_pg_resize.serve.api import configure, elastic, placement_group_of, run, run_many, start
    from ray_pg_resize.serve.status import print_app_status
    from ray_pg_resize.serve.waiting import wait_for_deployment
except UnsupportedRayError as error:
    # The controller imports this for ``enable``, and must start all the same.
    def _refuse(name: str, why: str = str(error)) -> None:
        raise UnsupportedRayError(why) if name in __all__ else AttributeError(name)

    globals()["__getattr__"] = _refuse

__all__ = [
    "DeploymentException",
    "DeploymentTimeout",
    "FailedDeployment",
    "InsufficientResources",
    "RunTarget",
    "configure",
    "elastic",
    "enable",
    "placement_group_of",
    "print_app_status",
    "run",
    "run_many",
    "start",
    "wait_for_deployment",
]
