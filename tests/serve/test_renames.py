"""Whatever a later Ray renames in Serve's controller, plain deployments still run."""

from tests.serve.support import *

NODES = ONE_LARGE_NODE
pytestmark = pytest.mark.slow

# Each leaves Serve itself working, and runs just before the integration is turned on.
RENAMES = {
    "imported": "del ray._raylet.node_labels_match_selector",
    "overridden": """
        base = deployment_scheduler.DeploymentScheduler
        schedule = base.schedule
        base.schedule = lambda self, *given: schedule(self, *given)
    """,
    "read for each deployment": """
        from ray_pg_resize.compat import serve
        serve.actor_options_of = lambda info: info.renamed
    """,
    "read at each tick": """
        from ray_pg_resize.compat.serve_scheduler import Controller
        Controller.deployments = lambda self: self._manager._renamed
    """,
}


@pytest.mark.parametrize("what", RENAMES)
def test_a_name_that_is(cluster, tmp_path, what):
    (tmp_path / "renaming.py").write_text(
        "import ray\nfrom ray.serve._private import deployment_scheduler\n"
        + textwrap.dedent(RENAMES[what])
        + "\nfrom ray_pg_resize.serve import enable\n"
    )
    variables = {"PYTHONPATH": str(tmp_path), compat.CALLBACK_VARIABLE: "renaming.enable"}
    options = {"runtime_env": {"env_vars": variables}}
    serve.start(proxy_location="Disabled", controller_options=options)
    try:
        handle = serve.run(plain().bind("up"), route_prefix=None)
        assert handle.remote().result(timeout_s=30) == "up"
        with pytest.raises(rserve.DeploymentException, match="its log says why"):
            rserve.start()
    finally:
        serve.shutdown()
