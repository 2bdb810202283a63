#include "core/ray/cluster_poller.h"

#include <algorithm>

namespace rpg {
namespace {

constexpr int64_t kIdleEveryMs = 1000, kWaitingEveryMs = 200, kAwaitingRoomEveryMs = 10;
constexpr int64_t kFullEveryMs = 5000, kBacklogEveryMs = 500, kActiveForMs = 10000;

}  // namespace

bool ClusterPoller::On(const ClusterReading& reading) {
  if (op_ == 0 || reading.op != op_) return false;
  op_ = 0;
  failed_ = false;
  answered_ms_ = context_.now_ms;
  if (reading.backlog) backlog_took_ms_ = answered_ms_ - asked_ms_;
  cluster_.Replace(reading);
  return true;
}

void ClusterPoller::On(const Failed& failed) {
  if (op_ == 0 || failed.op != op_) return;
  op_ = 0;
  failed_ = true;
  answered_ms_ = context_.now_ms;
}

int64_t ClusterPoller::NextWake(Urgency urgency) const {
  if (op_ != 0) return asked_ms_ + kAnswerTimeoutMs;
  if (failed_) return answered_ms_ + kWaitingEveryMs;
  if (hurried_ || urgency == Urgency::kWantsReading) return answered_ms_;
  // On a large cluster a poll takes a while. Keep it to a small share of the time.
  const int64_t took = answered_ms_ - asked_ms_;
  if (urgency == Urgency::kAwaitsRoom) return answered_ms_ + std::max(kAwaitingRoomEveryMs, took);
  const bool active = answered_ms_ - active_ms_ < kActiveForMs &&
                      (urgency == Urgency::kBatchesWait || cluster_.AwaitsRelease());
  const int64_t every = active || urgency == Urgency::kOutOfLine ? kWaitingEveryMs : kIdleEveryMs;
  return answered_ms_ + std::clamp(took * 10, every, 2 * kIdleEveryMs);
}

void ClusterPoller::Advance(Urgency urgency) {
  if (context_.now_ms < NextWake(urgency)) return;
  const bool full = context_.now_ms - full_ms_ >= kFullEveryMs;
  if (full) full_ms_ = context_.now_ms;
  const int64_t backlog_every = std::max(kBacklogEveryMs, 20 * backlog_took_ms_);
  const bool with_backlog =
      full || (urgency >= Urgency::kOutOfLine && context_.now_ms - backlog_ms_ >= backlog_every);
  if (with_backlog) backlog_ms_ = context_.now_ms;
  hurried_ = false;
  asked_ms_ = context_.now_ms;
  context_.effects.push_back(ReadCluster{op_ = context_.NextOp(), full, with_backlog});
}

}  // namespace rpg
