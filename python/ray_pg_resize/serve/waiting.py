"""Waits for applications to come up, and says why one cannot."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from ray_pg_resize.client import arguments, groups, session
from ray_pg_resize.compat import process, serve
from ray_pg_resize.errors import ResizeError
from ray_pg_resize.protos import service_pb2
from ray_pg_resize.serve import capacity, discovery
from ray_pg_resize.serve.controller.admission import MARK
from ray_pg_resize.serve.errors import DeploymentException, DeploymentTimeout, FailedDeployment
from ray_pg_resize.serve.status import running_replicas, status_of
from ray_pg_resize.text import printable

_LOOK_EVERY_S = 0.1
# A shortage is reported once it has been seen this often in a row, a second apart. That leaves
# time for a node that is joining, and for Serve to take up a redeployment.
_SHORTAGE_SIGHTINGS = 3


class _Display:
    """Bars in a terminal. Elsewhere, a line whenever something changes."""

    def __init__(self) -> None:
        console = self._console = Console(stderr=True)
        self.bars = Progress(
            SpinnerColumn(finished_text="✓"),
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=console,
            disable=not console.is_terminal,
        )
        self._rows: dict[str, tuple[Any, tuple[int, int, str] | None]] = {}
        self._warned: set[str] = set()

    def warn(self, label: str, warning: str) -> None:
        if (line := printable(f"Warning: {label}: {warning}")) not in self._warned:
            self._warned.add(line)
            self._console.out(line, highlight=False)

    def show(self, name: str, app: dict[str, Any]) -> None:
        for deployment in app["deployments"].values():
            label = printable(f"{name}/{deployment['name']}")
            now = (
                running_replicas(deployment),
                deployment["target_num_replicas"],
                status_of(deployment),
            )
            task, before = self._rows.get(label) or (self.bars.add_task(label, status=""), None)
            self._rows[label] = task, now
            self.bars.update(task, completed=now[0], total=now[1], status=now[2])
            warning = deployment["message"].partition(MARK)[2]
            # Before that, it may still be the last deploy's.
            if warning and status_of(app) == "RUNNING":
                self.warn(f"{name}/{deployment['name']}", warning)
            if now != before and not self._console.is_terminal:
                self._console.out(f"{label}: {now[0]}/{now[1]} replicas, {now[2]}", highlight=False)


def _raise_if_failed(name: str, app: dict[str, Any]) -> None:
    if status_of(app) == "DELETING":
        raise DeploymentException(f"Application {name!r} is being deleted.")
    if status_of(app) != "DEPLOY_FAILED":
        return
    for deployment in app["deployments"].values():
        if status_of(deployment) == "DEPLOY_FAILED":
            raise FailedDeployment(name, deployment["name"], deployment["message"])
    raise FailedDeployment(name, None, app["message"])


def _bar(app: str, deployment: dict[str, Any]) -> str | None:
    """Why its queue lets it have no more, if that is so. It is as the REST API describes it."""
    with contextlib.suppress(ResizeError):
        name = discovery.group_name(app, deployment)
        if name and groups.queue_statuses().queues and (summary := discovery.groups().get(name)):
            request = service_pb2.ExplainRequest(group_id=summary.group.id)
            reasons = session.current().client.call(request).explanations
            return next((each.text for each in reasons if each.obstacle == each.QUEUE), None)
    return None


def _unplaced(apps: dict[str, Any]) -> list[tuple[str, str]]:
    return [
        (name, deployment["name"])
        for name, app in apps.items()
        for deployment in app["deployments"].values()
        if any(
            status_of(r, "state") == "STARTING" and not r.get("node_id")
            for r in deployment["replicas"]
        )
    ]


def _timed_out(apps: dict[str, Any], timeout_s: float) -> DeploymentTimeout:
    lines = [f"Not running after {timeout_s:g} s: {', '.join(map(repr, apps))}."]
    for name, app in apps.items():
        lines += [
            f"{name}/{each['name']} is {status_of(each)}, with {running_replicas(each)} of "
            f"{each['target_num_replicas']} replicas. {each['message']}".strip()
            for each in app["deployments"].values()
            if status_of(each) != "HEALTHY"
        ]
    return DeploymentTimeout("\n".join([*lines, "rserve.print_app_status() says more."]))


def wait_for_deployment(
    names: str | Iterable[str] | None = None,
    timeout_s: float | None = None,
    *,
    fail_fast: bool = True,
) -> None:
    """Waits until the named applications, or all of them, are running. They need not be elastic.

    Raises:
        InsufficientResources: No node could ever hold a replica. ``fail_fast=False`` waits for
            one all the same.
        FailedDeployment: A constructor kept failing, or the settings are invalid.
        DeploymentTimeout: ``timeout_s`` passed first.
        DeploymentException: An application does not exist, or is being deleted.
    """
    patience_s = math.inf if timeout_s is None else arguments.seconds(timeout_s, "timeout_s")
    deadline, next_check = time.monotonic() + patience_s, 0.0
    process.connect()
    if names is None:
        names = [name for name, app in serve.applications().items() if status_of(app) != "DELETING"]
    wanted = [names] if isinstance(names, str) else list(names)
    sightings: dict[tuple[str, str], int] = {}
    display = _Display()
    with display.bars:
        while wanted:
            apps = serve.applications()
            for name in wanted:
                if name not in apps:
                    raise DeploymentException(
                        f"There is no application {name!r}, only {sorted(apps)}."
                    )
                display.show(name, apps[name])
                _raise_if_failed(name, apps[name])
            waiting = {name: apps[name] for name in wanted if status_of(apps[name]) != "RUNNING"}
            if not waiting:
                return serve.wait_for_proxies()
            if fail_fast and time.monotonic() >= next_check:
                next_check = time.monotonic() + 1
                found = {
                    key: error for key in _unplaced(waiting) if (error := capacity.shortage(*key))
                }
                for name, deployment in _unplaced(waiting):
                    if why := _bar(name, apps[name]["deployments"][deployment]):
                        display.warn(f"{name}/{deployment}", f"It waits: {why}")
                sightings = {key: sightings.get(key, 0) + 1 for key in found}
                for key, error in found.items():
                    if sightings[key] == _SHORTAGE_SIGHTINGS:
                        raise error
            if time.monotonic() >= deadline:
                raise _timed_out(waiting, patience_s)
            time.sleep(_LOOK_EVERY_S)
