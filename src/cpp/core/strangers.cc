#include "core/strangers.h"

#include <algorithm>

namespace rpg {
namespace {

constexpr int64_t kReadEveryMs = 250;

// Its version is above any that a view can have, so that the view believes it.
Answer LongRemoved(const std::string& group_id) {
  Answer answer;
  Update& update = answer.update.emplace();
  update.group.id = group_id;
  update.group.state = GroupState::kRemoved;
  update.group.version = kNever;
  update.snapshot = true;
  return answer;
}

}  // namespace

void Strangers::Hold(uint64_t call, const GetGroup& request) {
  strangers_[request.group_id].calls[call] = request;
}

Strangers::Calls Strangers::Take(const std::string& group_id) {
  auto stranger = strangers_.extract(group_id);
  return stranger ? std::move(stranger.mapped().calls) : Calls{};
}

void Strangers::On(const Abandon& abandon) {
  auto it = strangers_.find(abandon.group_id);
  if (it == strangers_.end()) return;
  it->second.calls.erase(abandon.call);
  if (it->second.calls.empty()) strangers_.erase(it);
}

void Strangers::On(const NativeSeen& seen) {
  OnRead(seen.op, seen.state == NativeState::kAbsent || seen.state == NativeState::kRemoved);
}

void Strangers::On(const Failed& failed) { OnRead(failed.op, false); }

void Strangers::OnRead(uint64_t op, bool gone) {
  auto it = std::find_if(strangers_.begin(), strangers_.end(),
                         [op](const auto& each) { return op != 0 && each.second.op == op; });
  if (it == strangers_.end()) return;
  it->second.op = 0;
  it->second.due_ms = context_.now_ms + kReadEveryMs;
  if (!gone) return;
  const std::string id = it->first;
  for (const auto& [call, request] : Take(id)) context_.Answer(call, LongRemoved(id));
}

void Strangers::Advance() {
  for (auto& [id, stranger] : strangers_) {
    if (stranger.due_ms > context_.now_ms) continue;
    stranger.due_ms = context_.now_ms + kAnswerTimeoutMs;
    context_.effects.push_back(ReadNative{stranger.op = context_.NextOp(), id});
  }
}

int64_t Strangers::NextWake() const {
  int64_t wake_ms = kNever;
  for (const auto& [id, stranger] : strangers_) wake_ms = std::min(wake_ms, stranger.due_ms);
  return wake_ms;
}

}  // namespace rpg
