// Has the batches that lack room stand in Ray's queue.
//
// Room that is let go on a busy cluster is lost to queued tasks. So a lone bundle's carrier does
// its own waiting. A larger batch must hold nothing, and waits as a probe, whose room is handed
// over to the carriers. If that room is lost on the way, the batch gathers.
#pragma once

#include "core/placement/gathering.h"
#include "core/placement/withdrawals.h"

namespace rpg {

class Waiting {
 public:
  Waiting(Context& context, ClusterCache& cluster, NativeGroups& natives, Batches& batches,
          Carriers& carriers, Line& line, Probes& probes, Precedence& precedence,
          Gathering& gathering, Withdrawals& withdrawals)
      : context_(context),
        cluster_(cluster),
        natives_(natives),
        batches_(batches),
        carriers_(carriers),
        line_(line),
        probes_(probes),
        precedence_(precedence),
        gathering_(gathering),
        withdrawals_(withdrawals) {}

  // Withdraws the batch's carriers that may not wait, or could go where they must not.
  void Review(uint64_t serial, Batch& batch, Group& group);
  // There is no room for the batch. Returns whether it has given any back.
  bool Wait(uint64_t serial, Batch& batch, Group& group, const Demand& demand);
  // There is room for carriers that wait, and Ray should find it at its next attempt.
  void Promise(Batch& batch, Group& group, const Demand& demand, const Plan& plan);
  void DropPromise(Batch& batch);
  // The batch has ended, or waits no more.
  void Forget(uint64_t serial, Batch& batch);
  // What it has learnt of the cluster may be out of date.
  void EndPass() { learnt_ = {}; }

 private:
  bool WaitsAsCarriers(uint64_t serial, const Batch& batch, const Group& group) const;
  std::optional<NativeSpec> WaitingCarrier(uint64_t serial, const Group& group,
                                           Bundle& bundle) const;
  void StandCarriers(uint64_t serial, Batch& batch, Group& group);
  bool WouldTakePlannedRoom(const Demand& demand);
  void StandProbe(uint64_t serial, Batch& batch, Group& group, const Demand& demand);

  Context& context_;
  ClusterCache& cluster_;
  NativeGroups& natives_;
  Batches& batches_;
  Carriers& carriers_;
  Line& line_;
  Probes& probes_;
  Precedence& precedence_;
  Gathering& gathering_;
  Withdrawals& withdrawals_;
  // Within one pass over the batches, so that a crowd costs no more than one of its kind.
  struct {
    std::set<const Shape*> behind_a_plan;
    std::set<std::vector<const Shape*>> without_probe;
  } learnt_;
};

}  // namespace rpg
