// Gets a carrier for every bundle that lacks one, batch by batch.
//
// A batch that has room is planned, and its carriers are created pinned to their nodes. One that
// has none gives back what it holds and waits as a probe.
#pragma once

#include "core/placement/carriers.h"
#include "core/placement/probe_budget.h"
#include "core/ray/cluster_poller.h"

namespace rpg {

class Placer {
 public:
  Placer(Context& context, Groups& groups, ClusterCache& cluster, NativeGroups& natives)
      : context_(context), groups_(groups), cluster_(cluster), natives_(natives) {}

  // Places new bundles as one batch.
  void Add(Group& group, const std::vector<Bundle*>& bundles);
  // Takes up a group that was loaded from the store.
  void Recover(Group& group);
  // Marks a live bundle REMOVED and retires its carrier.
  void Remove(Group& group, Bundle& bundle) { carriers_.Remove(group, bundle); }
  void Forget(const std::string& group_id) { batches_.Forget(group_id); }

  void On(const NativeEvent& event);
  void OnSnapshot();
  // Advances the dirty batches, from whatever is now true of each.
  void Advance();

  // Bundles that will get no other carrier, by group id and index. The caller removes them.
  std::vector<std::pair<std::string, uint32_t>> TakeLost() { return carriers_.TakeLost(); }
  Urgency urgency() const;
  const Batches& batches() const { return batches_; }

 private:
  void OnProbe(Batch& batch, const NativeEvent& event);
  void MarkDrainingNodes();
  void Advance(uint64_t serial, Batch& batch, Group& group);
  bool AssignNodes(uint64_t serial, Batch& batch, Group& group);
  std::optional<Plan> FollowProbe(Batch& batch, const Demand& demand);
  bool GiveBack(Batch& batch, Group& group);
  void Wait(uint64_t serial, Batch& batch, Group& group, const Demand& demand);
  void DropProbe(Batch& batch);
  void CreateCarriers(Batch& batch, Group& group);
  void Finish(Batch& batch, Group& group);

  Context& context_;
  Groups& groups_;
  ClusterCache& cluster_;
  NativeGroups& natives_;
  Batches batches_{context_};
  Carriers carriers_{context_, cluster_, natives_, batches_};
  std::map<std::string, uint64_t> probes_;  // Each one's batch.
  ProbeBudget probe_budget_;
  // Batches between Ray placing their probe and their carriers taking its room.
  std::set<uint64_t> handing_over_;
  // Within one Advance: how many batches of a group with these shapes found no room.
  std::map<std::pair<const Group*, std::vector<const Shape*>>, size_t> no_room_;
  bool awaits_room_ = false;
};

}  // namespace rpg
