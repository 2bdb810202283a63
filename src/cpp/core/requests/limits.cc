#include "core/requests/limits.h"

#include "model/validation.h"

namespace rpg {
namespace {

// Of the large shapes that the group does not have yet.
size_t NewSelectorBytes(const Group* group, const std::vector<const BundleSpec*>& specs) {
  std::set<BundleSpec> added;
  size_t bytes = 0;
  for (const BundleSpec* spec : std::set(specs.begin(), specs.end())) {
    if (LargeSelectorBytes(*spec) == 0) continue;
    const auto [it, is_new] = added.insert(Normalized(*spec));
    if (is_new && (group == nullptr || !group->HasShape(*it))) bytes += SharedWeight(*spec);
  }
  return bytes;
}

}  // namespace

std::string CheckGrowth(const Groups& groups, const Group* group,
                        const std::vector<const BundleSpec*>& specs, size_t times) {
  const size_t count = specs.size() * times, bytes = NewSelectorBytes(group, specs);
  if (group != nullptr && group->LiveCount() + count > kMostBundles) {
    return "Too many bundles: the group has " + std::to_string(group->LiveCount()) + ", and " +
           std::to_string(count) + " more would pass the limit of 10000.";
  }
  if (group != nullptr && group->record().next_index + count > kMostIndexes) {
    return "The group has used up its indexes. Create another.";
  }
  if (bytes > 0 && bytes + (group ? group->shared_weight() : 0) > kMostGroupBytes) {
    return "Too many large label selectors: those of more than 256 bytes may have 4 MiB in a "
           "group, counting each shape once and each value as at least 56 bytes. Give the nodes a "
           "label, and select by that.";
  }

  size_t live_groups = 0, cluster_weight = 0, cluster_bytes = bytes;
  for (const auto& [id, each] : groups) {
    live_groups += !each.removed();
    cluster_weight += each.own_weight();
    if (bytes > 0) cluster_bytes += each.shared_weight();
  }
  for (const BundleSpec* spec : specs) cluster_weight += OwnWeight(*spec) * times;
  if (group == nullptr && live_groups >= kMostGroups) {
    return "Too many resizable placement groups: a cluster holds at most 5000.";
  }
  if (count > 0 && cluster_weight > kMostClusterWeight) {
    return "Too many bundles: a cluster's resizable groups hold at most 100000 in all, where "
           "one counts once for each four resources and selector values that it names.";
  }
  if (cluster_bytes > kMostClusterBytes) {
    return "Too many large label selectors: those of more than 256 bytes may have 16 MiB in a "
           "cluster. Give the nodes a label, and select by that.";
  }
  return "";
}

}  // namespace rpg
