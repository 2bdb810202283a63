// Knows the preemptible groups, and looks among their bundles for room for a batch.
#pragma once

#include "core/lifecycle/lifecycle.h"
#include "core/sharing/least_harm.h"

namespace rpg {

class Candidates : SchedulerPart {
 public:
  Candidates(const SchedulerPart& shared, const Reservations& reservations, const Usage& usage)
      : SchedulerPart(shared), reservations_(reservations), usage_(usage) {}

  // The group has been created, loaded or configured.
  void Notice(const Group& group);
  // Whether any group could give way to that one.
  bool AnyFor(const Group& group) const { return Summed().lowest <= HighestFor(group); }
  bool AnyToPreemptFor(const Group& group) const {
    return Summed().lowest_with_spare < HighestFor(group);
  }
  // Whether it is known which of their bundles are idle.
  bool Informed() const;
  // Whether a bundle that the group could preempt may have room without being READY yet.
  // `or_waiting` counts those in Ray's queue, since the news of their placing takes a moment.
  bool AnyLanding(const Group& group, bool or_waiting) const;
  // False if even all of them together would free too little. It is quick.
  bool MightDo(const Group& group, const Demand& demand, const Entitlement& entitlement);
  // `later` is as in a Preemptor.
  std::optional<Nomination> Find(const Group& group, const Demand& demand,
                                 const Entitlement& entitlement, const Footprint& later,
                                 bool may_inherit);
  bool Rests(const Group& group) const;
  bool HasWork(const Group& group, const Bundle& bundle) const {
    return usage_.HasWork(group, bundle);
  }

  // They are kept until Forget, which must follow any change that they are not told of.
  Holdings& holdings();
  void Forget();
  // Since it was last reset.
  size_t work = 0;

 private:
  struct Summary {
    int64_t lowest = kNever, lowest_with_spare = kNever;
  };
  const Summary& Summed() const;
  // Another queue's groups may give way whatever their priority.
  static int64_t HighestFor(const Group& group) {
    return group.account() != nullptr ? kMostPriority + 1 : group.priority();
  }

  const Reservations& reservations_;
  const Usage& usage_;

  mutable std::optional<Summary> summary_;
  mutable bool informed_ = false;
  mutable std::set<std::string> preemptible_;  // Some may be no more.
  std::optional<Holdings> holdings_;
  std::map<int64_t, Resources> most_;  // What a group of that priority could get.
};

// For each bundle of the plan, the position of a victim whose carrier it could take over, or -1.
std::vector<int64_t> MatchHeirs(
    const std::vector<std::pair<const Shape*, const std::vector<std::string>*>>& heirs,
    const std::vector<const Bundle*>& victims);

}  // namespace rpg
