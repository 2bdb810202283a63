// The scheduling cycle. One pass takes up, in the Policy's order, each batch that something has
// happened to, from whatever is now true of it. So a batch gets only what those before it have
// left.
#pragma once

#include "core/sharing/backfill.h"
#include "core/sharing/preemptions.h"

namespace rpg {

class Cycle : SchedulerPart {
 public:
  Cycle(const SchedulerPart& shared, Placer& placer, Candidates& candidates,
        Preemptions& preemptions, Yields& yields, Backfill& backfill, Actors& actors)
      : SchedulerPart(shared),
        placer_(placer),
        candidates_(candidates),
        preemptions_(preemptions),
        yields_(yields),
        backfill_(backfill),
        actors_(actors) {}

  // The next pass is over all the batches.
  void OnReading();
  void Run();

 private:
  void Schedule(Batch& batch);
  bool IsKnown(Batch& batch);
  bool AwaitsRestarts(const Group& group, const Bundle& misplaced);
  std::vector<const Shape*> ShapesThatMayTakeRoom(Batch& batch);
  bool FindRoom(Batch& batch, const Backfill::Scope& kept);
  void ForgoDeadNodes(Batch& batch);
  void AllocateReleasedRoom();
  void End(Batch& batch);

  Placer& placer_;
  Candidates& candidates_;
  Preemptions& preemptions_;
  Yields& yields_;
  Backfill& backfill_;
  Actors& actors_;
  Admission& admission_ = placer_.admission();
  Allocator& allocator_ = placer_.allocator();
  Binder& binder_ = placer_.binder();
  Precedence& precedence_ = placer_.precedence();
  RayQueue& queue_ = placer_.queue();
  bool over_all_batches_ = false;
};

}  // namespace rpg
