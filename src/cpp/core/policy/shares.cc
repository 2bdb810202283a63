#include "core/policy/shares.h"

#include <algorithm>
#include <utility>

namespace rpg {
namespace {

using Units = Resources::Units;

struct Bid {
  Account* account;
  Units wanted;
  long double weight;
  Units got = 0;
};

// Divides what is left by weight, and gives nobody more than it wants.
void FillByWeight(std::vector<Bid>::iterator first, std::vector<Bid>::iterator last, Units& left) {
  std::sort(first, last,
            [](const Bid& a, const Bid& b) { return a.wanted * b.weight < b.wanted * a.weight; });
  long double weights = 0;
  for (auto it = first; it != last; ++it) weights += it->weight;
  for (; first != last && first->wanted * weights <= left * first->weight; ++first) {
    left -= first->got = std::min(first->wanted, left);
    weights -= first->weight;
  }
  if (first == last) return;
  // Rounded down, but for the error of the division, so that they never add up to more.
  const Units rest = std::exchange(left, 0);
  for (; first != last; ++first)
    first->got =
        std::min(first->wanted, static_cast<Units>(rest * first->weight / weights + 1e-6L));
}

void ShareOut(Queues& queues, const std::string& resource) {
  Units left = queues.capacity().Get(resource);
  std::vector<Bid> within, beyond;
  for (auto& [name, account] : queues.accounts()) {
    Units demand = account.demand.Get(resource);
    demand = std::min(demand, account.LimitOf(resource).value_or(demand));
    const Units guarantee = account.guarantee.Get(resource), covered = std::min(demand, guarantee);
    if (covered > 0) within.push_back({&account, covered, static_cast<long double>(guarantee)});
    if (demand > covered) beyond.push_back({&account, demand - covered, account.settings.weight});
  }
  FillByWeight(within.begin(), within.end(), left);
  for (const Bid& bid : within) {
    bid.account->entitled.Add(Resources::Of(resource, bid.got));
    bid.account->share.Add(Resources::Of(resource, bid.got));
  }
  const auto goes_first = [](const Bid& a, const Bid& b) {
    return a.account->settings.priority > b.account->settings.priority;
  };
  std::sort(beyond.begin(), beyond.end(), goes_first);
  for (auto first = beyond.begin(), last = first; first != beyond.end(); first = last) {
    last = std::upper_bound(first, beyond.end(), *first, goes_first);
    FillByWeight(first, last, left);
  }
  for (const Bid& bid : beyond) bid.account->share.Add(Resources::Of(resource, bid.got));
}

}  // namespace

void ShareOut(Queues& queues) {
  if (std::exchange(queues.shared_version, queues.version) == queues.version) return;
  for (auto& [name, account] : queues.accounts()) account.entitled = account.share = {};
  for (const auto& resource : queues.named()) ShareOut(queues, resource);
}

}  // namespace rpg
