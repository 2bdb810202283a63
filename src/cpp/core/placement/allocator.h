// Finds free room for a batch, on a reading that is good enough to decide on.
#pragma once

#include "core/placement/ray_queue.h"

namespace rpg {

class Allocator : SchedulerPart {
 public:
  enum Verdict { kPlanned, kNoRoom, kLater };

  Allocator(const SchedulerPart& shared, Carriers& carriers, Reservations& reservations,
            Precedence& precedence, RayQueue& queue)
      : SchedulerPart(shared),
        carriers_(carriers),
        reservations_(reservations),
        precedence_(precedence),
        queue_(queue) {}

  // False while another batch must choose first.
  bool HasTurn(Batch& batch);
  // For the members that have no room.
  Demand DemandOf(Batch& batch) const;
  Verdict Allocate(Batch& batch, const Demand& demand);
  // It cannot be told yet whether the batch has room. Returns whether lower priorities still wait
  // to hear.
  bool Defer(Batch& batch);

  void OnRoomFreed() { no_room_.clear(); }
  void EndPass() { no_room_ = in_the_way_ = {}; }

 private:
  std::optional<Plan> PlanFor(Batch& batch, const Demand& demand);

  Carriers& carriers_;
  Reservations& reservations_;
  Precedence& precedence_;
  RayQueue& queue_;
  // Within one pass: the shapes, which are each of one group, that cannot be planned together.
  std::set<std::vector<const Shape*>> no_room_, in_the_way_;
};

}  // namespace rpg
