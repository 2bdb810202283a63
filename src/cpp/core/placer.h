// Gets a carrier for every bundle that lacks one, batch by batch, and takes carriers away.
//
// A batch that has room is planned, and its carriers are created pinned to their nodes. One that
// has none gives back what it holds and waits as a probe. Each event only notes what is now true
// and advances the batch from there, so recovery needs no path of its own.
#pragma once

#include "core/natives.h"
#include "core/planner.h"

namespace rpg {

class Placer {
 public:
  Placer(Context& context, Groups& groups, Cluster& cluster, Natives& natives)
      : context_(context), groups_(groups), cluster_(cluster), natives_(natives) {}

  // Places new bundles as one batch.
  void Add(Group& group, const std::vector<Bundle*>& bundles);
  // Takes up a group that was loaded from the store.
  void Recover(Group& group);
  // Marks a live bundle REMOVED and retires its carrier.
  void Remove(Group& group, Bundle& bundle);

  void On(const NativeEvent& event);
  void OnPicture();
  // Advances the batches that anything has happened to.
  void Advance();

  // Bundles that will get no other carrier, by group id and index. The caller removes them.
  std::vector<std::pair<std::string, uint32_t>> TakeForsaken() {
    return std::exchange(forsaken_, {});
  }

  // Whether a batch waits for a picture newer than the last, or for room that is on its way.
  bool WantsPicture() const { return wants_picture_; }
  bool AwaitsRoom() const { return awaits_room_; }
  bool HasBatches() const { return !batches_.empty(); }
  // The other bundles that a waiting bundle's batch waits for, itself included.
  const std::set<uint32_t>& BatchOf(const Bundle& bundle) const {
    return batches_.at(bundle.batch).members;
  }
  // Whether the bundle must let the group's displaced bundles choose a node or domain first.
  static bool YieldsToMove(const Group& group, uint64_t batch);

 private:
  struct Shunning {
    int refusals = 0;
    int64_t until_ms = 0;
  };
  struct Batch {
    std::string group_id;
    std::set<uint32_t> members;
    std::array<size_t, 6> carriers{};  // How many members are in each Carrier state.
    int64_t started_ms = 0;
    uint64_t doubt_op = 0;  // Only a picture newer than this can prove that there is no room.
    int64_t room_deadline_ms = kNever;
    std::map<std::string, Shunning> shunned;
    bool lost_room = false;

    std::string probe_id;
    NativeSpec probe;
    bool probe_leaving = false;
    std::vector<std::string> probe_nodes;  // Where Ray placed the probe.

    size_t Count(Carrier carrier) const { return carriers[static_cast<int>(carrier)]; }
  };

  uint64_t NewBatch(const Group& group);
  void Enlist(Bundle& bundle, uint64_t serial);
  void Dismiss(Group& group, Bundle& bundle);
  void SetCarrier(Group& group, Bundle& bundle, Carrier carrier);
  void SetSeat(Group& group, Bundle& bundle, std::vector<std::string> seat);
  std::vector<Bundle*> Members(const Batch& batch, Group& group, Carrier carrier);
  void Vacate(Group& group, Bundle& bundle);
  void Displace(Group& group, Bundle& bundle);
  void Forsake(Group& group, Bundle& bundle);
  void RenewId(Group& group, Bundle& bundle);
  void OnCarrier(Group& group, Bundle& bundle, const NativeEvent& event);
  void OnProbe(Batch& batch, const NativeEvent& event);

  // In advancing.cc.
  void Advance(uint64_t serial, Batch& batch, Group& group);
  bool Seat(uint64_t serial, Batch& batch, Group& group);
  std::optional<Plan> FollowProbe(Batch& batch, const Demand& demand);
  bool GiveBack(Batch& batch, Group& group);
  void Wait(uint64_t serial, Batch& batch, Group& group, const Demand& demand);
  void DropProbe(Batch& batch);
  void CreateCarriers(Batch& batch, Group& group);
  void Finish(Batch& batch, Group& group);

  Context& context_;
  Groups& groups_;
  Cluster& cluster_;
  Natives& natives_;
  std::map<uint64_t, Batch> batches_;  // Oldest first.
  uint64_t last_serial_ = 0;
  std::set<uint64_t> stirred_;
  std::vector<std::string> never_created_;
  std::vector<std::pair<std::string, uint32_t>> forsaken_;
  std::map<std::string, uint64_t> probes_;
  // Batches between Ray placing their probe and their carriers taking its room.
  std::set<uint64_t> handing_over_;
  // Within one Advance: how many batches of a group with these shapes found no room.
  std::map<std::pair<const Group*, std::vector<const Shape*>>, size_t> no_room_;
  bool wants_picture_ = false, awaits_room_ = false;
};

}  // namespace rpg
