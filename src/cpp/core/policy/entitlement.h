// The rules between queues: how much each may have, and when it may reclaim from another.
#pragma once

#include "core/state/group.h"

namespace rpg {

// Where a batch would leave its queue. Batches get room in this order.
enum class Tier {
  kWithinGuarantee,
  kWithinShare,
  kBeyondShare,
  kNoQueue,  // It asks for nothing that a queue names.
  kBarred,
  kUnranked,
};

// Why a queue may not have more, even if there is room.
struct Bar {
  enum Kind {
    kNone,
    kLimit,
    kGuarantee,  // The group is not preemptible,
    kCapacity,   // and is in the default queue, whose guarantee grows with the cluster.
    kKept,       // What is left of either is kept for a higher priority.
  };
  Kind kind = kNone;
  std::string resource{};

  explicit operator bool() const { return kind != kNone; }
};

// For `more` on top of those sums. `fixed` is null for a preemptible group.
Bar BarFor(const Account& account, const Resources& more, const Resources& charged,
           const Resources* fixed);
// On top of what the group's queue has now.
Bar BarFor(const Group& group, const Resources& more);
// Such as "queue 'batch' would be above its limit of 8 'GPU'".
std::string InWords(const Bar& bar, const Account& account);
// For a batch that asks for `need`, after which its queue would have `total`.
Tier TierOf(const Account& account, const Resources& need, const Resources& total);
// How far `total` is above the queue's share, as a part of the capacity, in the resource of `need`
// where that is most. It is negative below the share.
double ExcessOf(const Account& account, const Resources& need, const Resources& total);

// What its queue lets a batch take, as of one moment.
struct Entitlement {
  Entitlement() = default;
  // For a batch that asks for `all`, of which those parts are not yet in its queue's sums.
  Entitlement(const Group& group, const Resources& all, const Resources& unallotted,
              const Resources& uncharged, const Bar& bar = {});

  bool Reclaims() const { return tier <= Tier::kWithinShare; }
  // Whether `taken` may be reclaimed from another queue, which has `allotted` before that.
  bool MayReclaim(const Account& other, const Resources& allotted, const Resources& taken) const;
  // Whether `taken` may go in spite of its group's min_bundles, when those and the groups that are
  // not preemptible protect `guarded` of its queue.
  bool MayIgnoreMinimum(const Account& of, const Resources& guarded, const Resources& taken) const;

  Tier tier = Tier::kNoQueue;
  Resources need;  // Only what the queues name.
  // At its queue's limit: how much its victims in that queue must have between them.
  Resources shortfall;
};

}  // namespace rpg
