#include "core/sharing/preemption_checks.h"

#include <algorithm>

namespace rpg {
namespace {

// A group rests twice as long after each setback. They are forgotten after the longest rest.
constexpr int64_t kFirstRestMs = 30000, kLongestRestMs = 3600000;

// As far as the groups' own settings go.
bool MayYieldTo(const Group& group, const Group& victims, const Bundle& victim,
                bool ignores_minimum) {
  const DrainReason reason = victim.record.yields->reason;
  if (reason == DrainReason::kMoved) return Policy::MayMove(group, victims, victim);
  if (reason == DrainReason::kRequested)
    return GivesWay(victims.record()) &&
           (Policy::IsReclaim(group, victims, victim) || !Policy::Outranks(victims, group));
  return Policy::MayPreempt(group, victims, victim) &&
         (MayBePreempted(victims.record(), victim.record.index) ||
          (ignores_minimum && IsPreemptible(victims.record())));
}

bool ToldDuringRest(const Group& group, const Group& victims, const Bundle& victim) {
  const auto& rest = group.record().rest;
  return rest && victim.record.drain_deadline_ms - rest->until_ms <
                     MsIn(Policy::NoticeFor(victims, victim));
}

}  // namespace

bool PreemptionChecks::FindTrouble(Batch& batch) {
  Group& group = batch.group;
  Trouble trouble = CheckVictims(batch);
  if (trouble == Trouble::kNone) trouble = CheckMembers(batch);
  if (trouble == Trouble::kSetback && !batch.preemption().harmless) SetBack(group);
  return trouble != Trouble::kNone;
}

bool PreemptionChecks::MayReclaim(Batch& batch, const std::vector<Victim>& victims,
                                  const Account& account) const {
  Resources all, largest;
  for (const auto& [of, victim] : victims) {
    if (of->account() != &account || !victim->record.yields ||
        victim->record.yields->reason != DrainReason::kPreempted)
      continue;
    all.Add(victim->shape->whole().resources);
    largest.Add(victim->shape->whole().resources.Beyond(largest));
  }
  const Entitlement entitlement(batch.group, SumOf(batches_.Members(batch)), {}, {});
  // The queue must be able to spare the last of them. With several resources, each may have been
  // taken for another, so they are judged together.
  const Resources& taken = entitlement.need.units().size() == 1 ? largest : all;
  Resources before = account.allotted;
  before.Add(taken);
  return entitlement.MayReclaimSome(account, before, taken);
}

PreemptionChecks::Trouble PreemptionChecks::CheckVictims(Batch& batch) {
  Group& group = batch.group;
  phase::Preempting& preemption = batch.preemption();
  const std::vector<Victim> victims = bookings_.VictimsOf(batch);
  Trouble trouble = Trouble::kNone;
  std::map<const Group*, int64_t> spare;
  std::map<const Account*, bool> may_reclaim;
  const bool queues_changed = std::exchange(preemption.queues_changed, false);
  for (const auto& [of, victim] : victims) {
    const BundleRecord& record = victim->record;
    const bool marked = TakesWork(record.state);
    const Account* account = of->AccountFor(*victim);
    const bool ignores_minimum = account != nullptr && preemption.ignores_minimums;
    bool sound = MayYieldTo(group, *of, *victim, ignores_minimum) &&
                 (!marked || record.state == BundleState::kReady);
    if (Policy::LeavesAGap(*of, record) && !ignores_minimum) {
      if (marked && spare.count(of) == 0) spare[of] = Policy::SpareOf(*of);
      sound &=
          marked ? spare[of] >= 0 : of->Count(BundleState::kReady) >= MinBundlesOf(of->record());
    }
    // Under the queues, a victim that has been told cannot opt out.
    sound |= account != nullptr && !marked;
    if ((marked || queues_changed) && record.yields->reason == DrainReason::kPreempted &&
        Policy::IsReclaim(group, *of, *victim)) {
      if (may_reclaim.count(account) == 0)
        may_reclaim[account] = MayReclaim(batch, victims, *account);
      sound &= may_reclaim[account];
    }
    sound &= !yields_.ReplacementIsDisplaced(*of, *victim);
    sound &= !yields_.HandsOverActors(*of, *victim) || ToldDuringRest(group, *of, *victim);
    if (marked && yields_.LostReplacement(*of, *victim)) return Trouble::kSetback;
    const Bundle* heir = yields_.HeirOf(*of, *victim);
    const bool in_vain = (IsAt(record, TransferStage::kLeaving) && heir == nullptr) ||
                         record.node_draining || yields_.Outlasts(*of, *victim);
    if (!in_vain && (sound || (!marked && !yields_.CanBeSpared(*of, *victim)))) continue;
    yields_.Spare(*of, *victim);
    candidates_.Forget();
    trouble = Trouble::kChanged;
  }
  const int64_t longest_ms =
      kLongestStartMs + kMoreForEachVictimMs * static_cast<int64_t>(victims.size());
  if (preemption.begun || context_.now_ms - preemption.planned_ms <= longest_ms) return trouble;
  for (const auto& [of, victim] : bookings_.VictimsOf(batch)) {
    if (yields_.AwaitsReplacement(*of, *victim)) yields_.Spare(*of, *victim);
  }
  candidates_.Forget();
  return Trouble::kSetback;
}

PreemptionChecks::Trouble PreemptionChecks::CheckMembers(Batch& batch) {
  Group& group = batch.group;
  phase::Preempting& preemption = batch.preemption();
  if (preemption.members != batch.members.size()) return Trouble::kChanged;
  bool is_short = cluster_.Overbooked(batch.reservation.wanted), lost = false;
  for (const Bundle* member : batches_.Members(batch)) {
    const Carrier carrier = batches_.Of(group, *member).carrier;
    const auto& nominated_nodes = member->record.nominated_nodes;
    if (!LacksRoom(carrier) && carrier != Carrier::kAwaited) {
      // Ray has found it room just as it left the queue.
      if (!preemption.begun && !nominated_nodes.empty()) return Trouble::kChanged;
      continue;
    }
    const auto usable = [&](const std::string& node_id) {
      const Node* node = cluster_.Find(node_id);
      return node != nullptr && !node->draining;
    };
    // An heir is told by its victim.
    if (IsArriving(member->record)) continue;
    if (nominated_nodes.empty() ||
        !std::all_of(nominated_nodes.begin(), nominated_nodes.end(), usable))
      return Trouble::kChanged;
    is_short |= carrier == Carrier::kWaiting;
    lost |= carrier != Carrier::kWaiting && preemption.tried.count(member->record.index) != 0;
  }
  preemption.short_since_ms =
      is_short ? std::min(preemption.short_since_ms, context_.now_ms) : kNever;
  return lost || preemption.short_since_ms <= context_.now_ms - kPreemptionPatienceMs
             ? Trouble::kSetback
             : Trouble::kNone;
}

void PreemptionChecks::SetBack(Group& group) {
  if (candidates_.Rests(group)) return;
  Rest rest = group.record().rest.value_or(Rest{});
  if (context_.now_ms - rest.until_ms > kLongestRestMs) rest.setbacks = 0;
  rest.until_ms =
      context_.now_ms + std::min(kFirstRestMs << std::min(rest.setbacks++, 10u), kLongestRestMs);
  group.SetRest(rest);
}

}  // namespace rpg
