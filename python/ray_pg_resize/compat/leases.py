"""Ray's protocol for leasing workers, as an owner and a raylet speak it.

Messages that are only passed on stay bytes.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from ray_pg_resize.compat import ray_names
from ray_pg_resize.compat.gcs import common
from ray_pg_resize.compat.process import bundle_tag, own_address, read_tag, worker

with ray_names():
    from ray.core.generated import node_manager_pb2

    messages: Any = node_manager_pb2
    _Reply: Any = messages.RequestWorkerLeaseReply

SERVICE = "ray.rpc.NodeManagerService"
REQUEST, CANCEL, RETURN = "RequestWorkerLease", "CancelWorkerLease", "ReturnWorkerLease"
WHY_FAILED, LOAD, WORKERS = "GetWorkerFailureCause", "GetResourceLoad", "GetNodeStats"

#: An owner asks the first live node that this label's selector names, and not its own raylet.
NODE_LABEL = "ray.io/node-id"
TERMS_LABEL = "ray-pg-resize/terms"

# A bundle has 1,000 of this resource, and Ray's own work takes a thousandth. A brokered lease takes
# a whole one, so a raylet's figures show how many of those it has granted.
_MARKER = "bundle"
_ID_DIGITS = 36
_OF_THE_LATEST_TASK = "lease_id", "task_name", "parent_task_id", "attempt_number", "max_retries"
_serials = itertools.count()


class Request:
    """An owner's request for a lease in a resizable group."""

    __slots__ = ("_serialized", "_spec", "backlog", "group_id", "id", "key", "owner", "owner_node")

    def __init__(self, serialized: bytes) -> None:
        request = messages.RequestWorkerLeaseRequest.FromString(serialized)
        spec = self._spec = request.lease_spec
        self.id: bytes = spec.lease_id
        self._serialized = serialized
        for name in _OF_THE_LATEST_TASK:
            spec.ClearField(name)
        #: The same for all the requests that serve one of the owner's queues.
        self.key: bytes = spec.SerializeToString(deterministic=True)
        #: The length of that queue.
        self.backlog: int = request.backlog_size
        self.owner: str = spec.caller_address.worker_id.hex()
        self.owner_node: str = spec.caller_address.node_id.hex()
        strategy = spec.scheduling_strategy.placement_group_scheduling_strategy
        self.group_id: str = strategy.placement_group_id.hex()

    @property
    def resources(self) -> dict[str, float]:
        suffix, named = f"_group_{self.group_id}", self._spec.required_resources
        amounts = {name.removesuffix(suffix): named[name] for name in named}
        amounts.pop(_MARKER, None)
        return amounts

    @property
    def terms(self) -> str:
        for each in self._spec.label_selector.label_constraints:
            if each.label_key == TERMS_LABEL:
                return str(each.label_values[0])
        return ""

    @property
    def serial(self) -> int:
        """An owner numbers its requests in the order in which it makes them."""
        return int.from_bytes(self.id[:4], "little")

    @property
    def pulls_arguments(self) -> bool:
        return bool(self._spec.dependencies)

    @property
    def is_nested(self) -> bool:
        return self.depth > 1

    @property
    def depth(self) -> int:
        return int(self._spec.depth)

    @property
    def function(self) -> bytes:
        return bytes(self._spec.function_descriptor.SerializeToString())

    def _needing(self, resources: Mapping[str, float]) -> Any:
        request = messages.RequestWorkerLeaseRequest.FromString(self._serialized)
        request.grant_or_reject = request.is_selected_based_on_locality = False
        spec = request.lease_spec
        spec.ClearField("label_selector")
        for amounts in (spec.required_resources, spec.required_placement_resources):
            amounts.clear()
            amounts.update(resources)
        return request

    def for_carrier(self, carrier: str, resources: Mapping[str, float] | None = None) -> bytes:
        request = self._needing(_in_group({**(resources or self.resources), _MARKER: 1}, carrier))
        strategy = request.lease_spec.scheduling_strategy.placement_group_scheduling_strategy
        strategy.placement_group_id = bytes.fromhex(carrier)
        return bytes(request.SerializeToString())

    def for_node(self, node_id: str) -> bytes:
        """For a worker there that takes no resources, and is in no group."""
        request = self._needing({})
        request.lease_spec.scheduling_strategy.default_scheduling_strategy.SetInParent()
        request.lease_spec.label_selector.label_constraints.add(
            label_key=NODE_LABEL, operator="LABEL_OPERATOR_IN", label_values=[node_id]
        )
        return bytes(request.SerializeToString())


def _in_group(amounts: Mapping[str, float], group_id: str) -> dict[str, float]:
    return {f"{name}_group_{group_id}": each for name, each in amounts.items()}


def own_request(group_id: str, resources: Mapping[str, float], terms: str) -> tuple[bytes, bytes]:
    """The id, and the request, for a lease on which this process will run no task."""
    address = common.Address.FromString(own_address())
    # Ray counts its own from zero.
    lease_id = (next(_serials) % 2**24).to_bytes(3, "little") + b"\xff" + address.worker_id
    in_group = {"placement_group_id": bytes.fromhex(group_id), "placement_group_bundle_index": -1}
    wanted = {"label_key": TERMS_LABEL, "operator": "LABEL_OPERATOR_IN", "label_values": [terms]}
    spec = {
        "lease_id": lease_id,
        "job_id": worker.current_job_id.binary(),
        "caller_address": address,
        "type": "NORMAL_TASK",
        "language": "PYTHON",
        "task_name": "room for an actor",
        "function_descriptor": {"python_function_descriptor": {"function_name": "room"}},
        "required_resources": _in_group(resources, group_id),
        "scheduling_strategy": {"placement_group_scheduling_strategy": in_group},
        "label_selector": {"label_constraints": [wanted]},
        "depth": 1,
    }
    request = messages.RequestWorkerLeaseRequest(lease_spec=spec, backlog_size=1)
    return lease_id, request.SerializeToString()


# A reply to a request.


def _refusal(kind: int, why: str = "") -> bytes:
    reply = _Reply(canceled=True, failure_type=kind, scheduling_failure_message=why)
    return bytes(reply.SerializeToString())


#: An owner that still has tasks then asks again at once, under a new id.
ASK_AGAIN = _refusal(_Reply.SCHEDULING_CANCELLED_INTENDED)
#: This and the next fail every task in the owner's queue.
GROUP_REMOVED = _refusal(_Reply.SCHEDULING_CANCELLED_PLACEMENT_GROUP_REMOVED)


def unschedulable(why: str) -> bytes:
    return _refusal(_Reply.SCHEDULING_CANCELLED_UNSCHEDULABLE, why)


class Reply:
    def __init__(self, serialized: bytes) -> None:
        self._reply = _Reply.FromString(serialized)
        self.is_grant = bool(self._reply.worker_address.node_id)

    @property
    def is_about_the_task(self) -> bool:
        """A refusal that another bundle would give too, as for a broken runtime environment."""
        return bool(self._reply.canceled) and self._reply.failure_type not in (
            _Reply.SCHEDULING_CANCELLED_INTENDED,
            _Reply.SCHEDULING_CANCELLED_PLACEMENT_GROUP_REMOVED,
            _Reply.SCHEDULING_CANCELLED_UNSCHEDULABLE,
        )

    @property
    def why_final(self) -> str:
        """Of the broker's reply. Empty for a grant, or if the owner should ask again."""
        if self._reply.failure_type == _Reply.SCHEDULING_CANCELLED_PLACEMENT_GROUP_REMOVED:
            return "Its placement group was removed."
        intended = self._reply.failure_type == _Reply.SCHEDULING_CANCELLED_INTENDED
        return "" if intended else str(self._reply.scheduling_failure_message)

    def is_in(self, carrier: str) -> bool:
        """A raylet answers an id that it has granted before with that grant, wherever it was.

        With no carrier, whether it is a grant at all.
        """
        mapping = self._reply.resource_mapping
        return any(each.name.endswith(carrier) for each in mapping) if carrier else self.is_grant

    def show_cpus(self, cpus: float) -> None:
        """Its tasks see that many as theirs, whatever the raylet has given them."""
        mapping = self._reply.resource_mapping
        for position in reversed(range(len(mapping))):
            if mapping[position].name.startswith("CPU_group_"):
                del mapping[position]
        if cpus:
            mapping.add(name="CPU", resource_ids=[{"index": 0, "quantity": cpus}])

    def tagged(self, holder: str, index: int) -> bytes:
        self._reply.resource_mapping.add(name=bundle_tag(holder, index))
        return bytes(self._reply.SerializeToString())

    @property
    def tagged_index(self) -> int:
        return read_tag(self._reply.resource_mapping[-1].name)[1]


def grant_without_a_worker(node_id: str) -> Reply:
    return Reply(_Reply(worker_address={"node_id": bytes.fromhex(node_id)}).SerializeToString())


# The other calls.


def _cancelled() -> bytes:
    reply = messages.CancelWorkerLeaseReply()
    if hasattr(reply, "success"):  # Where there is this field, an owner asks until it is true.
        reply.success = True
    return bytes(reply.SerializeToString())


CANCELLED = _cancelled()


def cancellation(lease_id: bytes) -> bytes:
    return bytes(messages.CancelWorkerLeaseRequest(lease_id=lease_id).SerializeToString())


def id_to_cancel(serialized: bytes) -> bytes:
    return bytes(messages.CancelWorkerLeaseRequest.FromString(serialized).lease_id)


def giving_back(lease_id: bytes, why_killed: str = "") -> bytes:
    """A raylet ignores an id that it does not know. With a reason, it ends the worker."""
    request = messages.ReturnWorkerLeaseRequest(
        lease_id=lease_id,
        disconnect_worker=bool(why_killed),
        disconnect_worker_error_detail=why_killed,
    )
    return bytes(request.SerializeToString())


def given_back(serialized: bytes) -> tuple[bytes, bool]:
    """The id, and whether the worker failed."""
    request = messages.ReturnWorkerLeaseRequest.FromString(serialized)
    return request.lease_id, request.disconnect_worker


def why_failed(lease_id: bytes) -> bytes:
    return bytes(messages.GetWorkerFailureCauseRequest(lease_id=lease_id).SerializeToString())


def has_a_cause(answer: bytes) -> bool:
    """A raylet has one only for a worker that it killed for want of memory."""
    return bool(messages.GetWorkerFailureCauseReply.FromString(answer).HasField("failure_cause"))


def is_node_death(answer: bytes) -> bool:
    cause = messages.GetWorkerFailureCauseReply.FromString(answer).failure_cause
    return bool(cause.error_type == common.NODE_DIED)


def id_that_failed(serialized: bytes) -> bytes:
    return bytes(messages.GetWorkerFailureCauseRequest.FromString(serialized).lease_id)


def _cause(kind: int, why: str) -> bytes:
    cause = {"error_type": kind, "error_message": why}
    return bytes(messages.GetWorkerFailureCauseReply(failure_cause=cause).SerializeToString())


def cut_off(why: str) -> bytes:
    """It uses a retry. Ray's error for a dead worker cannot give a reason, and this one can."""
    return _cause(common.TASK_CANCELLED, why)


def cut_off_for_free(why: str) -> bytes:
    """This is the one cause that Ray counts apart from max_retries, unless that is 0."""
    return _cause(common.OUT_OF_MEMORY, why)


def node_died(why: str) -> bytes:
    """It uses no retry if Ray was told that the node was preempted."""
    return _cause(common.NODE_DIED, why)


class Reading(NamedTuple):
    """A raylet's figures for one carrier."""

    available: dict[str, float]
    #: The brokered leases that hold resources, granted or about to be.
    brokered: int


def readings(load: bytes) -> dict[str, Reading]:
    """By carrier, from the answer to LOAD."""
    data = messages.GetResourceLoadReply.FromString(load).resources
    free: dict[str, dict[str, float]] = {}
    for name, amount in data.resources_available.items():
        if name[:-_ID_DIGITS].endswith("_group_"):
            free.setdefault(name[-_ID_DIGITS:], {})[name[: -_ID_DIGITS - len("_group_")]] = amount
    found = {}
    for carrier, available in free.items():
        used = data.resources_total.get(f"{_MARKER}_group_{carrier}", 0) - available.pop(_MARKER, 0)
        found[carrier] = Reading(available, int(used + 1e-6))
    return found


def running_for(job_id: str, stats: bytes) -> dict[bytes, tuple[int, dict[str, float]]]:
    """From the answer to WORKERS: the index and the resources of each task of that job whose tag
    names its lease, by the lease's id."""
    found = {}
    for each in messages.GetNodeStatsReply.FromString(stats).core_workers_stats:
        used = each.used_resources if each.job_id.hex() == job_id else {}
        amounts = {name: sum(s.allocation for s in used[name].resource_slots) for name in used}
        for tag in (name for name, amount in amounts.items() if not amount):
            holder, index = read_tag(tag)
            if len(holder) > _ID_DIGITS:
                resources = {name.partition("_group_")[0]: n for name, n in amounts.items()}
                del resources[_MARKER]
                found[bytes.fromhex(holder)] = index, resources
    return found
