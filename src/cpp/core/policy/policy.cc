#include "core/policy/policy.h"

#include <algorithm>
#include <cmath>

namespace rpg {

// Nobody knows what node comes next. It is taken to have at most 8 times what the largest has, and
// besides that 64 times what a waiting bundle asks for, or 64 whole units.
bool Policy::MayEverFit(Resources::Units missing, Resources::Units on_largest_node,
                        Resources::Units asked) {
  constexpr int kTimesTheLargest = 8, kTimesTheBundle = 64;
  const Resources::Units brought = asked == 0 ? 0 : std::max(asked, Resources::kOne);
  return missing <= kTimesTheLargest * on_largest_node + kTimesTheBundle * brought;
}

// A move is to cost nobody else anything, and a successor's room is not yet for work.
bool Policy::MayHaveVictims(const BundleRecord& waiting) {
  return !IsMove(waiting) && !waiting.succeeds;
}

bool Policy::MayMove(const Group& taker, const Group& holder, const Bundle& bundle) {
  return IsPreemptible(holder.record()) &&
         (IsReclaim(taker, holder, bundle) || !Outranks(holder, taker));
}

// Room that its owner gives up is not made for anyone, so an equal does not get it out of turn.
bool Policy::MayFollow(const Group& taker, const Group& holder, const BundleRecord& going) {
  const bool given_up = !TakesWork(going.state) && !IsOusted(going);
  return given_up ? Outranks(taker, holder) : !Outranks(holder, taker);
}

double Policy::NoticeFor(const Group& group, const Bundle& bundle) {
  const Account* account = group.AccountFor(bundle);
  return std::min(NoticeOf(group.record()), account ? account->settings.max_notice_s : INFINITY);
}

bool Policy::MayBorrow(const Group& group, const Rank& rank, const Rank& keeper) {
  const GroupRecord& record = group.record();
  const bool goes_in_time =
      std::isfinite(NoticeOf(record)) ||
      (rank.queue != 0 && std::isfinite(group.account()->settings.max_notice_s));
  const bool has_spares =
      !SharingOf(record).offered && group.Count(BundleState::kReady) >= MinBundlesOf(record);
  return IsPreemptible(record) && goes_in_time && (has_spares || InOtherQueues(rank, keeper));
}

bool Policy::LeavesAGap(const Group& group, const BundleRecord& record) {
  if (!record.yields || record.yields->reason == DrainReason::kPreempted)
    return record.yields.has_value();
  const auto successor = group.SuccessorOf(record.index);
  if (!successor) return false;
  // A move that was asked for may wait for ever, so it protects nothing.
  const auto& replaces = group.At(*successor).record.replaces;
  return !replaces || !replaces->drain_timeout_s;
}

int64_t Policy::SpareOf(const Group& group) {
  int64_t staying = 0;
  for (const auto& [index, bundle] : group.bundles()) {
    const BundleRecord& record = bundle.record;
    // The two ends of a move count as one.
    staying += record.state == BundleState::kReady && !IsMove(record) && !LeavesAGap(group, record);
  }
  return staying - MinBundlesOf(group.record());
}

}  // namespace rpg
