// One group's bundle table and event log. Every change to a record goes through here, which is
// how it comes to be stored and published.
#pragma once

#include <array>
#include <deque>

#include "core/context.h"
#include "model/chooser.h"
#include "model/ids.h"

namespace rpg {

// Something that goes on one node.
struct Piece {
  Resources resources;
  Selector selector;
};

// A bundle's spec, parsed once and shared by the bundles that have it.
struct Shape {
  explicit Shape(BundleSpec from);

  BundleSpec spec;
  std::vector<Piece> parts;
  Piece whole;
};

// Where a bundle's carrier stands. This is never stored: a new service asks Ray.
enum class Carrier { kNone, kUnknown, kPlanned, kCreating, kHeld, kLeaving };

struct Bundle {
  BundleRecord record;
  std::shared_ptr<const Shape> shape;

  // The placer's.
  Carrier carrier = Carrier::kNone;
  std::vector<std::string> seat;  // The nodes that the carrier has or is meant for, by part.
  uint64_t batch = 0;             // The batch that it waits in, if it waits.

  // The occupancy's.
  Resources actor_load;
  std::set<std::string> claims;
  uint32_t busy_submitters = 0;
  uint64_t load_version = 0;
};

// A process that may submit work to the group.
struct Submitter {
  Process process;
  bool reported = false;
  uint64_t sequence = 0, version = 0;
  std::set<uint32_t> busy;
};

// The number of a group's bundles on each node.
using Seats = std::map<std::string, int>;

class Group {
 public:
  Group(Context& context, GroupRecord record) : context_(context), record_(std::move(record)) {}

  const GroupRecord& record() const { return record_; }
  const std::string& id() const { return record_.id; }
  const GroupSettings& settings() const { return record_.settings; }
  bool removed() const { return record_.state == GroupState::kRemoved; }

  // The live bundles, and the latest removed ones.
  std::map<uint32_t, Bundle>& bundles() { return bundles_; }
  const std::map<uint32_t, Bundle>& bundles() const { return bundles_; }
  Bundle* Find(int64_t index);
  Bundle* FindLive(int64_t index);
  uint32_t Count(BundleState state) const { return counts_[static_cast<int>(state)]; }
  size_t LiveCount() const { return bundles_.size() - Count(BundleState::kRemoved); }
  // The indexes that take work: all of them, and by spec.
  std::vector<uint32_t> WorkingIndexes() const;
  const std::map<BundleSpec, std::set<uint32_t>>& by_spec() const { return by_spec_; }
  const std::set<uint32_t>& draining() const { return draining_; }
  const std::set<uint32_t>& probes() const { return probes_; }
  std::map<std::string, Submitter>& submitters() { return submitters_; }
  // How many of them this service has not heard from yet.
  size_t silent_submitters() const { return silent_submitters_; }
  // Whether every submitter would follow a bundle to a carrier of another generation.
  bool CanRenewIds() const;
  bool HasRenewedIds() const;
  // Whether it is removed and nothing of it is left in Ray but, perhaps, the anchor.
  bool Finished() const;

  Bundle& Append(const BundleSpec& spec, uint32_t batch);
  // Replaces a bundle's record, as an event with the next version.
  void Publish(Bundle& bundle, BundleRecord record);
  void SetState(GroupState state);
  void MarkUsed(Bundle& bundle);
  // The carrier of a removed bundle is gone. This may drop any released bundle from the table.
  void MarkReleased(Bundle& bundle);
  void RememberSpec();
  uint32_t StartProbe();
  void EndProbe(uint32_t serial);
  void Join(const Process& process);
  // Takes the submitter's word on where it has work outstanding.
  void SetBusy(Submitter& submitter, std::set<uint32_t> busy);
  void Leave(const std::string& worker_id);
  void PublishLoad(Bundle& bundle);

  // The events after `since`, or a snapshot if the log does not reach back that far.
  Update UpdateSince(uint64_t since, bool with_removed = false) const;
  void AddLoads(Update& update, uint64_t loads_since, const std::string& worker_id) const;

  Change TakeChange();
  Change Snapshot() const;
  void Replay(const Change& change, bool snapshot);

  Seats seats;
  // Bundles whose carriers are Carrier::kUnknown. Nothing is planned while there are any.
  size_t unknown_carriers = 0;
  // The batch that displaced bundles join, in a group that must move as one.
  uint64_t moving_batch = 0;
  Chooser chooser;

 private:
  Bundle& Put(BundleRecord record);
  void Tally(const Bundle& bundle, int sign);
  void Log(const BundleRecord& record);
  // Changes that no effect depends on wait for the next store.
  void Touch(bool urgent);

  Context& context_;
  GroupRecord record_;
  std::map<uint32_t, Bundle> bundles_;
  std::array<uint32_t, 5> counts_{};
  std::map<BundleSpec, std::set<uint32_t>> by_spec_;
  std::set<uint32_t> draining_, probes_;
  std::deque<uint32_t> released_;
  std::map<std::string, Submitter> submitters_;
  size_t silent_submitters_ = 0;
  std::deque<BundleRecord> log_;
  uint64_t log_since_ = 0;  // The log has every event after this version.
  std::map<uint64_t, uint32_t> load_log_;
  uint64_t load_version_ = 1;  // Zero is for a caller that has no loads yet.
  Change change_;
};

inline std::string CarrierOf(const Group& group, const Bundle& bundle) {
  return CarrierId(group.id(), bundle.record.index, bundle.record.generation);
}

using Groups = std::map<std::string, Group>;

inline Group* FindGroup(Groups& groups, const std::string& id) {
  auto it = groups.find(id);
  return it == groups.end() ? nullptr : &it->second;
}

}  // namespace rpg
