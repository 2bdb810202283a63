// Makes room for a batch, and sees that the batch gets it.
//
//   1. The victims are marked, and a node is nominated for each member. Nobody has been told yet.
//   2. It begins once the moved bundles' replacements are READY, and nothing that waits in Ray's
//      queue could take the room. The victims drain, and those that can hand their carriers over.
//   3. Each other member gets a carrier when its node has room, and keeps it.
//
// If anything changes on the way, it is planned again with the victims that it has, or called off.
#pragma once

#include "core/sharing/preemption_checks.h"
#include "core/sharing/preemption_planner.h"

namespace rpg {

class Preemptions : SchedulerPart {
 public:
  Preemptions(const SchedulerPart& shared, Placer& placer, Candidates& candidates, Yields& yields)
      : SchedulerPart(shared), placer_(placer), candidates_(candidates), yields_(yields) {}

  // Takes up those that were loaded from the store.
  void Recover();
  // Acts on what has happened to victims and moves.
  void FollowVictims();
  // Whether the bundle may be about to get room, or to become an heir, which work that is sent to
  // it would prevent.
  bool IsUndecided(const Group& group, const Bundle& bundle) const;

  // Starts one for the batch if there are victims enough. Returns false if it cannot tell yet.
  bool Plan(Batch& batch, const Demand& demand) { return planner_.Plan(batch, demand); }
  // Moves the batch's preemption forward, or ends it.
  void Advance(Batch& batch);
  void CallOff(Batch& batch) { bookings_.CallOff(batch); }
  void EndPass(bool over_all_batches);

 private:
  Batch* PreemptorOf(const Bundle& victim);
  void MoveForward(Batch& batch);
  bool AwaitRoom(Batch& batch);
  void Begin(Batch& batch);
  bool SparesVictims(Batch& batch);
  bool VictimsFillItsQueue(Batch& batch);
  void TakeRoom(Batch& batch);

  Placer& placer_;
  Candidates& candidates_;
  Yields& yields_;
  Bookings bookings_{*this, placer_.reservations(), candidates_, yields_};
  PreemptionChecks checks_{*this, candidates_, yields_, bookings_};
  PreemptionPlanner planner_{*this, placer_, candidates_, yields_, bookings_};
  // Within one pass: the shapes for which no room is free.
  std::set<std::vector<const Shape*>> none_free_;
};

}  // namespace rpg
