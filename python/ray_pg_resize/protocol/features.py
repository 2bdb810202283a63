"""What a release can do. The service lists its features in its endpoint, and a caller in metadata.

A field or method that the service must not ignore needs no name here: a service that lacks it
refuses the request. Name a feature for what a peer can do without, and send that only if listed.
"""

from __future__ import annotations

from collections.abc import Collection

from google.protobuf.message import Message

METADATA_KEY = "rpg-features"

#: A caller finds a large label selector in ``Update.shapes``, and needs none on the event stream.
SHARED_SHAPES = "shared-shapes"
#: It follows a bundle to a carrier that was made for another, and ends an evicted one's work.
TRANSFERS = "transfers"
#: The service refuses a request that has a field which it does not know.
STRICT = "strict"
#: It puts up with a keep-alive ping every few seconds.
PINGS = "pings"
#: It takes ``SubscribeRequest.only_read``.
READERS = "readers"
#: Its explanations name what holds a drain.
DRAIN_HOLDERS = "drain-holders"
#: It counts the work that a report says is waiting, and takes a claim's ``only_free``.
WAITING_WORK = "waiting-work"
#: It has priorities, and takes ``UseBundleRequest.unless_arriving``.
SHARING = "sharing"
#: It takes what only a manager says: offered bundles, a limit for each node, moves and previews.
MANAGING = "managing"

OF_CALLERS = (SHARED_SHAPES, TRANSFERS)
OF_THE_SERVICE = (STRICT, PINGS, READERS, DRAIN_HOLDERS, WAITING_WORK, SHARING, MANAGING)

# Services from before STRICT drop what they do not know, so the caller must refuse in their stead.
# These are their messages, each with its highest field number. The table never changes.
_KNOWN_BEFORE_STRICT = {
    "AddBundlesRequest": 5,
    "Birth": 5,
    "BundleSpec": 2,
    "ClaimBundleRequest": 6,
    "CreateGroupRequest": 4,
    "ExplainRequest": 1,
    "GetGroupRequest": 9,
    "GroupSettings": 8,
    "ListGroupsRequest": 0,
    "Part": 2,
    "Process": 3,
    "RemoveBundlesRequest": 6,
    "RemoveGroupRequest": 2,
    "Report": 6,
    "ResizeRequest": 8,
    "SubscribeRequest": 4,
    "UseBundleRequest": 3,
    "WaitReadyRequest": 7,
}


def would_be_ignored(request: Message, offered: Collection[str]) -> str | None:
    """The name of something in the request that a service with these features would overlook."""
    if STRICT in offered:
        return None
    name = request.DESCRIPTOR.name
    if name not in _KNOWN_BEFORE_STRICT:
        return str(name)
    for field, value in request.ListFields():
        if field.number > _KNOWN_BEFORE_STRICT[name]:
            return f"{name}.{field.name}"
        if field.message_type is not None and not field.message_type.GetOptions().map_entry:
            for each in [value] if isinstance(value, Message) else value:
                if found := would_be_ignored(each, offered):
                    return found
    return None
