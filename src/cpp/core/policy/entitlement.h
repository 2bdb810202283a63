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

// Why a queue or a job may not have more, even if there is room.
struct Bar {
  enum Kind {
    kNone,
    kLimit,
    kGuarantee,  // The group is not preemptible,
    kCapacity,   // and is in the default queue, whose guarantee grows with the cluster.
    kKept,       // What is left of either is kept for a higher priority.
    kJobLimit,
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
// The same for any bar of the group.
std::string InWords(const Bar& bar, const Group& group);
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
              const Resources& uncharged);

  // If its queue is below its share and the batch would pass that: it may reclaim up to there, once
  // victims of its own queue make up for the rest.
  std::optional<Entitlement> WithOwnVictims() const;
  bool Reclaims() const { return tier <= Tier::kWithinShare; }
  // Whether `taken` of that resource may be reclaimed from another queue, which has `allotted`.
  bool MayReclaim(const Account& other, const std::string& resource, Resources::Units allotted,
                  Resources::Units taken) const;
  // Whether that is so of any resource that it needs.
  bool MayReclaimSome(const Account& other, const Resources& allotted,
                      const Resources& taken) const;
  // Whether bundles may go in spite of their groups' min_bundles, when those and the groups that
  // are not preemptible protect so much of the queue.
  static bool IsBeyondGuarantee(const Account& of, const std::string& resource,
                                Resources::Units guarded);

  Tier tier = Tier::kNoQueue;
  Resources need;  // Only what the queues name.
  // How much its victims in its own queue must have between them.
  Resources shortfall;

 private:
  std::optional<Resources> beyond_share_;
};

}  // namespace rpg
