#include "core/surveyor.h"

#include <algorithm>

#include "model/ids.h"

namespace rpg {
namespace {

constexpr int64_t kIdleEveryMs = 1000, kWaitingEveryMs = 200, kAwaitingRoomEveryMs = 10;
constexpr int64_t kThoroughEveryMs = 5000, kActiveForMs = 10000;
// A removed carrier stays in the picture for a moment. An anchor is created by the caller, who
// may then need as long as its patience lasts to reach the service.
constexpr int64_t kStrayAfterMs = 2000, kStrayAnchorAfterMs = 60000;

}  // namespace

bool Surveyor::On(const Picture& picture) {
  if (op_ == 0 || picture.op != op_) return false;
  op_ = 0;
  failed_ = false;
  answered_ms_ = context_.now_ms;
  cluster_.Replace(picture);
  natives_.Compare(picture, cluster_.reserved());
  RetireStrays(picture);
  placer_.OnPicture();
  return true;
}

void Surveyor::On(const Failed& failed) {
  if (op_ == 0 || failed.op != op_) return;
  op_ = 0;
  failed_ = true;
  answered_ms_ = context_.now_ms;
}

void Surveyor::RetireStrays(const Picture& picture) {
  std::map<std::string, int64_t> strays;
  const auto look_at = [&](const std::string& id) {
    if (natives_.Tracks(id) || KindOf(id) == IdKind::kForeign) return;
    auto known = strays_.find(id);
    const int64_t since = known == strays_.end() ? context_.now_ms : known->second;
    const bool anchor = KindOf(id) == IdKind::kAnchor;
    if (context_.now_ms - since >= (anchor ? kStrayAnchorAfterMs : kStrayAfterMs)) {
      natives_.Retire(id);
    } else {
      strays[id] = since;
    }
  };
  for (const auto& id : picture.reserved) look_at(id);
  if (picture.waiting) {
    for (const auto& id : *picture.waiting) look_at(id);
  } else {
    // Only a thorough survey can show that a waiting stray has gone.
    strays.merge(strays_);
  }
  strays_ = std::move(strays);
}

int64_t Surveyor::NextWake() const {
  if (op_ != 0) return asked_ms_ + kAnswerTimeoutMs;
  if (failed_) return answered_ms_ + kWaitingEveryMs;
  if (hurried_ || placer_.WantsPicture()) return answered_ms_;
  // On a large cluster a survey takes a while. Keep it to a small share of the time.
  const int64_t took = answered_ms_ - asked_ms_;
  if (placer_.AwaitsRoom()) return answered_ms_ + std::max(kAwaitingRoomEveryMs, took);
  const bool active = answered_ms_ - active_ms_ < kActiveForMs &&
                      (placer_.HasBatches() || cluster_.AwaitsRelease());
  const int64_t every = active ? kWaitingEveryMs : kIdleEveryMs;
  return answered_ms_ + std::clamp(took * 10, every, 2 * kIdleEveryMs);
}

void Surveyor::Advance() {
  if (context_.now_ms < NextWake()) return;
  const bool thorough = context_.now_ms - thorough_ms_ >= kThoroughEveryMs;
  if (thorough) thorough_ms_ = context_.now_ms;
  hurried_ = false;
  asked_ms_ = context_.now_ms;
  context_.effects.push_back(Survey{op_ = context_.NextOp(), thorough});
}

}  // namespace rpg
