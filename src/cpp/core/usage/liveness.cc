#include "core/usage/liveness.h"

#include <algorithm>
#include <utility>

namespace rpg {
namespace {

constexpr int64_t kShortestPauseMs = 1000, kHolderPauseMs = 8000, kLongestPauseMs = 30000;
constexpr size_t kMostAtOnce = 50;

}  // namespace

void Liveness::On(const StreamChanged& stream) {
  if ((streams_[stream.worker_id] += stream.connected ? 1 : -1) <= 0) {
    streams_.erase(stream.worker_id);
  }
}

void Liveness::On(const DeathsMissed&) {
  for (auto& [worker_id, watched] : watched_) watched.missed = true;
}

void Liveness::Check(const std::set<std::string>& holders) {
  // When each became due. Those that are only checked for missed news come last.
  std::vector<std::pair<int64_t, Watched*>> due;
  for (auto& [worker_id, watched] : watched_) {
    const Reason reason = cluster_.Find(watched.process.node_id) == nullptr ? Reason::kNoNode
                          : streams_.count(worker_id) == 0                  ? Reason::kNoStream
                          : holders.count(worker_id) != 0                   ? Reason::kHoldsADrain
                                                                            : Reason::kNone;
    if (std::exchange(watched.reason, reason) != reason) {
      watched.pause_ms = reason == Reason::kHoldsADrain ? kHolderPauseMs : 0;
      watched.due_ms = reason == Reason::kNone ? kNever : context_.now_ms + watched.pause_ms;
    }
    if (watched.missed || watched.due_ms <= context_.now_ms) {
      due.emplace_back(watched.due_ms, &watched);
    }
  }
  if (due.empty()) return;
  std::stable_sort(due.begin(), due.end(), [](auto& a, auto& b) { return a.first < b.first; });
  due.resize(std::min(due.size(), kMostAtOnce));
  CheckProcesses check;
  for (const auto& [due_ms, watched] : due) {
    const bool connected = streams_.count(watched->process.worker_id) != 0;
    (connected ? check.connected : check.disconnected).push_back(watched->process);
    watched->missed = false;
    if (watched->reason == Reason::kNone) continue;
    watched->pause_ms = std::clamp(2 * watched->pause_ms, kShortestPauseMs, kLongestPauseMs);
    watched->due_ms = context_.now_ms + watched->pause_ms;
  }
  context_.effects.push_back(std::move(check));
}

}  // namespace rpg
