#include "core/policy/entitlement.h"

#include <algorithm>
#include <cmath>

#include "core/policy/shares.h"
#include "model/text.h"

namespace rpg {
namespace {

template <typename Test>
bool AnyOf(const Resources& resources, Test test) {
  return std::any_of(resources.units().begin(), resources.units().end(),
                     [&](const auto& each) { return test(each.first); });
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

std::string InWords(const Bar& bar, const Group& group) {
  if (bar.kind != Bar::kJobLimit) return InWords(bar, *group.account());
  return "job " + group.settings().job_id + " would be above its limit of " +
         Number(group.job()->limit.at(bar.resource)) + " " + Quoted(bar.resource);
}

Tier TierOf(const Account& account, const Resources& need, const Resources& total) {
  ShareOut(account.queues);
  if (AnyOf(need, [&](auto& name) { return total.Get(name) > account.share.Get(name); }))
    return Tier::kBeyondShare;
  const auto borrows = [&](auto& name) { return total.Get(name) > account.entitled.Get(name); };
  return AnyOf(need, borrows) ? Tier::kWithinShare : Tier::kWithinGuarantee;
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
                         const Resources& uncharged) {
  const Account* account = group.AccountFor(all);
  if (account == nullptr) return;
  need = account->queues.NamedPartOf(all);
  Resources total = account->allotted;
  total.Add(unallotted);
  const Bar bar = BarFor(group, uncharged);
  tier = bar ? Tier::kBarred : TierOf(*account, need, total);
  // What stands in Ray's queue is about to leave it, and that may be enough.
  if (Reclaims() || (bar && (bar.kind != Bar::kLimit || account->in_line.Get(bar.resource) > 0)))
    return;
  for (const auto& [name, units] : uncharged.units()) {
    const auto limit = account->LimitOf(name);
    const Resources::Units over =
        account->charged.Get(name) - account->yielding.Get(name) + units - limit.value_or(0);
    if (limit && over > 0) shortfall.Add(Resources::Of(name, over));
  }
  if (bar && shortfall.empty()) return;  // It waits for victims that are going.
  ShareOut(account->queues);
  if (AnyOf(need,
            [&](auto& name) { return account->allotted.Get(name) < account->share.Get(name); }))
    beyond_share_ = total.Beyond(account->share);
}

std::optional<Entitlement> Entitlement::WithOwnVictims() const {
  if (!beyond_share_) return std::nullopt;
  Entitlement mixed;
  mixed.tier = Tier::kWithinShare;
  mixed.need = need;
  for (const auto& [name, units] : need.units())
    mixed.shortfall.Add(
        Resources::Of(name, std::max(beyond_share_->Get(name), shortfall.Get(name))));
  return mixed;
}

bool Entitlement::MayReclaim(const Account& other, const std::string& resource,
                             Resources::Units allotted, Resources::Units taken) const {
  if (!Reclaims()) return false;
  const Resources::Units entitled = other.entitled.Get(resource), share = other.share.Get(resource);
  if (tier == Tier::kWithinGuarantee) return allotted > entitled;
  // Otherwise three queues with shares of 3.3 could stay at 4, 4 and 2.
  const Resources::Units whole = share - share % Resources::kOne;
  return allotted > share && allotted - taken >= std::max(entitled, whole);
}

bool Entitlement::MayReclaimSome(const Account& other, const Resources& allotted,
                                 const Resources& taken) const {
  return AnyOf(need, [&](const std::string& name) {
    return taken.Get(name) > 0 && MayReclaim(other, name, allotted.Get(name), taken.Get(name));
  });
}

bool Entitlement::IsBeyondGuarantee(const Account& of, const std::string& resource,
                                    Resources::Units guarded) {
  ShareOut(of.queues);
  return guarded > of.entitled.Get(resource);
}

}  // namespace rpg
