// What a transfer or a move must not break.
#pragma once

#include "core/placement/batches.h"

namespace rpg {

// Why the READY bundles cannot join the group where they are, if they cannot.
std::string CheckArrivals(const ClusterCache& cluster, const Batches& batches, const Group& to,
                          const std::vector<Bundle*>& bundles);
// Why the READY bundles cannot be moved off those nodes, which are theirs, if they cannot.
std::string CheckMoves(const Group& group, const std::vector<Bundle*>& bundles,
                       const std::set<std::string>& node_ids);

}  // namespace rpg
