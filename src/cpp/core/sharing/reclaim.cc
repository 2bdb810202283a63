// The part of a Statement that keeps its victims within what the queues allow.
#include <algorithm>

#include "core/sharing/statement.h"

namespace rpg {

std::optional<std::vector<Loss>> Statement::CheapestInItsQueue() {
  const Account* account = preemptor_.group.account();
  // One that moves leaves its queue no further below its limit, and one on a node that is being
  // emptied is no part of its share.
  const auto counts = [&](const Holding& held) {
    return held.account == account && !(held.going && TakesWork(held.bundle->record.state)) &&
           holdings_.holders[held.holder].group->ChargeFor(*held.bundle).allotted;
  };
  Resources lack = preemptor_.entitlement.shortfall;
  for (const Loss& loss : losses_) {
    const Holding& held = holdings_.all[loss.holding];
    if (counts(held) && loss.level.fate != Level::kMoved)
      lack = lack.Beyond(held.bundle->shape->whole().resources);
  }
  if (lack.empty()) return std::vector<Loss>{};
  std::vector<Option> options;
  for (size_t holding = 0; holding < holdings_.all.size(); ++holding) {
    const Holding& held = holdings_.all[holding];
    if (counts(held)) AddOption(options, holding, std::nullopt, lack);
  }
  work_ += holdings_.all.size() / 20;
  whole_devices_.clear();  // A limit only adds fractions up.
  AssignFates(0, options, /*move_the_dearest=*/false);
  return ChooseWithinQueues(std::move(options), lack);
}

// Small victims may use up what a queue can spare, where only a large one would do.
std::optional<std::vector<Loss>> Statement::ChooseWithinQueues(std::vector<Option> options,
                                                               const Resources& lack) {
  if (!holdings_.stocks.empty()) {
    std::vector<Option> mildest = options;
    const bool all = FitToQueues(mildest, lack, /*largest_first=*/false);
    auto losses = Choose(std::move(mildest), lack);
    if (losses || all) return losses;
    FitToQueues(options, lack, /*largest_first=*/true);
  }
  return Choose(std::move(options), lack);
}

// Whether it may be moved or followed, and so perhaps preempted.
bool Statement::MayTouch(const Holding& held) const {
  const Group &taker = preemptor_.group, &holder = *holdings_.holders[held.holder].group;
  if (held.account != nullptr && held.account != taker.account())
    return preemptor_.entitlement.Reclaims();
  if (held.overstays || Policy::Outranks(holder, taker)) return false;
  return !held.going || Policy::MayFollow(taker, holder, held.bundle->record);
}

void Statement::Deduct(std::map<const Account*, Stock>& taken, const Holding& held,
                       const Level& level) {
  if (held.account == nullptr || level.fate != Level::kPreempted) return;
  Stock& stock = taken[held.account];
  stock.allotted.Add(held.bundle->shape->whole().resources);
  if (level.below_minimum) stock.guarded.Add(held.bundle->shape->whole().resources);
}

bool Statement::FitToQueues(std::vector<Option>& options, const Resources& lack,
                            bool largest_first) const {
  const Entitlement& entitlement = preemptor_.entitlement;
  // A queue must be able to spare each resource that a victim is taken for.
  Resources taken_for = entitlement.need.Beyond(entitlement.need.Beyond(lack));
  if (taken_for.empty()) taken_for = entitlement.need;
  std::stable_sort(options.begin(), options.end(), [&](const Option& a, const Option& b) {
    const auto key = [&](const Option& each) {
      return std::tuple(largest_first ? -each.cover : 0, each.loss.level, -each.cover,
                        -int64_t{holdings_.all[each.loss.holding].bundle->record.index});
    };
    return key(a) < key(b);
  });
  std::map<const Account*, Stock> taken;
  bool all = true;
  for (Option& option : options) {
    Level& level = option.loss.level;
    if (!option.usable || !(level.reclaimed || level.below_minimum)) continue;
    const Holding& held = holdings_.all[option.loss.holding];
    const Resources& resources = held.bundle->shape->whole().resources;
    Stock left = holdings_.stocks.at(held.account);
    for (const auto* each : {&taken_from_, &std::as_const(taken)}) {
      const auto it = each->find(held.account);
      if (it == each->end()) continue;
      left.allotted.Add(it->second.allotted, -1);
      left.guarded.Add(it->second.guarded, -1);
    }
    option.usable = resources.Overlaps(taken_for);
    for (const auto& [name, units] : taken_for.units()) {
      if (resources.Get(name) == 0) continue;
      if (level.reclaimed)
        option.usable &= entitlement.MayReclaim(*held.account, name, left.allotted.Get(name),
                                                resources.Get(name));
      if (level.below_minimum)
        option.usable &=
            Entitlement::IsBeyondGuarantee(*held.account, name, left.guarded.Get(name));
    }
    all &= option.usable;
    if (!option.usable) continue;
    if (level.reclaimed) level.excess = ExcessOf(*held.account, taken_for, left.allotted);
    Deduct(taken, held, level);
  }
  return all;
}

}  // namespace rpg
