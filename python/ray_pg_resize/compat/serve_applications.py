"""Where a gate steps in between an application's target and its deployments.

Python, YAML and REST all set that target, and Serve applies it at its next tick.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from ray_pg_resize.compat import ray_names, require
from ray_pg_resize.compat.serve import app_and_name_of
from ray_pg_resize.compat.serve_scheduler import PLACEHOLDER, Guard, targets_of

with ray_names():
    from ray.serve._private import application_state, common, deployment_state

    require(application_state, "override_deployment_info")
    require(
        application_state.ApplicationState,
        "apply_app_config",
        "_reconcile_target_deployments",
        "_determine_app_status",
        "target_deployments",
        "route_prefix",
        "ingress_deployment",
        "ingress_request_router_deployment",
    )
    require(deployment_state.DeploymentState, "curr_status_info")

#: DeploymentInfos, by the deployment's name.
Infos = Mapping[str, Any]


class Verdict(NamedTuple):
    """Both are by the deployment's name. With any refusal, the application stays as it is."""

    refusals: dict[str, str]
    remarks: dict[str, str]


class Application(NamedTuple):
    name: str
    wanted: Infos
    #: What runs, of this and all other applications, by application and name.
    deployed: Callable[[], dict[tuple[str, str], Any]]
    #: What another application wants. Empty while it is being built.
    wanted_by: Callable[[str], Infos]


class Gate(Protocol):
    def prepare(self, runtime_env: dict[str, Any], args: dict[str, Any]) -> None:
        """May change what an application's config builds it with."""

    def overridden(self, built: Any, info: Any, runtime_env: dict[str, Any]) -> None:
        """May change the DeploymentInfo that a config has made of the one in the code.

        The ``runtime_env`` is the application's.
        """

    def review(self, application: Application) -> Verdict:
        """Called at every tick."""


def _show_verdicts() -> None:
    state_class: Any = deployment_state.DeploymentState
    status_of, has_failed = state_class.curr_status_info.fget, state_class._terminally_failed

    def status(self: Any) -> Any:
        info = status_of(self)
        if self._refusal:
            failed = common.DeploymentStatus.DEPLOY_FAILED
            return dataclasses.replace(info, status=failed, message=self._refusal)
        if self._remark:
            return dataclasses.replace(info, message=f"{info.message}\n{self._remark}".strip())
        return info

    def starts_nothing(self: Any) -> bool:
        info = self._target_state.info
        return bool((info and info.version == PLACEHOLDER) or has_failed(self))

    state_class._refusal = state_class._remark = ""
    state_class.curr_status_info = property(status)
    state_class._terminally_failed = starts_nothing


def _review_targets(ask: Guard) -> None:
    app_class: Any = application_state.ApplicationState
    reconcile, status_of = app_class._reconcile_target_deployments, app_class._determine_app_status
    apps: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
    initialize = app_class.__init__

    def remember(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        apps[self._name] = self

    def wanted_by(name: str) -> Infos:
        return (name in apps and apps[name]._target_state.deployment_infos) or {}

    def reconcile_unless_refused(self: Any) -> bool:
        manager, wanted = self._deployment_state_manager, self._target_state.deployment_infos

        def deployed() -> dict[tuple[str, str], Any]:
            targets = targets_of(manager).items()
            return {app_and_name_of(id): info for id, (info, going) in targets if not going}

        verdict = ask("review", Application(self._name, wanted, deployed, wanted_by))
        refusals, remarks = verdict or ({}, {})
        self._refusals = refusals
        changed = not refusals and reconcile(self)
        for name, info in wanted.items():
            id = common.DeploymentID(name=name, app_name=self._name)
            if refusals and id not in manager._deployment_states:
                # serve.run waits for it to exist before it looks at any status.
                placeholder = copy.deepcopy(info)
                placeholder.version = PLACEHOLDER
                placeholder.deployment_config.deployment_actors = None
                changed |= manager.deploy(id, placeholder)
            if (state := manager._deployment_states.get(id)) is not None:
                state._refusal, state._remark = refusals.get(name, ""), remarks.get(name, "")
        return bool(changed)

    def status(self: Any) -> Any:
        if not self._refusals:
            return status_of(self)
        lines = (f"Deployment {name!r}: {why}" for name, why in self._refusals.items())
        return application_state.ApplicationStatus.DEPLOY_FAILED, "\n".join(lines)

    app_class._refusals = {}
    app_class.__init__ = functools.wraps(initialize)(remember)
    app_class._reconcile_target_deployments = reconcile_unless_refused
    app_class._determine_app_status = status


def _keep_what_runs_in_view() -> None:
    """Serve routes, autoscales and describes an application by its target, even if refused."""
    app_class: Any = application_state.ApplicationState

    def running(app: Any) -> dict[str, Any]:
        targets = targets_of(app._deployment_state_manager).items() if app._refusals else ()
        return {
            id.name: info for id, (info, going) in targets if id.app_name == app._name and not going
        }

    def while_refused(name: str, instead: Callable[[dict[str, Any], Any], Any]) -> None:
        def read(self: Any) -> Any:
            infos = running(self)
            return instead(infos, original(self)) if infos else original(self)

        original = getattr(app_class, name).fget
        setattr(app_class, name, property(read))

    def the_one_that_is(role: str) -> Callable[[dict[str, Any], Any], Any]:
        return lambda infos, _: next((name for name in infos if getattr(infos[name], role)), None)

    while_refused(
        "target_deployments", lambda infos, wanted: list({**dict.fromkeys(wanted), **infos})
    )
    while_refused(
        "route_prefix",
        lambda infos, _: next(filter(None, (info.route_prefix for info in infos.values())), None),
    )
    while_refused("ingress_deployment", the_one_that_is("ingress"))
    while_refused("ingress_request_router_deployment", the_one_that_is("ingress_request_router"))


def _mend_configs(ask: Guard) -> None:
    app_class: Any = application_state.ApplicationState
    apply, override = app_class.apply_app_config, application_state.override_deployment_info

    def prepare_and_apply(self: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        ask("prepare", config.runtime_env, config.args)
        return apply(self, config, *args, **kwargs)

    def override_and_mend(built: Infos, config: Any, *args: Any, **kwargs: Any) -> Any:
        infos = override(dict(built), config, *args, **kwargs)
        for name, info in infos.items():
            ask("overridden", built[name], info, config.runtime_env if config else {})
        return infos

    app_class.apply_app_config = prepare_and_apply
    application_state.override_deployment_info = override_and_mend  # type: ignore[assignment]


def install_gate(gate: Gate) -> None:
    ask = Guard(gate)
    _show_verdicts()
    _review_targets(ask)
    _keep_what_runs_in_view()
    _mend_configs(ask)
