#include "sim/queue_books.h"

#include <cmath>

namespace rpg::sim {

double AmountOf(const BundleSpec& spec, const std::string& resource) {
  double sum = 0;
  for (const Part& part : spec.parts)
    sum += part.resources.count(resource) != 0 ? part.resources.at(resource) : 0;
  return sum;
}

QueueBooks::QueueBooks(const Ledger& ledger, Resources capacity)
    : ledger_(ledger), capacity_(capacity.ToAmounts()) {
  for (const Queue& queue : ledger.queues()) {
    for (const auto& [name, amount] : queue.guarantee) named_.insert(name);
    for (const auto& [name, amount] : queue.limit) named_.insert(name);
  }
  for (const auto& name : named_) capacity_.try_emplace(name, 0);
}

bool QueueBooks::Name(const BundleSpec& spec) const {
  return std::any_of(named_.begin(), named_.end(),
                     [&](auto& name) { return AmountOf(spec, name) > 0; });
}

const Queue& QueueBooks::SettingsOf(const GroupRecord& group) const {
  static const Queue kDefault{kDefaultQueue, {}, {}, 1, 0, 300};
  for (const Queue& queue : ledger_.queues()) {
    if (queue.name == QueueOf(group)) return queue;
  }
  return kDefault;
}

double QueueBooks::LimitOf(const GroupRecord& group, const std::string& resource) const {
  const Amounts& limit = SettingsOf(group).limit;
  return limit.count(resource) != 0 ? limit.at(resource) : INFINITY;
}

double QueueBooks::NoticeFor(const GroupRecord& group, const BundleSpec& spec) const {
  return Name(spec) ? std::min(NoticeOf(group), SettingsOf(group).max_notice_s) : NoticeOf(group);
}

double QueueBooks::Sum(const GroupRecord& group, const std::string& resource,
                       const Test& test) const {
  double sum = 0;
  for (const auto& [id, table] : ledger_.tables()) {
    if (QueueOf(table.group) != QueueOf(group)) continue;
    for (const auto& [record, deadline_ms] : table.rows) {
      if (record.state != BundleState::kRemoved && test(table.group, record))
        sum += AmountOf(*record.spec, resource);
    }
  }
  return sum;
}

FairShare QueueBooks::ShareOf(const GroupRecord& group, const std::string& resource) const {
  Amounts demands;
  for (const auto& [id, table] : ledger_.tables()) {
    for (const auto& [record, deadline_ms] : table.rows) {
      const bool has_replacement =
          IsOusted(record) && (record.yields->replacement || !record.yields->group_id.empty());
      const bool lingers = record.state == BundleState::kDraining && !IsHandedBack(record) &&
                           !has_replacement && !IsOnADrainingNode(record);
      const bool is_being_transferred =
          IsArriving(record) && record.nominated_nodes.empty() && !record.replaces;
      if (lingers || (TakesWork(record.state) && !IsMove(record) && !is_being_transferred))
        demands[QueueOf(table.group)] += AmountOf(*record.spec, resource);
    }
  }
  return FairShares(ledger_.queues(), resource, capacity_.at(resource), demands)[QueueOf(group)];
}

}  // namespace rpg::sim
