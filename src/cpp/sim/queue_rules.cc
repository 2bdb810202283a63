// The ledger's rules for queues.
#include <cmath>

#include "core/step/context.h"
#include "sim/queue_books.h"

namespace rpg::sim {

double Ledger::NoticeFor(const Table& table, const BundleRecord& record) const {
  return QueueBooks(*this, {}).NoticeFor(table.group, *record.spec);
}

void Ledger::HastenForQueues(const Table& table, Row& row, const BundleRecord& record,
                             int64_t step_ms) {
  const double notice_s = NoticeFor(table, record);
  if (queues_.empty() || std::isinf(notice_s)) return;
  const int64_t deadline_ms = step_ms + std::llround(notice_s * 1000);
  if (deadline_ms >= row.deadline_ms ||
      (record.drain_deadline_ms != deadline_ms && !(notice_s == 0 && HasEnded(record)))) {
    return;
  }
  const auto& party = record.cause ? record.cause->for_group : std::nullopt;
  const bool for_another_queue =
      party && record.cause->origin == Origin::kScheduler && IsPreemptible(table.group);
  if (!for_another_queue && !(IsOusted(record) && !record.yields->group_id.empty())) return;
  world_.Note(IsOusted(record) ? "notice shortened" : "drain cut short for a queue");
  row.deadline_ms = deadline_ms;
}

// What was admitted under other settings may still arrive.
void Ledger::CheckAdmission(const Table& table, const BundleRecord& record) {
  if (record.added_ms <= unsettled_ms_) return;
  const QueueBooks books(*this, capacity);
  const GroupRecord& group = table.group;
  const auto is_fixed = [](const GroupRecord& of, const BundleRecord& each) {
    return QueueBooks::Stays(of, each) && !IsPreemptible(of);
  };
  for (const auto& name : books.named()) {
    if (AmountOf(*record.spec, name) == 0) continue;
    const double held = books.Sum(group, name, QueueBooks::Stays),
                 limit = books.LimitOf(group, name);
    if (held > limit + kSlip) world_.Fail(group.id + " took its queue above its limit");
    if (held > limit - kSlip) world_.Note("queue at its limit");
    // The default queue's guarantee may have shrunk with the cluster since.
    if (!IsPreemptible(group) && QueueOf(group) != kDefaultQueue &&
        books.Sum(group, name, is_fixed) > books.ShareOf(group, name).guarantee + kSlip) {
      world_.Fail(group.id + " is not preemptible, and took more than its queue's guarantee");
    }
  }
}

std::string Ledger::WhyNotReclaimable(const Table& table, const BundleRecord& victim) const {
  const QueueBooks books(*this, capacity);
  const Table& taker = tables_.at(victim.yields->group_id);
  const uint32_t batch = taker.rows.at(victim.yields->index).record.batch;
  const auto is_member = [&](const GroupRecord& of, const BundleRecord& each) {
    return of.id == taker.group.id &&
           (each.index == victim.yields->index || (each.batch == batch && batch != kMovedBatch));
  };
  const auto had = [&](const GroupRecord& of, const BundleRecord& each) {
    const std::string id = CarrierOf(of.id, each);
    const bool is_landing = each.node_ids.empty() && gcs_.Registered(id) &&
                            (gcs_.Placed(id) || world_.now() - gcs_.Find(id)->created_ms < 100);
    return IsArriving(each) || is_landing ||
           (!each.node_ids.empty() && !(IsOusted(each) && !each.yields->group_id.empty()));
  };
  bool within_guarantee = true, above_guarantee = false, ends_at_its_share = false;
  for (const auto& name : books.named()) {
    if (books.Sum(taker.group, name, is_member) == 0) continue;
    const double total = books.Sum(taker.group, name, [&](auto& of, auto& each) {
      return is_member(of, each) || QueueBooks::Stays(of, each);
    });
    const FairShare own = books.ShareOf(taker.group, name),
                    other = books.ShareOf(table.group, name);
    if (total > own.share + kSlip) return " was reclaimed for a queue that ends above its share";
    within_guarantee &= total < own.entitled + kSlip;
    if (AmountOf(*victim.spec, name) == 0) continue;
    double before = books.Sum(table.group, name, had);
    for (const auto& [id, each] : ousted_) {
      if (QueueOf(tables_.at(id).group) == QueueOf(table.group))
        before += AmountOf(*each.spec, name);
    }
    above_guarantee |= before > other.entitled + 0.00001;
    ends_at_its_share |=
        before > other.share && before - AmountOf(*victim.spec, name) > other.Kept() - kSlip;
  }
  if (within_guarantee)
    return above_guarantee ? "" : " was reclaimed from within its queue's guarantee";
  return ends_at_its_share ? "" : " was reclaimed from within its queue's share";
}

bool Ledger::GuardsMoreThanItsGuarantee(const Table& table, const BundleRecord& victim) const {
  const QueueBooks books(*this, capacity);
  for (const auto& name : books.named()) {
    double guarded =
        books.Sum(table.group, name, [](const GroupRecord& of, const BundleRecord& each) {
          return !IsPreemptible(of) || !MayBePreempted(of, each.index);
        });
    for (const auto& [id, other] : tables_) {
      if (QueueOf(other.group) != QueueOf(table.group) || !IsPreemptible(other.group)) continue;
      double largest = 0;
      for (const Row& row : other.rows)
        largest = std::max(largest, AmountOf(*row.record.spec, name));
      guarded += largest * MinBundlesOf(other.group);
    }
    if (victim.state == BundleState::kRemoved && !MayBePreempted(table.group, victim.index))
      guarded += AmountOf(*victim.spec, name);
    if (AmountOf(*victim.spec, name) > 0 &&
        guarded > books.ShareOf(table.group, name).entitled + 0.00001) {
      world_.Note("minimum beyond the guarantee");
      return IsPreemptible(table.group);
    }
  }
  return false;
}

}  // namespace rpg::sim
