"""Stores what the core has metered, and adds it up.

Each reading goes into the record of its minute, its hour and its day, and each of those series is
kept for so long. So no record is ever made from others, and a crash can count nothing twice.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Iterable

from google.protobuf.message import DecodeError

from ray_pg_resize.compat.async_gcs import GcsError
from ray_pg_resize.protos import core_pb2, records_pb2
from ray_pg_resize.service.host import Host
from ray_pg_resize.service.journal import Journal
from ray_pg_resize.service.kv import KeyValues

logger = logging.getLogger(__name__)

Row = records_pb2.UsageRow
_STORE_EVERY_S = 20
_DAY_S = 86400
#: The length of a series' periods, and for how long they are kept. The longest is first.
_SERIES = {_DAY_S: 400 * _DAY_S, 3600: 8 * _DAY_S, 60: 3 * 3600}
_MOST_ROWS = 1000
_READ_AT_ONCE = 8


def _key(length_s: int, start: int) -> bytes:
    return b"usage/%d/%d" % (length_s, start)


def add_up(rows: Iterable[Row]) -> list[Row]:
    sums: dict[tuple[str, str, str], Row] = {}
    for row in rows:
        key = row.queue, row.group, row.resource
        total = sums.setdefault(key, Row(queue=key[0], group=key[1], resource=key[2]))
        total.held += row.held
        total.borrowed += row.borrowed
        total.idle += row.idle
    return list(sums.values())


def _bounded(rows: list[Row]) -> list[Row]:
    """The groups that came last lose their names. Their queues' sums stay right."""
    for row in rows[_MOST_ROWS:]:
        row.group = "(other)"
    return add_up(rows) if rows[_MOST_ROWS:] else rows


def _rows_in(key: bytes, value: bytes) -> list[Row]:
    try:
        return list(records_pb2.UsageRecord.FromString(value).rows)
    except DecodeError as error:
        logger.warning("The record %r is damaged, and counts as empty: %s", key, error)
        return []


class UsageLog:
    def __init__(self, kv: KeyValues) -> None:
        self._kv = kv
        self._lock = asyncio.Lock()

    async def _starts(self, length_s: int) -> list[int]:
        keys = await self._kv.keys(b"usage/%d/" % length_s)
        return sorted(int(key.rpartition(b"/")[2]) for key in keys)

    async def add(self, rows: Iterable[Row], now_s: float) -> None:
        if not (new := list(rows)):
            return
        async with self._lock:
            for length_s, kept_s in _SERIES.items():
                key = _key(length_s, int(now_s) // length_s * length_s)
                stored = (await self._kv.get([key])).get(key, b"")
                record = records_pb2.UsageRecord(rows=_bounded(add_up(_rows_in(key, stored) + new)))
                await self._kv.put(key, record.SerializeToString(), overwrite=True)
                for start in () if stored else await self._starts(length_s):
                    if start + length_s < now_s - kept_s:
                        with contextlib.suppress(GcsError):  # The next period tries again.
                            await self._kv.delete(_key(length_s, start), by_prefix=False)

    async def since(self, since_s: float, now_s: float) -> list[Row]:
        """From the start of the shortest period that is still kept for that moment."""
        shortest_s = min(
            (n for n, kept_s in _SERIES.items() if since_s > now_s - kept_s), default=_DAY_S
        )
        first, end, keys = int(since_s) // shortest_s * shortest_s, math.inf, []
        async with self._lock:
            for length_s in _SERIES:
                keys += [
                    _key(length_s, s) for s in await self._starts(length_s) if first <= s < end
                ]
                end = math.ceil(first / length_s) * length_s
            rows: list[Row] = []
            for at in range(0, len(keys), _READ_AT_ONCE):
                values = await self._kv.get(keys[at : at + _READ_AT_ONCE])
                rows = _bounded(
                    add_up(rows + [r for each in values.items() for r in _rows_in(*each)])
                )
        return rows


class Accountant:
    def __init__(self, host: Host, journal: Journal, kv: KeyValues) -> None:
        self._host, self._journal, self._log = host, journal, UsageLog(kv)

    async def _store(self) -> None:
        if rows := (await self._host.request(core_pb2.TakeUsage())).usage.rows:
            await self._journal.check_still_held()
            await self._log.add(rows, time.time())

    async def keep_storing(self) -> None:
        while True:
            await asyncio.sleep(_STORE_EVERY_S)
            await self._store()

    async def since(self, since_ms: int) -> list[Row]:
        await asyncio.shield(self._store())  # A caller that gives up must lose no reading.
        return await self._log.since(max(since_ms, 0) / 1000, time.time())
