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

bool Batches::MayClash(const Group& group) const {
  return MostPerNode(group.settings()) > 0 ||
         (MovesAsOne(group.settings()) && Of(group).by_node.empty());
}

std::vector<Bundle*> Batches::Unplaced(const Batch& batch, Group& group) const {
  std::vector<Bundle*> members = Members(batch, group, Carrier::kWaiting);
  for (Bundle* bundle : Members(batch, group, Carrier::kNone)) members.push_back(bundle);
  return members;
}

Demand Batches::DemandOf(const Group& group, const std::vector<Bundle*>& bundles) const {
  Demand demand{group.settings(), Of(group).by_node, {}, {}};
  for (const Bundle* bundle : bundles) demand.bundles.push_back(bundle->shape.get());
  if (bundles.size() == 1 && IsMove(bundles[0]->record)) {
    const auto& off = bundles[0]->record.replaces->off_node_ids;
    demand.off = {off.begin(), off.end()};
  }
  return demand;
}

uint64_t Batches::Start(const Group& group, bool ahead) {
  const uint64_t serial = StartOf(group.priority()) + (ahead ? 0 : kOrdinary) + ++last_serial_;
  Batch& batch = batches_[serial];
  batch.group_id = group.id();
  batch.started_ms = context_.now_ms;
  batch.changed_op = context_.last_op;
  return serial;
}

uint64_t Batches::Rerank(const Group& group, uint64_t serial) {
  const uint64_t renamed = StartOf(group.priority()) + serial % kPerPriority;
  GroupPlacement& placement = groups_[group.id()];
  auto entry = batches_.extract(serial);
  for (uint32_t index : entry.mapped().members) placement.assignments.at(index).batch = renamed;
  if (placement.moving_batch == serial) placement.moving_batch = renamed;
  entry.key() = renamed;
  batches_.insert(std::move(entry));
  undecided.erase(serial);
  dirty.insert(renamed);
  return renamed;
}

uint64_t Batches::ForDisplaced(const Group& group) {
  if (!MovesAsOne(group.settings())) return Start(group, /*ahead=*/true);
  uint64_t& moving = groups_[group.id()].moving_batch;
  return moving != 0 ? moving : moving = Start(group, /*ahead=*/true);
}

void Batches::Join(const Group& group, const Bundle& bundle, uint64_t serial) {
  Assignment& assignment = groups_[group.id()].assignments[bundle.record.index];
  Batch& batch = batches_.at(assignment.batch = serial);
  batch.members.insert(bundle.record.index);
  batch.probe_nodes.clear();
  batch.reach.layout = 0;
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
  batch.reach.layout = 0;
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
  const uint32_t index = bundle.record.index;
  const bool was_unsure = placement.Unsure();
  const int more_unknown = (carrier == Carrier::kUnknown) - (before == Carrier::kUnknown);
  placement.unknown_carriers += more_unknown;
  unknown_carriers_ += more_unknown;
  if (before == Carrier::kLanded) placement.landed.erase(index);
  if (before == Carrier::kWaiting) {
    placement.waiting.erase(index);
    at_front_.erase({group.id(), index});
  }
  if (before == Carrier::kLeaving) placement.leaving.erase(index);
  if (carrier == Carrier::kLeaving) placement.leaving.insert(index);
  wants_snapshot |= was_unsure && !placement.Unsure();
  if (carrier == Carrier::kNone || carrier == Carrier::kWaiting || carrier == Carrier::kLanded) {
    Assign(group, bundle, {});
  }
}

void Batches::SetWaiting(const Group& group, const Bundle& bundle, Standing standing) {
  SetCarrier(group, bundle, Carrier::kWaiting);
  if (standing.at_front) at_front_.emplace(group.id(), bundle.record.index);
  groups_[group.id()].waiting[bundle.record.index] = std::move(standing);
}

void Batches::SetLanded(const Group& group, const Bundle& bundle,
                        std::vector<std::string> node_ids) {
  SetCarrier(group, bundle, Carrier::kLanded);
  groups_[group.id()].landed[bundle.record.index] = std::move(node_ids);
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
  SetCarrier(group, bundle, Carrier::kNone);
  groups_[group.id()].assignments.erase(bundle.record.index);
}

}  // namespace rpg
