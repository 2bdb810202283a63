#include "core/placer.h"

#include <algorithm>

#include "model/ids.h"

namespace rpg {
namespace {

// How long a planned batch waits for room that should be on its way back.
constexpr int64_t kRoomPatienceMs = 3000;
// For batches that are alike. The GCS shows the cluster autoscaler no more groups than this.
constexpr size_t kMostProbes = 1000;

Footprint FootprintOf(const Shape& shape, const std::vector<std::string>& seat) {
  Footprint footprint;
  for (size_t i = 0; i < std::min(seat.size(), shape.parts.size()); ++i) {
    footprint[seat[i]].Add(shape.parts[i].resources);
  }
  return footprint;
}

Footprint FootprintOf(const NativeSpec& spec, const std::vector<std::string>& node_ids) {
  Footprint footprint;
  for (size_t i = 0; i < std::min(node_ids.size(), spec.parts.size()); ++i) {
    footprint[node_ids[i]].Add(Resources::Requested(spec.parts[i].resources));
  }
  return footprint;
}

// Unique within a namespace, even while a removed group's carriers outlast its name.
std::string NativeName(const Group& group, const std::string& role, uint32_t number) {
  const std::string& name = group.settings().name;
  return "rpg/" + (name.empty() ? "" : name + "/") + group.id().substr(0, 12) + "/" + role + "-" +
         std::to_string(number);
}

bool SameDemand(const NativeSpec& a, const NativeSpec& b) {
  return a.parts == b.parts && a.strategy == b.strategy && a.topology_label == b.topology_label;
}

bool MovesAsOne(const Group& group) {
  return group.settings().strategy == Strategy::kStrictPack ||
         !group.settings().topology_label.empty();
}

std::string CarrierOf(const Group& group, const Bundle& bundle) {
  return CarrierId(group.id(), bundle.record.index);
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
    if (Bundle* bundle = group->Find(NumberOf(event.id))) OnCarrier(*group, *bundle, event);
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

void Placer::OnCarrier(Group& group, Bundle& bundle, const NativeEvent& event) {
  if (bundle.record.state == BundleState::kRemoved) {
    if (event.kind == NativeEvent::kGone) group.MarkReleased(bundle);
    return;
  }
  // A stray copy of its carrier, which the reconciler is clearing away.
  if (bundle.carrier == Carrier::kNone || bundle.carrier == Carrier::kPlanned) return;
  if (event.kind == NativeEvent::kPlaced) {
    cluster_.Placed(event.id);
    if (bundle.carrier == Carrier::kHeld) return;
    SetSeat(group, bundle, event.node_ids);
    return SetCarrier(group, bundle, Carrier::kHeld);
  }
  const bool was_placed = bundle.batch == 0;
  if (was_placed && bundle.record.state == BundleState::kDraining) {
    // Its work went with its carrier, so there is nothing left to wait for.
    bundle.carrier = Carrier::kLeaving;
    lost_drains_.emplace_back(group.id(), bundle.record.index);
    return;
  }
  if (was_placed) Displace(group, bundle);
  Batch& batch = batches_.at(bundle.batch);
  batch.doubt_op = context_.last_op;
  if (event.kind == NativeEvent::kGone) return SetCarrier(group, bundle, Carrier::kNone);

  if (bundle.carrier == Carrier::kCreating) {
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
  natives_.Retire(event.id, /*unless_placed=*/true);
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

// Moving a batch forward.

void Placer::Advance() {
  for (const auto& id : std::exchange(never_created_, {})) On({NativeEvent::kGone, id, {}});
  while (!stirred_.empty()) {
    const uint64_t serial = stirred_.extract(stirred_.begin()).value();
    auto it = batches_.find(serial);
    if (it == batches_.end()) continue;
    Batch& batch = it->second;
    if (!batch.members.empty()) Advance(serial, batch, groups_.at(batch.group_id));
    if (!batch.members.empty()) continue;
    DropProbe(batch);
    probes_.erase(batch.probe_id);
    handing_over_.erase(serial);
    batches_.erase(it);
  }
  no_room_.clear();
}

void Placer::Advance(uint64_t serial, Batch& batch, Group& group) {
  if (group.unknown_carriers > 0 || batch.Count(Carrier::kLeaving) > 0) return;
  if (batch.Count(Carrier::kNone) > 0 && !Seat(serial, batch, group)) return;
  DropProbe(batch);
  if (batch.Count(Carrier::kPlanned) > 0) return CreateCarriers(batch, group);
  if (batch.Count(Carrier::kHeld) == batch.members.size()) Finish(batch, group);
}

bool Placer::Seat(uint64_t serial, Batch& batch, Group& group) {
  if (YieldsToMove(group, serial)) {
    handing_over_.erase(serial);
    DropProbe(batch);
    return false;
  }
  const std::vector<Bundle*> bundles = Members(batch, group, Carrier::kNone);
  Demand demand{group.settings(), group.seats, {}, {}};
  for (const Bundle* bundle : bundles) demand.bundles.push_back(bundle->shape.get());
  for (const auto& [node_id, shunning] : batch.shunned) {
    if (shunning.refusals > 1 && shunning.until_ms > context_.now_ms) {
      demand.shunned.insert(node_id);
    }
  }

  std::optional<Plan> plan;
  if (no_room_.count({&group, demand.bundles}) == 0) plan = MakePlan(cluster_, demand);
  if (!plan && demand.shunned.empty()) ++no_room_[{&group, demand.bundles}];
  const bool trusted = plan && plan->ideal && !batch.lost_room;
  if (!trusted && !cluster_.NewerThan(batch.doubt_op)) {
    wants_picture_ = true;
    return false;
  }
  if (!plan) plan = FollowProbe(batch, demand);
  batch.probe_nodes.clear();
  if (!plan) {
    if (handing_over_.erase(serial) != 0) batch.lost_room = true;
    if (!GiveBack(batch, group)) Wait(serial, batch, group, demand);
    return false;
  }
  for (size_t i = 0; i < bundles.size(); ++i) {
    Bundle& bundle = *bundles[i];
    cluster_.Plan(CarrierOf(group, bundle), FootprintOf(*bundle.shape, plan->node_ids[i]));
    SetSeat(group, bundle, std::move(plan->node_ids[i]));
    SetCarrier(group, bundle, Carrier::kPlanned);
  }
  stirred_.erase(serial);
  batch.room_deadline_ms = kNever;
  return true;
}

std::optional<Plan> Placer::FollowProbe(Batch& batch, const Demand& demand) {
  if (batch.probe_nodes.empty()) return std::nullopt;
  const auto probe = MakeProbe(cluster_, demand);
  if (!probe || !SameDemand(*probe, batch.probe) ||
      batch.probe_nodes.size() != probe->parts.size() ||
      !cluster_.HasRoom(FootprintOf(*probe, batch.probe_nodes), &Node::room_soon)) {
    return std::nullopt;
  }
  Plan plan;
  auto next = batch.probe_nodes.begin();
  for (const Shape* shape : demand.bundles) {
    plan.node_ids.emplace_back(next, next + shape->parts.size());
    next += shape->parts.size();
  }
  return plan;
}

bool Placer::GiveBack(Batch& batch, Group& group) {
  if (batch.Count(Carrier::kNone) == batch.members.size()) return false;
  bool gave = false;
  for (uint32_t index : batch.members) {
    Bundle& bundle = *group.Find(index);
    if (bundle.carrier == Carrier::kNone) continue;
    if (bundle.record.used && bundle.carrier != Carrier::kPlanned) continue;
    Vacate(group, bundle);
    gave = true;
  }
  if (gave) no_room_.clear();
  return gave;
}

void Placer::Wait(uint64_t serial, Batch& batch, Group& group, const Demand& demand) {
  auto probe = MakeProbe(cluster_, demand);
  if (!batch.probe_id.empty()) {
    if (!probe || !SameDemand(*probe, batch.probe)) DropProbe(batch);
    return;
  }
  // Otherwise two batches could take the same room from each other for ever.
  if (!probe || (batch.lost_room && !handing_over_.empty())) return;
  auto alike = no_room_.find({&group, demand.bundles});
  if (alike != no_room_.end() && alike->second > kMostProbes) return;
  const uint32_t number = group.StartProbe();
  probe->name = NativeName(group, "probe", number);
  batch.probe = *probe;
  probes_[batch.probe_id = ProbeId(group.id(), number)] = serial;
  natives_.Create(batch.probe_id, std::move(*probe), {});
}

void Placer::DropProbe(Batch& batch) {
  if (!batch.probe_id.empty() && !std::exchange(batch.probe_leaving, true)) {
    natives_.Retire(batch.probe_id);
  }
}

void Placer::CreateCarriers(Batch& batch, Group& group) {
  if (!batch.probe_id.empty()) return;  // It could still take the room.
  const std::vector<Bundle*> bundles = Members(batch, group, Carrier::kPlanned);
  Footprint all;
  bool ids_free = true;
  for (const Bundle* bundle : bundles) {
    for (const auto& [node_id, resources] : FootprintOf(*bundle->shape, bundle->seat)) {
      all[node_id].Add(resources);
    }
    ids_free &= !natives_.Tracks(CarrierOf(group, *bundle));
  }
  if (!ids_free || !cluster_.HasRoom(all, &Node::room_now)) {
    if (batch.room_deadline_ms == kNever) {
      batch.room_deadline_ms = context_.now_ms + kRoomPatienceMs;
    }
    awaits_room_ = true;
    if (context_.now_ms < batch.room_deadline_ms && !cluster_.Overbooked(all)) return;
    batch.lost_room = true;
    batch.doubt_op = context_.last_op;
    for (Bundle* bundle : bundles) Vacate(group, *bundle);
    return;
  }
  for (Bundle* bundle : bundles) {
    const BundleSpec& spec = bundle->shape->spec;
    NativeSpec carrier{NativeName(group, "bundle", bundle->record.index),
                       group.settings().job_id,
                       spec.strategy,
                       "",
                       {}};
    for (size_t i = 0; i < spec.parts.size(); ++i) {
      carrier.parts.push_back({spec.parts[i].resources, {{kNodeIdLabel, bundle->seat[i]}}});
    }
    cluster_.Create(CarrierOf(group, *bundle));
    natives_.Create(CarrierOf(group, *bundle), std::move(carrier), bundle->seat);
    SetCarrier(group, *bundle, Carrier::kCreating);
  }
}

void Placer::Finish(Batch& batch, Group& group) {
  for (Bundle* bundle : Members(batch, group, Carrier::kHeld)) {
    BundleRecord record = bundle->record;
    if (record.state == BundleState::kPending) {
      context_.effects.push_back(
          Measure{Metric::kSecondsToReady, (context_.now_ms - batch.started_ms) / 1000.0});
    } else if (record.state == BundleState::kRescheduling) {
      context_.effects.push_back(Measure{Metric::kBundlesRecovered, 1});
    }
    if (record.state != BundleState::kDraining) record.state = BundleState::kReady;
    record.node_ids = bundle->seat;
    group.Publish(*bundle, std::move(record));
    Dismiss(group, *bundle);
  }
  if (group.record().state == GroupState::kPending) group.SetState(GroupState::kCreated);
}

}  // namespace rpg
