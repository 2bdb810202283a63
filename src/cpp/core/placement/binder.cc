#include "core/placement/binder.h"

#include <algorithm>

#include "core/placement/doubts.h"
#include "core/placement/specs.h"

namespace rpg {
namespace {

// How long a planned batch waits for room that should be on its way back.
constexpr int64_t kRoomPatienceMs = 3000;

}  // namespace

std::vector<Bundle*> Binder::JudgeLanded(Batch& batch) {
  std::vector<Bundle*> misplaced;
  if (batches_.Of(batch.group).unknown_carriers > 0) return misplaced;
  for (Bundle* bundle : batches_.Members(batch, Carrier::kLanded)) {
    if (IsMisplaced(batch, *bundle)) misplaced.push_back(bundle);
  }
  return misplaced;
}

// A carrier keeps the selectors that it was created with, however its group changes. So when its
// node dies, Ray can place it where the strategy no longer allows.
bool Binder::IsMisplaced(Batch& batch, Bundle& bundle) {
  Group& group = batch.group;
  if (batches_.HasMoved(group, bundle) && !queue_.ClearForDisplaced(group)) {
    batches_.awaits_room = true;
    return false;
  }
  const GroupPlacement& placement = batches_.Of(group);
  const Landing landing = placement.landed.at(bundle.record.index);
  const std::vector<std::string>& node_ids = landing.node_ids;
  const std::string& label = group.settings().topology_label;
  const Node* node = cluster_.Find(node_ids[0]);
  const auto open = OpenNodes(cluster_, group.settings(), placement.by_node);
  const bool chooses_for_all = MovesAsOne(group.settings()) && placement.by_node.empty() &&
                               batch.members.size() > 1 && MayLeadTheWay(bundle) && !landing.pinned;
  const bool fresh = cluster_.NewerThan(batch.changed_op);
  if (!open || (node == nullptr && (!label.empty() || chooses_for_all)) ||
      (chooses_for_all && !fresh)) {
    batches_.wants_reading |= !fresh;
    return false;
  }
  const Labels labels = node != nullptr ? node->labels : Labels{{kNodeIdLabel, node_ids[0]}};
  const bool strands = chooses_for_all && !LeavesRoomForTheRest(batch, bundle, node_ids[0]);
  // It may be the rest that took the room, and their news is on its way.
  if (strands && queue_.gathering().Gathers(batch) && HasPatience(batch)) return false;
  if (!open->Matches(labels) || (!label.empty() && labels.count(label) == 0) || strands) {
    if (batch.Is<phase::Gathering>()) batch.phase = phase::Waiting{};
    return true;
  }
  batches_.Assign(group, bundle, node_ids);
  batches_.SetCarrier(group, bundle, Carrier::kHeld);
  NoteLastNode(group, bundle, node_ids[0]);
  return false;
}

bool Binder::LeavesRoomForTheRest(const Batch& batch, const Bundle& first,
                                  const std::string& node_id) const {
  const Group& group = batch.group;
  // More nodes may join a domain, and what a batch gathers goes back in time.
  if (queue_.gathering().Gathers(batch) && !first.record.used &&
      group.settings().strategy != Strategy::kStrictPack) {
    return true;
  }
  const BundlesByNode by_node{{node_id, 1}};
  Demand rest{group.settings(), by_node, {}, {}};
  for (uint32_t index : batch.members) {
    const Bundle& member = group.At(index);
    if (batches_.Of(group, member).carrier != Carrier::kLanded)
      rest.bundles.push_back(member.shape.get());
  }
  return rest.bundles.empty() || MakePlan(cluster_, rest);
}

// The probe keeps the room until the carriers can be planned on it at once.
bool Binder::ReleaseProbe(Batch& batch) {
  if (!cluster_.NewerThan(batch.changed_op)) {
    batches_.wants_reading = true;
    return false;
  }
  // Carriers that were created for the same room are not in line until Ray has parked them.
  const Footprint& room = batch.queue.probe.holds;
  if ((!queue_.ClearWay(batch, room) || cluster_.Overbooked(room)) && HasPatience(batch))
    return false;
  queue_.HandOver(batch);
  batch.room_deadline_ms = kNever;
  batches_.dirty.insert(batch.rank);
  return true;
}

void Binder::Bind(Batch& batch) {
  if (batch.Count(Carrier::kPlanned) > 0) return CreateCarriers(batch);
  if (batch.Count(Carrier::kHeld) < batch.members.size()) return;
  const BundleRecord& first = batch.group.At(*batch.members.begin()).record;
  if (!first.succeeds) return Finish(batch);
  // A successor has all that it can have until the bundle that it replaces has drained.
  if (IsMove(first)) context_.changed_victims.emplace(batch.group.id(), first.index);
}

bool Binder::HasPatience(Batch& batch) {
  batch.room_deadline_ms = std::min(batch.room_deadline_ms, context_.now_ms + kRoomPatienceMs);
  batches_.awaits_room = true;
  return context_.now_ms < batch.room_deadline_ms;
}

void Binder::CreateCarriers(Batch& batch) {
  Group& group = batch.group;
  const std::vector<Bundle*> bundles = batches_.Members(batch, Carrier::kPlanned);
  Footprint all;
  bool ids_free = true;
  for (const Bundle* bundle : bundles) {
    AddTo(all, FootprintOf(*bundle->shape, batches_.Of(group, *bundle).node_ids));
    ids_free &= !natives_.Tracks(CarrierOf(group, *bundle));
  }
  const bool clear = queue_.ClearWay(batch, all);
  if (!batch.queue.probe.id.empty() || (!clear && HasPatience(batch)))
    return;  // They could take it.
  if (!ids_free || !cluster_.HasRoom(all, &Node::room_now)) {
    if (HasPatience(batch) && !cluster_.Overbooked(all)) return;
    batch.lost_room = true;
    batch.changed_op = context_.last_op;
    for (Bundle* bundle : bundles) carriers_.Release(group, *bundle);
    return;
  }
  if (CouldScatter(cluster_, batch, group.settings(), all))
    return void(batches_.wants_reading = true);
  for (Bundle* bundle : bundles) {
    const std::string id = CarrierOf(group, *bundle);
    std::vector<std::string> pins = batches_.Of(group, *bundle).node_ids;
    NativeSpec carrier = MakeCarrier(cluster_, group, *bundle, pins);
    if (!carrier.soft_target_node_id.empty()) pins.clear();
    cluster_.Create(id);
    natives_.Create(id, std::move(carrier), std::move(pins));
    batches_.SetCarrier(group, *bundle, Carrier::kCreating);
  }
}

void Binder::Finish(Batch& batch) {
  Group& group = batch.group;
  for (Bundle* bundle : batches_.Members(batch, Carrier::kHeld)) {
    BundleRecord record = bundle->record;
    if (record.state != BundleState::kDraining) record.state = BundleState::kReady;
    record.node_ids = batches_.Of(group, *bundle).node_ids;
    record.device = batches_.devices.NumberOf(CarrierOf(group, *bundle));
    record.nominated_nodes.clear();
    record.last_node_id.clear();
    group.Publish(*bundle, std::move(record));
    batches_.Leave(group, *bundle);
  }
  if (group.record().state == GroupState::kPending) group.SetState(GroupState::kCreated);
}

}  // namespace rpg
