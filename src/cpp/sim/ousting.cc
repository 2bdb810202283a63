// The ledger's rules for bundles that go although their owner did not ask.
#include <algorithm>
#include <cmath>

#include "core/step/context.h"
#include "sim/queue_books.h"

namespace rpg::sim {

bool Ledger::MayEndUnasked(Table& table, Row& row, const BundleRecord& record, int64_t step_ms) {
  double drain_s = NoticeFor(table, record);
  if (IsOusted(record)) {
    const auto replaced = table.replaced.find(record.index);
    if (replaced == table.replaced.end()) return false;
    if (record.yields->reason == DrainReason::kMoved)
      drain_s = replaced->second.second.value_or(drain_s);
    ousted_.emplace_back(table.group.id, record);
  } else if (table.replacements.count(record.index) != 0) {
    world_.Note("replacement dismissed");
  } else {
    return false;
  }
  row.deadline_ms = std::isinf(drain_s) ? kNever : step_ms + std::llround(drain_s * 1000);
  if (record.state == BundleState::kDraining && !IsAt(record, TransferStage::kEvicted) &&
      record.drain_deadline_ms != row.deadline_ms) {
    world_.Fail("a bundle of " + table.group.id + " did not get its notice");
  }
  return true;
}

void Ledger::ShortenNotice(Row& row, const BundleRecord& record, const Mandate& mandate) {
  if (row.record.state != BundleState::kDraining || !IsOusted(row.record) ||
      row.record.yields->group_id.empty() || std::isinf(*mandate.notice_s) ||
      record.drain_deadline_ms == row.record.drain_deadline_ms) {
    return;
  }
  world_.Note("notice shortened");
  row.deadline_ms =
      std::min<int64_t>(row.deadline_ms, mandate.step_ms + std::llround(*mandate.notice_s * 1000));
}

void Ledger::HastenOnCordonedNode(Row& row, const BundleRecord& record, int64_t step_ms) {
  if (record.drain_deadline_ms == row.record.drain_deadline_ms) return;
  for (const auto& node_id : record.node_ids) {
    const auto it = cordons_.find(node_id);
    const double drain_s =
        it == cordons_.end() ? INFINITY : it->second.drain_timeout_s.value_or(INFINITY);
    if (std::isinf(drain_s)) continue;
    const int64_t deadline_ms = step_ms + std::llround(drain_s * 1000);
    if (record.drain_deadline_ms == deadline_ms || (drain_s == 0 && HasEnded(record)))
      row.deadline_ms = std::min(row.deadline_ms, deadline_ms);
  }
}

void Ledger::CheckSuccession(const Table& table, const BundleRecord& successor) {
  const std::string& id = successor.transfer->carrier;
  const BundleRecord& old = table.rows.at(successor.transfer->index).record;
  world_.Note("id passed to a successor", id);
  if (old.state != BundleState::kRemoved || CarrierOf(table.group.id, old) != id ||
      table.given_up_by_owner.count(old.index) != 0) {
    world_.Fail(id + " was not its predecessor's to pass on");
  }
  heirs_[id] = {table.group.id, successor.index};
  for (const auto& [actor_id, actor] : work_.actors) {
    if (actor.placement_group_id == id && !actor.may_restart) left_behind_.insert(actor_id);
  }
}

void Ledger::CheckOusting(const Table& table, const BundleRecord& victim) {
  const auto fail = [&](const char* why) {
    world_.Fail("bundle " + std::to_string(victim.index) + " of " + table.group.id + why);
  };
  const auto& [index, by_hand] = table.replaced.at(victim.index);
  const bool moved = victim.yields->reason == DrainReason::kMoved;
  world_.Note(moved ? "bundle moved" : "bundle preempted");
  if (IsLeaving(victim)) world_.Note("victim's carrier promised");
  if (!(moved && by_hand) && !victim.yields->group_id.empty()) {
    const BundleRecord& member =
        tables_.at(victim.yields->group_id).rows.at(victim.yields->index).record;
    if (IsMove(member) && TakesWork(member.state)) return fail(" gave way to a move");
    const GroupRecord& taker = tables_.at(victim.yields->group_id).group;
    if (moved ? !IsPreemptible(table.group)
              : !MayBePreempted(table.group, victim.index) &&
                    !GuardsMoreThanItsGuarantee(table, victim)) {
      return fail(" was taken from a group that did not opt in");
    }
    if (QueueOf(taker) == QueueOf(table.group) || !QueueBooks(*this, {}).Name(*victim.spec)) {
      if (PriorityOf(taker) - PriorityOf(table.group) < (moved ? 0 : 1))
        return fail(" gave way to too low a priority");
    } else if (!moved) {
      world_.Note("bundle reclaimed");
      if (const std::string why = WhyNotReclaimable(table, victim); !why.empty())
        return fail(why.c_str());
    }
  }
  if (moved) {
    const BundleRecord& replacement = table.rows.at(index).record;
    if (table.group.settings.strategy == Strategy::kStrictPack)
      return fail(" was moved under STRICT_PACK");
    const Gcs::Native* carrier = gcs_.Find(OwnCarrierOf(table.group.id, replacement));
    const bool may_succeed =
        table.successors.count(index) != 0 && carrier != nullptr && carrier->was_placed;
    if (replacement.state == BundleState::kPending && !may_succeed)
      return fail(" drains before its replacement has room");
    if (by_hand || replacement.state != BundleState::kPending) return;
  }
  const auto ready = [](const Row& row) { return row.record.state == BundleState::kReady; };
  if (std::count_if(table.rows.begin(), table.rows.end(), ready) < MinBundlesOf(table.group) &&
      !GuardsMoreThanItsGuarantee(table, victim)) {
    fail(" took its group below min_bundles");
  }
}

bool Ledger::MayComeBack(const Table& table, const BundleRecord& before,
                         const BundleRecord& record) {
  world_.Note("victim spared");
  return before.state == BundleState::kDraining && record.state == BundleState::kReady &&
         IsOusted(before) && !IsAt(before, TransferStage::kEvicted) &&
         table.given_up_by_owner.count(record.index) == 0;
}

}  // namespace rpg::sim
