#include "core/placement/probes.h"

#include <algorithm>

#include "core/placement/specs.h"

namespace rpg {

std::string StartProbe(Group& group, const NativeGroups& natives, const std::string& role,
                       NativeSpec& spec, std::optional<uint32_t> again) {
  uint32_t number = group.StartProbe(again);
  // A stray that is being cleared away may have the id.
  while (natives.Tracks(ProbeId(group.id(), number))) number = group.StartProbe();
  spec.name = NativeName(group, role, number);
  spec.job_id = group.settings().job_id;
  return ProbeId(group.id(), number);
}

bool Probes::Start(const Line::Place& place, Batch& batch, const Demand& demand) {
  auto spec = MakeWaiting(cluster_, demand);
  if (!spec) return false;
  const size_t equals = std::count_if(batch_of_.begin(), batch_of_.end(), [&](const auto& other) {
    return other.second->rank < batch.rank && SameDemand(*spec, other.second->queue.probe.spec);
  });
  if (equals >= context_.tuning.equal_probes) return false;
  Probe& probe = batch.queue.probe;
  batch_of_[probe.id = StartProbe(batch.group, natives_, "probe", *spec)] = &batch;
  probe.spec = *spec;
  line_.Enter(probe.id, place);
  natives_.CreateToWait(probe.id, std::move(*spec));
  return true;
}

void Probes::DropIfStale(Batch& batch, const Demand& demand) {
  const auto spec = MakeWaiting(cluster_, demand);
  if (!spec || !SameDemand(*spec, batch.queue.probe.spec)) Drop(batch);
}

void Probes::Drop(Batch& batch) {
  Probe& probe = batch.queue.probe;
  if (probe.id.empty() || std::exchange(probe.leaving, true)) return;
  if (!probe.holds.empty()) cluster_.Release(probe.id, std::exchange(probe.holds, {}));
  natives_.Retire(probe.id);
}

void Probes::Forget(Batch& batch) {
  Drop(batch);
  batch_of_.erase(batch.queue.probe.id);
}

Batch* Probes::BatchOf(const std::string& probe_id) const {
  const auto it = batch_of_.find(probe_id);
  return it == batch_of_.end() ? nullptr : it->second;
}

void Probes::On(const NativeEvent& event) {
  Batch* batch = BatchOf(event.id);
  if (batch == nullptr) return;
  Probe& probe = batch->queue.probe;
  if (event.kind != NativeEvent::kParked) batches_.dirty.insert(batch->rank);
  if (event.kind == NativeEvent::kGone) {
    batch_of_.erase(std::exchange(probe.id, ""));
    probe.leaving = false;
    probe.holds.clear();
  } else if (event.kind == NativeEvent::kPlaced && !probe.leaving) {
    probe.holds = FootprintOf(probe.spec, event.node_ids);
    probe.node_ids = event.node_ids;
    batch->changed_op = context_.last_op;
    cluster_.Landed(event.id, probe.holds);
  } else if (event.at_front) {
    Drop(*batch);  // It has lost a node, and would hold up every other group.
  }
}

std::optional<Plan> Probes::Follow(Batch& batch, const Demand& demand) {
  const std::vector<std::string> nodes = std::exchange(batch.queue.probe.node_ids, {});
  if (nodes.empty()) return std::nullopt;
  const auto probe = MakeWaiting(cluster_, demand);
  if (!probe || !SameDemand(*probe, batch.queue.probe.spec) ||
      nodes.size() != probe->parts.size() ||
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

}  // namespace rpg
