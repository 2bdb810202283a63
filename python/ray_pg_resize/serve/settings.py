"""A deployment's settings, which travel as its replicas' environment variables."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from ray_pg_resize.client import arguments
from ray_pg_resize.compat import ANY_RAY_VARIABLE
from ray_pg_resize.protocol import (
    BROKER_PORT_VARIABLE,
    DEFAULT_QUEUE,
    INSTALL_VARIABLE,
    PORT_VARIABLE,
)

_PREFIX = "RAY_PG_RESIZE_"
NAMES = STRATEGY, HEADROOM, GROUP, PRIORITY, PREEMPTIBLE, QUEUE, ELASTIC = tuple(
    _PREFIX + name
    for name in ("STRATEGY", "HEADROOM", "GROUP", "PRIORITY", "PREEMPTIBLE", "QUEUE", "ELASTIC")
)
_NOT_SERVES = PORT_VARIABLE, BROKER_PORT_VARIABLE, INSTALL_VARIABLE, ANY_RAY_VARIABLE
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_MOST_PRIORITY = 1_000_000

#: As people write them, so a key or a value may be anything that YAML has.
Variables = Mapping[Any, Any]


@dataclass(frozen=True)
class Settings:
    strategy: str = "PACK"
    headroom: int = 0
    group: str | None = None
    priority: int = 0
    preemptible: bool = False
    queue: str | None = None

    def most_per_node(self, max_replicas_per_node: int | None) -> int:
        """The limit that its group needs, or zero."""
        return 0 if self.strategy == "STRICT_SPREAD" else max_replicas_per_node or 0

    def group_name(self, app: str, deployment: str, max_replicas_per_node: int | None) -> str:
        """With all that a group cannot change, because old and new overlap during an update."""
        owner = self.group or f"{quote(app, safe='')}/{quote(deployment, safe='')}"
        most = self.most_per_node(max_replicas_per_node)
        queue = f"/in-{quote(self.queue, safe='')}" if self.queue else ""
        return f"serve/{owner}/{self.strategy}" + f"/{most}-per-node" * bool(most) + queue


def _name(variable: object) -> str:
    return str(variable).strip().upper()


def is_setting(variable: object) -> bool:
    return _name(variable).startswith(_PREFIX) and _name(variable) not in _NOT_SERVES


def meant_by(variable: object) -> str | None:
    """The setting that it is, or is a slip for."""
    name = _name(variable).replace("-", "_")
    if name in _NOT_SERVES or len(name) > 2 * len(PREEMPTIBLE):
        return None
    return next(iter(difflib.get_close_matches(name, NAMES, 1, cutoff=0.85)), None)


def variables_of(actor_options: Mapping[str, Any] | None) -> dict[Any, Any]:
    """Their own dictionary, if they have one."""
    variables = ((actor_options or {}).get("runtime_env") or {}).get("env_vars") or {}
    return variables if isinstance(variables, dict) else {}


def _text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)


def quote_values(variables: dict[Any, Any]) -> None:
    """Ray takes only strings, and YAML makes numbers and booleans of what people type."""
    for variable, value in variables.items():
        if not isinstance(value, str) and (is_setting(variable) or meant_by(variable)):
            variables[variable] = _text(value)


def keep(earlier: Variables, holder: dict[str, Any]) -> None:
    """Adds the settings among ``earlier`` that the holder's ``runtime_env`` does not name."""
    own = variables_of(holder)
    named = set(map(_name, own))
    kept = {k: v for k, v in earlier.items() if is_setting(k) and _name(k) not in named}
    if kept:
        holder["runtime_env"] = {**(holder.get("runtime_env") or {}), "env_vars": own | kept}


def _whole(given: Mapping[str, str], name: str, least: int, most: int) -> int:
    text = given.get(name, "0")
    if not re.fullmatch(r"[-+]?[0-9]{1,9}", text) or not least <= int(text) <= most:
        raise ValueError(
            f"Invalid {name} {text[:80]!r}: it must be a whole number from {least} to {most}."
        )
    return int(text)


def _flag(given: Mapping[str, str], name: str, default: str) -> bool:
    if (text := given.get(name, default)) not in _FLAGS:
        raise ValueError(f"Invalid {name} {text[:80]!r}: it must be true or false.")
    return _FLAGS[text]


def read(variables: Variables) -> Settings | None:
    """None for a deployment that has not opted in."""
    given: dict[str, str] = {}
    for variable, value in variables.items():
        if not is_setting(variable):
            continue
        name, text = _name(variable), _text(value).strip()
        if name == QUEUE and not text:
            continue  # It is how a job leaves its queue unset.
        text = text if name == QUEUE else text.lower()
        if name not in NAMES:
            meant = meant_by(name)
            advice = f"Did you mean {meant}?" if meant else f"Use {', '.join(NAMES)}."
            raise ValueError(f"Unknown setting {variable[:80]!r}. {advice}")
        if given.setdefault(name, text) != text:
            raise ValueError(f"{name} is set twice, to different values.")
    if not given or not _flag(given, ELASTIC, "true"):
        return None
    strategy, group = given.get(STRATEGY, "pack").upper().replace("-", "_"), given.get(GROUP)
    arguments.strategy_number(strategy, STRATEGY)
    if group is not None and not re.fullmatch(r"[\w.-]{1,100}", group):
        raise ValueError(
            f"Invalid {GROUP} {group[:80]!r}: it must be 1 to 100 letters, digits, '_', '.' or '-'."
        )
    queue = given.get(QUEUE, DEFAULT_QUEUE)
    return Settings(
        strategy,
        _whole(given, HEADROOM, 0, arguments.MOST_BUNDLES),
        group,
        _whole(given, PRIORITY, -_MOST_PRIORITY, _MOST_PRIORITY),
        _flag(given, PREEMPTIBLE, "false"),
        None if queue == DEFAULT_QUEUE else arguments.sharing(queue=queue).queue,
    )


def slips(variables: Variables) -> list[str]:
    """A warning for each variable that is nearly a setting."""
    return [
        f"{str(variable)!r} is not a setting, and does nothing. Did you mean {meant}?"
        for variable in variables
        if not is_setting(variable) and (meant := meant_by(variable))
    ]


def missing_from(variables: Variables, text: bytes) -> list[str]:
    """The settings that the text names and the variables lack."""
    own, lowered = set(map(_name, variables)), text.lower()
    return [name for name in NAMES if name not in own and name.lower().encode() in lowered]
