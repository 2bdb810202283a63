// Has the batches that lack room stand in Ray's queue, and keeps order among them.
//
// Room that is let go on a busy cluster is lost to queued tasks. So a lone bundle's carrier does
// its own waiting. A larger batch must hold nothing, and waits as a probe, whose room is handed
// over to the carriers. If that room is lost on the way, the batch gathers: its carriers wait too,
// and keep what they get. One batch gathers at a time, and only for so long.
#pragma once

#include "core/placement/carriers.h"
#include "core/placement/precedence.h"
#include "core/placement/probes.h"

namespace rpg {

// The first carrier of a group that moves as one is removed if its node cannot take the rest. That
// must end no work but what has lost a node already.
inline bool MayLeadTheWay(const Bundle& bundle) {
  return !bundle.record.used || bundle.record.batch == kMovedBatch;
}

class Waiting {
 public:
  Waiting(Context& context, Groups& groups, ClusterCache& cluster, NativeGroups& natives,
          Batches& batches, Carriers& carriers, Line& line, Probes& probes, Precedence& precedence)
      : context_(context),
        groups_(groups),
        cluster_(cluster),
        natives_(natives),
        batches_(batches),
        carriers_(carriers),
        line_(line),
        probes_(probes),
        precedence_(precedence) {}

  // Withdraws the batch's carriers that may not wait, or could go where they must not.
  void Review(uint64_t serial, Batch& batch, Group& group);
  // Ends the turn of a younger gatherer that holds what the batch lacks. Returns whether it did.
  bool ReclaimFromGatherer(uint64_t serial, const Demand& demand);
  // There is no room for the batch. Returns whether it has given any back.
  bool Wait(uint64_t serial, Batch& batch, Group& group, const Demand& demand);
  // There is room for carriers that wait, and Ray should find it at its next attempt.
  void Promise(Batch& batch, Group& group, const Demand& demand, const Plan& plan);
  void DropPromise(Batch& batch);
  // Takes all that the batch has out of Ray's queue.
  void Leave(Batch& batch, Group& group);
  // The batch has ended, or waits no more.
  void Forget(uint64_t serial, Batch& batch);
  void Rerank(uint64_t serial, uint64_t renamed) {
    if (Gathers(serial)) gatherer_ = renamed;
  }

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

  bool Gathers(uint64_t serial) const { return serial == gatherer_; }
  // What it has learnt of the cluster may be out of date.
  void EndPass() { learnt_ = {}; }

 private:
  bool WaitsAsCarriers(uint64_t serial, const Batch& batch, const Group& group) const;
  std::optional<NativeSpec> WaitingCarrier(uint64_t serial, const Group& group,
                                           Bundle& bundle) const;
  void TakeTurn(uint64_t serial, Batch& batch, const Group& group);
  void PassOverFullNodes(const Batch& batch, const Group& group);
  void EndTurn();
  bool FitsWith(const Footprint& more_room, const Demand& demand);
  void StandCarriers(uint64_t serial, Batch& batch, Group& group);
  bool WouldTakePlannedRoom(const Demand& demand);
  void StandProbe(uint64_t serial, Batch& batch, Group& group, const Demand& demand);
  bool CouldTakeRoomOf(const Batch& batch, uint64_t rival);
  void WithdrawCarriers(Batch& batch, Group& group);

  Context& context_;
  Groups& groups_;
  ClusterCache& cluster_;
  NativeGroups& natives_;
  Batches& batches_;
  Carriers& carriers_;
  Line& line_;
  Probes& probes_;
  Precedence& precedence_;
  uint64_t gatherer_ = 0;
  int64_t turn_ends_ms_ = kNever;
  std::set<std::string> passed_over_;  // The nodes that the gatherer's carriers leave out.
  // Within one pass over the batches, so that a crowd costs no more than one of its kind.
  struct {
    std::set<const Shape*> behind_a_plan;
    std::set<std::vector<const Shape*>> without_probe, not_kept_out_by_gatherer;
    std::set<uint64_t> harmless_probes;
  } learnt_;
};

}  // namespace rpg
