// A process's copy of one group's table, and its own work in each bundle. Not thread-safe.
//
// Binding work checks the bundle and counts the work in one call. So once a view has applied the
// event that starts a drain, Busy lists every piece of work that this process will ever send there.
#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>
#include <vector>

#include "model/chooser.h"
#include "model/records.h"

namespace rpg {

enum class Outcome {
  kBound,
  kBoundUnplaced,  // Tell the service before submitting.
  kInvalidIndex,
  kUnknownIndex,  // Perhaps only to this view.
  kTooLarge,
  kGroupRemoved,
};

struct Binding {
  Outcome outcome = Outcome::kBound;
  uint32_t index = 0;
};

class View {
 public:
  explicit View(uint32_t salt) : chooser_(salt) {}

  // Updates may repeat or overlap. Returns the bundles that were removed, or lost their node or id.
  std::vector<uint32_t> Apply(const Update& update);
  // Loads must come in order, each after its update's table.
  void ApplyLoads(const Update& update);

  // An index of -1 means the best bundle, whether it has room or not.
  Binding Bind(int64_t index, const Resources& need);
  // Counts work in a live bundle, even a draining one, and says whether it is live. The caller
  // must not have acknowledged that drain, unless the work may be lost.
  bool Take(uint32_t index, const Resources& need);
  // Returns whether that was this process's last work in the bundle.
  bool Release(uint32_t index, const Resources& need);
  // The service knows that this process submits to the bundle.
  void MarkUsed(uint32_t index);
  // Counts an actor until loads arrive that do: those that have heard the report `sequence`.
  void AddActor(uint32_t index, const Resources& held, uint64_t sequence);
  // What the submitting task itself holds, and keeps while it waits for its children.
  void SetOwnShare(int64_t index, const Resources& held);

  // See Chooser.
  bool SetAvailable(uint32_t index, const Resources& available) {
    return chooser_.SetAvailable(index, available);
  }

  // Up to `most` ready bundles with room, best first. Other processes' tasks are not counted.
  std::vector<uint32_t> Free(const Resources& need, size_t most);
  bool HasRoom(uint32_t index, const Resources& need) const;
  // As Bind would choose, or the first if none of them is left.
  uint32_t BestAmong(const Resources& need, const std::vector<uint32_t>& indexes) const;
  // Whether a bundle that takes work is large enough.
  bool CouldHold(const Resources& need) { return chooser_.Choose(need).has_value(); }
  bool AnyCouldHold(const Resources& need, const std::vector<uint32_t>& indexes) const {
    const auto holds = [&](uint32_t index) { return !chooser_.Among(need, {index}).empty(); };
    if (std::any_of(indexes.begin(), indexes.end(), holds)) return true;
    const std::vector<uint32_t> all = AnsweringTo(indexes);
    return std::any_of(all.begin(), all.end(), holds);
  }
  // The bundles in that state that are large enough, in order.
  std::vector<uint32_t> LargeEnough(const Resources& need, BundleState state) const;

  const GroupRecord& group() const { return group_; }
  // Null unless the bundle is live.
  const BundleRecord* Find(int64_t index) const;
  std::vector<uint32_t> Indexes(bool with_draining) const;
  // The live bundles that answer to those indexes, in order. In a FIXED group replacements do too.
  std::vector<uint32_t> AnsweringTo(const std::vector<uint32_t>& indexes) const;
  std::vector<uint32_t> Busy() const;
  // For a report's field of that name.
  uint64_t ClearVersion() const;
  uint32_t ActorsIn(uint32_t index) const;
  bool HasDraining() const { return draining_ > 0 || !evicted_.empty(); }
  // Whether the bundle's carrier outlives it, so that its work ends only if it is made to.
  bool GivesAway(uint32_t index) const { return given_away_.count(index) != 0; }
  // Whether it drains, or went, because it was preempted or moved.
  bool WasOusted(uint32_t index) const { return ousted_.count(index) != 0; }
  std::string WhyInvalid(int64_t index) const;

 private:
  struct Slot {
    BundleRecord record;
    Resources capacity;
    // As the service counts them, and this process's that it has yet to.
    Resources actor_load, unheard_load;
    uint32_t actors = 0, unheard_actors = 0;
  };

  // Removes the bundles that a whole table does not have.
  void KeepOnly(const std::vector<BundleRecord>& records, std::vector<uint32_t>& lost);
  void Put(const BundleRecord& record, std::vector<uint32_t>& lost);
  void CountUnheard(uint32_t index, const Resources& held, int sign);
  void SetActors(uint32_t index, Slot& slot);

  GroupRecord group_;
  std::unordered_map<uint32_t, Slot> slots_;
  // Outstanding pieces, in the bundles that have any.
  std::unordered_map<uint32_t, uint64_t> work_;
  // By the sequence of the report that tells of each.
  std::multimap<uint64_t, std::pair<uint32_t, Resources>> unheard_;
  uint64_t heard_ = 0;
  size_t draining_ = 0;
  // An evicted bundle is as good as removed, but the service waits to hear that its work has ended.
  std::set<uint32_t> evicted_, given_away_, ousted_;
  int64_t own_index_ = -1;
  Resources own_share_;
  Chooser chooser_;
};

}  // namespace rpg
