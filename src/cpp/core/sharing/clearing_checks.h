// Finds out whether a clearing can still go as it was planned.
#pragma once

#include "core/sharing/bookings.h"

namespace rpg {

// For rivals to leave Ray's queue, and for room that is short to come back.
constexpr int64_t kClearingPatienceMs = 3000;
// For all that must happen before the victims drain.
constexpr int64_t kLongestStartMs = 10000, kMoreForEachVictimMs = 20;

class ClearingChecks {
 public:
  ClearingChecks(Context& context, ClusterCache& cluster, Batches& batches, Prospects& prospects,
                 Yields& yields, Bookings& bookings)
      : context_(context),
        cluster_(cluster),
        batches_(batches),
        prospects_(prospects),
        yields_(yields),
        bookings_(bookings) {}

  // It spares the victims that may no longer yield, and has the group back off if it has harmed
  // others in vain.
  bool FindTrouble(Batch& batch, Group& group);

 private:
  enum class Trouble { kNone, kChanged, kSetback };

  Trouble CheckVictims(Batch& batch, const Group& group);
  Trouble CheckMembers(Batch& batch, Group& group);
  void SetBack(Group& group);

  Context& context_;
  ClusterCache& cluster_;
  Batches& batches_;
  Prospects& prospects_;
  Yields& yields_;
  Bookings& bookings_;
};

}  // namespace rpg
