#include "core/placement/carriers.h"

#include <algorithm>
#include <tuple>

#include "model/ids.h"

namespace rpg {
namespace {

// Removing a refused carrier can spoil its id, which ends the work that waits for it. The usual
// cause of a refusal passes within 100 ms, and the GCS then places the carrier by itself: after a
// pause of 100 ms, at the next turn of its queue, which on a quiet cluster comes once a second.
constexpr int64_t kRefusedPatienceMs = 1500;
// Long enough for the GCS to work through the carriers that it has just queued again.
constexpr int64_t kTurnMs = 300;

bool AreNodesFor(const Shape& shape, const std::vector<std::string>& node_ids) {
  return node_ids.size() == shape.parts.size() &&
         std::all_of(node_ids.begin(), node_ids.end(), [](auto& id) { return IsHex(id, 56); });
}

}  // namespace

void NoteLastNode(Group& group, Bundle& bundle, const std::string& node_id) {
  if (bundle.record.last_node_id == node_id || !IsConstrained(group.settings())) return;
  BundleRecord record = bundle.record;
  record.last_node_id = node_id;
  group.Note(bundle, std::move(record));
}

void Carriers::Recover(Group& group) {
  batches_.Recover(group);
  for (auto& [index, bundle] : group.bundles()) {
    const BundleRecord& record = bundle.record;
    const std::string id = CarrierOf(group, bundle);
    const bool is_succeeded = group.SuccessorOf(index).has_value();
    if (!record.released || is_succeeded) {
      homes_.Reuse(group, record);
      if (HasInherited(record)) homes_.Inherit(group, bundle);
    }
    // One that was handed a carrier back may have left its own in Ray's queue.
    if (record.replaces && (IsArriving(record) || HasInherited(record)))
      natives_.Retire(OwnCarrierOf(group.id(), record));
    if (record.state == BundleState::kRemoved) {
      if (!record.released) is_succeeded ? natives_.Retire(id) : natives_.RetireForGood(id);
    } else if (IsArriving(record)) {
      batches_.SetCarrier(group, bundle, Carrier::kAwaited);
    } else if (!record.node_ids.empty()) {
      batches_.SetCarrier(group, bundle, Carrier::kHeld);
      batches_.Assign(group, bundle, record.node_ids);
      batches_.devices.Take(id, *bundle.shape, record.node_ids[0], record.device);
      natives_.AdoptPlaced(id, record.node_ids);
    } else {
      batches_.SetCarrier(group, bundle, Carrier::kUnknown);
      natives_.Adopt(id);
    }
  }
}

void Carriers::Requeue() {
  // By age, group and the batch that is stored.
  std::map<std::tuple<int64_t, std::string, uint32_t>, std::vector<Bundle*>> waiting;
  for (auto& [id, group] : groups_) {
    for (auto& [index, bundle] : group.bundles()) {
      const Carrier carrier = batches_.Of(group, bundle).carrier;
      const bool awaits_in_a_batch =
          carrier == Carrier::kAwaited && !bundle.record.nominated_nodes.empty();
      if (carrier != Carrier::kUnknown && !awaits_in_a_batch) continue;
      waiting[{bundle.record.added_ms, id, bundle.record.batch}].push_back(&bundle);
    }
  }
  for (const auto& [key, bundles] : waiting) {
    const auto& [added_ms, id, stored] = key;
    Group& group = groups_.at(id);
    const BundleRecord& first = bundles[0]->record;
    const bool lost_its_transfer =
        IsAt(first, TransferStage::kLost) || IsAt(first, TransferStage::kGivenUp);
    Batch* batch =
        stored == kMovedBatch ? nullptr : &batches_.Start(group, /*displaced=*/lost_its_transfer);
    for (const Bundle* bundle : bundles) {
      batches_.Join(batch != nullptr ? *batch : batches_.ForDisplaced(group), *bundle);
    }
  }
}

void Carriers::Release(Group& group, Bundle& bundle) {
  const std::string id = CarrierOf(group, bundle);
  const Assignment& assignment = batches_.Of(group, bundle);
  if (assignment.carrier == Carrier::kHeld || assignment.carrier == Carrier::kCreating) {
    cluster_.Release(id, FootprintOf(*bundle.shape, assignment.node_ids));
  } else if (assignment.carrier == Carrier::kLanded) {
    const auto& node_ids = batches_.Of(group).landed.at(bundle.record.index).node_ids;
    cluster_.Release(id, FootprintOf(*bundle.shape, node_ids));
  } else {
    cluster_.Cancel(id);
  }
  const bool exists = natives_.Tracks(id);
  batches_.SetCarrier(group, bundle, exists ? Carrier::kLeaving : Carrier::kNone);
  if (!exists) return;
  const bool for_good =
      bundle.record.state == BundleState::kRemoved && !group.SuccessorOf(bundle.record.index);
  for_good ? natives_.RetireForGood(id) : natives_.Retire(id);
}

void Carriers::Withdraw(Group& group, Bundle& bundle, bool likely) {
  const bool refused = batches_.Of(group).waiting.at(bundle.record.index).refused;
  const int64_t patience_ms = refused && bundle.record.used ? kRefusedPatienceMs
                              : likely                      ? kTurnMs
                                                            : 0;
  const std::string id = CarrierOf(group, bundle);
  cluster_.Cancel(id);
  batches_.SetCarrier(group, bundle, Carrier::kLeaving);
  // Otherwise the news that it is gone is about to be passed on.
  if (natives_.Tracks(id)) natives_.Withdraw(id, patience_ms);
}

bool Carriers::GiveBack(Batch& batch) {
  bool gave = false;
  for (Carrier carrier : {Carrier::kPlanned, Carrier::kCreating, Carrier::kHeld}) {
    for (Bundle* bundle : batches_.Members(batch, carrier)) {
      if (bundle->record.used && carrier != Carrier::kPlanned) continue;
      Release(batch.group, *bundle);
      gave = true;
    }
  }
  return gave;
}

void Carriers::Remove(Group& group, Bundle& bundle) {
  if (bundle.record.succeeds) EndSuccession(group, bundle.record.succeeds->index);
  BundleRecord record = bundle.record;
  record.state = BundleState::kRemoved;
  record.nominated_nodes.clear();
  group.Publish(bundle, std::move(record));
  batches_.Leave(group, bundle);
  Release(group, bundle);
  // Even one that holds nothing is released by way of an event, so that no caller has a bundle
  // dropped from the table under its feet.
  if (batches_.Of(group, bundle).carrier == Carrier::kNone) {
    NativeEvent& gone =
        never_created_.emplace_back(NativeEvent{NativeEvent::kGone, CarrierOf(group, bundle), {}});
    gone.reusable = !bundle.record.reused_carrier.empty();
  }
  batches_.Forget(group, bundle);
}

void Carriers::Displace(Group& group, Bundle& bundle) {
  BundleRecord record = bundle.record;
  record.state = BundleState::kRescheduling;
  record.node_ids.clear();
  record.node_draining = false;
  record.node_deadline_ms = 0;
  record.used = true;
  record.batch = kMovedBatch;
  record.last_node_id = bundle.record.node_ids[0];
  group.Publish(bundle, std::move(record));
  batches_.Join(batches_.ForDisplaced(group), bundle);
}

void Carriers::MarkLost(Group& group, Bundle& bundle) {
  batches_.SetCarrier(group, bundle, Carrier::kLeaving);
  lost_.emplace_back(group.id(), bundle.record.index);
}

void Carriers::RenewId(Group& group, Bundle& bundle) {
  EndSuccession(group, bundle.record.index);
  if (batches_.Of(group, bundle).carrier == Carrier::kPlanned) Release(group, bundle);
  if (bundle.record.generation == kLastGeneration) {
    group.RememberSpec();
    return MarkLost(group, bundle);
  }
  BundleRecord record = bundle.record;
  ++record.generation;
  if (HasInherited(record)) homes_.Forget(std::exchange(record.transfer->carrier, ""));
  homes_.Forget(std::exchange(record.reused_carrier, ""));
  group.Publish(bundle, std::move(record));
}

void Carriers::Await(Group& group, Bundle& heir, const std::vector<std::string>& node_ids) {
  batches_.SetCarrier(group, heir, Carrier::kAwaited);
  batches_.Assign(group, heir, node_ids);
  batches_.wants_reading |= !batches_.Of(group).waiting.empty();  // Their selectors may be stale.
}

void Carriers::Bequeath(Group& group, Bundle& bundle, Group& to, Bundle& heir) {
  BundleRecord record = heir.record;
  if (batches_.Of(to, heir).batch == nullptr) {
    record.state = BundleState::kReady;
    record.node_ids = bundle.record.node_ids;
    record.node_draining = bundle.record.node_draining;
    record.node_deadline_ms = bundle.record.node_deadline_ms;
  }
  if (record.node_ids.empty()) record.last_node_id = bundle.record.node_ids[0];
  record.device = bundle.record.device;
  record.transfer->stage = TransferStage::kArrived;
  record.transfer->carrier = CarrierOf(group, bundle);
  to.Publish(heir, std::move(record));
  batches_.SetCarrier(to, heir, Carrier::kHeld);
  homes_.Forget(bundle.record.reused_carrier);
  homes_.Inherit(to, heir);
  // Another queue may have been waiting to reclaim it.
  batches_.wants_reading |= to.account() != nullptr && !bundle.record.yields;

  batches_.Forget(group, bundle);
  record = bundle.record;
  record.state = BundleState::kRemoved;
  record.released = true;
  group.Publish(bundle, std::move(record));
}

void Carriers::PlaceAnew(Group& group, Bundle& heir, TransferStage why) {
  if (batches_.Of(group, heir).batch != nullptr) return Disinherit(group, heir);
  BundleRecord record = heir.record;
  record.transfer->stage = why;
  group.Publish(heir, std::move(record));
  batches_.SetCarrier(group, heir, Carrier::kNone);
  batches_.Join(batches_.Start(group, /*displaced=*/true), heir);
}

void Carriers::MakeHeir(Group& group, Bundle& bundle, const Home& source) {
  BundleRecord record = bundle.record;
  if (HasInherited(record)) homes_.Forget(record.transfer->carrier);  // It gave that one back.
  record.transfer = {TransferStage::kArriving, source.group_id, source.index, ""};
  group.Publish(bundle, std::move(record));
}

void Carriers::Disinherit(Group& group, Bundle& heir) {
  BundleRecord record = heir.record;
  record.transfer.reset();
  group.Publish(heir, std::move(record));
  if (const Batch* batch = batches_.Of(group, heir).batch) batches_.dirty.insert(batch->rank);
}

bool Carriers::Succeed(Group& group, Bundle& successor) {
  BundleRecord record = successor.record;
  const Bundle* old = group.Find(record.succeeds->index);
  if (old != nullptr && !old->record.released) return true;
  const Assignment& assignment = batches_.Of(group, successor);
  if (assignment.carrier != Carrier::kNone && assignment.carrier != Carrier::kLeaving) {
    assignment.batch->first_choice = {assignment.node_ids.begin(), assignment.node_ids.end()};
    Release(group, successor);
  }
  if (assignment.carrier != Carrier::kNone) return false;
  record.transfer = {TransferStage::kArrived, group.id(), record.succeeds->index,
                     record.succeeds->carrier};
  record.succeeds.reset();
  record.used = true;
  group.Publish(successor, std::move(record));
  homes_.Inherit(group, successor);
  return true;
}

void Carriers::EndSuccession(Group& group, uint32_t index) {
  const auto found = group.SuccessorOf(index);
  if (!found) return;
  Bundle& successor = *group.Find(*found);
  BundleRecord record = successor.record;
  const Bundle* old = group.Find(index);
  if (old == nullptr || old->record.released) homes_.Forget(record.succeeds->carrier);
  record.succeeds.reset();
  group.Publish(successor, std::move(record));
  batches_.dirty.insert(batches_.Of(group, successor).batch->rank);
}

void Carriers::Plan(Group& group, Bundle& bundle, std::vector<std::string> node_ids) {
  cluster_.Plan(CarrierOf(group, bundle), FootprintOf(*bundle.shape, node_ids));
  batches_.Assign(group, bundle, std::move(node_ids));
  batches_.SetCarrier(group, bundle, Carrier::kPlanned);
}

void Carriers::On(Group& group, Bundle& bundle, const NativeEvent& event) {
  if (bundle.record.state == BundleState::kRemoved) {
    if (event.kind != NativeEvent::kGone) return;
    if (event.spoiled) EndSuccession(group, bundle.record.index);
    if (const auto successor = group.SuccessorOf(bundle.record.index)) {
      batches_.dirty.insert(batches_.Of(group, group.At(*successor)).batch->rank);
    } else {
      homes_.Forget(event.id);
      // Each new service retires an heir's own id again, whoever has it by then.
      if (event.reusable && !bundle.record.released && !bundle.record.transfer &&
          bundle.record.index >= batches_.Of(group).first_own_index) {
        freed_.emplace_back(group.id(), bundle.record);
      }
    }
    if (HasInherited(bundle.record)) homes_.Forget(bundle.record.reused_carrier);
    return group.MarkReleased(bundle);
  }
  const Assignment& assignment = batches_.Of(group, bundle);
  const Carrier carrier = assignment.carrier;
  // A stray copy of its carrier, which is being cleared away.
  if (carrier == Carrier::kNone || carrier == Carrier::kPlanned || carrier == Carrier::kAwaited) {
    if (event.spoiled) RenewId(group, bundle);
    return;
  }
  if (event.kind == NativeEvent::kPlaced && event.node_ids == assignment.node_ids &&
      (carrier == Carrier::kHeld || carrier == Carrier::kCreating)) {
    cluster_.Placed(event.id);
    return batches_.SetCarrier(group, bundle, Carrier::kHeld);
  }
  const bool was_placed = assignment.batch == nullptr;
  if (was_placed && bundle.record.state == BundleState::kDraining) {
    // Its work went with its carrier, so there is nothing left to wait for.
    return MarkLost(group, bundle);
  }
  if (was_placed) Displace(group, bundle);
  Batch& batch = *assignment.batch;
  if (event.kind == NativeEvent::kParked) return OnParked(group, bundle, batch, event);
  batch.changed_op = context_.last_op;
  batch.room_deadline_ms = kNever;
  if (event.kind == NativeEvent::kPlaced) return OnPlaced(group, bundle, event);
  batches_.SetCarrier(group, bundle, Carrier::kNone);
  NoteLastNode(group, bundle, "");
  if (event.spoiled) RenewId(group, bundle);
}

// On nodes of Ray's choice.
void Carriers::OnPlaced(Group& group, Bundle& bundle, const NativeEvent& event) {
  if (!AreNodesFor(*bundle.shape, event.node_ids)) {
    // Something else has the carrier's id. Storing its nodes would make the journal unreadable.
    natives_.Retire(event.id);
    return batches_.SetCarrier(group, bundle, Carrier::kLeaving);
  }
  cluster_.Landed(event.id, FootprintOf(*bundle.shape, event.node_ids));
  if (IsConstrained(group.settings())) return batches_.SetLanded(group, bundle, event);
  batches_.Assign(group, bundle, event.node_ids);
  batches_.SetCarrier(group, bundle, Carrier::kHeld);
}

void Carriers::OnParked(Group& group, Bundle& bundle, Batch& batch, const NativeEvent& event) {
  const Assignment& assignment = batches_.Of(group, bundle);
  const bool refused = assignment.carrier == Carrier::kCreating;
  if (assignment.carrier != Carrier::kWaiting) {
    batch.changed_op = context_.last_op;
    cluster_.Cancel(event.id);
  }
  if (refused) {
    batch.lost_room = true;
    for (const auto& node_id : assignment.node_ids) {
      const Node* node = cluster_.Find(node_id);
      if (node != nullptr) batch.back_offs.Refused(*node, *bundle.shape, context_.now_ms);
    }
  }
  batches_.SetWaiting(group, bundle, {event.parts, event.at_front, refused});
}

}  // namespace rpg
