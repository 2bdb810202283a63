#include "core/requests/limits.h"

#include "model/text.h"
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

struct Use {
  size_t all = 0, waiting = 0;
};

struct Limit {
  size_t most;
  Use (*use_by)(const Group&);
  const char* statement;
};

constexpr Limit kGroupsLimit{kMostGroups,
                             [](const Group& group) {
                               return Use{!group.removed(),
                                          group.record().state == GroupState::kPending};
                             },
                             "Too many resizable placement groups: a cluster holds at most 5000."};
constexpr Limit kWeightLimit{
    kMostClusterWeight,
    [](const Group& group) { return Use{group.own_weight(), group.waiting_weight()}; },
    "Too many bundles: a cluster's resizable groups hold at most 100000 in all, where one counts "
    "once for each four resources and selector values that it names."};
constexpr Limit kBytesLimit{
    kMostClusterBytes,
    [](const Group& group) {
      return Use{group.shared_weight(), group.waiting_weight() > 0 ? group.shared_weight() : 0};
    },
    "Too many large label selectors: those of more than 256 bytes may have 16 MiB in a cluster. "
    "Give the nodes a label, and select by that."};

// The jobs that use the most, each with its largest group.
std::string NameUsers(const Limit& limit, const Groups& groups) {
  constexpr size_t kMostJobsNamed = 3;
  struct User {
    Use use;
    const Group* largest = nullptr;
  };
  std::map<std::string, User> by_job;
  for (const auto& [id, group] : groups) {
    const Use use = limit.use_by(group);
    if (use.all == 0) continue;
    User& user = by_job[group.settings().job_id];
    user.use = {user.use.all + use.all, user.use.waiting + use.waiting};
    if (user.largest == nullptr || use.all > limit.use_by(*user.largest).all) user.largest = &group;
  }
  std::vector<User> users;
  for (const auto& [job_id, user] : by_job) users.push_back(user);
  std::stable_sort(users.begin(), users.end(),
                   [](const User& a, const User& b) { return a.use.all > b.use.all; });
  std::string text;
  for (size_t i = 0; i < std::min(users.size(), kMostJobsNamed); ++i) {
    const Party largest = PartyOf(users[i].largest->record());
    text += " Job " + largest.job_id + " has " + std::to_string(users[i].use.all) + ", of which " +
            std::to_string(users[i].use.waiting) + " wait; its largest group is " +
            (largest.name.empty() ? largest.group_id.substr(0, 12) : Quoted(largest.name)) +
            " (priority " + std::to_string(largest.priority) + ").";
  }
  return text;
}

std::string CheckLimit(const Limit& limit, const Groups& groups, const std::string& job_id,
                       size_t more, bool would_wait = true) {
  if (more == 0) return "";
  Use use{more, would_wait ? more : 0};
  for (const auto& [id, group] : groups) {
    const Use its = limit.use_by(group);
    use.all += its.all;
    if (would_wait && its.waiting > 0 && group.settings().job_id == job_id)
      use.waiting += its.waiting;
  }
  if (use.all + use.waiting <= limit.most) return "";
  const std::string why = use.all > limit.most
                              ? ""
                              : " A job may have only as much waiting as it leaves free, and job " +
                                    job_id + " would have " + std::to_string(use.waiting) +
                                    " and leave " + std::to_string(limit.most - use.all) + ".";
  return limit.statement + why + NameUsers(limit, groups);
}

}  // namespace

std::string CheckGrowth(const Groups& groups, const Growth& growth) {
  const Group* group = growth.group;
  const auto& specs = growth.specs;
  const size_t count = specs.size() * growth.times, bytes = NewSelectorBytes(group, specs);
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
  const std::string& job_id = group != nullptr ? group->settings().job_id : growth.job_id;
  size_t weight = 0;
  for (const BundleSpec* spec : specs) weight += OwnWeight(*spec) * growth.times;
  std::string why = CheckLimit(kGroupsLimit, groups, job_id, group == nullptr, count > 0);
  if (why.empty()) why = CheckLimit(kWeightLimit, groups, job_id, weight);
  return why.empty() ? CheckLimit(kBytesLimit, groups, job_id, bytes) : why;
}

}  // namespace rpg
