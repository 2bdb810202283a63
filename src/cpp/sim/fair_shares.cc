#include "sim/fair_shares.h"

#include <cmath>
#include <set>

namespace rpg::sim {
namespace {

// Raises a level until the room is used. Each gets its weight times that, up to what it wants.
Amounts Pour(double& room, const Amounts& wants, const Amounts& weights) {
  Amounts got;
  const auto at = [&](double level) {
    double sum = 0;
    for (const auto& [name, want] : wants)
      sum += got[name] = std::min(want, level * weights.at(name));
    return sum;
  };
  double low = 0, high = 1e7;
  for (int i = 0; i < 50; ++i) (at((low + high) / 2) <= room ? low : high) = (low + high) / 2;
  room -= at(low);
  return got;
}

}  // namespace

std::map<std::string, FairShare> FairShares(std::vector<Queue> queues, const std::string& resource,
                                            double capacity, Amounts demands) {
  const auto is_default = [](const Queue& queue) { return queue.name == kDefaultQueue; };
  if (std::none_of(queues.begin(), queues.end(), is_default))
    queues.push_back({kDefaultQueue, {}, {}, 1});
  double rest = capacity;
  for (Queue& queue : queues) rest -= is_default(queue) ? 0 : queue.guarantee[resource];
  std::map<std::string, FairShare> shares;
  std::set<int64_t, std::greater<>> priorities;
  Amounts wants, weights;
  for (Queue& queue : queues) {
    const double limit = queue.limit.try_emplace(resource, INFINITY).first->second;
    const double guarantee =
        queue.guarantee.try_emplace(resource, std::clamp(rest, 0.0, limit)).first->second;
    demands[queue.name] = std::min(demands[queue.name], limit);
    wants[queue.name] = std::min(demands[queue.name], guarantee);
    weights[queue.name] = shares[queue.name].guarantee = guarantee;
    priorities.insert(queue.priority);
  }
  for (const auto& [name, got] : Pour(capacity, wants, weights))
    shares[name].entitled = shares[name].share = got;
  for (int64_t priority : priorities) {
    wants.clear();
    for (const Queue& queue : queues) {
      if (queue.priority != priority) continue;
      wants[queue.name] = demands[queue.name] - shares[queue.name].entitled;
      weights[queue.name] = queue.weight;
    }
    for (const auto& [name, got] : Pour(capacity, wants, weights)) shares[name].share += got;
  }
  return shares;
}

}  // namespace rpg::sim
