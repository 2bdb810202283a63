"""The keys of a Serve config file, as the installed Serve's own schemas have them."""

from __future__ import annotations

import difflib
import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, get_args

import pydantic
from ray.runtime_env import RuntimeEnv, RuntimeEnvConfig
from ray.serve.config import AutoscalingPolicy
from ray.serve.schema import ServeDeploySchema

from ray_pg_resize.documents import Place
from ray_pg_resize.serve import settings

#: Declared as plain dicts, so their annotations do not say what parses them later.
_PARSED_BY: dict[str, type] = {"autoscaling_policy": AutoscalingPolicy, "runtime_env": RuntimeEnv}


@dataclass(eq=False)
class Schema:
    #: The keys that lead to it, without positions in lists.
    route: tuple[str, ...]
    #: Each key, with its value's schema if that has one.
    keys: dict[str, Schema | None]
    #: What becomes of other keys: "ignore", "forbid", "allow", or "plugin" if one may read them.
    extra: str = "ignore"
    #: The plain values' types, where only the controller checks them, after the deploy is accepted.
    checked_later: dict[str, pydantic.TypeAdapter[Any]] = field(default_factory=dict)


def _types(annotation: Any) -> list[Any]:
    return [annotation, *(each for inner in get_args(annotation) for each in _types(inner))]


def _schema(model: type, route: tuple[str, ...], later: bool) -> Schema:
    if not issubclass(model, pydantic.BaseModel):
        names = {*RuntimeEnv.known_fields, *inspect.signature(RuntimeEnv).parameters} - {"kwargs"}
        config = Schema((*route, "config"), dict.fromkeys(sorted(RuntimeEnvConfig.known_fields)))
        return Schema(route, {**dict.fromkeys(sorted(names)), "config": config}, "plugin")
    extra = model.model_config.get("extra") or "ignore"
    made = Schema(route, dict.fromkeys(model.__private_attributes__), extra)
    for name, info in model.model_fields.items():
        types = _types(info.annotation)
        models = (t for t in types if isinstance(t, type(pydantic.BaseModel)))
        inner = next(models, _PARSED_BY.get(name))
        stays_dict = any(getattr(each, "__origin__", each) is dict for each in types)
        made.keys[info.alias or name] = (
            _schema(inner, (*route, name), later or stays_dict) if inner else None
        )
        if later and (int in types or float in types):
            # Annotated needs something after the type, and a field may have no bounds.
            bounded: Any = Annotated[(info.annotation, *info.metadata, None)]
            made.checked_later[name] = pydantic.TypeAdapter(bounded)
    return made


@functools.cache
def whole() -> Schema:
    return _schema(ServeDeploySchema, (), later=False)


def entries(
    value: Any, schema: Schema, place: Place, seen: set[tuple[int, Schema]]
) -> Iterator[tuple[Place, Schema, Any, Any]]:
    """Each key and value in a mapping that has a schema. An alias's are given only once."""
    if not isinstance(value, dict | list) or (id(value), schema) in seen:
        return
    seen.add((id(value), schema))
    if isinstance(value, list):
        for position, each in enumerate(value):
            yield from entries(each, schema, (*place, position), seen)
        return
    for key, each in value.items():
        yield place, schema, key, each
        if inner := schema.keys.get(key):
            yield from entries(each, inner, (*place, key), seen)


def _bare(key: object) -> str:
    return re.sub(r"[\s_-]", "", str(key)[:80].lower())


def _routes(schema: Schema) -> Iterator[tuple[str, ...]]:
    for key, inner in schema.keys.items():
        if not key.startswith("_"):
            yield (*schema.route, key)
            yield from _routes(inner) if inner else ()


@functools.cache
def _advice_by_key(schema: Schema) -> dict[str, str]:
    """For each key that Serve has anywhere, how to write the nearest one."""
    here, advice = schema.route, {}

    def distance(route: tuple[str, ...]) -> tuple[int, int]:
        return -len(set(here) & set(route[:-1])), len(route)

    for route in sorted(_routes(whole()), key=distance, reverse=True):
        if route[:-1][: len(here)] == here:
            advice[_bare(route[-1])] = f"Did you mean {'.'.join(route[len(here) :])}?"
        else:
            under = f"under {'.'.join(route[:-1])}" if route[1:] else "at the top level"
            advice[_bare(route[-1])] = f"Did you mean {route[-1]}, {under}?"
    return advice | {
        _bare(name.rpartition("_")[2]): f"Set {name} in ray_actor_options.runtime_env.env_vars."
        for name in settings.NAMES
    }


def _closest(key: object, advice: Mapping[str, str], cutoff: float) -> str:
    return next((advice[k] for k in difflib.get_close_matches(_bare(key), advice, 1, cutoff)), "")


def advice_for(key: object, schema: Schema) -> str:
    """What was probably meant by a key that the schema lacks. Empty if nothing is close."""
    anywhere = _advice_by_key(schema)
    own = {_bare(each): anywhere[_bare(each)] for each in schema.keys if not each.startswith("_")}
    return _closest(key, anywhere, 0.8) or _closest(key, own, 0.65) * (schema.extra != "plugin")
