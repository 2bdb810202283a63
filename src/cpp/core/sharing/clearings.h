// Makes room for a batch, and sees that the batch gets it.
//
//   1. The victims are marked, and each member is aimed at a node. Nobody has been told yet.
//   2. It begins once the moved bundles' replacements are READY, and nothing that waits in Ray's
//      queue could take the room. The victims drain, and those that can hand their carriers over.
//   3. Each other member gets a carrier when its node has room, and keeps it.
//
// If anything changes on the way, it is planned again with the victims that it has, or called off.
#pragma once

#include "core/sharing/clearing_checks.h"
#include "core/sharing/clearing_planner.h"

namespace rpg {

class Clearings final : public RoomMaker {
 public:
  Clearings(Context& context, Groups& groups, ClusterCache& cluster, Placer& placer,
            Prospects& prospects, Yields& yields)
      : context_(context),
        groups_(groups),
        cluster_(cluster),
        placer_(placer),
        batches_(placer.batches()),
        prospects_(prospects),
        yields_(yields) {}

  // Takes up those that were loaded from the store.
  void Recover();
  // Acts on what has happened to victims and moves.
  void Advance();
  // Whether the bundle may be about to become an heir, which work that is sent to it would prevent.
  bool MayYetInherit(const Group& group, const Bundle& bundle) const;

  bool Weigh(uint64_t serial, Batch& batch, Group& group, const Demand& demand) override {
    return planner_.Weigh(serial, batch, group, demand);
  }
  bool HasVictimsFor(int64_t priority) override { return prospects_.AnyToPreemptFor(priority); }
  void Tend(uint64_t serial, Batch& batch, Group& group) override;
  void Forget(Batch& batch, Group& group) override { bookings_.CallOff(batch, group); }
  void EndPass(bool over_all_batches) override;

 private:
  uint64_t SerialFor(const Bundle& victim);
  bool Aim(uint64_t serial, Batch& batch, Group& group);
  void Begin(Batch& batch, Group& group);
  bool FitsElsewhere(Batch& batch, Group& group);
  void TakeRoom(Batch& batch, Group& group);

  Context& context_;
  Groups& groups_;
  ClusterCache& cluster_;
  Placer& placer_;
  Batches& batches_;
  Prospects& prospects_;
  Yields& yields_;
  Bookings bookings_{groups_, cluster_, batches_, placer_.openings(), prospects_, yields_};
  ClearingChecks checks_{context_, cluster_, batches_, prospects_, yields_, bookings_};
  ClearingPlanner planner_{context_, cluster_, placer_, batches_, prospects_, yields_, bookings_};
  // Within one pass: the shapes for which no room is free.
  std::set<std::vector<const Shape*>> none_free_;
};

}  // namespace rpg
