// Says which batches must keep out of Ray's queue, because Ray knows nothing of priorities or of
// whom room was made for. Such a batch is still placed when the planner sees room for it.
#pragma once

#include "core/placement/reservations.h"

namespace rpg {

class Precedence : SchedulerPart {
 public:
  Precedence(const SchedulerPart& shared, const Reservations& reservations)
      : SchedulerPart(shared), reservations_(reservations) {}

  // Whether it would not fit these nodes even if they were empty. Room that it has kept may be on a
  // node that has since begun to drain, so such a batch is never written off.
  bool Hopeless(Batch& batch) {
    return batch.Count(Carrier::kHeld) == 0 && ReachOf(batch).hopeless;
  }
  const Resources& NeedOf(Batch& batch) { return ReachOf(batch).need; }
  // These are quick, and false only if a plan would fail. The second also asks whether room on
  // those nodes could be what made the difference.
  bool MightFit(Batch& batch);
  bool MightFitWith(Batch& batch, const std::vector<const Node*>& nodes);
  bool StandsAside(Batch& batch) { return CouldTakeNominatedRoom(batch) || IsOutranked(batch); }
  bool IsOutranked(Batch& batch);
  bool CouldTakeNominatedRoom(Batch& batch);
  // What it has learnt of the batches may be out of date.
  void EndPass() { learnt_ = {}; }

 private:
  // A shape that an earlier batch waits for.
  struct Rival {
    std::shared_ptr<const Shape> shape;
    Resources missing;
    bool stranger;
    size_t queue;

    bool operator<(const Rival& other) const {
      return std::tie(queue, missing, stranger, shape->spec) <
             std::tie(other.queue, other.missing, other.stranger, other.shape->spec);
    }
  };

  const Reach& ReachOf(Batch& batch);
  Reach WorkOut(const Group& group, const std::vector<const Shape*>& bundles) const;
  bool Outranked(const Rank& rank, const Shape& shape);
  bool Competes(const Rival& rival, const Shape& shape);

  const Reservations& reservations_;
  // Within one pass over the batches.
  struct Learnt {
    std::map<std::vector<const Shape*>, Reach> reaches;
    std::map<Rival, Rank> rivals;      // With the first batch that has each.
    std::optional<Rank> rivals_until;  // How far they were collected.
    std::optional<Resources> largest;
    std::map<const Shape*, bool> outranked, near_nominated_room;
    uint64_t reservations_version = 0;
  } learnt_;
};

}  // namespace rpg
