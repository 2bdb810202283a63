// Follows each bundle's carrier through what Ray does with it, and takes carriers away.
//
// Each event only notes what is now true, and marks the bundle's batch dirty. The cycle goes on
// from there, so recovery needs no path of its own.
#pragma once

#include "core/placement/batches.h"

namespace rpg {

// Only a group that Ray could place against its strategy needs to know.
void NoteLastNode(Group& group, Bundle& bundle, const std::string& node_id);

class Carriers : SchedulerPart {
 public:
  Carriers(const SchedulerPart& shared, Homes& homes) : SchedulerPart(shared), homes_(homes) {}

  // Takes up the bundles of a group that was loaded from the store.
  void Recover(Group& group);
  // Then puts those that wait, in all groups, back in their order.
  void Requeue();
  // Marks a live bundle REMOVED and retires its carrier.
  void Remove(Group& group, Bundle& bundle);
  // Gives up the bundle's carrier, whether that is only planned or exists.
  void Release(Group& group, Bundle& bundle);
  // Takes a waiting carrier out of Ray's queue. If Ray places it first, it stays. It gets time for
  // that if Ray is `likely` to.
  void Withdraw(Group& group, Bundle& bundle, bool likely = false);
  // Releases the batch's carriers that no work may be in. Returns whether there were any.
  bool GiveBack(Batch& batch);
  void On(Group& group, Bundle& bundle, const NativeEvent& event);

  // The heir counts as being on those nodes until it inherits a carrier, or is placed anew.
  void Await(Group& group, Bundle& heir, const std::vector<std::string>& node_ids);
  // Marks the bundle REMOVED and the heir READY, or leaves that to its batch. Ray hears nothing.
  void Bequeath(Group& group, Bundle& bundle, Group& to, Bundle& heir);
  void PlaceAnew(Group& group, Bundle& heir, TransferStage why);
  // These take a bundle that awaits room in a batch, and start and end its being an heir.
  void MakeHeir(Group& group, Bundle& bundle, const Home& source);
  void Disinherit(Group& group, Bundle& heir);
  // Once the bundle that it succeeds has gone, a successor gives up its own carrier and takes that
  // one's id. Returns false while it is doing so.
  bool Succeed(Group& group, Bundle& successor);
  // The bundle's successor, if it has one, keeps its own id after all.
  void EndSuccession(Group& group, uint32_t index);
  // Sets room aside for a bundle that has no carrier. The binder then creates one.
  void Plan(Group& group, Bundle& bundle, std::vector<std::string> node_ids);

  // The carriers of removed bundles that Ray never had. The caller passes these on as news.
  std::vector<NativeEvent> TakeNeverCreated() { return std::exchange(never_created_, {}); }
  // The removed bundles whose carriers' ids Ray could be given again, with their groups' ids.
  std::vector<std::pair<std::string, BundleRecord>> TakeFreed() {
    return std::exchange(freed_, {});
  }
  // Bundles that will get no other carrier, by group id and index. The caller removes them.
  std::vector<std::pair<std::string, uint32_t>> TakeLost() { return std::exchange(lost_, {}); }

 private:
  void OnPlaced(Group& group, Bundle& bundle, const NativeEvent& event);
  void OnParked(Group& group, Bundle& bundle, Batch& batch, const NativeEvent& event);
  void Displace(Group& group, Bundle& bundle);
  void MarkLost(Group& group, Bundle& bundle);
  void RenewId(Group& group, Bundle& bundle);

  Homes& homes_;
  std::vector<NativeEvent> never_created_;
  std::vector<std::pair<std::string, BundleRecord>> freed_;
  std::vector<std::pair<std::string, uint32_t>> lost_;
};

}  // namespace rpg
