#include "sim/settled_queues.h"

namespace rpg::sim {

Quota QuotaFor(const QueueBooks& books, const GroupRecord& group, const BundleRecord& first,
               const std::vector<const BundleSpec*>& batch) {
  Quota quota;
  const bool moves = IsMove(first) && TakesWork(first.state);
  const bool is_new = first.batch != kMovedBatch && !(moves && first.replaces->node_drains);
  const bool may_pass =
      (moves && first.replaces->drain_timeout_s <= books.SettingsOf(group).max_notice_s) ||
      first.succeeds || HasInherited(first);
  const auto others = [&](const QueueBooks::Test& counts) {
    return [&, counts](const GroupRecord& of, const BundleRecord& each) {
      return counts(of, each) && !(of.id == group.id && each.batch == first.batch &&
                                   each.node_ids.empty() && !each.used);
    };
  };
  const auto is_charged = [&](const GroupRecord& of, const BundleRecord& each) {
    return books.HasRoom(of, each) || each.batch == kMovedBatch || each.succeeds ||
           HasInherited(each) || (IsMove(each) && each.replaces->node_drains);
  };
  const auto judge = [&](const auto& exceeds) {
    quota.barred |= is_new && exceeds(others(QueueBooks::Stays)) && !may_pass;
    quota.may_be_barred |= is_new && exceeds(others(is_charged));
    quota.is_short |= is_new && exceeds(others([](auto&, auto&) { return true; }));
  };
  judge([&](const QueueBooks::Test& counts) {
    return books.ledger().ExceedsJobsLimit(group, batch, /*are_counted=*/false, counts);
  });
  quota.may_be_outranked = quota.is_short;
  for (const auto& name : books.named()) {
    double need = 0;
    for (const BundleSpec* spec : batch) need += AmountOf(*spec, name);
    if (need == 0) continue;
    quota.may_be_outranked = true;
    judge([&](const QueueBooks::Test& counts) {
      const auto is_fixed = [&](const GroupRecord& of, const BundleRecord& each) {
        return counts(of, each) && !IsPreemptible(of);
      };
      return need + books.Sum(group, name, counts) > books.LimitOf(group, name) + kSlip ||
             (!IsPreemptible(group) && need + books.Sum(group, name, is_fixed) >
                                           books.ShareOf(group, name).guarantee + kSlip);
    });
  }
  return quota;
}

bool MustReclaim(const QueueBooks& books, const GroupRecord& taker, const BundleSpec& need,
                 const GroupRecord& holder, const BundleSpec& held) {
  const auto has_room = [&](auto& of, auto& each) { return books.HasRoom(of, each); };
  bool within_guarantee = true, above_guarantee = true, ends_at_its_share = true, any = false;
  for (const auto& name : books.named()) {
    if (AmountOf(need, name) == 0) continue;
    const double total = books.Sum(taker, name, has_room) + AmountOf(need, name);
    const FairShare own = books.ShareOf(taker, name), other = books.ShareOf(holder, name);
    if (total > own.share + 0.00001) return false;
    within_guarantee &= total < own.entitled + 0.00001;
    if (AmountOf(held, name) == 0) continue;
    const double has = books.Sum(holder, name, QueueBooks::Stays);
    any = true;
    above_guarantee &= has > other.entitled + kSlip;
    ends_at_its_share &=
        has > other.share + kSlip && has - AmountOf(held, name) > other.Kept() - 0.00001;
  }
  return any && (within_guarantee ? above_guarantee : ends_at_its_share);
}

}  // namespace rpg::sim
