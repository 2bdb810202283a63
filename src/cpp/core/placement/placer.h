// Gets a carrier for every bundle that lacks one, batch by batch, in the order of their serials.
// A batch that has room is planned, and its carriers are created. One that has none is offered to
// the RoomMaker, and failing that left to Waiting.
#pragma once

#include "core/placement/beacons.h"
#include "core/placement/waiting.h"
#include "core/ray/cluster_poller.h"

namespace rpg {

// It is called in the middle of a pass, so that lower priorities get only what a batch has left.
class RoomMaker {
 public:
  // Gives the batch a clearing if it can. Returns false if it cannot tell yet.
  virtual bool Weigh(uint64_t serial, Batch& batch, Group& group, const Demand& demand) = 0;
  // Whether any bundle could be preempted for that priority.
  virtual bool HasVictimsFor(int64_t priority) = 0;
  // Moves the batch's clearing forward, or ends it.
  virtual void Tend(uint64_t serial, Batch& batch, Group& group) = 0;
  // Calls the batch's clearing off.
  virtual void Forget(Batch& batch, Group& group) = 0;
  virtual void EndPass(bool over_all_batches) = 0;

 protected:
  ~RoomMaker() = default;
};

class Placer {
 public:
  Placer(Context& context, Groups& groups, Homes& homes, ClusterCache& cluster,
         NativeGroups& natives)
      : context_(context), groups_(groups), homes_(homes), cluster_(cluster), natives_(natives) {}

  // Places new bundles as one batch.
  void Add(Group& group, const std::vector<Bundle*>& bundles);
  // Takes up a group that was loaded from the store.
  void Recover(Group& group);
  // The group's priority has changed.
  void Rerank(const Group& group);
  void Forget(const std::string& group_id) { batches_.Forget(group_id); }

  void On(const NativeEvent& event);
  // The pending bundles whose batch someone has taken out of Ray's queue.
  std::vector<Home> TakeCancelled() { return std::exchange(cancelled_, {}); }
  void OnSnapshot();
  // Advances the dirty batches, from whatever is now true of each.
  void Advance(RoomMaker& room_maker);

  Urgency urgency() const;
  const Batches& batches() const { return batches_; }
  Batches& batches() { return batches_; }
  Carriers& carriers() { return carriers_; }
  Openings& openings() { return openings_; }
  Waiting& waiting() { return waiting_; }
  Withdrawals& withdrawals() { return withdrawals_; }

 private:
  void Cancel(const Group& group, uint64_t serial);
  bool WantsRoom(uint64_t serial) const;
  void Reconsider(RoomMaker& room_maker);
  void Advance(uint64_t serial, Batch& batch, Group& group, RoomMaker& room_maker);
  // Has lower priorities wait for the batch, for a while. Returns whether they still do.
  bool Undecided(uint64_t serial, Batch& batch);
  bool BehindTheUndecided(uint64_t serial);
  void OnNoRoom(uint64_t serial, Batch& batch, Group& group, const Demand& demand,
                RoomMaker& room_maker);
  void ForgoDeadNodes(Batch& batch, Group& group, RoomMaker& room_maker);
  void JudgeLanded(uint64_t serial, Batch& batch, Group& group, Bundle& bundle);
  bool LeavesRoomForTheRest(uint64_t serial, const Batch& batch, Group& group, const Bundle& first,
                            const std::string& node_id) const;
  void HandOver(uint64_t serial, Batch& batch);
  bool AssignNodes(uint64_t serial, Batch& batch, Group& group, RoomMaker& room_maker);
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
  Openings openings_{cluster_};
  Precedence precedence_{groups_, cluster_, batches_, openings_};
  Gathering gathering_{context_, groups_, cluster_, batches_};
  Withdrawals withdrawals_{groups_,   cluster_, natives_, batches_,
                           carriers_, line_,    probes_,  precedence_};
  Waiting waiting_{context_, cluster_, natives_,    batches_,   carriers_,
                   line_,    probes_,  precedence_, gathering_, withdrawals_};
  Beacons beacons_{context_, groups_, cluster_, natives_, batches_, line_.budget()};
  std::vector<Home> cancelled_;
  // Within one Advance: the shapes, which are each of one group, that cannot be planned together.
  std::set<std::vector<const Shape*>> no_room_, in_the_way_;
  bool awaits_room_ = false, all_advanced_ = false, held_up_ = false;
};

}  // namespace rpg
