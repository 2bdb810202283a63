"""The service's keys in the GCS, read and written through its restarts."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from ray_pg_resize.compat.async_gcs import DEADLINE_S, AsyncGcs, GcsError

logger = logging.getLogger(__name__)

# A put may block the event loop for this long. One that would take longer does not block it.
_QUICK_PUT_S = 0.1
_QUICK_PUT_BYTES = 1 << 16

T = TypeVar("T")


async def _persistently(attempt: Callable[[], Awaitable[T]]) -> T:
    """Waits out a GCS that is restarting. If it never returns, Ray ends this process."""
    while True:
        try:
            return await attempt()
        except GcsError as error:
            if error.permanent:
                raise
            logger.info("The GCS did not answer (%s). Trying again.", error)
            await asyncio.sleep(0.2)


class KeyValues:
    def __init__(self, gcs: AsyncGcs, namespace: str) -> None:
        self._gcs = gcs
        self._namespace = namespace.encode()
        self._quick_puts_from = 0.0

    async def keys(self, prefix: bytes) -> list[bytes]:
        return await _persistently(lambda: self._gcs.keys(self._namespace, prefix))

    async def get(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        wanted = list(keys)
        return await _persistently(lambda: self._gcs.get(self._namespace, wanted)) if wanted else {}

    async def get_large(self, key: bytes) -> bytes | None:
        return await _persistently(lambda: self._gcs.get_large(self._namespace, key))

    async def put(self, key: bytes, value: bytes, *, overwrite: bool) -> bool:
        """Returns whether the last attempt found the key free."""
        return await _persistently(lambda: self._put_once(key, value, overwrite))

    async def _put_once(self, key: bytes, value: bytes, overwrite: bool) -> bool:
        if len(value) >= _QUICK_PUT_BYTES or time.monotonic() < self._quick_puts_from:
            return await self._gcs.put(self._namespace, key, value, overwrite)
        try:
            # This is done in less time than an asyncio call takes to be sent.
            return self._gcs.put_blocking(self._namespace, key, value, overwrite, _QUICK_PUT_S)
        except GcsError:
            self._quick_puts_from = time.monotonic() + DEADLINE_S
            raise

    async def delete(self, key: bytes, *, by_prefix: bool) -> None:
        """One attempt, which may raise GcsError."""
        await self._gcs.delete(self._namespace, key, by_prefix)
