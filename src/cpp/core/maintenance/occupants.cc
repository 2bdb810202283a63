#include "core/maintenance/occupants.h"

namespace rpg {
namespace {

bool HasPlacedReplacement(const Group& group, const Bundle& bundle, const Batches& batches) {
  const auto& yields = bundle.record.yields;
  if (!yields || !yields->replacement || group.moves().count(*yields->replacement) == 0)
    return false;
  const Assignment& replacement = batches.Of(group, group.At(*yields->replacement));
  return !replacement.node_ids.empty() ||
         (replacement.batch != nullptr && !replacement.batch->reservation.promised.empty());
}

}  // namespace

std::optional<Outlook> WhyBound(const Group& group, const Bundle& bundle,
                                const std::string& node_id) {
  if (group.settings().strategy == Strategy::kStrictPack) return Outlook::kStrictPack;
  if (!bundle.shape->AllowsOtherNodes({node_id})) return Outlook::kSelector;
  return std::nullopt;
}

std::vector<Occupants> OccupantsOf(const std::string& node_id, const Groups& groups,
                                   ClusterCache& cluster, const Batches& batches,
                                   const Usage& usage) {
  std::vector<Occupants> all;
  Footprint taken;
  for (const auto& [id, group] : groups) {
    if (batches.Of(group).by_node.count(node_id) == 0) continue;
    BundlesByNode by_node = batches.Of(group).by_node;
    std::set<const Shape*> without_room;
    const auto find_room = [&](const Shape& shape, const GroupSettings& settings) {
      const auto plan = without_room.count(&shape) != 0
                            ? std::nullopt
                            : MakePlan(cluster, {settings, by_node, {&shape}, {}, {node_id}});
      if (!plan) {
        without_room.insert(&shape);
        return false;
      }
      for (const auto& each : plan->node_ids[0]) ++by_node[each];
      const Footprint footprint = FootprintOf(shape, plan->node_ids[0]);
      cluster.Suppose(footprint, -1);
      AddTo(taken, footprint);
      return true;
    };
    std::map<Outlook, Occupants> by_outlook;
    for (const auto& [index, bundle] : group.bundles()) {
      const Assignment& assignment = batches.Of(group, bundle);
      if (assignment.carrier == Carrier::kAwaited ||
          std::count(assignment.node_ids.begin(), assignment.node_ids.end(), node_id) == 0) {
        continue;
      }
      Outlook outlook = Outlook::kMoves;
      if (!TakesWork(bundle.record.state)) {
        outlook = Outlook::kDrains;
      } else if (const auto bound = WhyBound(group, bundle, node_id)) {
        outlook = *bound;
      } else if (bundle.record.state != BundleState::kReady) {
        outlook = Outlook::kNotReady;
      } else if (!HasPlacedReplacement(group, bundle, batches) &&
                 !find_room(*bundle.shape, group.settings())) {
        outlook = Outlook::kNoRoom;
      }
      Occupants& alike =
          by_outlook.try_emplace(outlook, Occupants{PartyOf(group.record()), outlook})
              .first->second;
      alike.indexes.push_back(index);
      alike.busy |= !usage.LooksIdle(group, bundle);
    }
    for (auto& [outlook, alike] : by_outlook) all.push_back(std::move(alike));
  }
  cluster.Suppose(taken, 1);
  return all;
}

}  // namespace rpg
