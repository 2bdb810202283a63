// One group's bundle table and event log. Every change to a record goes through here, which is
// how it comes to be stored and published.
#pragma once

#include <array>
#include <deque>

#include "core/state/job.h"
#include "core/state/shape.h"
#include "core/step/context.h"
#include "model/ids.h"

namespace rpg {

struct Bundle {
  BundleRecord record;
  std::shared_ptr<const Shape> shape;
  Footing footing = Footing::kNone;
};

class Group {
 public:
  Group(Context& context, GroupRecord record) : context_(context), record_(std::move(record)) {}

  const GroupRecord& record() const { return record_; }
  // Without a large last spec, which no caller needs.
  GroupRecord PublicRecord() const;
  const std::string& id() const { return record_.id; }
  const GroupSettings& settings() const { return record_.settings; }
  int64_t priority() const { return PriorityOf(record_); }
  bool removed() const { return record_.state == GroupState::kRemoved; }
  // Its queue's. Null while no queues are set.
  Account* account() const { return account_; }
  // The same, but also null if the queues name none of those resources.
  Account* AccountFor(const Resources& resources) const {
    return account_ != nullptr && account_->queues.NameAnyOf(resources) ? account_ : nullptr;
  }
  Account* AccountFor(const Bundle& bundle) const {
    return AccountFor(bundle.shape->whole().resources);
  }
  // Null unless it was created in a job that has settings of its own.
  Job* job() const { return job_.get(); }
  Charge ChargeFor(const Bundle& bundle) const {
    return ChargeOf(record_, bundle.record, bundle.footing);
  }

  // The live bundles, and the latest removed ones.
  std::map<uint32_t, Bundle>& bundles() { return bundles_; }
  const std::map<uint32_t, Bundle>& bundles() const { return bundles_; }
  Bundle* Find(int64_t index);
  const Bundle& At(uint32_t index) const { return bundles_.at(index); }
  Bundle* FindLive(int64_t index);
  uint32_t Count(BundleState state) const { return counts_[static_cast<int>(state)]; }
  size_t LiveCount() const { return bundles_.size() - Count(BundleState::kRemoved); }
  // What counts against the limits: of the live bundles, and of their shapes, each once.
  size_t own_weight() const { return own_weight_; }
  size_t shared_weight() const { return removed() ? 0 : shapes_weight_ + last_spec_weight_; }
  // The part of its own weight that is not placed.
  size_t waiting_weight() const { return waiting_weight_; }
  // Of the live bundles that are placed, or of those that are not.
  Resources Sum(bool placed) const;
  bool HasShape(const BundleSpec& spec) const { return shapes_.count(&spec) != 0; }
  // The indexes that take work: all of them, and by spec.
  std::vector<uint32_t> WorkingIndexes() const;
  const std::map<BundleSpec, std::set<uint32_t>>& by_spec() const { return by_spec_; }
  const std::set<uint32_t>& draining() const { return draining_; }
  // The replacements whose old bundles have yet to drain.
  const std::set<uint32_t>& moves() const { return moves_; }
  // The bundle that is to take that one's carrier id, if any is.
  std::optional<uint32_t> SuccessorOf(uint32_t index) const;
  const std::set<uint32_t>& probes() const { return probes_; }
  // The processes that may submit work, by worker id.
  const std::map<std::string, Process>& submitters() const { return submitters_; }
  // Whether it is removed and nothing of it is left in Ray but, perhaps, the anchor.
  bool Finished() const;

  Bundle& Append(const BundleSpec& spec, uint32_t batch, std::optional<Transfer> transfer = {},
                 std::optional<Replacing> replaces = {}, std::string reused_carrier = "");
  // Replaces a bundle's record, as an event with the next version.
  void Publish(Bundle& bundle, BundleRecord record);
  // The same for a change that no view needs, which is only stored.
  void Note(Bundle& bundle, BundleRecord record);
  void Configure(const Sharing& changes);
  // Adds its bundles to its queue's account, which must not have them yet.
  void OpenAccount(Queues& queues);
  // The same for its job's sums.
  void JoinJob(std::shared_ptr<Job> job);
  void SetFooting(uint32_t index, Footing footing);
  void SetRest(Rest rest);
  void SetState(GroupState state);
  void MarkClosing();
  void MarkUsed(Bundle& bundle);
  // The carrier of a removed bundle is gone. This may drop any released bundle from the table.
  void MarkReleased(Bundle& bundle);
  void RememberSpec();
  // With a new serial, or again with one that has ended.
  uint32_t StartProbe(std::optional<uint32_t> again = {});
  void EndProbe(uint32_t serial);
  void Join(const Process& process);
  void Leave(const std::string& worker_id);

  // The events after `since`, or a whole table if the log does not reach back that far.
  Update UpdateSince(uint64_t since, bool with_removed = false) const;

  Change TakeChange();
  Change Whole() const;
  void Replay(const Change& change, bool compaction);

 private:
  Bundle& Put(BundleRecord record);
  void Tally(const Bundle& bundle, int sign);
  bool IsCounted() const { return account_ != nullptr || job_ != nullptr; }
  void Recharge(const Bundle& bundle, const Charge& before);
  std::shared_ptr<const Shape> ShapeOf(const BundleRecord& record, const Bundle& before) const;
  void Log(const Bundle& bundle);
  void NoteCause(BundleRecord& record) const;
  // Changes that no effect depends on wait for the next store.
  void Touch(bool urgent);

  Context& context_;
  GroupRecord record_;
  Account* account_ = nullptr;
  std::shared_ptr<Job> job_;
  std::map<uint32_t, Bundle> bundles_;
  std::array<uint32_t, 5> counts_{};
  std::map<BundleSpec, std::set<uint32_t>> by_spec_;
  // The live bundles' shapes, and how many have each.
  struct Alike {
    std::shared_ptr<const Shape> shape;
    size_t live = 0, placed = 0;
  };
  std::map<const BundleSpec*, Alike, BySpec> shapes_;
  size_t own_weight_ = 0, waiting_weight_ = 0, shapes_weight_ = 0, last_spec_weight_ = 0;
  bool last_spec_stored_ = false;
  std::set<uint32_t> draining_, moves_, probes_;
  std::map<uint32_t, uint32_t> successors_;
  std::deque<uint32_t> released_;
  std::map<std::string, Process> submitters_;
  std::deque<BundleRecord> log_;  // Without large selectors, which it would keep alive.
  uint64_t log_since_ = 0;        // The log has every event after this version.
  Change change_;
};

inline std::string CarrierOf(const Group& group, const Bundle& bundle) {
  return CarrierOf(group.id(), bundle.record);
}

// `sharing`, with the settings that `changes` gives in place of its own.
Sharing Changed(Sharing sharing, const Sharing& changes);

using Groups = std::map<std::string, Group>;
using Cordons = std::map<std::string, Cordon>;  // By node id.

inline Group* FindGroup(Groups& groups, const std::string& id) {
  auto it = groups.find(id);
  return it == groups.end() ? nullptr : &it->second;
}

}  // namespace rpg
