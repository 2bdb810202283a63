// Keeps free room for the first batch that would fit if the holders ended, so that a stream of
// small ones that it outranks cannot starve it. They get only the room that it could not use.
#pragma once

#include "core/placement/batches.h"

namespace rpg {

class Backfill : SchedulerPart {
 public:
  // While it lives, the cluster reading lacks the room that is kept.
  class Scope {
   public:
    Scope(ClusterCache& cluster, Batch* keeper, Footprint room)
        : cluster_(cluster), keeper_(keeper), room_(std::move(room)) {
      cluster_.Suppose(room_, -1);
    }
    Scope(const Scope&) = delete;
    ~Scope() { cluster_.Suppose(room_, 1); }

   private:
    friend class Backfill;
    ClusterCache& cluster_;
    Batch* keeper_;
    Footprint room_;
  };

  explicit Backfill(const SchedulerPart& shared) : SchedulerPart(shared) {}

  Scope KeepFrom(const Group& group, const Rank& rank, const std::vector<const Shape*>& shapes);
  // The batch has found no room in that scope. This notes whether the scope is why, or could be why
  // it finds too few victims.
  void OnNoRoom(Batch& batch, const Demand& demand, const Scope& scope, bool may_preempt);
  // The batch waits, and would fit these nodes if they were empty.
  void OnWaiting(const Batch& batch);
  // Every batch is about to be taken up again.
  void OnReading() { keepers_.clear(); }
  void EndPass() { rooms_.clear(); }

 private:
  const Footprint& RoomFor(const Batch& keeper);

  // Of the batches of one queue that ask for the same resources and labels, the first.
  std::vector<BatchId> keepers_;
  std::map<BatchId, Footprint> rooms_;  // Within one pass.
};

}  // namespace rpg
