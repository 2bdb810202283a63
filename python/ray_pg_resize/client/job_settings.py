"""Reads a job's settings from the text of RAY_PG_RESIZE_JOB."""

from __future__ import annotations

import json
from typing import Any

from ray_pg_resize.client import arguments
from ray_pg_resize.documents import once_each
from ray_pg_resize.protocol import JOB_VARIABLE

_KEYS = "queue", "priority", "preemptible", "notice_s", "limit"


def read(text: str) -> dict[str, Any]:
    """The arguments for ``arguments.sharing``, checked. A null is as good as no key."""
    try:
        given = json.loads(text.encode(errors="surrogateescape"), object_pairs_hook=once_each)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{JOB_VARIABLE} is not valid JSON: {error}.") from None
    if not isinstance(given, dict):
        raise ValueError(f'{JOB_VARIABLE} must be a JSON object, such as {{"priority": -1}}.')
    arguments.check_keys(given, _KEYS, JOB_VARIABLE)
    given = {key: value for key, value in given.items() if value is not None}
    try:
        arguments.sharing(**given)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{JOB_VARIABLE}: {error}") from None
    return given
