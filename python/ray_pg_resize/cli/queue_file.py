"""Reads the file for ``queues apply``."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

from ray_pg_resize import documents
from ray_pg_resize.cli import parsing
from ray_pg_resize.client import queue_settings

_MOST_BYTES = 1 << 20


def _with_units(name: object, settings: Any) -> Any:
    """Times and sizes may be written as on the command line."""
    if not isinstance(settings, dict):
        return {} if settings is None else settings
    read = dict(settings)
    for key, value in settings.items():
        try:
            if key == "max_notice_s" and isinstance(value, str):
                read[key] = parsing.duration(value)
            elif key in ("guarantee", "limit") and isinstance(value, dict):
                read[key] = {
                    resource: parsing.amount_of(str(resource), n) if isinstance(n, str) else n
                    for resource, n in value.items()
                }
        except ValueError as error:
            raise ValueError(f"In {name}.{key}: {error}.") from None
    return read


def read(path: Path) -> dict[str, Any]:
    """As ``set_queues`` takes them. Raises ValueError or TypeError unless they are valid."""
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError("The file is too large: the limit is 1 MiB.")
    try:
        document = documents.read_yaml(path.read_text("utf-8-sig"))
        too_large = documents.written_size(document.config, {}) > _MOST_BYTES
    except UnicodeDecodeError:
        raise ValueError("The file is not in UTF-8. Save it as that.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(
            f"The file cannot be read as YAML: {' '.join(str(error).split())}"
        ) from None
    if too_large:
        raise ValueError("The file is too large: its aliases come to more than 1 MiB.")
    for place, key, lines in document.repeats:
        where = ".".join(map(str, (*place, key)))
        raise ValueError(f"{where} is repeated, on lines {', '.join(map(str, lines))}.")
    if not isinstance(queues := document.config, dict):
        raise TypeError("The file must map each queue's name to its settings. For none, write {}.")
    # They may all be under that one key, as in a larger file.
    inner = queues.get("queues")
    if (
        len(queues) == 1
        and isinstance(inner, dict)
        and inner.keys().isdisjoint(queue_settings.KEYS)
    ):
        queues = inner
    queues = {name: _with_units(name, settings) for name, settings in queues.items()}
    queue_settings.messages(queues)
    return queues
