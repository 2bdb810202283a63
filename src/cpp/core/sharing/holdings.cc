#include "core/sharing/holdings.h"

#include <algorithm>

namespace rpg {

void Holdings::Add(const ClusterCache& cluster, Holding holding) {
  const Bundle& bundle = *holding.bundle;
  const auto& node_ids = bundle.record.node_ids;
  const auto known = [&](const std::string& node_id) { return cluster.Find(node_id) != nullptr; };
  if (node_ids.empty() || !std::all_of(node_ids.begin(), node_ids.end(), known)) return;
  for (const auto& node_id : node_ids) {
    std::vector<size_t>& there = by_node[cluster.Find(node_id) - cluster.nodes().data()];
    if (there.empty() || there.back() != all.size()) there.push_back(all.size());
  }
  holding.holder = holders.size() - 1;
  holding.kept = !MayBePreempted(holders.back().group->record(), bundle.record.index);
  all.push_back(holding);
}

void Holdings::Take(size_t holding, bool moved, bool below_minimum) {
  all[holding].taken = true;
  if (all[holding].going) return;
  if (const Account* account = all[holding].account; account != nullptr && !moved) {
    const Resources& resources = all[holding].bundle->shape->whole().resources;
    StockOf(*account).allotted.Add(resources, -1);
    if (below_minimum) StockOf(*account).guarded.Add(resources, -1);
  }
  if (all[holding].overstays) return;
  Holder& holder = holders[all[holding].holder];
  ++holder.owed;
  holder.spare -= !moved || all[holding].keeps_id;
}

bool MovesByHand(const Group& group, const Bundle& bundle) {
  const auto& yields = bundle.record.yields;
  return yields && yields->replacement && group.moves().count(*yields->replacement) != 0 &&
         group.At(*yields->replacement).record.replaces->drain_timeout_s;
}

bool LeavesItsNode(const Group& group, const Bundle& bundle) {
  return MovesByHand(group, bundle) && bundle.record.yields->group_id.empty() &&
         group.At(*bundle.record.yields->replacement).record.replaces->node_drains;
}

bool IsMovable(const Group& group, const Batches& batches) {
  const GroupPlacement& placement = batches.Of(group);
  // Ray could put a sibling where a replacement is to go.
  const bool unsettled =
      placement.Unsure() || !placement.waiting.empty() || !placement.leaving.empty();
  // To a job, a move is the same loss as a preemption.
  return IsPreemptible(group.record()) && !IsAJobsOwn(group.settings()) &&
         group.settings().strategy != Strategy::kStrictPack &&
         !(IsConstrained(group.settings()) && unsettled);
}

void AddHoldings(Holdings& holdings, Group& group, const ClusterCache& cluster,
                 const Batches& batches, const Usage& usage, int64_t now_ms) {
  holdings.devices = &batches.devices;
  holdings.holders.push_back({&group, &batches.Of(group).by_node, group.priority(),
                              Policy::SpareOf(group), 0, IsMovable(group, batches)});
  int64_t& owed = holdings.holders.back().owed;
  int64_t guarded = 0;
  for (auto& [index, bundle] : group.bundles()) {
    const BundleRecord& record = bundle.record;
    if (record.node_draining || record.state == BundleState::kRemoved) continue;
    if (!IsPreemptible(group.record()) && TakesWork(record.state) &&
        !MayBePreempted(group.record(), index)) {
      continue;
    }
    const Resources& resources = bundle.shape->whole().resources;
    const Account* account = group.AccountFor(bundle);
    const int64_t notice_ms = MsIn(Policy::NoticeFor(group, bundle));
    const auto add = [&, &bundle = bundle](bool busy, bool going, int64_t wait_ms,
                                           bool overstays = false) {
      const bool keeps_id =
          group.SuccessorOf(record.index) ||
          (TakesWork(record.state) && notice_ms != kNever && usage.KeepsActors(group, bundle));
      if (account != nullptr) holdings.StockOf(*account);
      holdings.Add(cluster,
                   {0, &bundle, busy, going, false, false, keeps_id, wait_ms, account, overstays,
                    IsAJobsOwn(group.settings()) && !usage.ActorsIn(group, bundle).empty()});
    };
    if (record.state == BundleState::kDraining) {
      if (record.yields && !record.yields->group_id.empty()) continue;
      const int64_t left_ms = MsUntil(record.drain_deadline_ms, now_ms);
      if (!IsLeaving(record) && left_ms <= notice_ms) {
        add(/*busy=*/true, /*going=*/true, left_ms);
        if (account != nullptr && group.ChargeFor(bundle).allotted)
          holdings.StockOf(*account).allotted.Add(resources, -1);
      } else if (account != nullptr && IsPreemptible(group.record()) && !IsHandedBack(record)) {
        add(/*busy=*/true, /*going=*/false, notice_ms, /*overstays=*/true);
      }
    } else if (record.state == BundleState::kPending) {
      owed += record.replaces && !IsMove(record);
    } else if (record.state == BundleState::kReady && record.yields &&
               !record.yields->group_id.empty()) {
      ++owed;
    } else if (record.state == BundleState::kReady && !IsMove(record)) {
      // A move that was asked for may wait for ever, so it protects nothing.
      const bool moves = record.yields && !MovesByHand(group, bundle);
      const bool busy = usage.HasWork(group, bundle);
      add(busy, moves, busy ? notice_ms : 0);
      if (account != nullptr && IsPreemptible(group.record()) &&
          (guarded < MinBundlesOf(group.record()) || !MayBePreempted(group.record(), index))) {
        ++guarded;
        holdings.StockOf(*account).guarded.Add(resources);
      }
    }
  }
}

}  // namespace rpg
