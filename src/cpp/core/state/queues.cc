#include "core/state/queues.h"

#include <algorithm>

namespace rpg {

Charge ChargeOf(const GroupRecord& group, const BundleRecord& record, Footing footing) {
  const bool works = TakesWork(record.state);
  if (record.state == BundleState::kRemoved || IsHandedBack(record)) return {};
  const auto& yields = record.yields;
  const bool gives_way =
      yields && !yields->group_id.empty() && !(works && yields->reason == DrainReason::kMoved);
  const bool is_replaced = IsOusted(record) && (gives_way || yields->replacement);
  // A node that drains is no part of the capacity.
  const bool node_drains =
      record.node_draining || (record.cause && record.cause->origin == Origin::kNodeDrain);
  const bool has_room = !record.node_ids.empty() || footing == Footing::kRoom ||
                        !record.nominated_nodes.empty() || IsArriving(record);
  // One that was displaced or moved is not new, even while it has no room.
  const bool succeeds =
      record.succeeds || (HasInherited(record) && record.transfer->group_id == group.id);
  const bool keeps_its_place = record.batch == kMovedBatch || (succeeds && !record.replaces);
  // The old end of a move or a transfer counts, for as long as it may have work.
  const bool is_the_new_end =
      (works && IsMove(record)) ||
      (IsArriving(record) && record.nominated_nodes.empty() && !record.replaces);
  Charge charge;
  charge.demand = !is_the_new_end && !is_replaced && (works || !node_drains);
  charge.allotted = !is_the_new_end && has_room && !gives_way && !node_drains;
  charge.in_line = footing == Footing::kInLine && !has_room && !keeps_its_place;
  charge.charged = has_room || keeps_its_place || charge.in_line;
  charge.fixed = charge.charged && !IsPreemptible(group);
  charge.yielding = charge.charged && gives_way;
  return charge;
}

void Account::Shift(const Resources& resources, const Charge& before, const Charge& after) {
  const auto shift = [&](Resources& sum, bool Charge::* part) {
    if (before.*part != after.*part) sum.Add(resources, after.*part ? 1 : -1);
  };
  shift(demand, &Charge::demand);
  shift(allotted, &Charge::allotted);
  shift(charged, &Charge::charged);
  shift(fixed, &Charge::fixed);
  shift(in_line, &Charge::in_line);
  shift(yielding, &Charge::yielding);
  if (before.demand != after.demand && queues.NameAnyOf(resources)) version = ++queues.version;
}

std::optional<Resources::Units> Account::LimitOf(const std::string& resource) const {
  const auto it = settings.limit.find(resource);
  if (it == settings.limit.end()) return std::nullopt;
  return Resources::UnitsIn(it->second);
}

void Queues::Replace(std::vector<Queue> settings) {
  settings_ = std::move(settings);
  accounts_.clear();
  named_.clear();
  guaranteed_to_others_ = {};
  ++version;
  if (settings_.empty()) return;
  for (const Queue& queue : settings_) {
    Account& account = accounts_.try_emplace(queue.name, Account{*this, queue}).first->second;
    account.guarantee = Resources::Reported(queue.guarantee);
    if (queue.name != kDefaultQueue) guaranteed_to_others_.Add(account.guarantee);
    for (const Amounts* amounts : {&queue.guarantee, &queue.limit}) {
      for (const auto& [name, amount] : *amounts) named_.insert(name);
    }
  }
  accounts_.try_emplace(kDefaultQueue, Account{*this, {kDefaultQueue, {}, {}, 1, 0, 300}});
  std::vector<Account*> in_order;
  for (auto& [name, account] : accounts_) in_order.push_back(&account);
  std::stable_sort(in_order.begin(), in_order.end(),
                   [](auto* a, auto* b) { return a->settings.priority > b->settings.priority; });
  for (size_t i = 0; i < in_order.size(); ++i) in_order[i]->number = i + 1;
}

Account* Queues::AccountOf(const GroupRecord& group) {
  const auto it = accounts_.find(QueueOf(group));
  return it == accounts_.end() ? nullptr : &it->second;
}

bool Queues::NameAnyOf(const Resources& resources) const {
  return std::any_of(resources.units().begin(), resources.units().end(),
                     [&](const auto& each) { return named_.count(each.first) != 0; });
}

Resources Queues::NamedPartOf(const Resources& resources) const {
  Resources part;
  for (const auto& name : named_) part.Add(Resources::Of(name, resources.Get(name)));
  return part;
}

void Queues::SetCapacity(Resources capacity) {
  version += !(capacity == capacity_);
  capacity_ = std::move(capacity);
  Account& account = accounts_.at(kDefaultQueue);
  const Resources rest = capacity_.Beyond(guaranteed_to_others_);
  for (const auto& name : named_) {
    if (!account.HasTheRestOf(name)) continue;
    const Resources::Units units =
        std::min(rest.Get(name), account.LimitOf(name).value_or(rest.Get(name)));
    account.guarantee.Add(Resources::Of(name, units - account.guarantee.Get(name)));
  }
}

}  // namespace rpg
