#include "core/requests/transfers.h"

#include "model/text.h"

namespace rpg {
namespace {

std::string Breach(const GroupSettings& settings, bool same_domain) {
  if (!same_domain) {
    return "that group keeps to one " + Quoted(settings.topology_label) +
           " domain, and the bundle's node is not in it";
  }
  return settings.strategy == Strategy::kStrictPack
             ? "STRICT_PACK keeps that group on one node, and the bundle is on another"
             : "STRICT_SPREAD allows that group one bundle a node, and it would have two there";
}

}  // namespace

std::string CheckMoves(const Group& group, const std::vector<Bundle*>& bundles,
                       const std::set<std::string>& node_ids) {
  // Each replacement is stored with all the nodes, and its carrier's selector names them.
  constexpr size_t kMostNodes = 64, kMostBundlesTimesNodes = 100000;
  if (group.settings().strategy == Strategy::kStrictPack) {
    return "STRICT_PACK keeps the group on one node, so its bundles are never moved";
  }
  if (node_ids.size() > kMostNodes || node_ids.size() * bundles.size() > kMostBundlesTimesNodes) {
    return "one call moves bundles off at most 64 nodes, and the bundles times the nodes may be at "
           "most 100000";
  }
  std::set<const Shape*> checked;
  for (const Bundle* bundle : bundles) {
    if (!checked.insert(bundle->shape.get()).second) continue;
    if (bundle->shape->AllowsOtherNodes(node_ids)) continue;
    return "the label selector of bundle " + std::to_string(bundle->record.index) +
           " allows no other node";
  }
  return "";
}

std::string CheckArrivals(const ClusterCache& cluster, const Batches& batches, const Group& to,
                          const std::vector<Bundle*>& bundles) {
  const GroupSettings& settings = to.settings();
  if (!IsConstrained(settings)) return "";
  const std::string lost = "that group has lost a node, and must first be placed again";
  if (batches.Of(to).moving_batch != nullptr) return lost;
  const std::string& label = settings.topology_label;
  BundlesByNode by_node = batches.Of(to).by_node;
  std::optional<std::string> domain;
  for (const auto& [node_id, count] : by_node) {
    const Node* node = cluster.Find(node_id);
    if (node != nullptr && node->labels.count(label) != 0) domain = node->labels.at(label);
  }
  if (!label.empty() && !by_node.empty() && !domain) return lost;
  for (const Bundle* bundle : bundles) {
    const std::string& node_id = bundle->record.node_ids[0];
    const std::string which = "for bundle " + std::to_string(bundle->record.index) + ", ";
    if (!label.empty()) {
      const Node* node = cluster.Find(node_id);
      if (node == nullptr) return which + "the node is not known to be alive";
      const auto value = node->labels.find(label);
      if (value == node->labels.end() || value->second != domain.value_or(value->second)) {
        return which + Breach(settings, false);
      }
      domain = value->second;
    }
    const bool shared = by_node.count(node_id) != 0;
    if (IsStrict(settings.strategy) && !by_node.empty() &&
        shared != (settings.strategy == Strategy::kStrictPack)) {
      return which + Breach(settings, true);
    }
    ++by_node[node_id];
  }
  return "";
}

}  // namespace rpg
