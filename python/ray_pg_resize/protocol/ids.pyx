# distutils: language = c++
# cython: language_level = 3, c_string_type = unicode, c_string_encoding = utf8
"""The ids of the native groups behind a resizable one."""

from libc.stdint cimport uint32_t
from libcpp cimport bool
from libcpp.string cimport string

cdef extern from "model/ids.h" namespace "rpg":
    cdef enum class IdKind:
        kForeign, kAnchor, kCarrier, kProbe
    IdKind KindOf(const string&)
    const char* kBrokerId
    string MakeGroupId(const string&, const string&, bool)
    string GroupOf(const string&) except +
    string CarrierId(const string&, uint32_t, uint32_t) except +
    uint32_t NumberOf(const string&) except +
    bool IsManaged(const string&)

BROKER_ID = kBrokerId

FOREIGN = <int>IdKind.kForeign
ANCHOR = <int>IdKind.kAnchor
CARRIER = <int>IdKind.kCarrier
PROBE = <int>IdKind.kProbe


def kind_of(str id):
    return <int>KindOf(id)


def make_group_id(str random, str job_id, bint managed):
    return MakeGroupId(random, job_id, managed)


def work_group_of(str job_id):
    """It begins with the job's id, by which people name it."""
    return MakeGroupId(job_id + "0000", job_id, False)


def is_work_group(str id):
    return KindOf(id) == IdKind.kAnchor and id == work_group_of(id[-8:])


cdef string ours(str id) except *:
    if KindOf(id) == IdKind.kForeign:
        raise ValueError(f"{id!r} is not the id of a resizable placement group")
    return id


def group_of(str id):
    return GroupOf(ours(id))


def carrier_id(str group_id, uint32_t index, uint32_t generation=0):
    return CarrierId(ours(group_id), index, generation)


def number_of(str id):
    return NumberOf(ours(id))


def is_managed(str id):
    return IsManaged(ours(id))
