"""The store: a numbered sequence of records in the GCS's key-value store.

A record is written only if its number is free, which is the store's one conditional write. A new
service takes the next number with a seal, and seals are never deleted. So the service before it,
if it still runs, fails at its next write, and two services never both write.
"""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from google.protobuf.message import DecodeError

from ray_pg_resize.compat.async_gcs import GcsError
from ray_pg_resize.protos import records_pb2
from ray_pg_resize.service.kv import KeyValues

FORMAT_VERSION = 2
_PREFIX = b"journal/"
# Old records go by the block: those whose keys differ only in the last two hex digits.
_BLOCK = 256


class UnreadableStoreError(Exception):
    """The store is damaged, or from a newer release. It is left as it is."""


class ReplacedError(Exception):
    """Another service has taken over the store."""


def key_of(number: int) -> bytes:
    return _PREFIX + b"%012x" % number


def _oldest_format_for(message: records_pb2.Entries) -> int:
    """So that a downgrade is refused only if it would misread something."""
    changes = (change for entry in message.entries for change in entry.changes)
    return 2 if any(bundle.generation for change in changes for bundle in change.bundles) else 1


def encode(writer: str, entries: Sequence[Any], *, seal: bool = False) -> bytes:
    message = records_pb2.Entries(entries=entries)
    payload = message.SerializeToString()
    return records_pb2.StoredRecord(
        format_version=_oldest_format_for(message),
        writer=writer,
        payload=payload,
        checksum=zlib.crc32(payload),
        seal=seal,
    ).SerializeToString()


def decode(number: int, value: bytes) -> tuple[list[records_pb2.Entry], bool]:
    """A record's entries, and whether it is a seal."""
    try:
        record = records_pb2.StoredRecord.FromString(value)
        if record.format_version > FORMAT_VERSION:
            raise UnreadableStoreError(
                f"record {number} has format {record.format_version}, and this release reads "
                f"only up to {FORMAT_VERSION}. Install a newer ray-pg-resize on the head node"
            )
        if record.format_version == 0 or zlib.crc32(record.payload) != record.checksum:
            raise DecodeError("wrong checksum")
        return list(records_pb2.Entries.FromString(record.payload).entries), record.seal
    except DecodeError as error:
        raise UnreadableStoreError(f"record {number} is damaged ({error})") from None


def read(values: dict[int, bytes]) -> tuple[list[records_pb2.Entry], set[int]]:
    """The entries from the latest snapshot on, and the numbers of the seals."""
    entries: list[records_pb2.Entry] = []
    seals = set()
    expected, missing = 0, None
    for number in sorted(values):
        found, is_seal = decode(number, values[number])
        if is_seal:
            seals.add(number)
        if number != expected:
            missing = expected
        expected = number + 1
        for entry in found:
            if entry.snapshot:
                entries, missing = [], None
            entries.append(entry)
    if missing is not None:
        raise UnreadableStoreError(f"record {missing} is missing")
    return entries, seals


class Journal:
    def __init__(self, kv: KeyValues, writer: str) -> None:
        self._kv = kv
        self._writer = writer
        self._next = 0
        self._oldest = 0
        self.seals: set[int] = set()
        self._trimming: asyncio.Task[None] | None = None

    async def _numbers(self) -> list[int]:
        keys = await self._kv.keys(_PREFIX)
        try:
            return sorted(int(key.removeprefix(_PREFIX), 16) for key in keys)
        except ValueError:
            raise UnreadableStoreError("it has a key that is not a record's number") from None

    async def _values(self, numbers: list[int]) -> dict[int, bytes]:
        found = await self._kv.get(map(key_of, numbers))
        return {number: found[key_of(number)] for number in numbers if key_of(number) in found}

    async def _put(self, number: int, value: bytes) -> bool:
        if await self._kv.put(key_of(number), value, overwrite=False):
            return True
        # It is ours if an earlier attempt went through unanswered.
        return (await self._values([number])).get(number) == value

    async def take_over(self, accept: Callable[[list[records_pb2.Entry]], str]) -> None:
        """Reads the store, and seals it unless ``accept`` says what is wrong with its entries."""
        while True:
            numbers = await self._numbers()
            values = await self._values(numbers)
            if await self._numbers() != numbers:
                continue  # The service before this one is still writing.
            entries, seals = read(values)
            if complaint := accept(entries):
                raise UnreadableStoreError(complaint)
            seal = numbers[-1] + 1 if numbers else 0
            sealed = await self._put(seal, encode(self._writer, [], seal=True))
            # A number is also free if the other service has long passed it and trimmed it.
            if sealed and (await self._numbers())[-1] == seal:
                self._oldest = min((n for n in numbers if n not in seals), default=seal)
                self.seals, self._next = seals | {seal}, seal + 1
                return

    async def append(self, entries: Sequence[records_pb2.Entry]) -> None:
        """Stores the entries together or not at all. One call at a time."""
        number = self._next
        if not await self._put(number, encode(self._writer, entries)):
            raise ReplacedError
        self._next += 1
        if any(entry.snapshot for entry in entries) and not self._trimming:
            self._trimming = asyncio.create_task(self._trim(number))

    async def _trim(self, snapshot: int) -> None:
        try:
            while self._oldest < snapshot:
                block = range(self._oldest - self._oldest % _BLOCK, (self._oldest | 255) + 1)
                if block.stop <= snapshot and self.seals.isdisjoint(block):
                    await self._kv.delete(key_of(block.start)[:-2], by_prefix=True)
                    self._oldest = block.stop
                    continue
                if self._oldest not in self.seals:
                    await self._kv.delete(key_of(self._oldest), by_prefix=False)
                self._oldest += 1
        except GcsError:
            pass  # The next snapshot takes up the rest.
        finally:
            self._trimming = None
