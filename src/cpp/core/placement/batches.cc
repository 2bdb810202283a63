#include "core/placement/batches.h"

#include <utility>

namespace rpg {
namespace {

Footing FootingOf(Carrier carrier) {
  if (carrier == Carrier::kNone) return Footing::kNone;
  const bool in_line =
      carrier == Carrier::kUnknown || carrier == Carrier::kWaiting || carrier == Carrier::kLeaving;
  return in_line ? Footing::kInLine : Footing::kRoom;
}

}  // namespace

bool HasTurnToKeep(Batch& keeper, const Context& context) {
  constexpr int kMostDoublings = 5, kPauseInTurns = 3;
  auto& [since_ms, turns] = keeper.keeping;
  if (since_ms == kNever) return true;
  const int64_t turn_ms = context.tuning.keeping_ms << std::min(turns, kMostDoublings);
  if (context.now_ms - since_ms < (1 + kPauseInTurns) * turn_ms)
    return context.now_ms - since_ms < turn_ms;
  keeper.keeping = {kNever, turns + 1};
  return true;
}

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

Batch* Batches::Find(BatchId id) {
  const auto it = by_id_.find(id);
  return it == by_id_.end() ? nullptr : it->second;
}

std::vector<Bundle*> Batches::Members(const Batch& batch) const {
  std::vector<Bundle*> members;
  for (uint32_t index : batch.members) members.push_back(batch.group.Find(index));
  return members;
}

std::vector<Bundle*> Batches::Members(const Batch& batch, Carrier carrier) const {
  std::vector<Bundle*> members;
  if (batch.Count(carrier) == 0) return members;
  const auto& assignments = Of(batch.group).assignments;
  for (uint32_t index : batch.members) {
    if (assignments.at(index).carrier == carrier) members.push_back(batch.group.Find(index));
  }
  return members;
}

bool Batches::YieldsToMove(const Batch& batch) const {
  const GroupPlacement& placement = Of(batch.group);
  return placement.moving_batch != nullptr && placement.moving_batch != &batch &&
         placement.by_node.empty();
}

bool Batches::MayClash(const Group& group) const {
  return MostPerNode(group.settings()) > 0 ||
         (MovesAsOne(group.settings()) && Of(group).by_node.empty());
}

bool Batches::HasMoved(const Group& group, const Bundle& bundle) const {
  const auto& landed = Of(group).landed;
  const auto it = landed.find(bundle.record.index);
  const std::string& last = bundle.record.last_node_id;
  return !last.empty() &&
         (it == landed.end() || (it->second.node_ids[0] != last && !it->second.pinned));
}

std::vector<Bundle*> Batches::Unplaced(const Batch& batch) const {
  std::vector<Bundle*> members = Members(batch, Carrier::kWaiting);
  for (Bundle* bundle : Members(batch, Carrier::kNone)) members.push_back(bundle);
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

Batch& Batches::Start(Group& group, bool displaced) {
  const Rank rank = Policy::RankOf(group, displaced, ++last_id_);
  const auto it = batches_.emplace(rank, Batch{group, rank, context_.now_ms, context_.last_op});
  return *(by_id_[rank.id] = &it.first->second);
}

void Batches::End(const Batch& batch) {
  const Rank rank = batch.rank;
  dirty.erase(rank);
  deferred.erase(rank);
  by_id_.erase(rank.id);
  batches_.erase(rank);
}

void Batches::Reorder(const Group* group) {
  for (const auto& [id, batch] : by_id_) {
    if (group != nullptr && &batch->group != group) continue;
    const Rank rank = Policy::RankOf(batch->group, batch->rank.displaced, id);
    if (!(batch->rank < rank) && !(rank < batch->rank)) continue;
    deferred.erase(batch->rank);
    dirty.insert(batch->rank);
    SetRank(*batch, rank);
    batch->quota = {};
    batch->bar = {};
  }
}

void Batches::SetRank(Batch& batch, const Rank& rank) {
  if (!(batch.rank < rank) && !(rank < batch.rank)) return;
  for (std::set<Rank>* ranks : {&dirty, &deferred}) {
    if (ranks->erase(batch.rank) != 0) ranks->insert(rank);
  }
  auto entry = batches_.extract(batch.rank);
  entry.key() = batch.rank = rank;
  batches_.insert(std::move(entry));
}

Batch& Batches::ForDisplaced(Group& group) {
  if (!MovesAsOne(group.settings())) return Start(group, /*displaced=*/true);
  Batch*& moving = groups_[group.id()].moving_batch;
  if (moving == nullptr) moving = &Start(group, /*displaced=*/true);
  return *moving;
}

void Batches::Join(Batch& batch, const Bundle& bundle) {
  Assignment& assignment = groups_[batch.group.id()].assignments[bundle.record.index];
  assignment.batch = &batch;
  batch.members.insert(bundle.record.index);
  batch.queue.probe.node_ids.clear();
  batch.reach.layout = 0;
  ++batch.carriers[static_cast<int>(assignment.carrier)];
  dirty.insert(batch.rank);
}

void Batches::Leave(const Group& group, const Bundle& bundle) {
  GroupPlacement& placement = groups_[group.id()];
  Assignment& assignment = placement.assignments[bundle.record.index];
  Batch* batch = std::exchange(assignment.batch, nullptr);
  if (batch == nullptr) return;
  batch->members.erase(bundle.record.index);
  batch->queue.probe.node_ids.clear();
  batch->reach.layout = 0;
  --batch->carriers[static_cast<int>(assignment.carrier)];
  if (batch->members.empty() && placement.moving_batch == batch) placement.moving_batch = nullptr;
  dirty.insert(batch->rank);
}

void Batches::SetCarrier(Group& group, const Bundle& bundle, Carrier carrier) {
  GroupPlacement& placement = groups_[group.id()];
  Assignment& assignment = placement.assignments[bundle.record.index];
  const Carrier before = std::exchange(assignment.carrier, carrier);
  if (Batch* batch = assignment.batch) {
    --batch->carriers[static_cast<int>(before)];
    ++batch->carriers[static_cast<int>(carrier)];
    dirty.insert(batch->rank);
  }
  const uint32_t index = bundle.record.index;
  group.SetFooting(index, FootingOf(carrier));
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
  if (before == Carrier::kAwaited) placement.awaited.erase(index);
  if (carrier == Carrier::kAwaited) placement.awaited.insert(index);
  wants_reading |= was_unsure && !placement.Unsure();
  if (carrier == Carrier::kNone || carrier == Carrier::kWaiting || carrier == Carrier::kLanded) {
    Assign(group, bundle, {});
  }
}

void Batches::SetWaiting(Group& group, const Bundle& bundle, Standing standing) {
  SetCarrier(group, bundle, Carrier::kWaiting);
  if (standing.at_front) at_front_.emplace(group.id(), bundle.record.index);
  groups_[group.id()].waiting[bundle.record.index] = std::move(standing);
}

void Batches::SetLanded(Group& group, const Bundle& bundle, const NativeEvent& placed) {
  SetCarrier(group, bundle, Carrier::kLanded);
  groups_[group.id()].landed[bundle.record.index] = {placed.node_ids, placed.pinned,
                                                     context_.now_ms, context_.last_op};
}

void Batches::ExpectHeirs(const Group& group, int64_t until_ms) {
  GroupPlacement& placement = groups_[group.id()];
  placement.expects_heirs_until_ms = until_ms;
  for (const auto& [index, standing] : placement.waiting)
    dirty.insert(placement.assignments.at(index).batch->rank);
}

void Batches::Assign(const Group& group, const Bundle& bundle, std::vector<std::string> node_ids) {
  GroupPlacement& placement = groups_[group.id()];
  for (const auto& node_id : node_ids) ++placement.by_node[node_id];
  auto& assigned = placement.assignments[bundle.record.index].node_ids;
  for (const auto& node_id : std::exchange(assigned, std::move(node_ids))) {
    if (--placement.by_node[node_id] == 0) placement.by_node.erase(node_id);
  }
}

void Batches::Forget(Group& group, const Bundle& bundle) {
  SetCarrier(group, bundle, Carrier::kNone);
  groups_[group.id()].assignments.erase(bundle.record.index);
}

}  // namespace rpg
