// Chooses nodes for a batch, so that the strategy holds over the whole group. These are pure
// functions of the reading. They cost O(nodes) for each distinct shape in the batch.
//
// Where the strategy leaves a choice, work that needs no GPU stays off nodes that have any, and
// then the tightest fit wins, so that whole nodes stay free.
//
// Packing mixed shapes is NP-hard, so the planner can miss a fit. The batch's probe then lets
// Ray try, which is why a group places whatever a native one would.
#pragma once

#include <optional>

#include "core/ray/cluster_cache.h"
#include "core/state/group.h"

namespace rpg {

// How many of a group's bundles are assigned to each node.
using BundlesByNode = std::map<std::string, int>;

struct Demand {
  const GroupSettings& settings;
  const BundlesByNode& by_node;
  // A bundle whose parts may be apart is alone in its batch.
  std::vector<const Shape*> bundles;
  // Nodes to leave out, because Ray keeps refusing what the reading promises there.
  std::set<std::string> excluded;
  // Nodes that a moved bundle is leaving. Ray is told of these too.
  std::set<std::string> off{};
  Resources Node::* room = &Node::room_soon;

  bool Allows(const Node& node) const {
    return !node.draining && excluded.count(node.id) == 0 && off.count(node.id) == 0;
  }
  // Whether the group's other demands for these shapes get the same answer.
  bool IsPlain() const { return excluded.empty() && off.empty(); }
  bool HasSeveralParts() const { return bundles.size() == 1 && bundles[0]->parts.size() > 1; }
};

struct Plan {
  // By bundle, then by part.
  std::vector<std::vector<std::string>> node_ids;
  // Whether no newer reading could show a node that the strategy likes better.
  bool ideal = true;
};

std::optional<Plan> MakePlan(const ClusterCache& cluster, const Demand& demand);
// Any plan on those nodes counts as ideal.
std::optional<Plan> MakePlanAmong(const ClusterCache& cluster, Demand demand,
                                  const std::set<std::string>& node_ids);
// The plan if that room were free too. The cluster is left as it was.
std::optional<Plan> MakePlanWith(ClusterCache& cluster, const Footprint& more_room,
                                 const Demand& demand);

inline bool Suits(const Piece& piece, const Node& node, const Resources& room) {
  return room.Covers(piece.resources) && piece.selector.Matches(node.labels);
}
bool AnyPartSuits(const Shape& shape, const Node& node, const Resources& room);

// What parts take on the nodes that they are given.
Footprint FootprintOf(const Shape& shape, const std::vector<std::string>& node_ids);
Footprint FootprintOf(const NativeSpec& spec, const std::vector<std::string>& node_ids);

// Which nodes the group's assigned nodes leave open to another bundle. Nothing while that cannot be
// told, because those nodes are not in the reading.
std::optional<Selector> OpenNodes(const ClusterCache& cluster, const GroupSettings& settings,
                                  const BundlesByNode& by_node);

}  // namespace rpg
