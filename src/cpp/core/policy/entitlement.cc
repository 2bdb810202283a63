#include "core/policy/entitlement.h"

#include <algorithm>
#include <cmath>

#include "core/policy/shares.h"
#include "model/text.h"

namespace rpg {
namespace {

// Whether the test holds for some resource that both have.
template <typename Test>
bool AnyInBoth(const Resources& need, const Resources& taken, Test test) {
  return std::any_of(need.units().begin(), need.units().end(), [&](const auto& each) {
    return taken.Get(each.first) > 0 && test(each.first);
  });
}

}  // namespace

Bar BarFor(const Account& account, const Resources& more, const Resources& charged,
           const Resources* fixed) {
  Bar bar;
  for (const auto& [name, units] : more.units()) {
    if (account.queues.named().count(name) == 0) continue;
    const bool beyond = fixed != nullptr && fixed->Get(name) + units > account.guarantee.Get(name);
    const auto limit = account.LimitOf(name);
    const bool over = limit && charged.Get(name) + units > *limit;
    // Victims lift only a limit, so this comes first.
    if (beyond)
      return {account.HasTheRestOf(name) && !over ? Bar::kCapacity : Bar::kGuarantee, name};
    if (over) bar = {Bar::kLimit, name};
  }
  return bar;
}

Bar BarFor(const Group& group, const Resources& more) {
  const Account* account = group.account();
  if (account == nullptr) return {};
  return BarFor(*account, more, account->charged,
                IsPreemptible(group.record()) ? nullptr : &account->fixed);
}

std::string InWords(const Bar& bar, const Account& account) {
  const std::string queue = "queue " + Quoted(account.settings.name), name = Quoted(bar.resource);
  const auto amount = [&](Resources::Units units) {
    return Number(static_cast<double>(units) / Resources::kOne) + " " + name;
  };
  if (bar.kind == Bar::kLimit)
    return queue + " would be above its limit of " +
           amount(account.LimitOf(bar.resource).value_or(0));
  if (bar.kind == Bar::kKept)
    return "what " + queue + " may still have of " + name +
           " is kept for a batch of higher priority";
  return "groups that are not preemptible get bundles only within their queue's guarantee, and " +
         queue + " is guaranteed " + amount(account.guarantee.Get(bar.resource)) +
         ". A preemptible group may borrow more";
}

Tier TierOf(const Account& account, const Resources& need, const Resources& total) {
  ShareOut(account.queues);
  if (AnyInBoth(need, need, [&](auto& name) { return total.Get(name) > account.share.Get(name); }))
    return Tier::kBeyondShare;
  const auto borrows = [&](auto& name) { return total.Get(name) > account.entitled.Get(name); };
  return AnyInBoth(need, need, borrows) ? Tier::kWithinShare : Tier::kWithinGuarantee;
}

double ExcessOf(const Account& account, const Resources& need, const Resources& total) {
  ShareOut(account.queues);
  double most = -INFINITY;
  for (const auto& [name, units] : need.units()) {
    const Resources::Units capacity =
        std::max(account.queues.capacity().Get(name), Resources::kOne);
    most = std::max(most, static_cast<double>(total.Get(name) - account.share.Get(name)) /
                              static_cast<double>(capacity));
  }
  return most;
}

Entitlement::Entitlement(const Group& group, const Resources& all, const Resources& unallotted,
                         const Resources& uncharged, const Bar& bar) {
  const Account* account = group.AccountFor(all);
  if (account == nullptr) return;
  need = account->queues.NamedPartOf(all);
  const Bar now = BarFor(group, uncharged);
  if (!now && !bar) {
    Resources total = account->allotted;
    total.Add(unallotted);
    tier = TierOf(*account, need, total);
    return;
  }
  tier = Tier::kBarred;
  if ((now && now.kind != Bar::kLimit) || (bar && bar.kind != Bar::kLimit)) return;
  for (const auto& [name, units] : uncharged.units()) {
    const auto limit = account->LimitOf(name);
    if (!limit) continue;
    // Otherwise it is barred because what is left of the limit is for batches that come first.
    const Resources::Units left = now ? *limit - account->charged.Get(name) : 0;
    shortfall.Add(Resources::Of(name, units - std::min(left, units)));
  }
}

bool Entitlement::MayReclaim(const Account& other, const Resources& allotted,
                             const Resources& taken) const {
  return Reclaims() && AnyInBoth(need, taken, [&](const std::string& name) {
           const Resources::Units has = allotted.Get(name), entitled = other.entitled.Get(name);
           if (tier == Tier::kWithinGuarantee) return has > entitled;
           // Otherwise three queues with shares of 3.3 could stay at 4, 4 and 2.
           const Resources::Units share = other.share.Get(name),
                                  whole = share - share % Resources::kOne;
           return has > share && has - taken.Get(name) >= std::max(entitled, whole);
         });
}

bool Entitlement::MayIgnoreMinimum(const Account& of, const Resources& guarded,
                                   const Resources& taken) const {
  ShareOut(of.queues);
  return AnyInBoth(need, taken,
                   [&](auto& name) { return guarded.Get(name) > of.entitled.Get(name); });
}

}  // namespace rpg
