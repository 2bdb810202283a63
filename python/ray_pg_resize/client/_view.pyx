# distutils: language = c++
# cython: language_level = 3, c_string_type = unicode, c_string_encoding = utf8
"""The C++ view. No method releases the GIL, so each is atomic."""

from cython.operator cimport dereference
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libcpp cimport bool
from libcpp.map cimport map
from libcpp.memory cimport make_unique, unique_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector

ctypedef map[string, double] Amounts

cdef extern from "view/view.h" namespace "rpg":
    cdef enum class BundleState:
        kPending, kDraining
    cdef enum class GroupState:
        kRemoved
    cdef enum class Outcome:
        kBound, kBoundUnplaced, kInvalidIndex, kTooLarge, kGroupRemoved

    cdef cppclass Resources:
        @staticmethod
        Resources Requested(const Amounts&)
        @staticmethod
        Resources Reported(const Amounts&)

    # Of the records, only the fields that are read here.
    cdef cppclass Part:
        Amounts resources

    cdef cppclass BundleSpec:
        vector[Part] parts

    cdef cppclass SharedSpec "std::shared_ptr<const rpg::BundleSpec>":
        const BundleSpec* get()

    cdef cppclass MaybeTransfer "std::optional<rpg::Transfer>":
        bool has_value()

    cdef cppclass MaybeReplacing "std::optional<rpg::Replacing>":
        bool has_value()

    cdef cppclass BundleRecord:
        SharedSpec spec
        BundleState state
        vector[string] node_ids
        bool node_draining
        bool used
        uint32_t generation
        MaybeTransfer transfer
        MaybeReplacing replaces

    bool AwaitsCarrier(const BundleRecord&)
    bool HasForeignId(const BundleRecord&)
    bool StartsWork(const BundleRecord&)
    uint32_t OriginOf(const BundleRecord&)

    cdef cppclass GroupRecord:
        GroupState state
        uint64_t version
        uint32_t next_index
        string id

    cdef cppclass Update:
        pass

    cdef cppclass Binding:
        Outcome outcome
        uint32_t index

    cdef cppclass CppView "rpg::View":
        CppView(uint32_t)
        vector[uint32_t] Apply(const Update&) except +
        void ApplyLoads(const Update&) except +
        Binding Bind(int64_t, const Resources&) except +
        bool Take(uint32_t, const Resources&) except +
        vector[uint32_t] Free(const Resources&, size_t) except +
        bool HasRoom(uint32_t, const Resources&) except +
        uint32_t BestAmong(const Resources&, const vector[uint32_t]&) except +
        bool CouldHold(const Resources&) except +
        bool AnyCouldHold(const Resources&, const vector[uint32_t]&) except +
        vector[uint32_t] LargeEnough(const Resources&, BundleState) except +
        bool Release(uint32_t, const Resources&) except +
        void MarkUsed(uint32_t) except +
        void AddActor(uint32_t, const Resources&, uint64_t) except +
        void SetOwnShare(int64_t, const Resources&) except +
        bool SetAvailable(uint32_t, const Resources&) except +
        const GroupRecord& group()
        const BundleRecord* Find(int64_t)
        vector[uint32_t] Indexes(bool) except +
        vector[uint32_t] AnsweringTo(const vector[uint32_t]&) except +
        vector[uint32_t] Busy() except +
        uint32_t ActorsIn(uint32_t)
        bool HasDraining()
        uint64_t ClearVersion()
        bool GivesAway(uint32_t)
        bool WasOusted(uint32_t)
        string WhyInvalid(int64_t) except +

cdef extern from "model/ids.h" namespace "rpg":
    string CarrierOf(const string&, const BundleRecord&) except +

cdef extern from "model/selector.h":
    cdef cppclass CppSelector "rpg::Selector":
        CppSelector()
        CppSelector(const map[string, string]&) except +
        bool Matches(const map[string, string]&) except +

cdef extern from "bindings/convert.h":
    Update read_update "rpg::bindings::FromPython<rpg::Update>"(object) except +
    object record_fields "rpg::bindings::ToPython<rpg::BundleRecord>"(const BundleRecord&) except +

BOUND = <int>Outcome.kBound
BOUND_UNPLACED = <int>Outcome.kBoundUnplaced
INVALID_INDEX = <int>Outcome.kInvalidIndex
TOO_LARGE = <int>Outcome.kTooLarge
GROUP_REMOVED = <int>Outcome.kGroupRemoved


cdef class Need:
    cdef Resources resources
    cdef readonly dict amounts
    cdef Py_hash_t hashed

    def __init__(self, amounts):
        self.amounts = dict(amounts)
        cdef Amounts converted = self.amounts
        self.resources = Resources.Requested(converted)
        self.hashed = hash(frozenset(self.amounts.items()))

    def __hash__(self):
        return self.hashed

    def __eq__(self, other):
        return isinstance(other, Need) and self.amounts == other.amounts


cdef class Selector:
    cdef CppSelector selector

    def __init__(self, map[string, string] written):
        self.selector = CppSelector(written)

    def matches(self, map[string, string] labels):
        return self.selector.Matches(labels)


cdef class View:
    cdef unique_ptr[CppView] view

    def __cinit__(self, uint32_t salt):
        self.view = make_unique[CppView](salt)

    def apply(self, message, bint with_loads):
        cdef Update update = read_update(message)
        cdef vector[uint32_t] lost = self.view.get().Apply(update)
        if with_loads:
            self.view.get().ApplyLoads(update)
        return lost

    def bind(self, int64_t index, Need need not None):
        cdef Binding binding = self.view.get().Bind(index, need.resources)
        return <int>binding.outcome, binding.index

    def take(self, uint32_t index, Need need not None):
        return self.view.get().Take(index, need.resources)

    def free(self, Need need not None, size_t most):
        return self.view.get().Free(need.resources, most)

    def has_room(self, uint32_t index, Need need not None):
        return self.view.get().HasRoom(index, need.resources)

    def best_among(self, Need need not None, vector[uint32_t] indexes):
        return self.view.get().BestAmong(need.resources, indexes)

    def could_hold(self, Need need not None):
        return self.view.get().CouldHold(need.resources)

    def any_could_hold(self, Need need not None, vector[uint32_t] indexes):
        return self.view.get().AnyCouldHold(need.resources, indexes)

    def large_enough(self, Need need not None, int state):
        return self.view.get().LargeEnough(need.resources, <BundleState>state)

    def release(self, uint32_t index, Need need not None):
        return self.view.get().Release(index, need.resources)

    def actors_in(self, uint32_t index):
        return self.view.get().ActorsIn(index)

    def mark_used(self, uint32_t index):
        self.view.get().MarkUsed(index)

    def add_actor(self, uint32_t index, Need held not None, uint64_t sequence):
        self.view.get().AddActor(index, held.resources, sequence)

    def set_own_share(self, int64_t index, Need held not None):
        self.view.get().SetOwnShare(index, held.resources)

    def set_available(self, uint32_t index, Amounts available):
        return self.view.get().SetAvailable(index, Resources.Reported(available))

    @property
    def version(self):
        return self.view.get().group().version

    @property
    def next_index(self):
        return self.view.get().group().next_index

    @property
    def removed(self):
        return self.view.get().group().state == GroupState.kRemoved

    @property
    def has_draining(self):
        return self.view.get().HasDraining()

    @property
    def clear_version(self):
        return self.view.get().ClearVersion()

    def is_live(self, int64_t index):
        return self.view.get().Find(index) != NULL

    def generation(self, int64_t index):
        cdef const BundleRecord* record = self.view.get().Find(index)
        if record == NULL:
            return None
        return record.generation

    def starts_work(self, int64_t index):
        cdef const BundleRecord* record = self.view.get().Find(index)
        return record != NULL and StartsWork(dereference(record))

    def carrier(self, int64_t index):
        cdef const BundleRecord* record = self.view.get().Find(index)
        if record == NULL:
            return None
        return CarrierOf(self.view.get().group().id, dereference(record))

    def has_foreign_id(self, int64_t index):
        cdef const BundleRecord* record = self.view.get().Find(index)
        return record != NULL and HasForeignId(dereference(record))

    def is_arriving(self, int64_t index):
        cdef const BundleRecord* record = self.view.get().Find(index)
        return record != NULL and AwaitsCarrier(dereference(record))

    def gives_away(self, uint32_t index):
        return self.view.get().GivesAway(index)

    def was_ousted(self, uint32_t index):
        return self.view.get().WasOusted(index)

    def is_untold(self, int64_t index):
        cdef const BundleRecord* record = self.view.get().Find(index)
        return record != NULL and record.state == BundleState.kPending and not record.used

    def eventful_record(self, int64_t index):
        cdef const BundleRecord* record = self.view.get().Find(index)
        if record == NULL or not (
            record.state == BundleState.kDraining
            or record.node_draining
            or record.transfer.has_value()
            or record.replaces.has_value()
            or AwaitsCarrier(dereference(record))
        ):
            return None
        cdef BundleRecord copy = dereference(record)
        return record_fields(copy)

    def node(self, int64_t index):
        cdef const BundleRecord* record = self.view.get().Find(index)
        if record == NULL or record.node_ids.empty():
            return None
        return record.node_ids[0]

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

    def origin(self, int64_t index):
        cdef const BundleRecord* record = self.view.get().Find(index)
        return index if record == NULL else OriginOf(dereference(record))

    def answering_to(self, vector[uint32_t] indexes):
        return self.view.get().AnsweringTo(indexes)

    def busy(self):
        return self.view.get().Busy()

    def why_invalid(self, int64_t index):
        return self.view.get().WhyInvalid(index)
