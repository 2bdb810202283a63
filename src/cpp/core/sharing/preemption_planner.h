// Starts preemptions and plans them again, as far as one pass over the batches has time.
#pragma once

#include "core/sharing/bookings.h"

namespace rpg {

class PreemptionPlanner : SchedulerPart {
 public:
  PreemptionPlanner(const SchedulerPart& shared, Placer& placer, Candidates& candidates,
                    Yields& yields, Bookings& bookings)
      : SchedulerPart(shared),
        placer_(placer),
        candidates_(candidates),
        yields_(yields),
        bookings_(bookings) {}

  // Starts one for the batch if there are victims enough. Returns false if it cannot tell yet.
  bool Plan(Batch& batch, const Demand& demand);
  void EndPass(bool over_all_batches);
  // Of a broken preemption. It waits a moment if the reading could make it misjudge the room.
  bool MayPlanAgain(Batch& batch);
  void PlanAgain(Batch& batch);
  // The most that one of its busy victims has yet to suffer, with the longest that any can take.
  Level WorstLeft(Batch& batch);
  // Whether other victims would make room for those members sooner, at no more harm than that.
  bool HasQuickerVictims(Batch& batch, const std::vector<Bundle*>& members, const Demand& demand,
                         const Level& worst);

 private:
  bool Decide(Batch& batch, const Demand& demand);
  // Whether this pass may look for victims for the batch.
  bool MayLook(const Batch& batch);
  std::optional<Nomination> FindVictims(const Batch& batch, const std::vector<Bundle*>& bundles,
                                        const Demand& demand);
  bool MightDo(const Batch& batch, const std::vector<Bundle*>& bundles, const Demand& demand);
  bool MayKeepVictims(const Account& account);
  // Whether the next reading could show that fewer victims, or milder ones, will do.
  bool ShouldReadAgain(const Batch& batch, const Nomination& nomination);
  // Whether the batch waits for a reading without that doubt. It waits only a moment for a plan.
  bool WaitsOut(Batch& batch, bool doubt);
  // If some of the victims overstay, this only gives those notice, and returns false. They are then
  // followed like any others that go.
  bool Start(Batch& batch, const std::vector<Bundle*>& bundles, Nomination nomination);

  Placer& placer_;
  Candidates& candidates_;
  Yields& yields_;
  Bookings& bookings_;
  // When a pass runs out of time, the next one over all batches goes on from there.
  std::optional<Rank> resume_from_, stopped_at_;
  // Within one pass: the shapes for which no room can be made.
  std::set<std::vector<const Shape*>> no_victims_;
};

}  // namespace rpg
