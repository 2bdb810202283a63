#include "core/placement/allocator.h"

#include <algorithm>

#include "core/placement/doubts.h"

namespace rpg {
namespace {

// How long lower priorities wait to learn what a batch needs.
constexpr int64_t kLongestDeferralMs = 3000;

}  // namespace

bool Allocator::Defer(Batch& batch) {
  batch.deferred_since_ms = std::min(batch.deferred_since_ms, context_.now_ms);
  batches_.deferred.insert(batch.rank);
  return context_.now_ms - batch.deferred_since_ms < kLongestDeferralMs;
}

bool Allocator::HasTurn(Batch& batch) {
  if (batches_.YieldsToMove(batch)) {
    queue_.Leave(batch);
    return false;
  }
  const auto counts = [&](const Rank& rank) {
    Batch& higher = batches_.all().at(rank);
    return Policy::Outranks(rank, batch.rank) &&
           context_.now_ms - higher.deferred_since_ms < kLongestDeferralMs &&
           (!cluster_.NewerThan(0) || !precedence_.Hopeless(higher));
  };
  const auto& deferred = batches_.deferred;
  const bool waits = std::any_of(deferred.begin(),
                                 deferred.lower_bound(Policy::StartOfEquals(batch.rank)), counts);
  batches_.awaits_room |= waits;
  return !waits;
}

Demand Allocator::DemandOf(Batch& batch) const {
  Demand demand = batches_.DemandOf(batch.group, batches_.Unplaced(batch));
  demand.excluded = batch.back_offs.Excluded(cluster_, context_.now_ms);
  return demand;
}

std::optional<Plan> Allocator::PlanFor(Batch& batch, const Demand& demand) {
  if (no_room_.count(demand.bundles) != 0) return std::nullopt;
  if (!batch.Is<phase::New>() && !precedence_.MightFit(batch)) return std::nullopt;
  std::optional<Plan> plan;
  if (!batch.first_choice.empty()) plan = MakePlanAmong(cluster_, demand, batch.first_choice);
  if (!plan) plan = MakePlan(cluster_, demand);
  if (!plan && demand.IsPlain()) no_room_.insert(demand.bundles);
  return plan;
}

Allocator::Verdict Allocator::Allocate(Batch& batch, const Demand& demand) {
  if (batch.bar) return kNoRoom;
  if (batch.Count(Carrier::kWaiting) == 0 && in_the_way_.count(demand.bundles) != 0) return kLater;
  std::optional<Plan> plan = PlanFor(batch, demand);
  const bool falls_back = plan && MissesFirstChoice(batch, *plan);
  const bool trusted = plan && plan->ideal && !falls_back && !batch.lost_room;
  if (!trusted && !cluster_.NewerThan(batch.changed_op)) {
    batches_.wants_reading = true;
    Defer(batch);
    // A younger batch may trust its plan, and must not take the room meanwhile.
    if (plan) reservations_.Promise(batch, batches_.Unplaced(batch), *plan);
    return kLater;
  }
  const bool is_in_doubt = (plan && !plan->ideal && MayDoBetterSoon(cluster_, demand)) ||
                           (falls_back && FirstChoiceMayHaveMoreRoom(cluster_, batch));
  if (is_in_doubt && Defer(batch)) {
    batches_.awaits_room = true;
    return kLater;
  }
  // The probe's nodes are kept until tried, since a plan may rest on room that is not there.
  if (!plan) plan = queue_.probes().Follow(batch, demand);
  if (!plan) return kNoRoom;
  batch.queue.unshown = false;
  if (batch.Count(Carrier::kWaiting) > 0) {
    queue_.Promise(batch, demand, *plan);
    return kLater;
  }
  const std::vector<Bundle*> bundles = batches_.Unplaced(batch);
  if (!queue_.ClearGroup(batch, /*has_room=*/true)) {
    in_the_way_.insert(demand.bundles);
    batches_.awaits_room |= batches_.Of(batch.group).waiting.empty();
    return kLater;
  }
  for (size_t i = 0; i < bundles.size(); ++i) {
    carriers_.Plan(batch.group, *bundles[i], std::move(plan->node_ids[i]));
  }
  batches_.dirty.erase(batch.rank);
  batch.room_deadline_ms = batch.queue.promised_since_ms = kNever;
  return kPlanned;
}

}  // namespace rpg
