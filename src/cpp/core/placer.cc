#include "core/placer.h"

#include <algorithm>

#include "model/ids.h"

namespace rpg {
namespace {

// Removing a refused carrier can spoil its id, which ends the work that waits for it. The usual
// cause of a refusal passes within 100 ms, and the GCS then places the carrier by itself: after a
// pause of 100 ms, at the next turn of its queue, which on a quiet cluster comes once a second.
constexpr int64_t kRefusedPatienceMs = 1500;

bool CanSeat(const Shape& shape, const std::vector<std::string>& node_ids) {
  return node_ids.size() == shape.parts.size() &&
         std::all_of(node_ids.begin(), node_ids.end(), [](auto& id) { return IsHex(id, 56); });
}

bool MovesAsOne(const Group& group) {
  return group.settings().strategy == Strategy::kStrictPack ||
         !group.settings().topology_label.empty();
}

}  // namespace

// Book-keeping.

uint64_t Placer::NewBatch(const Group& group) {
  Batch& batch = batches_[++last_serial_];
  batch.group_id = group.id();
  batch.started_ms = context_.now_ms;
  batch.doubt_op = context_.last_op;
  return last_serial_;
}

void Placer::Enlist(Bundle& bundle, uint64_t serial) {
  Batch& batch = batches_.at(bundle.batch = serial);
  batch.members.insert(bundle.record.index);
  batch.probe_nodes.clear();
  ++batch.carriers[static_cast<int>(bundle.carrier)];
  stirred_.insert(serial);
}

void Placer::Dismiss(Group& group, Bundle& bundle) {
  if (bundle.batch == 0) return;
  Batch& batch = batches_.at(bundle.batch);
  batch.members.erase(bundle.record.index);
  batch.probe_nodes.clear();
  --batch.carriers[static_cast<int>(bundle.carrier)];
  if (batch.members.empty() && group.moving_batch == bundle.batch) group.moving_batch = 0;
  stirred_.insert(std::exchange(bundle.batch, 0));
}

void Placer::SetCarrier(Group& group, Bundle& bundle, Carrier carrier) {
  if (bundle.batch != 0) {
    auto& counts = batches_.at(bundle.batch).carriers;
    --counts[static_cast<int>(bundle.carrier)];
    ++counts[static_cast<int>(carrier)];
    stirred_.insert(bundle.batch);
  }
  if (carrier == Carrier::kUnknown) ++group.unknown_carriers;
  if (bundle.carrier == Carrier::kUnknown && --group.unknown_carriers == 0) wants_picture_ = true;
  bundle.carrier = carrier;
  if (carrier == Carrier::kNone) SetSeat(group, bundle, {});
}

void Placer::SetSeat(Group& group, Bundle& bundle, std::vector<std::string> seat) {
  for (const auto& node_id : seat) ++group.seats[node_id];
  for (const auto& node_id : std::exchange(bundle.seat, std::move(seat))) {
    if (--group.seats[node_id] == 0) group.seats.erase(node_id);
  }
}

std::vector<Bundle*> Placer::Members(const Batch& batch, Group& group, Carrier carrier) {
  std::vector<Bundle*> members;
  if (batch.Count(carrier) == 0) return members;
  for (uint32_t index : batch.members) {
    if (Bundle* bundle = group.Find(index); bundle->carrier == carrier) members.push_back(bundle);
  }
  return members;
}

bool Placer::YieldsToMove(const Group& group, uint64_t batch) {
  return group.moving_batch != 0 && group.moving_batch != batch && group.seats.empty();
}

// What the handlers ask for.

void Placer::Add(Group& group, const std::vector<Bundle*>& bundles) {
  const uint64_t serial = NewBatch(group);
  for (Bundle* bundle : bundles) Enlist(*bundle, serial);
}

void Placer::Recover(Group& group) {
  for (uint32_t serial : group.probes()) natives_.Retire(ProbeId(group.id(), serial));
  std::map<uint32_t, uint64_t> serials;
  for (auto& [index, bundle] : group.bundles()) {
    const BundleRecord& record = bundle.record;
    const std::string id = CarrierOf(group, bundle);
    if (record.state == BundleState::kRemoved) {
      if (!record.released) natives_.Retire(id);
    } else if (!record.node_ids.empty()) {
      SetCarrier(group, bundle, Carrier::kHeld);
      SetSeat(group, bundle, record.node_ids);
      natives_.AdoptPlaced(id, record.node_ids);
    } else {
      const bool displaced = record.batch == kMovedBatch;
      uint64_t alone = 0;
      uint64_t& serial = !displaced          ? serials[record.batch]
                         : MovesAsOne(group) ? group.moving_batch
                                             : alone;
      if (serial == 0) serial = NewBatch(group);
      Enlist(bundle, serial);
      SetCarrier(group, bundle, Carrier::kUnknown);
      natives_.Adopt(id);
    }
  }
}

void Placer::Vacate(Group& group, Bundle& bundle) {
  const std::string id = CarrierOf(group, bundle);
  if (bundle.carrier == Carrier::kHeld || bundle.carrier == Carrier::kCreating) {
    cluster_.Release(id, FootprintOf(*bundle.shape, bundle.seat));
  } else {
    cluster_.Cancel(id);
  }
  const bool exists = natives_.Tracks(id);
  SetCarrier(group, bundle, exists ? Carrier::kLeaving : Carrier::kNone);
  if (exists) natives_.Retire(id);
}

void Placer::Remove(Group& group, Bundle& bundle) {
  BundleRecord record = bundle.record;
  record.state = BundleState::kRemoved;
  group.Publish(bundle, std::move(record));
  Dismiss(group, bundle);
  Vacate(group, bundle);
  SetSeat(group, bundle, {});
  // Even one that holds nothing is released by way of an event, so that no caller has a bundle
  // dropped from the table under its feet.
  if (bundle.carrier == Carrier::kNone) never_created_.push_back(CarrierOf(group, bundle));
}

// What Ray tells.

void Placer::On(const NativeEvent& event) {
  if (event.kind == NativeEvent::kGone) cluster_.Gone(event.id);
  Group* group = FindGroup(groups_, GroupOf(event.id));
  if (group == nullptr) return;
  if (KindOf(event.id) == IdKind::kCarrier) {
    Bundle* bundle = group->Find(NumberOf(event.id));
    if (bundle != nullptr && event.id == CarrierOf(*group, *bundle)) {
      OnCarrier(*group, *bundle, event);
    }
    return;
  }
  if (event.kind == NativeEvent::kGone) group->EndProbe(NumberOf(event.id));
  auto it = probes_.find(event.id);
  if (it == probes_.end()) return;
  const uint64_t serial = it->second;
  if (event.kind != NativeEvent::kParked) stirred_.insert(serial);
  if (event.kind == NativeEvent::kPlaced) handing_over_.insert(serial);
  OnProbe(batches_.at(serial), event);
}

void Placer::OnProbe(Batch& batch, const NativeEvent& event) {
  if (event.kind == NativeEvent::kGone) {
    probes_.erase(std::exchange(batch.probe_id, ""));
    batch.probe_leaving = false;
  } else if (event.kind == NativeEvent::kPlaced && !batch.probe_leaving) {
    cluster_.Release(event.id, FootprintOf(batch.probe, event.node_ids));
    DropProbe(batch);
    batch.probe_nodes = event.node_ids;
    batch.doubt_op = context_.last_op;
  }
}

void Placer::Displace(Group& group, Bundle& bundle) {
  BundleRecord record = bundle.record;
  record.state = BundleState::kRescheduling;
  record.node_ids.clear();
  record.node_draining = false;
  record.used = true;
  record.batch = kMovedBatch;
  group.Publish(bundle, std::move(record));
  uint64_t alone = 0;
  uint64_t& serial = MovesAsOne(group) ? group.moving_batch : alone;
  if (serial == 0) serial = NewBatch(group);
  Enlist(bundle, serial);
}

void Placer::Forsake(Group& group, Bundle& bundle) {
  SetCarrier(group, bundle, Carrier::kLeaving);
  forsaken_.emplace_back(group.id(), bundle.record.index);
}

void Placer::RenewId(Group& group, Bundle& bundle) {
  if (bundle.carrier == Carrier::kPlanned) Vacate(group, bundle);
  if (bundle.record.generation == kLastGeneration || !group.CanRenewIds()) {
    group.RememberSpec();
    return Forsake(group, bundle);
  }
  BundleRecord record = bundle.record;
  ++record.generation;
  group.Publish(bundle, std::move(record));
}

void Placer::OnCarrier(Group& group, Bundle& bundle, const NativeEvent& event) {
  if (bundle.record.state == BundleState::kRemoved) {
    if (event.kind == NativeEvent::kGone) group.MarkReleased(bundle);
    return;
  }
  // A stray copy of its carrier, which the reconciler is clearing away.
  if (bundle.carrier == Carrier::kNone || bundle.carrier == Carrier::kPlanned) {
    if (event.spoiled) RenewId(group, bundle);
    return;
  }
  if (event.kind == NativeEvent::kPlaced) {
    cluster_.Placed(event.id);
    if (bundle.carrier == Carrier::kHeld) return;
    if (!CanSeat(*bundle.shape, event.node_ids)) {
      // Something else has the carrier's id. Storing its nodes would make the journal unreadable.
      natives_.Retire(event.id);
      if (bundle.carrier != Carrier::kUnknown) SetCarrier(group, bundle, Carrier::kLeaving);
      return;
    }
    SetSeat(group, bundle, event.node_ids);
    return SetCarrier(group, bundle, Carrier::kHeld);
  }
  const bool was_placed = bundle.batch == 0;
  if (was_placed && bundle.record.state == BundleState::kDraining) {
    // Its work went with its carrier, so there is nothing left to wait for.
    return Forsake(group, bundle);
  }
  if (was_placed) Displace(group, bundle);
  Batch& batch = batches_.at(bundle.batch);
  batch.doubt_op = context_.last_op;
  if (event.kind == NativeEvent::kGone) {
    SetCarrier(group, bundle, Carrier::kNone);
    if (event.spoiled) RenewId(group, bundle);
    return;
  }

  const bool refused = bundle.carrier == Carrier::kCreating;
  if (refused) {
    batch.lost_room = true;
    for (const auto& node_id : bundle.seat) {
      // Once is a stale picture. More may be something that no picture shows, such as a GPU's
      // worth of room that is split over two devices.
      Shunning& shunning = batch.shunned[node_id];
      if (shunning.until_ms > context_.now_ms) continue;
      const int refusals = std::min(shunning.refusals++, 7);
      shunning.until_ms = context_.now_ms + (refusals == 0 ? 1 : 250 << refusals);
    }
  }
  cluster_.Cancel(event.id);
  // It keeps its seat meanwhile: if Ray places it after all, work may start in it, and it stays.
  natives_.Retire(event.id, /*unless_placed=*/true,
                  refused && bundle.record.used ? kRefusedPatienceMs : 0);
  if (bundle.carrier != Carrier::kUnknown) SetCarrier(group, bundle, Carrier::kLeaving);
}

void Placer::OnPicture() {
  wants_picture_ = awaits_room_ = false;
  for (const auto& [serial, batch] : batches_) stirred_.insert(stirred_.end(), serial);
  for (const Node& node : cluster_.nodes()) {
    if (!node.draining) continue;
    for (auto& [id, group] : groups_) {
      if (group.seats.count(node.id) == 0) continue;
      for (auto& [index, bundle] : group.bundles()) {
        BundleRecord record = bundle.record;
        if (record.node_draining || record.state == BundleState::kRemoved) continue;
        record.node_draining = std::count(record.node_ids.begin(), record.node_ids.end(), node.id);
        if (record.node_draining) group.Publish(bundle, std::move(record));
      }
    }
  }
}

}  // namespace rpg
