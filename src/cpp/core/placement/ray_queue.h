// Keeps what stands in Ray's queue in step with the batches that lack room. ray_queue.cc puts them
// there, and withdrawals.cc takes out what is in the way, since Ray knows nothing of their order.
//
// Room that is let go on a busy cluster is lost to queued tasks. So a lone bundle that has rivals
// waits as its own carrier. Without any it is left to the planner, which knows of its siblings. A
// gang must hold nothing, and waits as a probe, whose room is handed over to the carriers. If that
// room is lost on the way, the gang gathers.
#pragma once

#include "core/placement/beacons.h"
#include "core/placement/gathering.h"
#include "core/placement/precedence.h"

namespace rpg {

class RayQueue : SchedulerPart {
 public:
  RayQueue(const SchedulerPart& shared, Carriers& carriers, Reservations& reservations,
           Precedence& precedence)
      : SchedulerPart(shared),
        carriers_(carriers),
        reservations_(reservations),
        precedence_(precedence) {}

  // Withdraws the batch's carriers that may not wait, or could go where they must not.
  void Review(Batch& batch);
  // There is no room for the batch. Returns whether it has given any back.
  bool Wait(Batch& batch, const Demand& demand);
  // There is room for carriers that wait, and Ray should find it at its next attempt.
  void Promise(Batch& batch, const Demand& demand, const Plan& plan);
  // A batch whose carriers are being withdrawn has no place in Ray's queue, and cannot take room
  // yet. This keeps the room that it fits from younger batches until they have gone.
  void KeepRoomWhileLeaving(Batch& batch);
  // Takes all that the batch has out of Ray's queue.
  void Leave(Batch& batch);
  // The batch is about to take room, and lets go of its probe for that.
  void HandOver(Batch& batch);
  // The batch gives up its promise and its turn at gathering.
  void Forgo(Batch& batch);

  // These withdraw what is in a batch's way, and return whether it has gone: the carriers that Ray
  // could place against the group's strategy, and younger batches that could take that room.
  bool ClearGroup(Batch& batch, bool has_room);
  bool ClearWay(Batch& batch, const Footprint& room);
  // The same for all that could take the room which is being made.
  bool ClearNominatedNodes();
  // Ray can move a carrier to where it clashes with a sibling that waited with work. The sibling
  // must be the one to stay, so this withdraws it, and returns whether its fate is known.
  bool ClearForDisplaced(Group& group);
  // Withdraws the carriers at the front of Ray's queue that hold up all that is behind them.
  // Returns whether there were any.
  bool StepAside();

  // Whether Ray can put none of the group's carriers where a bundle that it is given would clash.
  bool IsReadyForHeirs(const Group& group, const Batch* heirs = nullptr) const;

  // Takes the news of any carrier, probe or beacon.
  void On(const NativeEvent& event);
  void EndPass(bool over_all_batches);
  // The batches that have a place in line and come after that rank, in order.
  std::vector<Batch*> InLineAfter(const Rank& rank);
  // Some batch that beacons show may no longer need them.
  void OnShownLess() { beacons_.MarkStale(); }
  bool HasBeacons() const { return !beacons_.empty(); }
  Probes& probes() { return probes_; }
  Gathering& gathering() { return gathering_; }

 private:
  bool WaitsAsCarriers(const Batch& batch) const;
  bool IsLeftToThePlanner(const Batch& batch, const Demand& demand);
  bool HasRivals(const Batch& batch, const Resources& need);
  bool CallsOthersIntoLine(Batch& batch);
  std::optional<NativeSpec> WaitingCarrier(const Batch& batch, Bundle& bundle) const;
  Line::Place PlaceFor(const Batch& batch, const Demand& demand) const;
  void WaitOutOfLine(Batch& batch);
  void StandCarriers(Batch& batch);
  void StandProbe(Batch& batch, const Demand& demand);
  bool WouldTakePlannedRoom(const Demand& demand);
  void WithdrawCarriers(Batch& batch);
  // Whether Ray could still place a carrier that is being withdrawn.
  bool MayYetLand(const Group& group) const;
  bool KeepsOut(Batch& batch);
  bool CouldTakeRoomOf(const Batch& batch, const Batch& rival);

  Carriers& carriers_;
  Reservations& reservations_;
  Precedence& precedence_;
  Line line_{context_};
  Probes probes_{*this, line_};
  Beacons beacons_{*this, line_.budget()};
  Gathering gathering_{*this};
  std::set<BatchId> left_to_planner_;
  // Within one pass over the batches, so that a crowd costs no more than one of its kind.
  struct {
    std::set<const Shape*> behind_a_plan;
    std::set<std::vector<const Shape*>> without_probe;
    std::set<BatchId> harmless_probes;  // They cannot take the room that is planned.
    std::optional<std::map<std::string, Rank>> last_in_line;  // By the resource that it asks for.
  } learnt_;
};

}  // namespace rpg
