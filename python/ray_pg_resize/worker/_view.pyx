# distutils: language = c++
# cython: language_level = 3, c_string_type = unicode, c_string_encoding = utf8
"""The C++ view and ids. No method releases the GIL, so each is atomic."""

from cython.operator cimport dereference
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libcpp cimport bool
from libcpp.map cimport map
from libcpp.memory cimport make_unique, unique_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector

ctypedef map[string, double] Amounts

cdef extern from "model/ids.h" namespace "rpg":
    cdef enum class IdKind:
        pass
    IdKind KindOf(const string&)
    string MakeGroupId(const string&, const string&, bool)
    string GroupOf(const string&) except +
    string CarrierId(const string&, uint32_t, uint32_t) except +
    uint32_t NumberOf(const string&) except +
    bool IsManaged(const string&)

cdef extern from "view/view.h" namespace "rpg":
    cdef enum class BundleState:
        pass
    cdef enum class GroupState:
        pass
    cdef enum class Outcome:
        pass

    cdef cppclass Resources:
        @staticmethod
        Resources Requested(const Amounts&)

    cdef cppclass Part:
        Amounts resources

    cdef cppclass BundleSpec:
        vector[Part] parts

    cdef cppclass SharedSpec "std::shared_ptr<const rpg::BundleSpec>":
        void reset(BundleSpec*)
        const BundleSpec* get()

    cdef cppclass BundleRecord:
        uint32_t index
        SharedSpec spec
        BundleState state
        vector[string] node_ids
        bool node_draining
        uint64_t version
        bool used
        uint32_t generation

    cdef cppclass GroupRecord:
        GroupState state
        uint64_t version
        uint32_t next_index

    cdef cppclass ActorLoad:
        uint32_t index
        uint32_t actors
        Amounts resources

    cdef cppclass Update:
        GroupRecord group
        bool snapshot
        vector[BundleRecord] bundles
        vector[ActorLoad] loads
        bool all_loads
        uint64_t heard

    cdef cppclass Binding:
        Outcome outcome
        uint32_t index

    cdef cppclass CppView "rpg::View":
        CppView(uint32_t)
        vector[uint32_t] Apply(const Update&) except +
        void ApplyLoads(const Update&) except +
        Binding Bind(int64_t, const Resources&, bool) except +
        bool Release(uint32_t, const Resources&) except +
        void MarkUsed(uint32_t) except +
        void AddActor(uint32_t, const Resources&, uint64_t) except +
        void SetOwnShare(int64_t, const Resources&) except +
        const GroupRecord& group()
        const BundleRecord* Find(int64_t)
        vector[uint32_t] Indexes(bool) except +
        vector[uint32_t] Busy() except +
        bool HasDraining()
        string WhyInvalid(int64_t) except +


FOREIGN, ANCHOR, CARRIER, PROBE, FENCE = range(5)
BOUND, BOUND_UNPLACED, INVALID_INDEX, UNKNOWN_INDEX, TOO_LARGE, NO_ROOM, GROUP_REMOVED = range(7)


def kind_of(str id):
    return <int>KindOf(id)


def make_group_id(str random, str job_id, bint managed):
    return MakeGroupId(random, job_id, managed)


cdef string ours(str id) except *:
    if <int>KindOf(id) == FOREIGN:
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


cdef class Need:
    cdef Resources resources
    cdef readonly dict amounts

    def __init__(self, amounts):
        self.amounts = dict(amounts)
        cdef Amounts converted = self.amounts
        self.resources = Resources.Requested(converted)


cdef void read_record(message, BundleRecord& record) except *:
    cdef BundleSpec spec
    for part in message.spec.parts:
        spec.parts.resize(spec.parts.size() + 1)
        spec.parts.back().resources = dict(part.resources)
    if spec.parts.empty():
        raise ValueError("a bundle has no resources")
    cdef BundleSpec* owned = new BundleSpec()
    record.spec.reset(owned)
    owned.parts.swap(spec.parts)
    record.index = message.index
    record.state = <BundleState><int>message.state
    record.node_ids = list(message.node_ids)
    record.node_draining = message.node_draining
    record.version = message.version
    record.used = message.used
    record.generation = message.generation


cdef class View:
    cdef unique_ptr[CppView] view

    def __cinit__(self, uint32_t salt):
        self.view = make_unique[CppView](salt)

    def apply(self, message):
        cdef Update update
        cdef size_t i
        group = message.group
        update.group.state = <GroupState><int>group.state
        update.group.version = group.version
        update.group.next_index = group.next_index
        update.snapshot = message.snapshot
        if update.group.version > self.view.get().group().version:
            update.bundles.resize(len(message.bundles))
            for i, record in enumerate(message.bundles):
                read_record(record, update.bundles[i])
        return self.view.get().Apply(update)

    def apply_loads(self, message):
        cdef Update update
        cdef size_t i
        update.all_loads = message.all_loads
        update.heard = message.heard
        update.loads.resize(len(message.loads))
        for i, load in enumerate(message.loads):
            update.loads[i].index = load.index
            update.loads[i].actors = load.actors
            update.loads[i].resources = dict(load.resources)
        self.view.get().ApplyLoads(update)

    def bind(self, int64_t index, Need need not None, bint only_free):
        cdef Binding binding = self.view.get().Bind(index, need.resources, only_free)
        return <int>binding.outcome, binding.index

    def release(self, uint32_t index, Need need not None):
        return self.view.get().Release(index, need.resources)

    def mark_used(self, uint32_t index):
        self.view.get().MarkUsed(index)

    def add_actor(self, uint32_t index, Need held not None, uint64_t sequence):
        self.view.get().AddActor(index, held.resources, sequence)

    def set_own_share(self, int64_t index, Need held not None):
        self.view.get().SetOwnShare(index, held.resources)

    @property
    def version(self):
        return self.view.get().group().version

    @property
    def next_index(self):
        return self.view.get().group().next_index

    @property
    def removed(self):
        return <int>self.view.get().group().state == 2

    @property
    def has_draining(self):
        return self.view.get().HasDraining()

    def is_live(self, int64_t index):
        return self.view.get().Find(index) != NULL

    def generation(self, int64_t index):
        cdef const BundleRecord* record = self.view.get().Find(index)
        if record == NULL:
            return None
        return record.generation

    def find(self, int64_t index):
        cdef const BundleRecord* record = self.view.get().Find(index)
        if record == NULL:
            return None
        cdef BundleRecord copy = dereference(record)
        cdef vector[Part] parts = copy.spec.get().parts
        return (
            [parts[i].resources for i in range(parts.size())],
            <int>copy.state,
            copy.node_ids,
            copy.node_draining,
        )

    def indexes(self, bint with_draining):
        return self.view.get().Indexes(with_draining)

    def busy(self):
        return self.view.get().Busy()

    def why_invalid(self, int64_t index):
        return self.view.get().WhyInvalid(index)
