// The ledger of room that is free, but set aside for a batch. It takes that room out of the cluster
// reading, so no other plan gets it, and a plan may take whatever is left.
#pragma once

#include "core/placement/batches.h"

namespace rpg {

class Reservations : SchedulerPart {
 public:
  // What the batches want on a nominated node, and what their victims still hold there.
  struct OnNode {
    Resources wanted, coming;
  };

  explicit Reservations(const SchedulerPart& shared) : SchedulerPart(shared) {}

  // In place of what the batch had. Room that is handed over with its carrier needs none.
  void Nominate(Batch& batch, Footprint wanted, Footprint coming);
  // For carriers that wait in Ray's queue, until Ray places them or this is called off.
  void Promise(Batch& batch, const std::vector<Bundle*>& bundles, const Plan& plan);
  void CallOffPromise(Batch& batch);

  const std::map<std::string, OnNode>& nominated() const { return nominated_; }
  // What will be left over once the victims have gone and the batches are placed.
  Footprint Surplus() const;
  uint64_t version() const { return version_; }

 private:
  void Shift(const Reservation& reservation, int sign);

  std::map<std::string, OnNode> nominated_;
  uint64_t version_ = 0;
};

}  // namespace rpg
