"""The format of the store's records, and the entries that a sequence of them comes to."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError

from ray_pg_resize._core import shared_form
from ray_pg_resize.protos import records_pb2
from ray_pg_resize.service.history import History

FORMAT_VERSION = 9
#: No value that this release stores is much larger.
PIECE_BYTES = 1 << 20


class UnreadableStoreError(Exception):
    """The store is damaged, or from a newer release. It is left as it is."""


def _damaged(number: int, why: object) -> UnreadableStoreError:
    return UnreadableStoreError(f"record {number} is damaged ({why})")


def _oldest_format_for(message: records_pb2.Entries) -> int:
    """So that a downgrade is refused only if it would misread something."""
    changes = [change for entry in message.entries for change in entry.changes]
    bundles = [bundle for change in changes for bundle in change.bundles]
    groups = [change.group for change in changes]
    if any(each.settings.role for each in groups):
        return 9
    if any(each.sharing.queue for each in groups) or any(
        entry.queues.queues for entry in message.entries
    ):
        return 8
    if any(each.reused_carrier for each in bundles) or any(
        entry.cordons.cordons for entry in message.entries
    ):
        return 7
    if any(each.HasField("succeeds") for each in bundles):
        return 6
    if any(
        each.HasField("sharing") or each.HasField("rest") or each.settings.most_per_node
        for each in groups
    ) or any(
        each.HasField("yields") or each.HasField("replaces") or each.nominated_nodes
        for each in bundles
    ):
        return 5
    if any(each.HasField("transfer") for each in bundles) or any(g.closing for g in groups):
        return 4
    if any(change.shapes or change.same_last_spec for change in changes):
        return 3
    return 2 if any(bundle.generation for bundle in bundles) else 1


def encode(
    writer: str, entries: Sequence[Any], history: Iterable[records_pb2.Decision] = (), **marks: bool
) -> tuple[bytes, list[bytes]]:
    """The record, and the pieces of its payload if that is too large to go in it."""
    message = records_pb2.Entries(entries=entries, history=history)
    payload = message.SerializeToString()
    starts = range(0, len(payload), PIECE_BYTES) if len(payload) > PIECE_BYTES else ()
    pieces = [payload[start : start + PIECE_BYTES] for start in starts]
    record = records_pb2.StoredRecord(
        format_version=max(_oldest_format_for(message), 3 if pieces else 1),
        writer=writer,
        payload=b"" if pieces else payload,
        checksum=zlib.crc32(payload),
        pieces=len(pieces),
        **marks,
    )
    return record.SerializeToString(), pieces


@dataclass
class Record:
    """An earlier release's can have 256 MB, so each step of reading lets go of the step before."""

    number: int
    writer: str
    seal: bool
    bounded: bool
    pieces: int
    checksum: int
    payload: bytes

    @classmethod
    def take(cls, number: int, values: dict[int, bytes]) -> Record:
        """Removes it from ``values``."""
        try:
            stored = records_pb2.StoredRecord.FromString(values.pop(number))
        except DecodeError as error:
            raise _damaged(number, error) from None
        if stored.format_version > FORMAT_VERSION:
            raise UnreadableStoreError(
                f"record {number} has format {stored.format_version}, and this release reads "
                f"only up to {FORMAT_VERSION}. Install a newer ray-pg-resize on the head node"
            )
        if stored.format_version == 0:
            raise _damaged(number, "no format")
        marks = stored.seal, stored.bounded
        return cls(number, stored.writer, *marks, stored.pieces, stored.checksum, stored.payload)

    def take_contents(self) -> tuple[list[records_pb2.Entry], list[records_pb2.Decision]]:
        """Its entries, with each large shape once however it was stored, and its history."""
        if zlib.crc32(self.payload) != self.checksum:
            raise _damaged(self.number, "wrong checksum")
        try:
            message = records_pb2.Entries.FromString(self.payload)
        except DecodeError as error:
            raise _damaged(self.number, error) from None
        large, self.payload = len(self.payload) > PIECE_BYTES // 16, b""
        entries = list(message.entries)
        if large:  # Converting every record would double the time that loading takes.
            entries = [records_pb2.Entry(**shared_form(entry)) for entry in entries]
        return entries, list(message.history)


class Replay:
    """Takes the records in order."""

    def __init__(self) -> None:
        self.seals: set[int] = set()
        self.history = History()
        #: The number of the last record that is stored whole though it is large, or -1.
        self.last_unbounded = -1
        self._entries: list[records_pb2.Entry] = []
        self._expected = 0
        self._fault: UnreadableStoreError | None = None

    def add(self, record: Record) -> None:
        if record.seal:
            self.seals.add(record.number)
        if not record.pieces and len(record.payload) > PIECE_BYTES:
            self.last_unbounded = record.number
        if record.number != self._expected:
            self._fault = UnreadableStoreError(f"record {self._expected} is missing")
        self._expected = record.number + 1
        entries, earlier = record.take_contents()
        if any(entry.compaction for entry in entries):
            self.history = History()
            self.history.add(earlier)
        for entry in entries:
            self.history.add(entry.decisions)
            if entry.compaction:
                self._entries, self._fault = [], None
            self._entries.append(entry)

    def entries(self) -> list[records_pb2.Entry]:
        """From the latest compaction on."""
        if self._fault is not None:
            raise self._fault
        return self._entries
