#include "core/usage/meter.h"

#include <algorithm>

namespace rpg {
namespace {

constexpr int64_t kLookEveryMs = 900;

struct Held {
  Resources all, preemptible;
};

// Of a queue's groups, the preemptible ones are the first to count as borrowing.
double PartBorrowed(const Group& group, const Held& by_queue, const std::string& name) {
  const Account* account = group.account();
  if (account == nullptr || account->queues.named().count(name) == 0) return 0;
  const Resources::Units all = by_queue.all.Get(name), preemptible = by_queue.preemptible.Get(name);
  const Resources::Units borrowed = all - account->guarantee.Get(name);
  const auto [part, of] = IsPreemptible(group.record())
                              ? std::pair(borrowed, preemptible)
                              : std::pair(borrowed - preemptible, all - preemptible);
  return std::clamp(static_cast<double>(part) / static_cast<double>(of), 0.0, 1.0);
}

}  // namespace

void Meter::OnReading() {
  looked_ms_ = std::min(looked_ms_, context_.now_ms);
  if (context_.now_ms - looked_ms_ >= kLookEveryMs) Look();
}

Resources Meter::IdleIn(const Group& group) const {
  std::map<const Shape*, int64_t> counts;
  for (const auto& [index, bundle] : group.bundles()) {
    if (bundle.record.state != BundleState::kRemoved && !bundle.record.node_ids.empty())
      counts[bundle.shape.get()] += usage_.LooksIdle(group, bundle);
  }
  Resources idle;
  for (const auto& [shape, count] : counts) idle.Add(shape->whole().resources, count);
  return idle;
}

void Meter::Look() {
  const double seconds = (context_.now_ms - std::exchange(looked_ms_, context_.now_ms)) / 1000.0;
  std::vector<std::pair<const Group*, Resources>> holders;
  std::map<const Account*, Held> by_queue;
  for (const auto& [id, group] : groups_) {
    Resources held = group.Sum(/*placed=*/true);
    if (held.empty()) continue;
    by_queue[group.account()].all.Add(held);
    if (IsPreemptible(group.record())) by_queue[group.account()].preemptible.Add(held);
    holders.emplace_back(&group, std::move(held));
  }
  for (const auto& [group, held] : holders) {
    const std::string name = NameOf(group->settings()), queue = QueueOf(group->record());
    const std::string label = name.empty() ? group->id().substr(0, 12) : name;
    Amounts idle = IdleIn(*group).ToAmounts();
    for (const auto& [resource, amount] : held.ToAmounts()) {
      if (resource.rfind("node:", 0) == 0) continue;  // It only names a node.
      UsageRow& row = rows_.try_emplace({queue, label, resource}, UsageRow{queue, label, resource})
                          .first->second;
      row.held += amount * seconds;
      row.borrowed +=
          amount * seconds * PartBorrowed(*group, by_queue.at(group->account()), resource);
      row.idle += idle[resource] * seconds;
    }
  }
}

UsageRecord Meter::Take() {
  if (looked_ms_ < context_.now_ms) Look();
  UsageRecord record;
  for (auto& [key, row] : std::exchange(rows_, {})) record.rows.push_back(std::move(row));
  return record;
}

}  // namespace rpg
