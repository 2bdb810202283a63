// The ledger's rules for the history: it is stored with each change that users can see.
#include <utility>

#include "sim/ledger.h"

namespace rpg::sim {

void Ledger::ExpectDecision(const std::string& group_id, const BundleRecord& before,
                            const BundleRecord& record, int64_t step_ms) {
  const auto expect = [&](Event event) { expected_.emplace(event, group_id, record.index); };
  if (HasEnded(record) && !HasEnded(before)) return expect(Event::kRemoved);
  if (record.state == before.state) return;
  if (record.state == BundleState::kRescheduling) expect(Event::kLost);
  if (record.state == BundleState::kDraining && record.drain_deadline_ms > step_ms)
    expect(Event::kNotice);
  if (record.state == BundleState::kReady)
    expect(TakesWork(before.state) ? Event::kReady : Event::kSpared);
}

void Ledger::CheckDecisions(const Entry& entry) {
  for (const Decision& decision : entry.decisions) {
    const std::string& id = decision.group.group_id;
    named_actors_.insert(decision.actor_ids.begin(), decision.actor_ids.end());
    if (decision.event == Event::kPreempted && !decision.cause.for_group &&
        decision.cause.origin == Origin::kScheduler) {
      world_.Fail("a preemption in " + id + " does not say whom it was for");
    }
    for (uint32_t index : decision.indexes) {
      expected_.erase({decision.event, id, index});
      if (decision.event >= Event::kPreempted) expected_.erase({Event::kRemoved, id, index});
    }
  }
  for (const auto& [event, id, index] : std::exchange(expected_, {}))
    world_.Fail("the history lacks an event of bundle " + std::to_string(index) + " of " + id);
}

}  // namespace rpg::sim
