"""src/cpp/core/core.h says what these do."""

from collections.abc import Iterable

from google.protobuf.message import Message

from ray_pg_resize.protos import records_pb2

class Core:
    def __init__(self, seed: int) -> None: ...
    def load(self, now_ms: int, journal: Iterable[records_pb2.Entry], /) -> str: ...
    # These two return core.proto's effects. The first takes a request of service.proto, and the
    # second a Report or one of core.proto's inputs.
    def request(self, now_ms: int, call: int, body: Message, /) -> list[Message]: ...
    def tell(self, now_ms: int, news: Message, /) -> list[Message]: ...
    def next_wake_ms(self) -> int: ...

def check_group(
    settings: records_pb2.GroupSettings, bundles: Iterable[records_pb2.BundleSpec], /
) -> str: ...
