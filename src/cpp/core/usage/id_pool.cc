#include "core/usage/id_pool.h"

#include "model/validation.h"

namespace rpg {

void IdPool::Add(const std::string& group_id, const BundleRecord& record) {
  auto& unclear = pools_[group_id].unclear;
  // A submitter may stay silent for ever.
  if (unclear.size() == kMostBundles) return;
  if (actors_.MayReviveIn(group_id, CarrierOf(group_id, record))) return;
  unclear.push_back({CarrierOf(group_id, record), record.index, record.version});
  if (unclear.size() >= context_.tuning.ids_before_reuse) busy_.insert(group_id);
}

std::string IdPool::Take(const Group& group) {
  const auto it = pools_.find(group.id());
  if (it == pools_.end() || it->second.ready.empty()) return "";
  std::string id = std::move(it->second.ready.front());
  it->second.ready.pop_front();
  return id;
}

void IdPool::Advance() {
  // This needs no timer: a group that uses up ids causes steps.
  constexpr int64_t kEveryMs = 50;
  if (busy_.empty() || context_.now_ms - advanced_ms_ < kEveryMs) return;
  advanced_ms_ = context_.now_ms;
  for (const std::string& id : std::exchange(busy_, {})) {
    const Group* group = FindGroup(groups_, id);
    if (group == nullptr || group->removed()) {
      Forget(id);
      continue;
    }
    Pool& pool = pools_.at(id);
    Advance(*group, pool);
    if (!pool.uncounted.empty() || pool.unclear.size() >= context_.tuning.ids_before_reuse)
      busy_.insert(id);
  }
}

void IdPool::Advance(const Group& group, Pool& pool) {
  if (!pool.uncounted.empty()) {
    if (!actors_.CountedSince(pool.clear_op)) return;
    const std::set<std::string> occupied = actors_.CarriersInUse(group);
    for (Freed& each : std::exchange(pool.uncounted, {})) {
      const bool in_use =
          occupied.count(each.id) != 0 || occupied.count(CarrierId(group.id(), each.index)) != 0;
      in_use ? pool.unclear.push_back(std::move(each)) : pool.ready.push_back(std::move(each.id));
    }
  }
  if (pool.unclear.size() < context_.tuning.ids_before_reuse) return;
  const uint64_t clear_version = submitters_.ClearVersion(group);
  for (; !pool.unclear.empty() && pool.unclear.front().version <= clear_version;
       pool.unclear.pop_front()) {
    pool.uncounted.push_back(std::move(pool.unclear.front()));
  }
  if (pool.uncounted.empty()) return;
  pool.clear_op = context_.last_op;
  actors_.RecountSoon();
}

}  // namespace rpg
