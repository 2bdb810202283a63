"""Ray Jobs takes a job's settings from its env_vars, or else from the nodes."""

from ray_pg_resize.local import local_cluster
from tests.support import *

pytestmark = pytest.mark.slow
PROGRAM = """
import ray
cpus = ray.remote(lambda: ray.cluster_resources()["CPU"])
print("may have", ray.get(ray.remote(lambda: ray.get(cpus.remote())).remote()))
"""


def test_a_submitted_jobs_own_settings_replace_those_of_the_nodes(monkeypatch, tmp_path):
    monkeypatch.setenv(protocol.JOB_VARIABLE, '{"limit": {"CPU": 1}}')
    (script := tmp_path / "job.py").write_text(PROGRAM)
    head = {"num_cpus": 4, "include_dashboard": True, "dashboard_port": free_port()}
    head["dashboard_agent_listen_port"] = free_port()
    url = f"http://127.0.0.1:{head['dashboard_port']}/api/jobs/"

    def cpus_seen_with(**variables):
        job = {"entrypoint": f"{sys.executable} {script}", "runtime_env": {"env_vars": variables}}
        own = url + until(lambda: http("POST", url, json=job)).json()["submission_id"]
        until(lambda: http("GET", own).json()["status"] not in ("PENDING", "RUNNING"), 90)
        return http("GET", f"{own}/logs").json()["logs"].partition("may have ")[2][:1]

    with local_cluster(head, log_to_driver=False):
        assert cpus_seen_with() == "1"
        assert cpus_seen_with(**{protocol.JOB_VARIABLE: '{"limit": {"CPU": 2}}'}) == "2"
        assert cpus_seen_with(**{protocol.JOB_VARIABLE: ""}) == "4"
        assert_nothing_reserved()
