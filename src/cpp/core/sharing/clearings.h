// Makes room for a batch, and sees that the batch gets it.
//
//   1. The victims are marked, and each member is aimed at a node. Nobody has been told yet.
//   2. It begins once the moved bundles' replacements are READY, and nothing that waits in Ray's
//      queue could take the room. The victims drain, and those that can hand their carriers over.
//   3. Each other member gets a carrier when its node has room, and keeps it.
//
// If anything changes on the way, it is planned again with the victims that it has, or called off.
#pragma once

#include "core/sharing/prospects.h"
#include "core/sharing/yields.h"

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

  bool Weigh(uint64_t serial, Batch& batch, Group& group, const Demand& demand) override;
  bool HasVictimsFor(int64_t priority) override { return prospects_.AnyToPreemptFor(priority); }
  void Tend(uint64_t serial, Batch& batch, Group& group) override;
  void Forget(Batch& batch, Group& group) override { CallOff(batch, group); }
  void EndPass(bool over_all_batches) override;

 private:
  enum class Trouble { kNone, kChanged, kSetback };
  struct Victim {
    Group* group;
    Bundle* bundle;
  };

  // The live ones that still yield to it. It forgets the others.
  std::vector<Victim> VictimsOf(Batch& batch);
  uint64_t SerialFor(const Bundle& victim);
  std::vector<Bundle*> MembersOf(const Batch& batch, Group& group) const;
  // Whether this pass may look for victims for the batch.
  bool MayLook(uint64_t serial, const Batch& batch);
  bool Start(uint64_t serial, Batch& batch, Group& group, const std::vector<Bundle*>& bundles,
             const Demand& demand);
  Trouble CheckVictims(Batch& batch, const Group& group);
  Trouble CheckMembers(Batch& batch, Group& group);
  void PlanAgain(uint64_t serial, Batch& batch, Group& group);
  bool Aim(uint64_t serial, Batch& batch, Group& group);
  void Begin(Batch& batch, Group& group);
  bool FitsElsewhere(Batch& batch, Group& group);
  void TakeRoom(Batch& batch, Group& group);
  void Unaim(Batch& batch, Group& group);
  void CallOff(Batch& batch, Group& group);
  void SetBack(Group& group);
  void Book(Batch& batch, Group& group);
  void Unbook(Batch& batch);

  Context& context_;
  Groups& groups_;
  ClusterCache& cluster_;
  Placer& placer_;
  Batches& batches_;
  Prospects& prospects_;
  Yields& yields_;
  // When a pass runs out of time, the next one over all batches goes on from there.
  uint64_t resume_from_ = 0, stopped_at_ = 0;
  // Within one pass: the shapes for which no room can be made, and for which none is free.
  std::set<std::vector<const Shape*>> no_remedy_, none_free_;
};

}  // namespace rpg
