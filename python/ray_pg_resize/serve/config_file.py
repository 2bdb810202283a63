"""Judges a file for ``serve deploy`` by what it says. The application's code is not imported."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import pydantic
from ray.serve.config import GangSchedulingConfig
from ray.serve.schema import DeploymentSchema, ServeApplicationSchema, ServeDeploySchema

from ray_pg_resize.compat.serve import CALLBACK_VARIABLE, ReplicaOptions
from ray_pg_resize.documents import Document, Place, written_size
from ray_pg_resize.serve import config_keys, plan, settings
from ray_pg_resize.serve.settings import Settings

MOST_BYTES = 4 << 20
_MOST_APPLICATIONS = 20_000  # Serve compares each one's name and route with all the others'.
_MOST_ADVICE = 500  # Further keys are only named: the search for a close one is slow.


class Finding(NamedTuple):
    #: "error" if the deploy would be refused, "warning" if a setting would do nothing, or "ok".
    level: str
    where: str
    text: str


def _dotted(place: Place) -> str:
    return ".".join(str(step)[:80] for step in place) or "file"


def _shown(key: object) -> str:
    return repr(key[:80] if isinstance(key, str) else key)


def _repeats(document: Document) -> Iterator[Finding]:
    for place, key, lines in document.repeats:
        numbers = [str(line) for line in dict.fromkeys(lines)]
        on = f", on line{'s' * (len(numbers) > 1)} {', '.join(numbers)}" if numbers else ""
        then = "Write <<: [*one, *other]." if key == "<<" else "Serve reads only the last."
        yield Finding("warning", _dotted(place), f"{_shown(key)} is repeated{on}. {then}")


def _keys(document: Document) -> Iterator[Finding]:
    """Those that Serve does not know, and numbers that only its controller would refuse."""
    advised = 0
    for place, schema, key, value in config_keys.entries(
        document.config, config_keys.whole(), (), set()
    ):
        if key in schema.checked_later and value is not None:
            try:
                schema.checked_later[key].validate_python(value)
            except pydantic.ValidationError as invalid:
                yield Finding("error", _dotted((*place, key)), f"{invalid.errors()[0]['msg']}.")
        if key in schema.keys or schema.extra == "allow":
            continue
        if schema.extra != "forbid" and (
            (not place and key in document.templates) or _names_a_setting(key)  # See _strays.
        ):
            continue
        advised += 1
        advice = config_keys.advice_for(key, schema) if advised <= _MOST_ADVICE else ""
        if advice or schema.extra != "plugin":
            level, verb = (
                ("error", "refuses") if schema.extra == "forbid" else ("warning", "ignores")
            )
            text = f"Serve {verb} the key {_shown(key)} here. {advice}"
            yield Finding(level, _dotted(place), text.strip())


def _given(model: pydantic.BaseModel) -> dict[str, Any]:
    """What the file sets, as Serve converts it: the text 5E-01 has become a number."""
    given = {name: getattr(model, name) for name in model.model_fields_set}
    return {k: _given(v) if isinstance(v, pydantic.BaseModel) else v for k, v in given.items()}


def _unconverted(deployment: DeploymentSchema) -> Iterator[str]:
    """Serve converts no custom resource's amount, and Ray refuses text there."""
    for name, amount in getattr(deployment.ray_actor_options, "resources", {}).items():
        if isinstance(amount, str):
            yield (
                f"The amount of resource {_shown(name)} is the text {_shown(amount)}. Write a "
                "number without quotes or an exponent, such as 0.5 or 1000."
            )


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


def _subjects(app: ServeApplicationSchema) -> Iterator[tuple[str, dict[str, Any], dict[Any, Any]]]:
    """Each deployment that the file names, its options and its variables. "*" is all the others."""
    shared = settings.variables_of(_given(app))
    if shared:
        yield "*", {}, shared
    # Each deployment's are searched again, so leave out those on which nothing depends.
    shared = {
        name: value
        for name, value in shared.items()
        if settings.is_setting(name)
        or settings.meant_by(name)
        or not (isinstance(name, str) and isinstance(value, str))
    }
    for each in map(_given, app.deployments):
        yield each["name"], each, shared | settings.variables_of(each.get("ray_actor_options"))
    for name, value in app.args.items():
        for position, model in enumerate(value if isinstance(value, list) else [value]):
            if isinstance(model, dict) and "model_loading_config" in model:  # An LLMConfig.
                options = model.get("deployment_config") or {}
                own = settings.variables_of(options.get("ray_actor_options"))
                yield f"{name}[{position}]", options, shared | own | settings.variables_of(model)


def _names_a_setting(text: object) -> bool:
    # Nothing shorter is close to one, and most keys are shorter.
    return (
        isinstance(text, str)
        and len(text) > 13
        and bool(settings.meant_by(text[:200].partition("=")[0]))
    )


def _stray(text: object, place: Place) -> Finding:
    return Finding(
        "warning",
        _dotted(place),
        f"{_shown(text)} does nothing here. Put it in a deployment's "
        "ray_actor_options.runtime_env.env_vars, as NAME: VALUE.",
    )


def _strays(value: Any, path: Place, seen: set[tuple[int, Any]]) -> Iterator[Finding]:
    """Settings in places where Serve drops them without a word."""
    if _names_a_setting(value):  # In a list of NAME=VALUE, as other tools have.
        yield _stray(value, path)
    if not isinstance(value, dict | list):
        return
    steps = tuple(step for step in path if not isinstance(step, int))
    # A YAML alias may repeat a value any number of times, or contain itself.
    visit = id(value), steps[-4:] if steps[:1] == ("applications",) else ()
    if visit in seen:
        return
    seen.add(visit)
    is_read = steps[-2:] == ("runtime_env", "env_vars") and (
        steps[:-2] in (("applications",), ("applications", "deployments", "ray_actor_options"))
        or steps[:2] == ("applications", "args")
    )
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        if not is_read and _names_a_setting(key):
            yield _stray(key, path)
        elif isinstance(each, dict | list) or isinstance(value, list):
            yield from _strays(each, (*path, key), seen)


def _callback(config: dict[str, Any]) -> Finding:
    callback = settings.variables_of(config.get("controller_options")).get(CALLBACK_VARIABLE)
    if callback != "":
        return Finding(
            "ok", "controller_options", "The integration is on where the head has ray-pg-resize."
        )
    return Finding(
        "warning",
        "controller_options",
        "The controller runs without ray-pg-resize, and schedules elastic deployments as plain "
        f"ones, because {CALLBACK_VARIABLE} is empty. Remove that variable.",
    )


def _described(own: Settings) -> str:
    group = f", in group {own.group!r}" if own.group else ""
    group += f", in queue {own.queue!r}" if own.queue else ""
    return (
        f"Elastic: {own.strategy}, headroom {own.headroom}, priority {own.priority}"
        f"{', preemptible' * own.preemptible}{group}."
    )


def _deployments(applications: list[ServeApplicationSchema]) -> Iterator[Finding]:
    first_in: dict[str | None, tuple[Settings, str, str]] = {}
    for app in applications:
        refused = {each.name: why for each in app.deployments for why in _unconverted(each)}
        for name, options, variables in _subjects(app):
            where = f"{app.name}/{name}"
            yield from (Finding("warning", where, slip) for slip in settings.slips(variables))
            if name in refused:
                yield Finding("error", where, refused[name])
                continue
            try:
                found = plan.plan_for(app.name, name, _replica_options(options, variables))
            except (TypeError, ValueError) as error:
                yield Finding("error", where, str(error))
                continue
            if found is None:
                continue
            first = first_in.get(found.settings.group)
            if first and (why := plan.conflict(found.settings, *first)):
                yield Finding("error", where, why)
                continue
            yield Finding("ok", where, _described(found.settings))
            if found.settings.group and name != "*":
                first_in.setdefault(found.settings.group, (found.settings, app.name, name))


def _too_large(config: dict[Any, Any]) -> str | None:
    """Serve writes out every alias in the parts that it reads."""
    if written_size([config.get(key) for key in config_keys.whole().keys], {}) > MOST_BYTES:
        return "With its aliases written out, it is too large: the limit is 4 MiB."
    applications = config.get("applications")
    if isinstance(applications, list) and len(applications) > _MOST_APPLICATIONS:
        return f"It has too many applications: the limit is {_MOST_APPLICATIONS:,}."
    return None


def findings(document: Document) -> Iterator[Finding]:
    config = document.config
    yield from _repeats(document)
    if isinstance(config, dict):
        if why := _too_large(config):
            yield Finding("error", "file", why)
            return
        # Before Serve's validators, which change their input.
        yield from _keys(document)
        # A template is judged where it is used.
        used = (document.templates & document.aliased) - config_keys.whole().keys.keys()
        yield from _strays({k: v for k, v in config.items() if k not in used}, (), set())
    try:
        parsed = ServeDeploySchema.model_validate(config)
    except pydantic.ValidationError as invalid:
        for each in invalid.errors():
            if each["type"] != "extra_forbidden":  # _keys has named it.
                yield Finding("error", _dotted(each["loc"]), f"{each['msg'].rstrip('.')}.")
        return
    except ImportError as error:
        why = "Serve imports a custom policy or router wherever the file is read"
        yield Finding("error", "file", f"{error}. {why}, so put it on PYTHONPATH.")
        return
    # Some of Serve's validators trust their input.
    except (TypeError, AttributeError, NotImplementedError) as error:
        yield Finding("error", "file", f"Serve cannot read it: {str(error).rstrip('.')}.")
        return
    if document.exponents:
        yield Finding(
            "ok",
            "file",
            f"The REST API reads {document.exponents[0][:80]} as a number. `serve deploy` reads it "
            "as text, which will not do for a whole number or in resources, args or user_config.",
        )
    yield _callback(config)
    yield from _deployments(parsed.applications)
