#include "core/placement/probes.h"

#include <algorithm>

#include "core/placement/specs.h"

namespace rpg {

std::string StartProbe(Group& group, const NativeGroups& natives, const std::string& role,
                       NativeSpec& spec) {
  uint32_t number = group.StartProbe();
  // A stray that is being cleared away may have the id.
  while (natives.Tracks(ProbeId(group.id(), number))) number = group.StartProbe();
  spec.name = NativeName(group, role, number);
  spec.job_id = group.settings().job_id;
  return ProbeId(group.id(), number);
}

bool Probes::Start(const Line::Place& place, Batch& batch, Group& group, const Demand& demand) {
  auto probe = MakeWaiting(cluster_, demand);
  if (!probe) return false;
  const size_t equals = std::count_if(serials_.begin(), serials_.end(), [&](const auto& other) {
    return other.second < place.serial && SameDemand(*probe, batches_.all().at(other.second).probe);
  });
  if (equals >= context_.tuning.equal_probes) return false;
  serials_[batch.probe_id = StartProbe(group, natives_, "probe", *probe)] = place.serial;
  batch.probe = *probe;
  line_.Enter(batch.probe_id, place);
  natives_.CreateToWait(batch.probe_id, std::move(*probe));
  return true;
}

void Probes::DropIfStale(Batch& batch, const Demand& demand) {
  const auto probe = MakeWaiting(cluster_, demand);
  if (!probe || !SameDemand(*probe, batch.probe)) Drop(batch);
}

void Probes::Drop(Batch& batch) {
  if (batch.probe_id.empty() || std::exchange(batch.probe_leaving, true)) return;
  if (!batch.probe_holds.empty()) {
    cluster_.Release(batch.probe_id, std::exchange(batch.probe_holds, {}));
  }
  natives_.Retire(batch.probe_id);
}

void Probes::Forget(Batch& batch) {
  Drop(batch);
  serials_.erase(batch.probe_id);
}

uint64_t Probes::BatchOf(const std::string& probe_id) const {
  const auto it = serials_.find(probe_id);
  return it == serials_.end() ? 0 : it->second;
}

void Probes::On(const NativeEvent& event) {
  auto it = serials_.find(event.id);
  if (it == serials_.end()) return;
  Batch& batch = batches_.all().at(it->second);
  if (event.kind != NativeEvent::kParked) batches_.dirty.insert(it->second);
  if (event.kind == NativeEvent::kGone) {
    serials_.erase(std::exchange(batch.probe_id, ""));
    batch.probe_leaving = false;
    batch.probe_holds.clear();
  } else if (event.kind == NativeEvent::kPlaced && !batch.probe_leaving) {
    batch.probe_holds = FootprintOf(batch.probe, event.node_ids);
    batch.probe_nodes = event.node_ids;
    batch.changed_op = context_.last_op;
    cluster_.Landed(event.id, batch.probe_holds);
  } else if (event.at_front) {
    Drop(batch);  // It has lost a node, and would hold up every other group.
  }
}

std::optional<Plan> Probes::Follow(Batch& batch, const Demand& demand) {
  const std::vector<std::string> nodes = std::exchange(batch.probe_nodes, {});
  if (nodes.empty()) return std::nullopt;
  const auto probe = MakeWaiting(cluster_, demand);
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

}  // namespace rpg
