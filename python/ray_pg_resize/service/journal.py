"""The store: a numbered sequence of records in the GCS's key-value store.

A record is written only if its number is free, which is the store's one conditional write. A new
service takes the next number with a seal, and seals are never deleted. So the service before it,
if it still runs, fails at its next write, and two services never both write.

A large record's pieces are written before it and deleted after it, under keys that name the writer.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence

from ray_pg_resize.compat.async_gcs import GcsError
from ray_pg_resize.protos import records_pb2
from ray_pg_resize.service.history import History
from ray_pg_resize.service.kv import KeyValues
from ray_pg_resize.service.records import Record, Replay, UnreadableStoreError, encode

logger = logging.getLogger(__name__)

_PREFIX = b"journal/"
_PIECES_PREFIX = b"pieces/"
# Old records go by the block: those whose keys differ only in the last two hex digits.
_BLOCK = 256
_READ_AT_ONCE = 32


class ReplacedError(Exception):
    """Another service has taken over the store."""


def key_of(number: int) -> bytes:
    return _PREFIX + b"%012x" % number


def _pieces_of(number: int) -> bytes:
    return _PIECES_PREFIX + b"%012x/" % number


def _piece_key(number: int, writer: str, position: int) -> bytes:
    return _pieces_of(number) + b"%s/%d" % (writer.encode(), position)


class Journal:
    def __init__(self, kv: KeyValues, writer: str) -> None:
        self._kv = kv
        self._writer = writer
        self._next = 0
        self._oldest = 0
        self._last_unbounded = -1
        self.seals: set[int] = set()
        self.history = History()
        self._trimming: asyncio.Task[None] | None = None

    async def _numbers(self) -> list[int]:
        keys = await self._kv.keys(_PREFIX)
        try:
            return sorted(int(key.removeprefix(_PREFIX), 16) for key in keys)
        except ValueError:
            raise UnreadableStoreError("it has a key that is not a record's number") from None

    async def _values(self, numbers: list[int]) -> dict[int, bytes]:
        if len(numbers) == 1:  # An earlier release's may have 256 MB.
            value = await self._kv.get_large(key_of(numbers[0]))
            return {} if value is None else {numbers[0]: value}
        found = await self._kv.get(map(key_of, numbers))
        return {number: found[key_of(number)] for number in numbers if key_of(number) in found}

    async def _put(self, number: int, entries: Sequence[records_pb2.Entry], **marks: bool) -> bool:
        bounded = self._oldest > self._last_unbounded
        history = self.history if any(entry.compaction for entry in entries) else ()
        value, pieces = encode(self._writer, entries, history, bounded=bounded, **marks)
        for position, piece in enumerate(pieces):
            await self._kv.put(_piece_key(number, self._writer, position), piece, overwrite=True)
        if await self._kv.put(key_of(number), value, overwrite=False):
            return True
        # It is ours if an earlier attempt went through unanswered.
        return (await self._values([number])).get(number) == value

    async def _joined_pieces(self, record: Record) -> bytes:
        pieces = []
        for position in range(record.pieces):
            key = _piece_key(record.number, record.writer, position)
            if not (found := await self._kv.get([key])):
                raise UnreadableStoreError(f"a piece of record {record.number} is missing")
            pieces.append(found[key])
        return b"".join(pieces)

    async def _read(self, numbers: list[int]) -> Replay:
        last = await self._values(numbers[-1:])
        at_once = _READ_AT_ONCE if last and Record.take(numbers[-1], last).bounded else 1
        replay = Replay()
        for start in range(0, len(numbers), at_once):
            values = await self._values(numbers[start : start + at_once])
            for number in sorted(values):
                record = Record.take(number, values)
                if record.pieces:
                    record.payload = await self._joined_pieces(record)
                replay.add(record)
        return replay

    async def take_over(self, accept: Callable[[list[records_pb2.Entry]], str]) -> None:
        """Reads the store, and seals it unless ``accept`` says what is wrong with its entries."""
        while True:
            numbers = await self._numbers()
            try:
                replay = await self._read(numbers)
                if complaint := accept(replay.entries()):
                    raise UnreadableStoreError(complaint)
            except UnreadableStoreError:
                if await self._numbers() == numbers:
                    raise
                continue  # The service before this one is still trimming.
            seal = numbers[-1] + 1 if numbers else 0
            self._oldest = min((n for n in numbers if n not in replay.seals), default=seal)
            self._last_unbounded = replay.last_unbounded
            # A number is also free if the other service has long passed it and trimmed it.
            if (
                await self._numbers() == numbers
                and await self._put(seal, [], seal=True)
                and (await self._numbers())[-1] == seal
            ):
                self.seals, self._next = replay.seals | {seal}, seal + 1
                self.history = replay.history
                return

    async def append(self, entries: Sequence[records_pb2.Entry]) -> None:
        """Stores the entries together or not at all. One call at a time."""
        number = self._next
        decisions = [each for entry in entries for each in entry.decisions]
        for serial, each in enumerate(decisions, self.history.last_number + 1):
            each.number = serial
        if not await self._put(number, entries):
            raise ReplacedError
        self._next += 1
        self.history.add(decisions)
        if any(entry.compaction for entry in entries) and not self._trimming:
            self._trimming = asyncio.create_task(self._trim(number))

    async def check_still_held(self) -> None:
        """Raises what the next append would."""
        number = self._next
        found = await self._kv.get([key_of(number)])
        if found and Record.take(number, {number: found[key_of(number)]}).writer != self._writer:
            raise ReplacedError

    async def _trim(self, compaction: int) -> None:
        try:
            while self._oldest < compaction:
                block = range(self._oldest - self._oldest % _BLOCK, (self._oldest | 255) + 1)
                if block.stop <= compaction and self.seals.isdisjoint(block):
                    await self._kv.delete(key_of(block.start)[:-2], by_prefix=True)
                    self._oldest = block.stop
                    continue
                if self._oldest not in self.seals:
                    await self._kv.delete(key_of(self._oldest), by_prefix=False)
                self._oldest += 1
            kept = _pieces_of(compaction)
            pieces = await self._kv.keys(_PIECES_PREFIX)
            for prefix in {key[: len(kept)] for key in pieces if key < kept}:
                await self._kv.delete(prefix, by_prefix=True)
        except GcsError as error:
            logger.warning("Old records stay in the GCS until the next compaction: %s", error)
        finally:
            self._trimming = None
