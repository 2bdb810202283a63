// What is stored and what is published. protos/ray_pg_resize/protos/records.proto defines the
// types.
#pragma once

#include <algorithm>
#include <tuple>

#include "model/resources.h"
#include "model/selector.h"
#include "protos/records.h"

namespace rpg {

inline bool TakesWork(BundleState state) { return state < BundleState::kDraining; }
// A raylet that drains grants no worker.
inline bool StartsWork(const BundleRecord& record) {
  return record.state == BundleState::kReady && !record.node_draining;
}
inline bool IsStrict(Strategy strategy) { return strategy >= Strategy::kStrictPack; }
// Whether all the group's bundles are on one node or in one domain.
inline bool MovesAsOne(const GroupSettings& settings) {
  return settings.strategy == Strategy::kStrictPack || !settings.topology_label.empty();
}
// Zero if there is no limit.
inline int MostPerNode(const GroupSettings& settings) {
  return settings.strategy == Strategy::kStrictSpread ? 1 : settings.most_per_node;
}
// Whether where one bundle may go depends on where the others are.
inline bool IsConstrained(const GroupSettings& settings) {
  return MostPerNode(settings) > 0 || MovesAsOne(settings);
}

inline bool IsAt(const BundleRecord& record, TransferStage stage) {
  return record.transfer && record.transfer->stage == stage;
}
inline bool IsArriving(const BundleRecord& record) {
  return IsAt(record, TransferStage::kArriving);
}
// Whether its carrier's id is not yet the one to send work to.
inline bool AwaitsCarrier(const BundleRecord& record) {
  return IsArriving(record) || record.succeeds;
}
inline bool IsLeaving(const BundleRecord& record) {
  return IsAt(record, TransferStage::kLeaving) || IsAt(record, TransferStage::kEvicted);
}
inline bool HasInherited(const BundleRecord& record) {
  return record.transfer && !record.transfer->carrier.empty();
}

// Whether its carrier's id is that of another bundle.
inline bool HasForeignId(const BundleRecord& record) {
  return HasInherited(record) || !record.reused_carrier.empty();
}

// When its drain's time is up, or was. It is the largest number if that is not known.
inline int64_t DeadlineOf(const BundleRecord& record) {
  if (TakesWork(record.state)) return INT64_MAX;
  return IsAt(record, TransferStage::kEvicted) ? record.transfer->evicted_ms
                                               : record.drain_deadline_ms;
}

// Whether its work has been ended, or is being.
inline bool HasEnded(const BundleRecord& record) {
  return record.state == BundleState::kRemoved || IsAt(record, TransferStage::kEvicted);
}

// Whether it replaces a bundle that drains only once this one is READY.
inline bool IsMove(const BundleRecord& record) {
  return record.replaces && !record.replaces->off_node_ids.empty();
}
// Whether the service chose to end its work, to make room or because it was moved.
inline bool IsOusted(const BundleRecord& record) {
  return !TakesWork(record.state) && record.yields &&
         record.yields->reason != DrainReason::kRequested;
}

// Whether its owner has removed it, and its carrier is on its way to a preempted group.
inline bool IsHandedBack(const BundleRecord& record) {
  return IsLeaving(record) && record.yields && record.yields->reason == DrainReason::kRequested &&
         record.yields->group_id.empty();
}

inline const Sharing& SharingOf(const GroupRecord& group) {
  static const Sharing kDefault;
  return group.sharing ? *group.sharing : kDefault;
}
inline int64_t PriorityOf(const GroupRecord& group) {
  return SharingOf(group).priority.value_or(0);
}
inline bool IsPreemptible(const GroupRecord& group) {
  return SharingOf(group).preemptible.value_or(false);
}
inline bool MayBePreempted(const GroupRecord& group, uint32_t index) {
  const auto& offered = SharingOf(group).offered;
  return offered ? std::binary_search(offered->indexes.begin(), offered->indexes.end(), index)
                 : IsPreemptible(group);
}
// Whether any of its bundles may be moved or preempted.
inline bool GivesWay(const GroupRecord& group) {
  const auto& offered = SharingOf(group).offered;
  return IsPreemptible(group) || (offered && !offered->indexes.empty());
}
inline int64_t MinBundlesOf(const GroupRecord& group) {
  return SharingOf(group).min_bundles.value_or(0);
}
inline double NoticeOf(const GroupRecord& group) { return SharingOf(group).notice_s.value_or(30); }

inline constexpr char kDefaultQueue[] = "default";
inline std::string QueueOf(const GroupRecord& group) {
  return SharingOf(group).queue.value_or(kDefaultQueue);
}

// Whether its work knows nothing of bundles that come and go, and the job is named in its place.
inline bool IsAJobsOwn(const GroupSettings& settings) {
  return settings.role == Role::kWork || settings.role == Role::kFixed;
}
inline std::string NameOf(const GroupSettings& settings) {
  return IsAJobsOwn(settings) ? "job-" + settings.job_id : settings.name;
}
inline uint32_t OriginOf(const BundleRecord& record) {
  return record.origin.value_or(record.index);
}

inline Party PartyOf(const GroupRecord& group) {
  return {group.id, NameOf(group.settings), PriorityOf(group), group.settings.job_id,
          SharingOf(group).queue.value_or("")};
}

// The `batch` of a bundle that has been displaced.
constexpr uint32_t kMovedBatch = 0xFFFFFFFF;

inline auto Key(const Part& part) { return std::tie(part.resources, part.label_selector); }
inline bool operator<(const Part& a, const Part& b) { return Key(a) < Key(b); }
inline bool operator==(const Part& a, const Part& b) { return Key(a) == Key(b); }

inline auto Key(const Queue& queue) {
  return std::tie(queue.name, queue.guarantee, queue.limit, queue.weight, queue.priority,
                  queue.max_notice_s);
}
inline bool operator==(const Queue& a, const Queue& b) { return Key(a) == Key(b); }

inline auto Key(const BundleSpec& spec) { return std::tie(spec.parts, spec.strategy); }
inline bool operator<(const BundleSpec& a, const BundleSpec& b) { return Key(a) < Key(b); }
inline bool operator==(const BundleSpec& a, const BundleSpec& b) { return Key(a) == Key(b); }

}  // namespace rpg
