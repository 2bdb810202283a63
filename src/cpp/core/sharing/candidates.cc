#include "core/sharing/candidates.h"

#include <algorithm>

namespace rpg {
namespace {

bool Yielding(const Group* group) {
  return group != nullptr && CanReplace(*group) && GivesWay(group->record());
}

// Quick, and never too few.
int64_t MostToPreempt(const Group& group) {
  if (group.account() != nullptr) return group.Count(BundleState::kReady);
  const auto& offered = SharingOf(group.record()).offered;
  return std::clamp<int64_t>(group.Count(BundleState::kReady) - MinBundlesOf(group.record()), 0,
                             offered ? offered->indexes.size() : kMostBundles);
}

}  // namespace

std::vector<int64_t> MatchHeirs(
    const std::vector<std::pair<const Shape*, const std::vector<std::string>*>>& heirs,
    const std::vector<const Bundle*>& victims) {
  std::map<std::vector<std::string>, std::vector<size_t>> by_nodes;
  for (size_t i = 0; i < victims.size(); ++i) by_nodes[victims[i]->record.node_ids].push_back(i);
  std::vector<int64_t> matches(heirs.size(), -1);
  for (size_t i = 0; i < heirs.size(); ++i) {
    std::vector<size_t>& there = by_nodes[*heirs[i].second];
    const auto found = std::find_if(there.begin(), there.end(), [&](size_t victim) {
      return CanServe(*victims[victim]->shape, *heirs[i].first);
    });
    if (found == there.end()) continue;
    matches[i] = *found;
    there.erase(found);
  }
  return matches;
}

void Candidates::Notice(const Group& group) {
  if (Yielding(&group)) preemptible_.insert(group.id());
  summary_.reset();
  informed_ = false;
}

const Candidates::Summary& Candidates::Summed() const {
  if (summary_) return *summary_;
  Summary& summary = summary_.emplace();
  for (auto it = preemptible_.begin(); it != preemptible_.end();) {
    const Group* group = FindGroup(groups_, *it);
    it = Yielding(group) ? std::next(it) : preemptible_.erase(it);
    if (!Yielding(group)) continue;
    // An equal can only move its bundles.
    summary.lowest = std::min(summary.lowest, group->priority() + !IsPreemptible(group->record()));
    if (MostToPreempt(*group) == 0) continue;
    summary.lowest_with_spare = std::min(summary.lowest_with_spare, group->priority());
  }
  return summary;
}

bool Candidates::Informed() const {
  return informed_ = informed_ || std::all_of(preemptible_.begin(), preemptible_.end(),
                                              [&](const std::string& id) {
                                                const Group* group = FindGroup(groups_, id);
                                                return !Yielding(group) || usage_.Informed(*group);
                                              });
}

bool Candidates::AnyLanding(const Group& group, bool or_waiting) const {
  for (const auto& id : preemptible_) {
    const Group* other = FindGroup(groups_, id);
    if (other == nullptr || !Policy::MightPreempt(group, *other)) continue;
    for (uint32_t index : batches_.Of(*other).awaited) {
      // It is being handed a carrier back.
      if (const Bundle& heir = other->At(index);
          heir.record.replaces && batches_.Of(*other, heir).batch == nullptr)
        return true;
    }
  }
  const auto& all = batches_.all();
  for (auto it = all.lower_bound(Policy::EndOfEquals(group)); it != all.end(); ++it) {
    const Batch& batch = it->second;
    if (preemptible_.count(batch.group.id()) == 0 || !Policy::MightPreempt(group, batch.group))
      continue;
    for (Carrier each :
         {Carrier::kPlanned, Carrier::kCreating, Carrier::kLanded, Carrier::kLeaving}) {
      if (batch.Count(each) > 0) return true;
    }
    if (or_waiting && batch.Count(Carrier::kWaiting) > 0) return true;
  }
  return false;
}

bool Candidates::Rests(const Group& group) const {
  return group.record().rest && context_.now_ms < group.record().rest->until_ms;
}

bool Candidates::MightDo(const Group& group, const Demand& demand, const Entitlement& entitlement) {
  if (entitlement.Reclaims() || entitlement.WithOwnVictims()) return true;
  const auto [it, is_new] = most_.try_emplace(group.priority());
  Resources& most = it->second;
  if (is_new) {
    most = cluster_.MostRoom().second;
    for (const auto& [node_id, more] : reservations_.Surplus()) most.Add(more);
    for (const auto& id : preemptible_) {
      const Group* other = FindGroup(groups_, id);
      if (!Yielding(other) || Policy::Outranks(*other, group)) continue;
      for (uint32_t index : other->draining()) most.Add(other->At(index).shape->whole().resources);
      for (uint32_t index : other->moves()) most.Add(other->At(index).shape->whole().resources);
      if (!Policy::Outranks(group, *other)) continue;
      const int64_t spare = MostToPreempt(*other);
      for (const auto& [spec, indexes] : other->by_spec()) {
        most.Add(other->At(*indexes.begin()).shape->whole().resources,
                 std::min<int64_t>(indexes.size(), spare));
      }
    }
  }
  Resources need;
  for (const Shape* shape : demand.bundles) need.Add(shape->whole().resources);
  return most.Covers(need);
}

Holdings& Candidates::holdings() {
  if (holdings_) return *holdings_;
  holdings_.emplace(cluster_);
  for (const auto& id : preemptible_) {
    Group* group = FindGroup(groups_, id);
    if (!Yielding(group)) continue;
    AddHoldings(*holdings_, *group, cluster_, batches_, usage_, context_.now_ms);
  }
  // Room that a batch has yet to get may be lost, so nothing is reclaimed on the strength of it.
  for (const auto& [rank, batch] : batches_.all()) {
    if (holdings_->stocks.empty()) break;
    const auto stock = holdings_->stocks.find(batch.group.account());
    if (stock == holdings_->stocks.end()) continue;
    for (const Bundle* member : batches_.Members(batch)) {
      if (batch.group.ChargeFor(*member).allotted)
        stock->second.allotted.Add(member->shape->whole().resources, -1);
    }
  }
  work += holdings_->all.size() / 10;
  return *holdings_;
}

void Candidates::Forget() {
  holdings_.reset();
  most_.clear();
  summary_.reset();
}

std::optional<Nomination> Candidates::Find(const Group& group, const Demand& demand,
                                           const Entitlement& entitlement, const Footprint& later,
                                           bool may_inherit) {
  if (entitlement.tier == Tier::kBarred && entitlement.shortfall.empty()) return std::nullopt;
  const bool rests = Rests(group);
  if (rests && !may_inherit) return std::nullopt;
  // A carrier may have joined Ray's queue earlier in this pass.
  for (Holder& each : holdings().holders) each.movable &= IsMovable(*each.group, batches_);
  auto nomination =
      FindLeastHarm(cluster_, holdings(), {group, demand, later, rests, entitlement}, work);
  if (const auto mixed = nomination ? std::nullopt : entitlement.WithOwnVictims())
    nomination = FindLeastHarm(cluster_, holdings(), {group, demand, later, rests, *mixed}, work);
  if (!nomination || !rests) return nomination;
  std::vector<std::pair<const Shape*, const std::vector<std::string>*>> heirs;
  std::vector<const Bundle*> victims;
  for (size_t i = 0; i < demand.bundles.size(); ++i)
    heirs.emplace_back(demand.bundles[i], &nomination->plan.node_ids[i]);
  for (const Loss& loss : nomination->losses)
    victims.push_back(holdings_->all[loss.holding].bundle);
  const std::vector<int64_t> matches = MatchHeirs(heirs, victims);
  return std::count(matches.begin(), matches.end(), -1) == 0 ? nomination : std::nullopt;
}

}  // namespace rpg
