#include "core/placement/batches.h"

#include <utility>

namespace rpg {

const GroupPlacement& Batches::Of(const Group& group) const {
  static const GroupPlacement kEmpty;
  auto it = groups_.find(group.id());
  return it == groups_.end() ? kEmpty : it->second;
}

const Assignment& Batches::Of(const Group& group, const Bundle& bundle) const {
  static const Assignment kEmpty;
  const auto& assignments = Of(group).assignments;
  auto it = assignments.find(bundle.record.index);
  return it == assignments.end() ? kEmpty : it->second;
}

std::vector<Bundle*> Batches::Members(const Batch& batch, Group& group, Carrier carrier) const {
  std::vector<Bundle*> members;
  if (batch.Count(carrier) == 0) return members;
  const auto& assignments = Of(group).assignments;
  for (uint32_t index : batch.members) {
    if (assignments.at(index).carrier == carrier) members.push_back(group.Find(index));
  }
  return members;
}

bool Batches::YieldsToMove(const Group& group, uint64_t serial) const {
  const GroupPlacement& placement = Of(group);
  return placement.moving_batch != 0 && placement.moving_batch != serial &&
         placement.by_node.empty();
}

uint64_t Batches::Start(const Group& group) {
  Batch& batch = batches_[++last_serial_];
  batch.group_id = group.id();
  batch.started_ms = context_.now_ms;
  batch.changed_op = context_.last_op;
  return last_serial_;
}

uint64_t Batches::ForDisplaced(const Group& group) {
  const GroupSettings& settings = group.settings();
  if (settings.strategy != Strategy::kStrictPack && settings.topology_label.empty()) {
    return Start(group);
  }
  uint64_t& moving = groups_[group.id()].moving_batch;
  return moving != 0 ? moving : moving = Start(group);
}

void Batches::Join(const Group& group, const Bundle& bundle, uint64_t serial) {
  Assignment& assignment = groups_[group.id()].assignments[bundle.record.index];
  Batch& batch = batches_.at(assignment.batch = serial);
  batch.members.insert(bundle.record.index);
  batch.probe_nodes.clear();
  ++batch.carriers[static_cast<int>(assignment.carrier)];
  dirty.insert(serial);
}

void Batches::Leave(const Group& group, const Bundle& bundle) {
  GroupPlacement& placement = groups_[group.id()];
  Assignment& assignment = placement.assignments[bundle.record.index];
  const uint64_t serial = std::exchange(assignment.batch, 0);
  if (serial == 0) return;
  Batch& batch = batches_.at(serial);
  batch.members.erase(bundle.record.index);
  batch.probe_nodes.clear();
  --batch.carriers[static_cast<int>(assignment.carrier)];
  if (batch.members.empty() && placement.moving_batch == serial) placement.moving_batch = 0;
  dirty.insert(serial);
}

void Batches::SetCarrier(const Group& group, const Bundle& bundle, Carrier carrier) {
  GroupPlacement& placement = groups_[group.id()];
  Assignment& assignment = placement.assignments[bundle.record.index];
  const Carrier before = std::exchange(assignment.carrier, carrier);
  if (assignment.batch != 0) {
    auto& counts = batches_.at(assignment.batch).carriers;
    --counts[static_cast<int>(before)];
    ++counts[static_cast<int>(carrier)];
    dirty.insert(assignment.batch);
  }
  if (carrier == Carrier::kUnknown) ++placement.unknown_carriers;
  if (before == Carrier::kUnknown && --placement.unknown_carriers == 0) wants_snapshot = true;
  if (carrier == Carrier::kNone) Assign(group, bundle, {});
}

void Batches::Assign(const Group& group, const Bundle& bundle, std::vector<std::string> node_ids) {
  GroupPlacement& placement = groups_[group.id()];
  for (const auto& node_id : node_ids) ++placement.by_node[node_id];
  auto& assigned = placement.assignments[bundle.record.index].node_ids;
  for (const auto& node_id : std::exchange(assigned, std::move(node_ids))) {
    if (--placement.by_node[node_id] == 0) placement.by_node.erase(node_id);
  }
}

void Batches::Forget(const Group& group, const Bundle& bundle) {
  groups_[group.id()].assignments.erase(bundle.record.index);
}

}  // namespace rpg
