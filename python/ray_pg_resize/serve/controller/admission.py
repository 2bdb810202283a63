"""Judges what is deployed, before Serve acts on any of it."""

from __future__ import annotations

import contextlib
import logging
from typing import Any, NamedTuple

import ray

from ray_pg_resize.client import groups
from ray_pg_resize.compat import serve
from ray_pg_resize.compat.serve_applications import Application, Infos, Verdict
from ray_pg_resize.errors import ResizeError
from ray_pg_resize.serve import plan, settings
from ray_pg_resize.serve.settings import Settings

logger = logging.getLogger("ray.serve")

#: Starts each warning in a deployment's status.
MARK = "ray-pg-resize warning: "
_SERVICE_PATIENCE_S = 3


class _Judged(NamedTuple):
    wanted: Infos
    verdict: Verdict
    #: Of the deployments that name a group. It is emptied once they are admitted.
    sharing: dict[str, Settings]


def _variables(info: Any) -> dict[Any, Any]:
    return settings.variables_of(serve.actor_options_of(info))


def _settings(info: Any) -> Settings:
    with contextlib.suppress(ValueError):
        return (info and settings.read(_variables(info))) or Settings()
    return Settings()


def _is_unknown(queue: str) -> bool:
    """This holds up the controller, but only at a deploy that names another queue than before."""
    try:
        return not groups.queue_exists(queue, _SERVICE_PATIENCE_S)
    except ResizeError:
        return False  # Its group is created once the service is back, if the queue exists.


def _refused(why: object) -> str:
    return (
        f"Invalid ray-pg-resize settings: {why} Nothing of this deploy was applied, so any "
        "replicas that the application had keep running."
    )


def _warnings(info: Any, before: Any, elastic: bool) -> list[str]:
    variables = _variables(info)
    found = settings.slips(variables)
    if serve.replica_options_of(info).is_router:
        return found  # ray.serve.llm hands it the model's variables and arguments.
    if lost := settings.missing_from(variables, serve.pickled_arguments_of(info)):
        found.append(
            f"Its arguments name {', '.join(lost)}, but its replicas' env_vars do not. An "
            "LLMConfig's runtime_env replaces the one in its deployment_config: put them there."
        )
    if any(map(settings.is_setting, variables)) or elastic:
        return found
    if before is not None and any(map(settings.is_setting, _variables(before))):
        found.append(f"It has lost its settings. If that is meant, set {settings.ELASTIC}=false.")
    return [*found, "It is scheduled as a plain deployment."] if found else []


def keep_settings_of_models(args: Any) -> None:
    """In the arguments of ray.serve.llm's builders, where one runtime_env replaces another."""
    if not isinstance(args, dict):
        return
    for value in args.values():
        for config in value if isinstance(value, list) else [value]:
            if isinstance(config, dict) and config.get("runtime_env"):
                options = (config.get("deployment_config") or {}).get("ray_actor_options")
                settings.keep(settings.variables_of(options), config)
                settings.quote_values(settings.variables_of(config))


class Admission:
    def __init__(self) -> None:
        self._judged: dict[str, _Judged] = {}

    def prepare(self, runtime_env: dict[str, Any], args: dict[str, Any]) -> None:
        settings.quote_values(settings.variables_of({"runtime_env": runtime_env}))
        keep_settings_of_models(args)
        # It is built with the variables of the job that started Serve, which may be another team's.
        if settings.QUEUE in ray.get_runtime_context().runtime_env.get("env_vars", {}):
            holder = {"runtime_env": runtime_env}
            settings.keep({settings.QUEUE: ""}, holder)
            runtime_env.update(holder["runtime_env"])

    def overridden(self, built: Any, info: Any, runtime_env: dict[str, Any]) -> None:
        # Serve gives the application's to no unlisted deployment that has a runtime_env of its own.
        for earlier in (_variables(built), settings.variables_of({"runtime_env": runtime_env})):
            settings.keep(earlier, serve.actor_options_of(info))

    def review(self, application: Application) -> Verdict:
        judged = self._judged.pop(application.name, None)
        if judged is None or judged.wanted is not application.wanted:
            judged = self._judge(application)
        if application.wanted:
            self._judged[application.name] = judged
        refusals = self._conflicts(application, judged.sharing) | judged.verdict.refusals
        if not refusals:
            judged.sharing.clear()
        return Verdict(refusals, judged.verdict.remarks)

    def _judge(self, application: Application) -> _Judged:
        judged = _Judged(application.wanted, Verdict({}, {}), {})
        deployed = application.deployed() if application.wanted else {}
        for name, info in application.wanted.items():
            settings.quote_values(_variables(info))
            try:
                found = plan.plan_for(application.name, name, serve.replica_options_of(info))
            except ValueError as error:
                judged.verdict.refusals[name] = _refused(error)
                continue
            before = _settings(deployed.get((application.name, name))).queue
            queue = found.settings.queue if found else None
            if queue and queue != before and _is_unknown(queue):
                judged.verdict.refusals[name] = _refused(
                    f"There is no queue {queue!r}. Set it, and deploy again."
                )
                continue
            if found and found.settings.group:
                judged.sharing[name] = found.settings
            if lines := _warnings(info, deployed.get((application.name, name)), found is not None):
                judged.verdict.remarks[name] = remark = MARK + " ".join(lines)
                logger.warning(
                    "Deployment %r of application %r: %s", name, application.name, remark
                )
        return judged

    def _conflicts(self, application: Application, sharing: dict[str, Settings]) -> dict[str, str]:
        """The strategy that a group has wins, until all who use it want another."""
        if not sharing:
            return {}
        others = {}
        for (app, name), info in application.deployed().items():
            now, wanted = _settings(info), application.wanted_by(app)
            if app != application.name:
                others[app, name] = now, _settings(wanted.get(name)) if wanted else now
            elif name in sharing and now.group_name("", "", 0) == sharing[name].group_name(
                "", "", 0
            ):
                others[app, name] = now, now
        found = {}
        for name, own in sharing.items():
            if (application.name, name) in others:
                continue
            for key, (now, later) in others.items():
                if (why := plan.conflict(own, now, *key)) and plan.conflict(own, later, *key):
                    found[name] = _refused(why)
            others[application.name, name] = own, own
        return found
