// Says why bundles wait, and what would help.
#pragma once

#include "core/placement/batches.h"

namespace rpg {

// Bundles that wait for the same reason share an explanation.
std::vector<Explanation> ExplainWaiting(const Group& group, const ClusterCache& cluster,
                                        const Batches& batches);

}  // namespace rpg
