#include "core/usage/usage.h"

#include <algorithm>

namespace rpg {
namespace {

constexpr int64_t kCheckEveryMs = 1000;
// After a restart. A submitter that runs is back within half a second.
constexpr int64_t kSubmitterPatienceMs = 2000, kRecountPatienceMs = 20000;

}  // namespace

void Usage::Recover(const Group& group) {
  recovered_ms_ = context_.now_ms;
  submitters_.Recover(group);
  actors_.Recount(group.id());
}

void Usage::OnRemoved(const Group& group, const Bundle& bundle) {
  actors_.LeaveToRay(group, bundle);
  loads_.Forget(group, bundle.record.index);
}

void Usage::Forget(const std::string& group_id) {
  submitters_.Forget(group_id);
  loads_.Forget(group_id);
  actors_.Forget(group_id);
  ids_.Forget(group_id);
}

void Usage::On(const DeathsMissed& missed) {
  liveness_.On(missed);
  actors_.RecountKnown();
}

void Usage::Advance() {
  // These need no timer of their own: readings arrive at least this often.
  if (context_.now_ms - checked_ms_ >= kCheckEveryMs) {
    checked_ms_ = context_.now_ms;
    std::set<std::string> holders;
    for (const auto& [id, group] : groups_) {
      for (const DrainHolder& holder : submitters_.Holders(group)) holders.insert(holder.id);
    }
    liveness_.Check(holders);
    actors_.CheckUnconfirmed();
  }
  ids_.Advance();
  actors_.Advance();
  claims_.Advance();
}

bool Usage::Informed(const Group& group) const {
  const int64_t waited_ms = context_.now_ms - recovered_ms_;
  return (actors_.counted() || waited_ms >= kRecountPatienceMs) &&
         (submitters_.AllReported(group) || waited_ms >= kSubmitterPatienceMs);
}

bool Usage::HasWork(const Group& group, const Bundle& bundle) const {
  return loads_.Of(group, bundle.record.index).HasWork();
}

bool Usage::LooksIdle(const Group& group, const Bundle& bundle) const {
  return !HasWork(group, bundle) && submitters_.AllReported(group) && !AwaitsCarrier(bundle.record);
}

// A manager replaces its own actors.
bool Usage::KeepsActors(const Group& group, const Bundle& bundle) const {
  return group.settings().manager.empty() && actors_.AnyMayRestart(group, bundle);
}

std::vector<uint32_t> Usage::Drained(const Group& group) const {
  std::vector<uint32_t> drained;
  if (group.draining().empty() || actors_.AwaitsRecount(group.id())) return drained;
  const uint64_t seen_by_all = submitters_.SeenByAll(group);
  for (uint32_t index : group.draining()) {
    const Bundle& bundle = group.At(index);
    if (bundle.record.version <= seen_by_all && LooksIdle(group, bundle)) drained.push_back(index);
  }
  return drained;
}

std::vector<DrainHolder> Usage::DrainHolders(const Group& group) const {
  std::vector<DrainHolder> holders = submitters_.Holders(group);
  // One that is silent is the least expected, so it comes first.
  std::stable_partition(holders.begin(), holders.end(),
                        [](const DrainHolder& each) { return each.kind == HolderKind::kSilence; });
  for (uint32_t index : group.draining()) {
    for (const auto& key : loads_.Of(group, index).actors) {
      holders.push_back({HolderKind::kActor, IsHex(key, 32) ? key : "", {index}});
    }
  }
  for (DrainHolder& holder : holders) {
    for (uint32_t index : holder.indexes)
      holder.deadline_ms = std::max(holder.deadline_ms, DeadlineOf(group.At(index).record));
  }
  return holders;
}

void Usage::AddLoads(Update& update, const Group& group, const GetGroup& request) const {
  loads_.AddTo(update, group, request.loads_since);
  update.heard = submitters_.Heard(group.id(), request.report.worker_id);
}

}  // namespace rpg
