#include "core/placement/placer.h"

#include <algorithm>

#include "model/ids.h"

namespace rpg {
namespace {

// How long a planned batch waits for room that should be on its way back.
constexpr int64_t kRoomPatienceMs = 3000;
// For batches that are alike. The GCS shows the cluster autoscaler no more groups than this.
constexpr size_t kMostProbes = 1000;

// Unique within a namespace, even while a removed group's carriers outlast its name.
std::string NativeName(const Group& group, const std::string& role, uint32_t number) {
  const std::string& name = group.settings().name;
  return "rpg/" + (name.empty() ? "" : name + "/") + group.id().substr(0, 12) + "/" + role + "-" +
         std::to_string(number);
}

bool SameDemand(const NativeSpec& a, const NativeSpec& b) {
  return a.parts == b.parts && a.strategy == b.strategy && a.topology_label == b.topology_label;
}

}  // namespace

void Placer::Add(Group& group, const std::vector<Bundle*>& bundles) {
  const uint64_t serial = batches_.Start(group);
  for (Bundle* bundle : bundles) batches_.Join(group, *bundle, serial);
}

void Placer::Recover(Group& group) {
  for (uint32_t serial : group.probes()) natives_.Retire(ProbeId(group.id(), serial));
  carriers_.Recover(group);
}

Urgency Placer::urgency() const {
  if (batches_.wants_snapshot) return Urgency::kWantsSnapshot;
  if (awaits_room_) return Urgency::kAwaitsRoom;
  return batches_.all().empty() ? Urgency::kNone : Urgency::kBatchesWait;
}

void Placer::On(const NativeEvent& event) {
  if (event.kind == NativeEvent::kGone) {
    cluster_.Gone(event.id);
    probe_budget_.GiveBack(event.id);
  }
  Group* group = FindGroup(groups_, GroupOf(event.id));
  if (group == nullptr) return;
  if (KindOf(event.id) == IdKind::kCarrier) {
    Bundle* bundle = group->Find(NumberOf(event.id));
    if (bundle != nullptr && event.id == CarrierOf(*group, *bundle)) {
      carriers_.On(*group, *bundle, event);
    }
    return;
  }
  if (event.kind == NativeEvent::kGone) group->EndProbe(NumberOf(event.id));
  auto it = probes_.find(event.id);
  if (it == probes_.end()) return;
  const uint64_t serial = it->second;
  if (event.kind != NativeEvent::kParked) batches_.dirty.insert(serial);
  if (event.kind == NativeEvent::kPlaced) handing_over_.insert(serial);
  OnProbe(batches_.all().at(serial), event);
}

void Placer::OnProbe(Batch& batch, const NativeEvent& event) {
  if (event.kind == NativeEvent::kGone) {
    probes_.erase(std::exchange(batch.probe_id, ""));
    batch.probe_leaving = false;
  } else if (event.kind == NativeEvent::kPlaced && !batch.probe_leaving) {
    cluster_.Release(event.id, FootprintOf(batch.probe, event.node_ids));
    DropProbe(batch);
    batch.probe_nodes = event.node_ids;
    batch.changed_op = context_.last_op;
  }
}

void Placer::OnSnapshot() {
  batches_.wants_snapshot = awaits_room_ = false;
  for (const auto& [serial, batch] : batches_.all()) {
    batches_.dirty.insert(batches_.dirty.end(), serial);
  }
  MarkDrainingNodes();
}

void Placer::MarkDrainingNodes() {
  for (const Node& node : cluster_.nodes()) {
    if (!node.draining) continue;
    for (auto& [id, group] : groups_) {
      if (batches_.Of(group).by_node.count(node.id) == 0) continue;
      for (auto& [index, bundle] : group.bundles()) {
        BundleRecord record = bundle.record;
        if (record.node_draining || record.state == BundleState::kRemoved) continue;
        record.node_draining = std::count(record.node_ids.begin(), record.node_ids.end(), node.id);
        if (record.node_draining) group.Publish(bundle, std::move(record));
      }
    }
  }
}

void Placer::Advance() {
  for (const auto& id : carriers_.TakeNeverCreated()) On({NativeEvent::kGone, id, {}});
  while (!batches_.dirty.empty()) {
    const uint64_t serial = batches_.dirty.extract(batches_.dirty.begin()).value();
    auto it = batches_.all().find(serial);
    if (it == batches_.all().end()) continue;
    Batch& batch = it->second;
    if (!batch.members.empty()) Advance(serial, batch, groups_.at(batch.group_id));
    if (!batch.members.empty()) continue;
    DropProbe(batch);
    probes_.erase(batch.probe_id);
    handing_over_.erase(serial);
    batches_.all().erase(it);
  }
  no_room_.clear();
}

void Placer::Advance(uint64_t serial, Batch& batch, Group& group) {
  if (batches_.Of(group).unknown_carriers > 0 || batch.Count(Carrier::kLeaving) > 0) return;
  if (batch.Count(Carrier::kNone) > 0 && !AssignNodes(serial, batch, group)) return;
  DropProbe(batch);
  if (batch.Count(Carrier::kPlanned) > 0) return CreateCarriers(batch, group);
  if (batch.Count(Carrier::kHeld) == batch.members.size()) Finish(batch, group);
}

bool Placer::AssignNodes(uint64_t serial, Batch& batch, Group& group) {
  if (batches_.YieldsToMove(group, serial)) {
    handing_over_.erase(serial);
    DropProbe(batch);
    return false;
  }
  const std::vector<Bundle*> bundles = batches_.Members(batch, group, Carrier::kNone);
  Demand demand{group.settings(), batches_.Of(group).by_node, {}, {}};
  for (const Bundle* bundle : bundles) demand.bundles.push_back(bundle->shape.get());
  for (const auto& [node_id, back_off] : batch.back_offs) {
    if (back_off.refusals > 1 && back_off.until_ms > context_.now_ms) {
      demand.excluded.insert(node_id);
    }
  }

  std::optional<Plan> plan;
  if (no_room_.count({&group, demand.bundles}) == 0) plan = MakePlan(cluster_, demand);
  if (!plan && demand.excluded.empty()) ++no_room_[{&group, demand.bundles}];
  const bool trusted = plan && plan->ideal && !batch.lost_room;
  if (!trusted && !cluster_.NewerThan(batch.changed_op)) {
    batches_.wants_snapshot = true;
    return false;
  }
  // The probe's nodes are kept until tried, since a plan may rest on room that is not there.
  if (!plan) plan = FollowProbe(batch, demand);
  if (!plan) {
    if (handing_over_.erase(serial) != 0) batch.lost_room = true;
    if (!GiveBack(batch, group)) Wait(serial, batch, group, demand);
    return false;
  }
  for (size_t i = 0; i < bundles.size(); ++i) {
    Bundle& bundle = *bundles[i];
    cluster_.Plan(CarrierOf(group, bundle), FootprintOf(*bundle.shape, plan->node_ids[i]));
    batches_.Assign(group, bundle, std::move(plan->node_ids[i]));
    batches_.SetCarrier(group, bundle, Carrier::kPlanned);
  }
  batches_.dirty.erase(serial);
  batch.room_deadline_ms = kNever;
  return true;
}

std::optional<Plan> Placer::FollowProbe(Batch& batch, const Demand& demand) {
  const std::vector<std::string> nodes = std::exchange(batch.probe_nodes, {});
  if (nodes.empty()) return std::nullopt;
  const auto probe = MakeProbe(cluster_, demand);
  if (!probe || !SameDemand(*probe, batch.probe) || nodes.size() != probe->parts.size() ||
      !cluster_.HasRoom(FootprintOf(*probe, nodes), &Node::room_soon)) {
    return std::nullopt;
  }
  Plan plan;
  auto next = nodes.begin();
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
    const Carrier carrier = batches_.Of(group, bundle).carrier;
    if (carrier == Carrier::kNone) continue;
    if (bundle.record.used && carrier != Carrier::kPlanned) continue;
    carriers_.Release(group, bundle);
    gave = true;
  }
  if (gave) no_room_.clear();
  return gave;
}

void Placer::Wait(uint64_t serial, Batch& batch, Group& group, const Demand& demand) {
  if (!batch.probe_id.empty()) {
    const auto probe = MakeProbe(cluster_, demand);
    if (!probe || !SameDemand(*probe, batch.probe)) DropProbe(batch);
    return;
  }
  // Otherwise two batches could take the same room from each other for ever.
  if (batch.lost_room && !handing_over_.empty()) return;
  auto alike = no_room_.find({&group, demand.bundles});
  if (alike != no_room_.end() && alike->second > kMostProbes) return;
  const size_t bytes = ProbeBytes(demand);
  if (!probe_budget_.Allows(group.id(), bytes)) return;
  auto probe = MakeProbe(cluster_, demand);
  if (!probe) return;
  uint32_t number = group.StartProbe();
  // A stray that is being cleared away may have the id.
  while (natives_.Tracks(ProbeId(group.id(), number))) number = group.StartProbe();
  probe->name = NativeName(group, "probe", number);
  batch.probe = *probe;
  probes_[batch.probe_id = ProbeId(group.id(), number)] = serial;
  probe_budget_.Take(batch.probe_id, bytes);
  natives_.Create(batch.probe_id, std::move(*probe), {});
}

void Placer::DropProbe(Batch& batch) {
  if (!batch.probe_id.empty() && !std::exchange(batch.probe_leaving, true)) {
    natives_.Retire(batch.probe_id);
  }
}

void Placer::CreateCarriers(Batch& batch, Group& group) {
  if (!batch.probe_id.empty()) return;  // It could still take the room.
  const std::vector<Bundle*> bundles = batches_.Members(batch, group, Carrier::kPlanned);
  Footprint all;
  bool ids_free = true;
  for (const Bundle* bundle : bundles) {
    const auto& node_ids = batches_.Of(group, *bundle).node_ids;
    for (const auto& [node_id, resources] : FootprintOf(*bundle->shape, node_ids)) {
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
    batch.changed_op = context_.last_op;
    for (Bundle* bundle : bundles) carriers_.Release(group, *bundle);
    return;
  }
  for (Bundle* bundle : bundles) {
    const BundleSpec& spec = bundle->shape->spec;
    const auto& node_ids = batches_.Of(group, *bundle).node_ids;
    NativeSpec carrier{NativeName(group, "bundle", bundle->record.index),
                       group.settings().job_id,
                       spec.strategy,
                       "",
                       {}};
    for (size_t i = 0; i < spec.parts.size(); ++i) {
      carrier.parts.push_back({spec.parts[i].resources, {{kNodeIdLabel, node_ids[i]}}});
    }
    cluster_.Create(CarrierOf(group, *bundle));
    natives_.Create(CarrierOf(group, *bundle), std::move(carrier), node_ids);
    batches_.SetCarrier(group, *bundle, Carrier::kCreating);
  }
}

void Placer::Finish(Batch& batch, Group& group) {
  for (Bundle* bundle : batches_.Members(batch, group, Carrier::kHeld)) {
    BundleRecord record = bundle->record;
    if (record.state == BundleState::kPending) {
      context_.effects.push_back(
          Measure{Metric::kSecondsToReady, (context_.now_ms - batch.started_ms) / 1000.0});
    } else if (record.state == BundleState::kRescheduling) {
      context_.effects.push_back(Measure{Metric::kBundlesRecovered, 1});
    }
    if (record.state != BundleState::kDraining) record.state = BundleState::kReady;
    record.node_ids = batches_.Of(group, *bundle).node_ids;
    group.Publish(*bundle, std::move(record));
    batches_.Leave(group, *bundle);
  }
  if (group.record().state == GroupState::kPending) group.SetState(GroupState::kCreated);
}

}  // namespace rpg
