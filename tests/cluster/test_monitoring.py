"""The dashboard's and the alerts' queries, on a real Prometheus that scrapes a real cluster."""

import json
import re
import shutil

import pytest
import yaml

from tests.support import *

NODES = TWO_NODES
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("prometheus"), reason="It needs Prometheus."),
]
ALERTS = ROOT / "deploy" / "alerts.yaml"


@pytest.fixture
def query(clean, tmp_path):
    token = dict(transport.metadata())["authorization"].removeprefix("Bearer ")
    scrape = {
        "job_name": "ray",
        "authorization": {"credentials": token},
        "static_configs": [
            {"targets": [f"127.0.0.1:{clean.cluster.head_node.metrics_export_port}"]}
        ],
    }
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [scrape],
    }
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    command = [
        "prometheus",
        f"--config.file={tmp_path}/prometheus.yml",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
    ]

    def ask(expression):
        """By the labels' values, without the cluster's name."""
        try:
            reply = http("GET", f"http://{address}/api/v1/query", params={"query": expression})
        except requests.ConnectionError:
            return {}
        assert reply.status_code in (200, 503), reply.text
        found = reply.json()["data"]["result"] if reply.ok else []
        return {
            tuple(v for k, v in sorted(each["metric"].items()) if k != "SessionName"): float(value)
            for each in found
            if (value := each["value"][1]) != "NaN"
        }

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            yield ask
        finally:
            server.kill()


def test_every_panel_and_alert_has_what_it_shows(query):
    panels = {
        panel["title"]: re.sub(r"\$\w+", ".*", target["expr"].replace("$__rate_interval", "5m"))
        for panel in json.loads((ROOT / "deploy" / "grafana-dashboard.json").read_text())["panels"]
        for target in panel["targets"]
    }
    (rules,) = yaml.safe_load(ALERTS.read_text())["groups"]
    alerts = {rule["alert"]: rule["expr"] for rule in rules["rules"]}
    high = ready_group([], name="high", priority=1)  # Before the service first counts the records.
    rpg.set_queues({'te"am': {"guarantee": {"CPU": 2}}})
    low = yielding([{"CPU": 2}] * 4, name='lo"w\n', notice_s=0, queue='te"am')
    high.resize(1, {"memory": 1})
    label = "lo%22w%0A"
    until(lambda: query(panels["Held, by group"]).get((label, "CPU")) == 8, 90)
    until(lambda: query('ray_pg_resize_time_to_ready_seconds_count{Priority="1"}'), 60)
    assert high.wait(30, bundles=high.add_bundles([{"CPU": 2}]))

    held = {(label, "CPU"): 6, ("high", "CPU"): 2, ("high", "memory"): 1}
    until_equal(lambda: query(panels["Held, by group"]), held, 60)
    assert query(panels["Wanted, by group"])[label, "CPU"] == 2
    for name, amount in ("guarantee", 2), ("share", 6), ("borrowed", 4), ("waiting", 2):
        series = f'sum by (Queue) (ray_pg_resize_queue_{name}{{Queue!="default"}})'
        until_equal(lambda series=series: query(series), {("te%22am",): amount}, 60)
    until(lambda: query(panels["Longest wait"])[label,] > 0)
    assert query(panels["Bundles, by state"])["PENDING",] == 1
    until(lambda: ("PREEMPTED", label) in query(panels["Bundles preempted, moved and lost"]), 60)
    until_equal(lambda: [title for title in panels if not query(panels[title])], [], 60)

    silent = alerts.pop("ResizeServiceIsSilent")
    for name, expression in alerts.items():
        any_at_all = re.sub(r"> \d+$", "> 0", expression)
        until(lambda asked=any_at_all: query(asked), 90)
        assert not query(expression), name
    assert not query(silent)
    stop_service()
    until(lambda: query('ALERTS{alertname="ResizeServiceIsSilent"}'), 200)
    assert states(low)
