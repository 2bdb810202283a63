#include "core/requests/unknown_groups.h"

#include <algorithm>

namespace rpg {
namespace {

constexpr int64_t kReadEveryMs = 250;

// Its version is above any that a view can have, so that the view believes it.
TableReply LongRemoved(const std::string& group_id) {
  TableReply answer;
  Update& update = answer.update;
  update.group.id = group_id;
  update.group.state = GroupState::kRemoved;
  update.group.version = kNever;
  update.whole = true;
  return answer;
}

}  // namespace

void UnknownGroups::Hold(uint64_t call, const GetGroup& request) {
  lookups_[request.group_id].calls[call] = request;
}

UnknownGroups::Calls UnknownGroups::Take(const std::string& group_id) {
  auto lookup = lookups_.extract(group_id);
  return lookup ? std::move(lookup.mapped().calls) : Calls{};
}

void UnknownGroups::On(const Abandon& abandon) {
  auto it = lookups_.find(abandon.group_id);
  if (it == lookups_.end()) return;
  it->second.calls.erase(abandon.call);
  if (it->second.calls.empty()) lookups_.erase(it);
}

void UnknownGroups::On(const NativeInfo& seen) {
  OnRead(seen.op, seen.state == NativeState::kAbsent || seen.state == NativeState::kRemoved);
}

void UnknownGroups::On(const Failed& failed) { OnRead(failed.op, false); }

void UnknownGroups::OnRead(uint64_t op, bool gone) {
  auto it = std::find_if(lookups_.begin(), lookups_.end(),
                         [op](const auto& each) { return op != 0 && each.second.op == op; });
  if (it == lookups_.end()) return;
  it->second.op = 0;
  it->second.due_ms = context_.now_ms + kReadEveryMs;
  if (!gone) return;
  const std::string id = it->first;
  for (const auto& [call, request] : Take(id)) context_.Answer(call, LongRemoved(id));
}

void UnknownGroups::Advance() {
  for (auto& [id, lookup] : lookups_) {
    if (lookup.due_ms > context_.now_ms) continue;
    lookup.due_ms = context_.now_ms + kAnswerTimeoutMs;
    context_.effects.push_back(ReadNative{lookup.op = context_.NextOp(), id});
  }
}

int64_t UnknownGroups::NextWake() const {
  int64_t wake_ms = kNever;
  for (const auto& [id, lookup] : lookups_) wake_ms = std::min(wake_ms, lookup.due_ms);
  return wake_ms;
}

}  // namespace rpg
