"""Puts the core's replies into gRPC's terms, for callers of any release."""

from __future__ import annotations

from typing import Any

import grpc
from google.protobuf.message import Message

from ray_pg_resize.protocol import features
from ray_pg_resize.protos import core_pb2, records_pb2, service_pb2

REFUSAL_CODES = {
    core_pb2.Reply.INVALID_ARGUMENT: grpc.StatusCode.INVALID_ARGUMENT,
    core_pb2.Reply.LIMIT: grpc.StatusCode.RESOURCE_EXHAUSTED,
    core_pb2.Reply.GROUP_SCHEDULING: grpc.StatusCode.FAILED_PRECONDITION,
    core_pb2.Reply.INVALID_INDEX: grpc.StatusCode.OUT_OF_RANGE,
    core_pb2.Reply.GROUP_REMOVED: grpc.StatusCode.NOT_FOUND,
    core_pb2.Reply.MANAGED: grpc.StatusCode.PERMISSION_DENIED,
}


async def answer_of(reply: core_pb2.Reply, context: Any) -> service_pb2.Answer:
    if reply.refusal:
        await context.abort(REFUSAL_CODES[reply.refusal], reply.message)
    return reply.answer


def caller_has(feature: str, context: Any) -> bool:
    listed = dict(context.invocation_metadata()).get(features.METADATA_KEY, "")
    return feature in listed.split(",")


def spell_out_shapes(update: records_pb2.Update, most_bytes: int) -> None:
    """For a caller that looks for each selector in its bundle, unless that takes too much."""
    sizes = [0, *(shape.ByteSize() for shape in update.shapes)]
    if sum(sizes[record.shape] for record in update.bundles) > most_bytes:
        return
    for record in update.bundles:
        if record.shape:
            record.spec.CopyFrom(update.shapes[record.shape - 1])
            record.shape = 0
    del update.shapes[:]


async def refuse_unknown_fields(request: Message, context: Any) -> None:
    size = request.ByteSize()
    request.DiscardUnknownFields()
    if request.ByteSize() != size:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, f"a field of {request.DESCRIPTOR.name}")
