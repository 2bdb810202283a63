#include "core/placement/doubts.h"

#include <algorithm>

#include "core/placement/specs.h"

namespace rpg {
namespace {

// A reading this recent is as good as a new one.
constexpr int64_t kRecentMs = 50;

template <typename ByNode>
bool UsesAnyOf(const Plan& plan, const ByNode& nodes) {
  for (const auto& node_ids : plan.node_ids) {
    for (const auto& node_id : node_ids) {
      if (nodes.count(node_id) != 0) return true;
    }
  }
  return false;
}

}  // namespace

bool MayDoBetterSoon(ClusterCache& cluster, const Demand& demand) {
  if (cluster.in_doubt().empty()) return false;
  for (const auto& [node_id, room] : cluster.in_doubt()) {
    if (demand.by_node.count(node_id) != 0) return true;  // Ray may put a sibling elsewhere.
  }
  const auto plan = MakePlanWith(cluster, cluster.in_doubt(), demand);
  return plan && plan->ideal;
}

bool MissesFirstChoice(const Batch& batch, const Plan& plan) {
  return !batch.first_choice.empty() && !UsesAnyOf(plan, batch.first_choice);
}

bool FirstChoiceMayHaveMoreRoom(const ClusterCache& cluster, const Batch& batch) {
  return std::any_of(batch.first_choice.begin(), batch.first_choice.end(),
                     [&](const std::string& id) { return cluster.in_doubt().count(id) != 0; });
}

bool MayHaveMoreRoom(const ClusterCache& cluster, const Plan& plan) {
  return UsesAnyOf(plan, cluster.in_doubt());
}

bool MayHaveLessRoom(const ClusterCache& cluster, const Plan& plan) {
  return UsesAnyOf(plan, cluster.unreported());
}

bool CouldScatter(const ClusterCache& cluster, const Batch& batch, const GroupSettings& settings,
                  const Footprint& footprint) {
  if (IsConstrained(settings) || cluster.NewerThan(batch.changed_op) ||
      cluster.age_ms() <= kRecentMs) {
    return false;
  }
  return batch.members.size() > 1 ||
         std::any_of(footprint.begin(), footprint.end(), [&](const auto& entry) {
           const Node* node = cluster.Find(entry.first);
           return node != nullptr && !entry.second.Covers(node->planned);
         });
}

}  // namespace rpg
