// Whether a plan should wait for a better reading of the cluster. A reading can be old, count a
// carrier twice while Ray is placing it, or miss one that Ray has just placed.
#pragma once

#include "core/placement/batches.h"
#include "core/placement/planner.h"

namespace rpg {

// Whether the carriers that Ray is placing could change what the strategy likes best.
bool MayDoBetterSoon(ClusterCache& cluster, const Demand& demand);
// Whether the plan passes over the nodes that the batch was asked to go to, and whether those
// carriers may be the reason.
bool MissesFirstChoice(const Batch& batch, const Plan& plan);
bool FirstChoiceMayHaveMoreRoom(const ClusterCache& cluster, const Batch& batch);
// Whether any of the plan's nodes may have more room than it was made for, or less.
bool MayHaveMoreRoom(const ClusterCache& cluster, const Plan& plan);
bool MayHaveLessRoom(const ClusterCache& cluster, const Plan& plan);
// Carriers that find their node full go each its own way, where a native group's bundles would
// stay together. A pinned one is refused instead, and a lone one has nothing to stay with.
bool CouldScatter(const ClusterCache& cluster, const Batch& batch, const GroupSettings& settings,
                  const Footprint& footprint);

}  // namespace rpg
