// Says which batches must keep out of Ray's queue, because Ray knows nothing of priorities or of
// whom room was made for. Such a batch is still placed when the planner sees room for it.
#pragma once

#include "core/placement/batches.h"
#include "core/placement/openings.h"

namespace rpg {

class Precedence {
 public:
  Precedence(const Groups& groups, const ClusterCache& cluster, Batches& batches,
             const Openings& openings)
      : groups_(groups), cluster_(cluster), batches_(batches), openings_(openings) {}

  // Whether it would not fit these nodes even if they were empty. Room that it has kept may be on a
  // node that has since begun to drain, so such a batch is never written off.
  bool Hopeless(Batch& batch) {
    return batch.Count(Carrier::kHeld) == 0 && ReachOf(batch).hopeless;
  }
  // These are quick, and false only if a plan would fail. The second also asks whether room on
  // those nodes could be what made the difference.
  bool MightFit(Batch& batch);
  bool MightFitWith(Batch& batch, const std::vector<const Node*>& nodes);
  bool StandsAside(uint64_t serial, Batch& batch);
  bool CouldTakeAnOpening(Batch& batch);
  // What it has learnt of the batches may be out of date.
  void EndPass() { learnt_ = {}; }

 private:
  // A shape that a batch of higher priority waits for.
  struct Rival {
    std::shared_ptr<const Shape> shape;
    Resources missing;
    bool stranger;

    bool operator<(const Rival& other) const {
      return std::tie(missing, stranger, shape->spec) <
             std::tie(other.missing, other.stranger, other.shape->spec);
    }
  };

  const Reach& ReachOf(Batch& batch);
  Reach WorkOut(const Group& group, const std::vector<const Shape*>& bundles) const;
  bool Outranked(int64_t priority, const Shape& shape);
  bool Competes(const Rival& rival, const Shape& shape);

  const Groups& groups_;
  const ClusterCache& cluster_;
  Batches& batches_;
  const Openings& openings_;
  // Within one pass over the batches.
  struct Learnt {
    std::map<std::vector<const Shape*>, Reach> reaches;
    std::map<Rival, int64_t> rivals;  // With the highest priority that has each.
    uint64_t rivals_until = 0;        // The serial that they were collected up to.
    std::optional<Resources> largest;
    std::map<const Shape*, bool> outranked, near_an_opening;
    uint64_t openings_version = 0;
  } learnt_;
};

}  // namespace rpg
