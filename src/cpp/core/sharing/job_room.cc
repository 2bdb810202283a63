#include "core/sharing/job_room.h"

#include <algorithm>

#include "core/placement/specs.h"
#include "core/policy/shares.h"

namespace rpg {
namespace {

// What each other queue would be above its share by, if the group's wanted all that there is.
std::map<const Account*, Resources> SparedFor(const Group& group, Queues& queues) {
  std::map<const Account*, Resources> spared;
  Account* own = group.account();
  if (own == nullptr) return spared;
  const Resources all = queues.capacity();
  own->Shift(all, {}, {/*demand=*/true});
  ShareOut(queues);
  Resources due = own->share.Beyond(own->allotted);
  for (const auto& [name, other] : queues.accounts()) {
    if (&other == own) continue;
    const Resources excess = other.allotted.Beyond(other.share);
    spared[&other] = excess.Beyond(excess.Beyond(due));
    due = due.Beyond(excess);
  }
  own->Shift(all, {/*demand=*/true}, {});
  return spared;
}

void Lower(Amounts& most, const std::string& name, Resources::Units units) {
  const double amount = static_cast<double>(std::max<Resources::Units>(units, 0)) / Resources::kOne;
  double& known = most.try_emplace(name, amount).first->second;
  known = std::min(known, amount);
}

}  // namespace

void FindRoomForJob(GetJobReply& answer, const Group& work, const Groups& groups,
                    const ClusterCache& cluster, Queues& queues) {
  auto spared = SparedFor(work, queues);
  Footprint kept, available;
  // What the job's queue has for others that would stay, and the part that is not preemptible.
  Resources staying, fixed;
  for (const auto& [id, group] : groups) {
    const bool is_own = group.job() == work.job();
    int64_t spare = is_own ? 0 : Policy::SpareOf(group);
    for (const auto& [index, bundle] : group.bundles()) {
      const BundleRecord& record = bundle.record;
      if (record.state != BundleState::kReady || record.yields) continue;
      const Resources& resources = bundle.shape->whole().resources;
      bool gives_way = !is_own && MayBePreempted(group.record(), index) &&
                       Policy::MayPreempt(work, group, bundle);
      if (gives_way && Policy::IsReclaim(work, group, bundle)) {
        Resources& left = spared[group.account()];
        gives_way = left.Overlaps(resources);
        left = left.Beyond(resources);
      } else if (gives_way) {
        gives_way = spare-- > 0;
      }
      if (is_own || gives_way)
        AddTo(is_own ? kept : available, FootprintOf(*bundle.shape, record.node_ids));
      if (is_own || group.account() != work.account()) continue;
      if (!gives_way) staying.Add(resources);
      if (!IsPreemptible(group.record())) fixed.Add(resources);
    }
  }
  for (const Node& node : cluster.nodes()) {
    if (node.draining) continue;
    available[node.id].Add(node.room_soon.Beyond({}));
    answer.nodes.push_back({node.id, kept[node.id].ToAmounts(), available[node.id].ToAmounts()});
  }
  answer.most = work.job()->limit;
  const Account* account = work.account();
  for (const auto& name : queues.named()) {
    if (const auto limit = account->LimitOf(name))
      Lower(answer.most, name, *limit - staying.Get(name));
    if (!IsPreemptible(work.record()))
      Lower(answer.most, name, account->guarantee.Get(name) - fixed.Get(name));
  }
}

}  // namespace rpg
