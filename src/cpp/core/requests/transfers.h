// What a transfer must not break.
#pragma once

#include "core/placement/batches.h"

namespace rpg {

// Why the READY bundles cannot join the group where they are, if they cannot.
std::string CheckArrivals(const ClusterCache& cluster, const Batches& batches, const Group& to,
                          const std::vector<Bundle*>& bundles);

}  // namespace rpg
