// Finds out whether a preemption can still go as it was planned.
#pragma once

#include "core/sharing/bookings.h"

namespace rpg {

// For rivals to leave Ray's queue, and for room that is short to come back.
constexpr int64_t kPreemptionPatienceMs = 3000;
// For all that must happen before the victims drain.
constexpr int64_t kLongestStartMs = 10000, kMoreForEachVictimMs = 20;

class PreemptionChecks : SchedulerPart {
 public:
  PreemptionChecks(const SchedulerPart& shared, Candidates& candidates, Yields& yields,
                   Bookings& bookings)
      : SchedulerPart(shared), candidates_(candidates), yields_(yields), bookings_(bookings) {}

  // It spares the victims that may no longer yield, and has the group back off if it has harmed
  // others in vain.
  bool FindTrouble(Batch& batch);

 private:
  enum class Trouble { kNone, kChanged, kSetback };

  Trouble CheckVictims(Batch& batch);
  // Whether the queues still let the batch have all its victims of that one.
  bool MayReclaim(Batch& batch, const std::vector<Victim>& victims, const Account& account) const;
  Trouble CheckMembers(Batch& batch);
  void SetBack(Group& group);

  Candidates& candidates_;
  Yields& yields_;
  Bookings& bookings_;
};

}  // namespace rpg
