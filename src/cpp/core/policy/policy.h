// The rules of sharing: who goes first, and who may take from whom. Nothing else compares two
// groups' settings, other than to skip quickly what these would refuse.
#pragma once

#include "core/policy/entitlement.h"

namespace rpg {

// It grows with each batch, and never changes.
using BatchId = uint64_t;

// A batch's place in the order in which batches get room. The least goes first.
struct Rank {
  int64_t priority = 0;
  bool displaced = false;
  BatchId id = 0;
  // These three come first. Without queues they are the same for all.
  Tier tier = Tier::kNoQueue;
  double excess = 0;  // Of its queue, once the batches before it there have room. See ExcessOf.
  size_t queue = 0;   // Its number.

  bool operator<(const Rank& other) const {
    return std::tie(tier, excess, queue, other.priority, other.displaced, id) <
           std::tie(other.tier, other.excess, other.queue, priority, displaced, other.id);
  }
};

class Policy {
 public:
  // With queues, it is last until the Admission has ranked it.
  static Rank RankOf(const Group& group, bool displaced, BatchId id) {
    if (group.account() == nullptr) return {group.priority(), displaced, id};
    return {group.priority(), displaced, id, Tier::kUnranked, 0, group.account()->number};
  }
  // After all the batches that outrank that one.
  static Rank StartOfEquals(const Rank& rank) {
    return rank.queue != 0 ? rank : Rank{rank.priority, true, 0};
  }
  // Before all the batches whose groups that one may take from.
  static Rank EndOfEquals(const Group& group) {
    if (group.account() == nullptr) return {group.priority() - 1, true, 0};
    return {0, false, 0, Tier::kWithinGuarantee, -INFINITY};
  }
  static bool InOtherQueues(const Rank& rank, const Rank& other) {
    return rank.queue != 0 && other.queue != 0 && rank.queue != other.queue;
  }
  // Whether the other must make way for it, and not merely come after it.
  static bool Outranks(const Rank& rank, const Rank& other) {
    return rank < other && (InOtherQueues(rank, other) || rank.priority > other.priority);
  }
  static bool Outranks(const Group& group, const Group& other) {
    return group.priority() > other.priority();
  }
  // Whether the taker's Entitlement says if it gets that bundle, and their priorities do not count.
  static bool IsReclaim(const Group& taker, const Group& holder, const Bundle& bundle) {
    return holder.account() != taker.account() && holder.AccountFor(bundle) != nullptr;
  }
  // As far as priorities go.
  static bool MayPreempt(const Group& taker, const Group& holder, const Bundle& bundle) {
    return IsReclaim(taker, holder, bundle) || Outranks(taker, holder);
  }
  // It is quick, and false only if that is so of all its bundles.
  static bool MightPreempt(const Group& taker, const Group& holder) {
    return Outranks(taker, holder) || holder.account() != taker.account();
  }
  // How long the bundle drains as a victim.
  static double NoticeFor(const Group& group, const Bundle& bundle);

  // Whether a batch that lacks so much of a resource, even on empty nodes, is worth making way for.
  // `asked` is what the bundle that would make way asks for.
  static bool MayEverFit(Resources::Units missing, Resources::Units on_largest_node,
                         Resources::Units asked);

  // Whether other bundles may be moved, preempted or held back for this one.
  static bool MayHaveVictims(const BundleRecord& waiting);
  static bool MayMove(const Group& taker, const Group& holder, const Bundle& bundle);
  // Whether the room of a bundle that goes anyway may be nominated for the taker.
  static bool MayFollow(const Group& taker, const Group& holder, const BundleRecord& going);
  // Whether the bundle waits for room that was taken from its group, and so may be handed the
  // carrier that a higher priority lets go of.
  static bool MayGetBack(const BundleRecord& waiting) {
    return waiting.replaces && MayHaveVictims(waiting) && !waiting.used && !HasInherited(waiting);
  }
  // Whether the group's batch may use room that is kept for another, which can then preempt it.
  static bool MayBorrow(const Group& group, const Rank& rank, const Rank& keeper);
  // Whether its bundles are moved off a node that drains. A manager sees to that itself.
  static bool LeavesDrainingNodes(const Group& group) {
    return IsPreemptible(group.record()) && group.settings().manager.empty() &&
           group.settings().strategy != Strategy::kStrictPack;
  }
  // Whether the bundle is a victim that goes before its replacement is READY.
  static bool LeavesAGap(const Group& group, const BundleRecord& record);
  // How many of the group's bundles may be preempted. It is negative below min_bundles.
  static int64_t SpareOf(const Group& group);
};

}  // namespace rpg
