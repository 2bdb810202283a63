"""Judges a file for ``serve deploy`` by what it says. The application's code is not imported."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import pydantic
from ray.serve.config import GangSchedulingConfig
from ray.serve.schema import ServeDeploySchema

from ray_pg_resize.compat.serve import CALLBACK_VARIABLE, ReplicaOptions
from ray_pg_resize.serve import plan, settings
from ray_pg_resize.serve.discovery import CALLBACK
from ray_pg_resize.serve.settings import Settings


class Finding(NamedTuple):
    #: "error" if the deploy would be refused, "warning" if a setting would do nothing, or "ok".
    level: str
    where: str
    text: str


def _replica_options(deployment: dict[str, Any], variables: settings.Variables) -> ReplicaOptions:
    given = deployment.get("gang_scheduling_config")
    gang = GangSchedulingConfig(**given) if given else None
    return ReplicaOptions(
        {**(deployment.get("ray_actor_options") or {}), "runtime_env": {"env_vars": variables}},
        deployment.get("placement_group_bundles"),
        deployment.get("placement_group_strategy") or "PACK",
        deployment.get("placement_group_bundle_label_selector"),
        most_per_node=deployment.get("max_replicas_per_node") or 0,
        gang_size=gang.gang_size if gang else 0,
        gang_strategy=gang.gang_placement_strategy.value if gang else "PACK",
        surges=bool(deployment.get("max_surge_percent")),
    )


def _subjects(app: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], dict[Any, Any]]]:
    """Each deployment that the file names, its options and its variables. "*" is all the others."""
    shared = settings.variables_of(app)
    if shared:
        yield "*", {}, shared
    for each in app.get("deployments") or ():
        yield each["name"], each, shared | settings.variables_of(each.get("ray_actor_options"))
    for name, value in (app.get("args") or {}).items():
        for position, model in enumerate(value if isinstance(value, list) else [value]):
            if isinstance(model, dict) and "model_loading_config" in model:  # An LLMConfig.
                options = model.get("deployment_config") or {}
                own = settings.variables_of(options.get("ray_actor_options"))
                yield f"{name}[{position}]", options, shared | own | settings.variables_of(model)


def _strays(value: Any, path: tuple[Any, ...], seen: set[tuple[int, Any]]) -> Iterator[Finding]:
    """Settings in places where Serve drops them without a word."""
    if isinstance(value, str) and settings.meant_by(value.partition("=")[0]):
        value = {value: None}  # A list of NAME=VALUE, as other tools have.
    steps = tuple(step for step in path if not isinstance(step, int))
    # A YAML alias may repeat a value any number of times, or contain itself.
    if not isinstance(value, dict | list) or (id(value), steps[-4:]) in seen:
        return
    seen.add((id(value), steps[-4:]))
    is_read = steps[-2:] == ("runtime_env", "env_vars") and (
        steps[:-2] in (("applications",), ("applications", "deployments", "ray_actor_options"))
        or steps[:2] == ("applications", "args")
    )
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(key, str) and not is_read and settings.meant_by(key.partition("=")[0]):
            yield Finding(
                "warning",
                ".".join(map(str, path)),
                f"{key!r} does nothing here. Put it in a deployment's "
                "ray_actor_options.runtime_env.env_vars, as NAME: VALUE.",
            )
        elif isinstance(each, dict | list) or isinstance(value, list):
            yield from _strays(each, (*path, key), seen)


def _callback(config: dict[str, Any]) -> Finding:
    callback = settings.variables_of(config.get("controller_options")).get(CALLBACK_VARIABLE)
    if callback in (CALLBACK, "ray_pg_resize.serve:enable"):
        return Finding("ok", "controller_options", "The integration is on, in a new controller.")
    unless = (
        f"its callback {callback!r} calls {CALLBACK}()"
        if callback
        else f"it is started with {CALLBACK_VARIABLE}={CALLBACK}, as in "
        "controller_options.runtime_env.env_vars"
    )
    return Finding(
        "warning",
        "controller_options",
        "The controller runs without ray-pg-resize, and schedules elastic deployments as plain "
        f"ones, unless {unless}.",
    )


def _described(own: Settings) -> str:
    group = f", in group {own.group!r}" if own.group else ""
    return (
        f"Elastic: {own.strategy}, headroom {own.headroom}, priority {own.priority}"
        f"{', preemptible' * own.preemptible}{group}."
    )


def findings(config: Any) -> Iterator[Finding]:
    """Of a file's parsed contents."""
    try:
        ServeDeploySchema.model_validate(config)
    except pydantic.ValidationError as invalid:
        for each in invalid.errors():
            yield Finding("error", ".".join(map(str, each["loc"])) or "file", f"{each['msg']}.")
        return
    except (TypeError, AttributeError) as error:  # Some of Serve's validators trust their input.
        yield Finding("error", "file", f"Serve cannot read it: {error}.")
        return
    yield _callback(config)
    yield from _strays(config, (), set())
    sharing: dict[tuple[str, str], Settings] = {}
    for app in config["applications"]:
        app_name = app.get("name", "default")
        for name, options, variables in _subjects(app):
            where = f"{app_name}/{name}"
            yield from (Finding("warning", where, slip) for slip in settings.slips(variables))
            try:
                found = plan.plan_for(app_name, name, _replica_options(options, variables))
            except (TypeError, ValueError) as error:
                yield Finding("error", where, str(error))
                continue
            if found is None:
                continue
            conflicts = (plan.conflict(found.settings, own, *key) for key, own in sharing.items())
            if why := next(filter(None, conflicts), None):
                yield Finding("error", where, why)
                continue
            yield Finding("ok", where, _described(found.settings))
            if found.settings.group and name != "*":
                sharing[app_name, name] = found.settings
