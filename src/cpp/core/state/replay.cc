#include "core/state/replay.h"

#include <algorithm>

#include "model/ids.h"
#include "model/text.h"
#include "model/validation.h"

namespace rpg {
namespace {

// The settings that earlier bundles were checked against.
auto Promises(const GroupSettings& settings) {
  return std::tie(settings.strategy, settings.topology_label, settings.manager, settings.role);
}

std::string CheckGroup(const GroupRecord& group, const Group* before) {
  if (KindOf(group.id) != IdKind::kAnchor) return "its id is malformed";
  if (auto why = CheckSettings(group.settings); !why.empty()) return why;
  if (auto why = CheckSharing(SharingOf(group)); !why.empty()) return why;
  if (!IsHex(group.settings.job_id, 8)) return "its job id is malformed";
  if (group.state < GroupState::kPending || group.state > GroupState::kRemoved) {
    return "its state is unknown";
  }
  if (group.next_index > kMostIndexes) return "it has too many indexes";
  if (!group.last_spec.parts.empty() && !CheckBundle(group.last_spec, group.settings).empty()) {
    return "its last shape is invalid";
  }
  if (before == nullptr) return "";
  const GroupRecord& old = before->record();
  if (Promises(group.settings) != Promises(old.settings)) return "its settings have changed";
  if (group.version < old.version || group.next_index < old.next_index ||
      group.next_probe < old.next_probe || group.state < old.state) {
    return "it goes back in time";
  }
  return "";
}

bool IsSound(const Transfer& transfer, const BundleRecord& record) {
  if (transfer.stage < TransferStage::kArrived || transfer.stage > TransferStage::kGivenUp ||
      KindOf(transfer.group_id) != IdKind::kAnchor ||
      (HasInherited(record) && KindOf(transfer.carrier) != IdKind::kCarrier)) {
    return false;
  }
  if (record.state == BundleState::kRemoved) return true;
  if (IsLeaving(record)) return record.state == BundleState::kDraining && !record.node_ids.empty();
  return transfer.stage != TransferStage::kArriving ||
         (record.state == BundleState::kPending && !HasInherited(record));
}

bool AreNodeIds(const std::vector<std::string>& node_ids) {
  return std::all_of(node_ids.begin(), node_ids.end(), [](auto& id) { return IsHex(id, 56); });
}

bool SharesSoundly(const BundleRecord& record) {
  const auto& [yields, replaces] = std::tie(record.yields, record.replaces);
  return (record.nominated_nodes.empty() ||
          record.nominated_nodes.size() == record.spec->parts.size()) &&
         AreNodeIds(record.nominated_nodes) &&
         (!record.succeeds || (record.state == BundleState::kPending &&
                               KindOf(record.succeeds->carrier) == IdKind::kCarrier)) &&
         (!yields ||
          (yields->reason >= DrainReason::kRequested && yields->reason <= DrainReason::kMoved)) &&
         (!replaces ||
          (AreNodeIds(replaces->off_node_ids) && replaces->drain_timeout_s.value_or(0) >= 0));
}

std::string CheckRecord(const BundleRecord& record, const GroupRecord& group,
                        const BundleRecord* before) {
  if (record.index >= group.next_index) return "the group never had that index";
  if (OriginOf(record) > record.index) return "it replaces a later bundle";
  if (record.version > group.version) return "it is newer than its group";
  if (record.state < BundleState::kPending || record.state > BundleState::kRemoved) {
    return "its state is unknown";
  }
  const bool removed = record.state == BundleState::kRemoved;
  if (record.released && !removed) return "it is released but not removed";
  if (record.generation > kLastGeneration) return "its generation is unknown";
  if (const std::string& id = record.reused_carrier;
      !id.empty() && (KindOf(id) != IdKind::kCarrier || GroupOf(id) != group.id)) {
    return "its carrier's id is malformed";
  }
  if (record.transfer && !IsSound(*record.transfer, record)) return "its transfer is malformed";
  const bool placed = !record.node_ids.empty();
  if ((placed && record.node_ids.size() != record.spec->parts.size()) ||
      (TakesWork(record.state) && placed != (record.state == BundleState::kReady))) {
    return "its nodes do not match its state";
  }
  if (!AreNodeIds(record.node_ids)) return "a node id is malformed";
  if (!SharesSoundly(record)) return "its part in making room is malformed";
  if (before == nullptr) return "";
  const bool same_spec = removed ? WithoutSelectors(*before->spec) == WithoutSelectors(*record.spec)
                                 : *before->spec == *record.spec;
  if (!same_spec || before->released || record.generation < before->generation ||
      (before->state == BundleState::kRemoved && !removed)) {
    return "it contradicts its earlier record";
  }
  return "";
}

std::string Replay(Change change, bool compaction, Context& context, Groups& groups) {
  Group* group = FindGroup(groups, change.group.id);
  if (auto why = CheckGroup(change.group, group); !why.empty()) return why;
  if (!RestoreShapes(change.bundles, change.shapes)) return "a bundle's shape is missing";
  std::map<uint32_t, const BundleRecord*> latest;
  std::set<const BundleSpec*> checked;
  for (const BundleRecord& record : change.bundles) {
    const BundleRecord*& before = latest[record.index];
    const Bundle* known = group == nullptr ? nullptr : group->Find(record.index);
    if (before == nullptr && known != nullptr) before = &known->record;
    std::string why = record.spec == nullptr ? "it has no resources" : "";
    if (why.empty() && checked.insert(record.spec.get()).second) {
      why = CheckBundle(*record.spec, change.group.settings);
    }
    if (why.empty()) why = CheckRecord(record, change.group, before);
    if (!why.empty()) return "bundle " + std::to_string(record.index) + ": " + why;
    before = &record;
  }
  for (const Process& process : change.joined) {
    if (!IsHex(process.worker_id, 56) || !IsHex(process.node_id, 56)) {
      return "a submitter's id is malformed";
    }
  }
  for (uint32_t serial : change.probes_started) {
    if (serial >= change.group.next_probe) return "it has a probe that it never started";
  }
  if (group == nullptr) {
    group = &groups.try_emplace(change.group.id, context, GroupRecord{}).first->second;
  }
  group->Replay(change, compaction);
  return group->removed() && group->LiveCount() > 0 ? "it is removed but has bundles" : "";
}

}  // namespace

std::string Replay(const Entry& entry, Context& context, Groups& groups, Cordons& cordons,
                   Queues& queues) {
  if (entry.compaction) groups.clear();
  if (entry.compaction || entry.queues) {
    QueueList list = entry.queues.value_or(QueueList{});
    if (auto why = CheckQueues(list.queues); !why.empty()) return why;
    queues.Replace(std::move(list.queues));
  }
  if (entry.compaction || entry.cordons) cordons.clear();
  for (const Cordon& cordon : entry.cordons.value_or(CordonList{}).cordons) {
    if (!IsHex(cordon.node_id, 56) || !(cordon.drain_timeout_s.value_or(0) >= 0))
      return "the drain of a node is malformed";
    cordons[cordon.node_id] = cordon;
  }
  for (const Change& change : entry.changes) {
    if (auto why = Replay(change, entry.compaction, context, groups); !why.empty()) {
      return "group " + Quoted(change.group.id) + ": " + why;
    }
  }
  for (const Receipt& receipt : entry.receipts) {
    if (receipt.added_count > kMostBundles) return "a receipt lists too many bundles";
  }
  return "";
}

}  // namespace rpg
