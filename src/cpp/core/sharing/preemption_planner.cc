#include "core/sharing/preemption_planner.h"

#include <algorithm>

#include "core/placement/doubts.h"

namespace rpg {
namespace {

// By then a raylet's report has shown where Ray put a carrier.
constexpr int64_t kNewsMs = 300;
// On a busy cluster some carrier is always being placed.
constexpr int64_t kLongestDoubtMs = 1000;
// Other victims are looked for this often, and must be this much quicker.
constexpr int64_t kCompareEveryMs = 1000;

}  // namespace

bool PreemptionPlanner::MayLook(const Batch& batch) {
  if (!candidates_.Informed() || !placer_.admission().AreSharesSound() ||
      (!batch.Is<phase::New>() && resume_from_ && batch.rank < *resume_from_))
    return false;
  if (candidates_.work < context_.tuning.looks_in_a_pass) return true;
  if (!stopped_at_) stopped_at_ = batch.rank;
  return false;
}

bool PreemptionPlanner::Plan(Batch& batch, const Demand& demand) {
  if (!Decide(batch, demand)) return false;
  batch.in_doubt_since_ms = kNever;
  return true;
}

bool PreemptionPlanner::Decide(Batch& batch, const Demand& demand) {
  Group& group = batch.group;
  const std::vector<Bundle*> bundles = batches_.Unplaced(batch);
  if (!Policy::MayHaveVictims(bundles[0]->record) || batch.bar.kind == Bar::kKept) return true;
  if (demand.IsPlain() && no_victims_.count(demand.bundles) != 0) return true;
  if (!candidates_.AnyFor(group) || !MightDo(batch, bundles, demand)) return true;
  if (!MayLook(batch)) return false;
  auto nomination = FindVictims(batch, bundles, demand);
  if (!nomination) {
    if (demand.IsPlain() && !candidates_.Rests(group)) no_victims_.insert(demand.bundles);
    return true;
  }
  if (ShouldReadAgain(batch, *nomination)) return false;
  // With too few victims their work would end in vain.
  if (WaitsOut(batch, !nomination->losses.empty() && MayHaveLessRoom(cluster_, nomination->plan)))
    return false;
  Start(batch, bundles, std::move(*nomination));
  return true;
}

// Its victims no longer count as held, but they may well be spared if they have yet to be told, or
// to be judged by new queues.
bool PreemptionPlanner::MayKeepVictims(const Account& account) {
  for (auto& [rank, batch] : batches_.all()) {
    if (!batch.Preempts() || batch.group.account() == &account ||
        (batch.preemption().begun && !batch.preemption().queues_changed))
      continue;
    for (const auto& [of, victim] : bookings_.VictimsOf(batch)) {
      if (of->account() == &account && of->ChargeFor(*victim).yielding) return true;
    }
  }
  return false;
}

bool PreemptionPlanner::ShouldReadAgain(const Batch& batch, const Nomination& nomination) {
  Group& group = batch.group;
  if (!nomination.losses.empty() && MayHaveMoreRoom(cluster_, nomination.plan)) return true;
  const auto is_reclaimed = [](const Loss& loss) { return loss.level.reclaimed; };
  if (std::any_of(nomination.losses.begin(), nomination.losses.end(), is_reclaimed) &&
      MayKeepVictims(*group.account()))
    return true;
  // Room that was just given back often goes to a victim's replacement, which is then idle.
  const auto ends_work = [](const Loss& loss) {
    return loss.level.fate == Level::kPreempted && loss.level.busy;
  };
  return batch.Is<phase::New>() &&
         std::any_of(nomination.losses.begin(), nomination.losses.end(), ends_work) &&
         candidates_.AnyLanding(group, context_.now_ms - kNewsMs < batch.deferred_since_ms);
}

void PreemptionPlanner::EndPass(bool over_all_batches) {
  if (over_all_batches) resume_from_ = stopped_at_;
  stopped_at_.reset();
  candidates_.work = 0;
  candidates_.Forget();
  no_victims_.clear();
}

bool PreemptionPlanner::MightDo(const Batch& batch, const std::vector<Bundle*>& bundles,
                                const Demand& demand) {
  return candidates_.MightDo(batch.group, demand,
                             placer_.admission().EntitlementOf(batch, bundles));
}

std::optional<Nomination> PreemptionPlanner::FindVictims(const Batch& batch,
                                                         const std::vector<Bundle*>& bundles,
                                                         const Demand& demand) {
  const bool may_inherit =
      std::none_of(bundles.begin(), bundles.end(), [](auto* each) { return each->record.used; });
  return candidates_.Find(batch.group, demand, placer_.admission().EntitlementOf(batch, bundles),
                          placer_.reservations().Surplus(), may_inherit);
}

bool PreemptionPlanner::Start(Batch& batch, const std::vector<Bundle*>& bundles,
                              Nomination nomination) {
  Group& group = batch.group;
  Holdings& holdings = candidates_.holdings();
  bool any_overstays = false;
  for (const Loss& loss : nomination.losses) {
    if (!holdings.all[loss.holding].overstays) continue;
    yields_.CutShort(*holdings.HolderOf(loss.holding).group, *holdings.all[loss.holding].bundle,
                     group);
    holdings.Take(loss.holding, /*moved=*/false, /*below_minimum=*/false);
    any_overstays = true;
  }
  if (any_overstays) return false;
  if (!batch.Preempts()) batch.phase = phase::Preempting{};
  phase::Preempting& preemption = batch.preemption();
  preemption.members = batch.members.size();
  preemption.begun = false;
  preemption.harmless = nomination.losses.empty();
  preemption.planned_ms = context_.now_ms;
  for (size_t i = 0; i < bundles.size(); ++i)
    NoteNominatedNodes(group, *bundles[i], std::move(nomination.plan.node_ids[i]));
  const Home member{group.id(), bundles[0]->record.index};
  for (const Loss& loss : nomination.losses) {
    Bundle& victim = *holdings.all[loss.holding].bundle;
    Group& victims = *holdings.HolderOf(loss.holding).group;
    const bool moved = loss.level.fate == Level::kMoved;
    moved ? yields_.MarkToMove(victims, victim, member, cluster_.nodes()[loss.to].id)
          : yields_.Mark(victims, victim, member);
    holdings.Take(loss.holding, moved, loss.level.below_minimum);
    preemption.ignores_minimums |= loss.level.below_minimum;
    preemption.victims.push_back({victims.id(), victim.record.index});
  }
  placer_.queue().Leave(batch);
  placer_.queue().Forgo(batch);
  bookings_.Book(batch);
  batches_.dirty.insert(batch.rank);
  return true;
}

Level PreemptionPlanner::WorstLeft(Batch& batch) {
  Level worst;
  int64_t longest_ms = 0;
  for (const auto& [of, victim] : bookings_.VictimsOf(batch)) {
    const BundleRecord& record = victim->record;
    if (TakesWork(record.state) || IsAt(record, TransferStage::kEvicted) ||
        !candidates_.HasWork(*of, *victim))
      continue;
    longest_ms = std::max(longest_ms, MsUntil(record.drain_deadline_ms, context_.now_ms));
    // Which queue gives way is no matter of speed.
    if (!yields_.CanBeSpared(*of, *victim) || Policy::IsReclaim(batch.group, *of, *victim))
      continue;
    const bool moved = record.yields->reason == DrainReason::kMoved;
    worst = std::max(worst, {moved ? Level::kMoved : Level::kPreempted, of->priority(), true});
  }
  worst.wait_ms = longest_ms;
  return worst;
}

bool PreemptionPlanner::HasQuickerVictims(Batch& batch, const std::vector<Bundle*>& members,
                                          const Demand& demand, const Level& worst) {
  phase::Preempting& preemption = batch.preemption();
  if (worst.wait_ms <= kCompareEveryMs ||
      context_.now_ms - std::max(preemption.planned_ms, preemption.compared_ms) < kCompareEveryMs ||
      !MightDo(batch, members, demand) || !MayLook(batch)) {
    return false;
  }
  preemption.compared_ms = context_.now_ms;
  const auto other = FindVictims(batch, members, demand);
  return other && !MayHaveLessRoom(cluster_, other->plan) &&
         std::all_of(other->losses.begin(), other->losses.end(), [&](const Loss& loss) {
           return loss.level < worst && loss.level.wait_ms < worst.wait_ms - kCompareEveryMs;
         });
}

bool PreemptionPlanner::MayPlanAgain(Batch& batch) {
  return cluster_.NewerThan(batch.changed_op) &&
         !WaitsOut(batch, !cluster_.in_doubt().empty() || !cluster_.unreported().empty()) &&
         MayLook(batch);
}

bool PreemptionPlanner::WaitsOut(Batch& batch, bool doubt) {
  int64_t& since_ms = batch.in_doubt_since_ms;
  since_ms = doubt ? std::min(since_ms, context_.now_ms) : kNever;
  const bool waits = doubt && context_.now_ms - since_ms < kLongestDoubtMs;
  batches_.awaits_room |= waits;
  return waits;
}

// Heirs keep their victims. The other victims count as going anyway, and are spared if not needed.
void PreemptionPlanner::PlanAgain(Batch& batch) {
  Group& group = batch.group;
  batch.in_doubt_since_ms = kNever;
  bookings_.Unbook(batch);
  std::vector<Victim> loose;
  for (const Victim& victim : bookings_.VictimsOf(batch)) {
    const BundleRecord& record = victim.bundle->record;
    if (yields_.HeirOf(*victim.group, *victim.bundle) != nullptr) continue;
    const bool moves = record.yields->reason == DrainReason::kMoved &&
                       record.state == BundleState::kReady &&
                       Policy::MayMove(group, *victim.group, *victim.bundle) &&
                       !yields_.LostReplacement(*victim.group, *victim.bundle);
    if ((TakesWork(record.state) && !moves) || IsLeaving(record)) {
      yields_.Spare(*victim.group, *victim.bundle);
    } else {
      yields_.Mark(*victim.group, *victim.bundle, {});
      loose.push_back(victim);
    }
  }
  bookings_.VictimsOf(batch);
  bookings_.DropNominatedNodes(batch);
  batch.phase = phase::Preempting{std::move(batch.preemption().victims), batch.members.size(),
                                  /*begun=*/true};
  std::vector<Bundle*> bundles = batches_.Members(batch);
  const auto provided = [&](const Bundle* each) {
    return !LacksRoom(batches_.Of(group, *each).carrier);
  };
  bundles.erase(std::remove_if(bundles.begin(), bundles.end(), provided), bundles.end());
  candidates_.Forget();
  Demand demand = batches_.DemandOf(group, bundles);
  demand.excluded = batch.back_offs.Excluded(cluster_, context_.now_ms);
  bool planned = bundles.empty();
  if (!planned && !batches_.YieldsToMove(batch) && MightDo(batch, bundles, demand)) {
    if (auto nomination = FindVictims(batch, bundles, demand))
      planned = Start(batch, bundles, std::move(*nomination));
  }
  for (const Victim& victim : loose) {
    if (victim.bundle->record.yields->group_id.empty())
      yields_.Spare(*victim.group, *victim.bundle);
  }
  candidates_.Forget();
  if (!planned) bookings_.CallOff(batch);
}

}  // namespace rpg
