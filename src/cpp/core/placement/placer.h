// Holds the parts of placement, and passes Ray's news on to them. The Cycle drives them.
#pragma once

#include "core/placement/admission.h"
#include "core/placement/allocator.h"
#include "core/placement/binder.h"
#include "core/ray/cluster_poller.h"

namespace rpg {

class Placer : SchedulerPart {
 public:
  Placer(const SchedulerPart& shared, Homes& homes) : SchedulerPart(shared), homes_(homes) {}

  // Places new bundles as one batch.
  void Add(Group& group, const std::vector<Bundle*>& bundles);
  // Takes up a group that was loaded from the store.
  void Recover(Group& group);
  void On(const NativeEvent& event);
  // The first batch of a preempted bundle's replacement that waits, and may have this one's
  // carrier.
  Batch* NextInLineFor(const Group& group, const Bundle& bundle);
  // Acts on the news that had to wait for the cycle.
  void CatchUp();
  // The pending bundles whose batch someone has taken out of Ray's queue.
  std::vector<Home> TakeCancelled() { return std::exchange(cancelled_, {}); }

  Urgency urgency() const;
  Batches& batches() { return batches_; }
  Carriers& carriers() { return carriers_; }
  Reservations& reservations() { return reservations_; }
  Precedence& precedence() { return precedence_; }
  Admission& admission() { return admission_; }
  RayQueue& queue() { return queue_; }
  Allocator& allocator() { return allocator_; }
  Binder& binder() { return binder_; }

 private:
  void Cancel(const Batch* batch);

  Homes& homes_;
  Carriers carriers_{*this, homes_};
  Reservations reservations_{*this};
  Precedence precedence_{*this, reservations_};
  Admission admission_{*this, precedence_};
  RayQueue queue_{*this, carriers_, reservations_, precedence_};
  Allocator allocator_{*this, carriers_, reservations_, precedence_, queue_};
  Binder binder_{*this, carriers_, queue_};
  std::vector<Home> cancelled_;
  bool held_up_ = false;
};

}  // namespace rpg
