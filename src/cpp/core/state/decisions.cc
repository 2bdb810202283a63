#include "core/state/decisions.h"

#include <algorithm>
#include <map>
#include <tuple>

namespace rpg {
namespace {

DrainReason ReasonOf(const BundleRecord& record) {
  if (record.yields) return record.yields->reason;
  return IsLeaving(record) ? DrainReason::kTransferred : DrainReason::kRequested;
}

Decision& DecideOn(Context& context, Event event, const GroupRecord& group,
                   const BundleRecord& record) {
  Decision& decision = context.Decide(event, PartyOf(group));
  decision.indexes = {record.index};
  decision.node_ids = record.node_ids;
  if (TakesWork(record.state) || event == Event::kLost) return decision;
  decision.cause = record.cause.value_or(Cause{});
  decision.reason = ReasonOf(record);
  return decision;
}

auto Likeness(const Decision& decision) {
  const Cause& cause = decision.cause;
  return std::tuple(decision.event, decision.group.group_id, decision.group.queue,
                    decision.node_ids, decision.reason, decision.deadline_ms, decision.waited_s,
                    cause.origin, cause.job_id, cause.for_group ? cause.for_group->group_id : "");
}

}  // namespace

Decision& DecideOnEnd(Context& context, const GroupRecord& group, const BundleRecord& record) {
  constexpr Event kByReason[] = {Event::kRemoved, Event::kPreempted, Event::kMoved,
                                 Event::kTransferred};
  const bool lost = !HasEnded(record) || (record.cause && record.cause->origin == Origin::kLoss);
  return DecideOn(context, lost ? Event::kLost : kByReason[static_cast<int>(ReasonOf(record))],
                  group, record);
}

void DecideOnChange(Context& context, const GroupRecord& group, const BundleRecord& before,
                    const BundleRecord& after) {
  const auto becomes = [&](BundleState state) {
    return after.state == state && before.state != state;
  };
  if (before.version == 0) {
    DecideOn(context, Event::kAdded, group, after);
  } else if (HasEnded(after)) {
    if (!HasEnded(before)) DecideOnEnd(context, group, after);
  } else if (becomes(BundleState::kRescheduling) ||
             (after.used && after.generation != before.generation)) {
    DecideOn(context, Event::kLost, group, after).node_ids = before.node_ids;
  } else if (becomes(BundleState::kReady)) {
    const bool spared = before.state == BundleState::kDraining;
    Decision& decision = DecideOn(context, spared ? Event::kSpared : Event::kReady, group, after);
    if (before.state == BundleState::kPending)
      decision.waited_s = after.added_ms == 0 ? 0 : (context.now_ms - after.added_ms) / 1000.0;
  } else if (after.drain_deadline_ms != before.drain_deadline_ms &&
             after.drain_deadline_ms > context.now_ms) {
    DecideOn(context, Event::kNotice, group, after).deadline_ms = after.drain_deadline_ms;
  }
}

std::vector<Decision> Merged(std::vector<Decision> decisions) {
  if (decisions.size() < 2) return decisions;
  std::vector<Decision> merged;
  std::map<decltype(Likeness({})), size_t> positions;
  for (Decision& each : decisions) {
    const auto [it, is_new] = positions.try_emplace(Likeness(each), merged.size());
    if (is_new) {
      merged.push_back(std::move(each));
      continue;
    }
    Decision& first = merged[it->second];
    first.indexes.insert(first.indexes.end(), each.indexes.begin(), each.indexes.end());
    first.actor_ids.insert(first.actor_ids.end(), each.actor_ids.begin(), each.actor_ids.end());
  }
  for (Decision& each : merged) std::sort(each.indexes.begin(), each.indexes.end());
  return merged;
}

}  // namespace rpg
