// Gets a carrier for every bundle that lacks one, batch by batch: displaced ones first, and then
// the oldest. A batch that has room is planned, and its carriers are created. One that has none is
// left to Waiting.
#pragma once

#include "core/placement/beacons.h"
#include "core/placement/waiting.h"
#include "core/ray/cluster_poller.h"

namespace rpg {

class Placer {
 public:
  Placer(Context& context, Groups& groups, Homes& homes, ClusterCache& cluster,
         NativeGroups& natives)
      : context_(context), groups_(groups), homes_(homes), cluster_(cluster), natives_(natives) {}

  // Places new bundles as one batch.
  void Add(Group& group, const std::vector<Bundle*>& bundles);
  // Takes up a group that was loaded from the store.
  void Recover(Group& group);
  void Forget(const std::string& group_id) { batches_.Forget(group_id); }

  void On(const NativeEvent& event);
  void OnSnapshot();
  // Advances the dirty batches, from whatever is now true of each.
  void Advance();

  Urgency urgency() const;
  const Batches& batches() const { return batches_; }
  Carriers& carriers() { return carriers_; }

 private:
  void MarkDrainingNodes();
  void ReconsiderTheLine();
  void Advance(uint64_t serial, Batch& batch, Group& group);
  void JudgeLanded(uint64_t serial, Batch& batch, Group& group, Bundle& bundle);
  bool LeavesRoomForTheRest(uint64_t serial, const Batch& batch, Group& group, const Bundle& first,
                            const std::string& node_id) const;
  void HandOver(uint64_t serial, Batch& batch);
  bool AssignNodes(uint64_t serial, Batch& batch, Group& group);
  // Whether the batch may wait yet for room that should be on its way.
  bool HasPatience(Batch& batch);
  void CreateCarriers(uint64_t serial, Batch& batch, Group& group);
  void Finish(Batch& batch, Group& group);

  Context& context_;
  Groups& groups_;
  Homes& homes_;
  ClusterCache& cluster_;
  NativeGroups& natives_;
  Batches batches_{context_};
  Carriers carriers_{context_, cluster_, natives_, homes_, batches_};
  Line line_{context_};
  Probes probes_{context_, cluster_, natives_, batches_, line_};
  Waiting waiting_{context_, groups_, cluster_, natives_, batches_, carriers_, line_, probes_};
  Beacons beacons_{context_, groups_, cluster_, natives_, batches_, line_.budget()};
  // Within one Advance: the shapes, which are each of one group, that cannot be planned together.
  std::set<std::vector<const Shape*>> no_room_, in_the_way_;
  bool awaits_room_ = false, all_advanced_ = false, held_up_ = false;
};

}  // namespace rpg
