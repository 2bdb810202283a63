#pragma once

#include "core/placement/batches.h"

namespace rpg {

// Publishes, for each bundle on a node that the snapshot shows as draining, that and the deadline.
void MarkDrainingNodes(const ClusterCache& cluster, const Batches& batches, Groups& groups);

}  // namespace rpg
