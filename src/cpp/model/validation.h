// What may be asked for. Ray's own RPC checks next to nothing, and some bundles crash it.
// Each function returns the reason for refusing, or an empty string.
#pragma once

#include <string>
#include <vector>

#include "model/records.h"

namespace rpg {

constexpr size_t kMostBundles = 10000;         // Live ones, in a group.
constexpr size_t kMostGroups = 5000;           // Each anchor adds resources to the head.
constexpr size_t kMostClusterWeight = 100000;  // Of all live bundles. See OwnWeight.
// Of label selectors: in one bundle, and in one batch, whose probe has a copy for each bundle.
constexpr size_t kMostBundleBytes = 256 << 10, kMostBatchBytes = 8 << 20;
// Of large selectors, counting each shape once. See SharedWeight.
constexpr size_t kMostGroupBytes = 4 << 20, kMostClusterBytes = 16 << 20;
constexpr uint32_t kMostIndexes = 0x7FFFFFFF;
constexpr int64_t kMostPriority = 1000000;  // Either side of zero.
// The shares are worked out for each queue and resource.
constexpr size_t kMostQueues = 5000, kMostQueueResources = 16;

std::string CheckQueues(const std::vector<Queue>& queues);
std::string CheckSettings(const GroupSettings& settings);
std::string CheckSharing(const Sharing& sharing);
std::string CheckBundle(const BundleSpec& spec, const GroupSettings& settings);
// For a new bundle. One that an earlier release stored need pass only the check above.
std::string CheckNewBundle(const BundleSpec& spec, const GroupSettings& settings);
std::string CheckBatchBytes(size_t selector_bytes);
// The new bundles of one batch.
std::string CheckBundles(const std::vector<BundleSpec>& specs, const GroupSettings& settings);

// The form in which equal bundles compare equal: without amounts of zero, as Ray keeps them.
BundleSpec Normalized(BundleSpec spec);

}  // namespace rpg
