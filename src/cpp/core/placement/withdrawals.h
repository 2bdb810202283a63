// Keeps order among the batches that wait, of which Ray knows nothing, by taking some out of its
// queue.
#pragma once

#include "core/placement/carriers.h"
#include "core/placement/precedence.h"
#include "core/placement/probes.h"

namespace rpg {

class Withdrawals {
 public:
  Withdrawals(Groups& groups, ClusterCache& cluster, NativeGroups& natives, Batches& batches,
              Carriers& carriers, Line& line, Probes& probes, Precedence& precedence)
      : groups_(groups),
        cluster_(cluster),
        natives_(natives),
        batches_(batches),
        carriers_(carriers),
        line_(line),
        probes_(probes),
        precedence_(precedence) {}

  void WithdrawCarriers(Batch& batch, Group& group);
  // Takes all that the batch has out of Ray's queue.
  void Leave(Batch& batch, Group& group);

  // These withdraw what is in a batch's way, and return whether it has gone: the carriers that Ray
  // could place against the group's strategy, and younger batches that could take that room.
  bool ClearGroup(uint64_t serial, Group& group, bool has_room);
  bool ClearWay(uint64_t serial, Batch& batch, const Footprint& room);
  // The same for all that could take the room which is being made.
  bool ClearOpenings();
  // Under STRICT_SPREAD, Ray can put a displaced carrier beside a sibling that waited with work.
  // The sibling must be the one to stay, so this withdraws it, and returns whether its fate is
  // known.
  bool ClearForDisplaced(Group& group);
  // Withdraws the carriers at the front of Ray's queue that hold up all that is behind them.
  // Returns whether there were any.
  bool StepAside();

  void EndPass() { harmless_probes_.clear(); }

 private:
  bool CouldTakeRoomOf(const Batch& batch, uint64_t rival);

  Groups& groups_;
  ClusterCache& cluster_;
  NativeGroups& natives_;
  Batches& batches_;
  Carriers& carriers_;
  Line& line_;
  Probes& probes_;
  Precedence& precedence_;
  // Within one pass over the batches: those whose probes cannot take the room that is planned.
  std::set<uint64_t> harmless_probes_;
};

}  // namespace rpg
