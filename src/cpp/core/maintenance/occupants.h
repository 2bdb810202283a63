// Says what would become of the bundles on a node if it were emptied. Nothing here changes a table.
#pragma once

#include "core/sharing/yields.h"

namespace rpg {

// Why the bundle can never be moved off the node, if it cannot.
std::optional<Outlook> WhyBound(const Group& group, const Bundle& bundle,
                                const std::string& node_id);

std::vector<Occupants> OccupantsOf(const std::string& node_id, const Groups& groups,
                                   ClusterCache& cluster, const Batches& batches,
                                   const Usage& usage);

}  // namespace rpg
