// Starts clearings and plans them again, as far as one pass over the batches has time.
#pragma once

#include "core/sharing/bookings.h"

namespace rpg {

class ClearingPlanner {
 public:
  ClearingPlanner(Context& context, ClusterCache& cluster, Placer& placer, Batches& batches,
                  Prospects& prospects, Yields& yields, Bookings& bookings)
      : context_(context),
        cluster_(cluster),
        placer_(placer),
        batches_(batches),
        prospects_(prospects),
        yields_(yields),
        bookings_(bookings) {}

  // As RoomMaker's.
  bool Weigh(uint64_t serial, Batch& batch, Group& group, const Demand& demand);
  void EndPass(bool over_all_batches);
  // Of a broken clearing. It waits a moment if the snapshot could make it take too many victims.
  bool MayPlanAgain(uint64_t serial, Batch& batch);
  void PlanAgain(uint64_t serial, Batch& batch, Group& group);

 private:
  // Whether this pass may look for victims for the batch.
  bool MayLook(uint64_t serial, const Batch& batch);
  std::optional<Remedy> FindRemedy(const Group& group, const std::vector<Bundle*>& bundles,
                                   const Demand& demand);
  bool MayHarmLessSoon(const Batch& batch, const Group& group, const Remedy& remedy);
  void Start(uint64_t serial, Batch& batch, Group& group, const std::vector<Bundle*>& bundles,
             Remedy remedy);

  Context& context_;
  ClusterCache& cluster_;
  Placer& placer_;
  Batches& batches_;
  Prospects& prospects_;
  Yields& yields_;
  Bookings& bookings_;
  // When a pass runs out of time, the next one over all batches goes on from there.
  uint64_t resume_from_ = 0, stopped_at_ = 0;
  // Within one pass: the shapes for which no room can be made.
  std::set<std::vector<const Shape*>> no_remedy_;
};

}  // namespace rpg
