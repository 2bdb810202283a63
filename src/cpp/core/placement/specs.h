// The native groups that bundles and batches amount to. These are pure functions.
#pragma once

#include "core/placement/planner.h"

namespace rpg {

// Unique within a namespace, even while a removed group's carriers outlast its name.
std::string NativeName(const Group& group, const std::string& role, uint32_t number);

// Whether a carrier may have the bundle's own selector. The GCS keeps a copy for each.
bool HasModestSelectors(const Shape& shape);

// The carrier of a bundle that is planned on those nodes. Where the strategy allows, it only
// prefers its node, so that Ray can place it again if that dies. Otherwise it is pinned.
NativeSpec MakeCarrier(const ClusterCache& cluster, const Group& group, const Bundle& bundle,
                       const std::vector<std::string>& node_ids);

// The native group that fits exactly where the batch may go, without its name. Nothing if no
// node, present or future, could do.
std::optional<NativeSpec> MakeWaiting(const ClusterCache& cluster, const Demand& demand);
// About how many bytes of label selectors that would have, without making it.
size_t WaitingBytes(const Demand& demand, size_t more_nodes);

// Whether a carrier that was made for one shape will do for the other, wherever Ray puts it.
bool CanServe(const Shape& made_for, const Shape& heir);
bool SameDemand(const NativeSpec& a, const NativeSpec& b);

}  // namespace rpg
