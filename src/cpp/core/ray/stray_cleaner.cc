#include "core/ray/stray_cleaner.h"

#include "model/ids.h"

namespace rpg {
namespace {

// A removed carrier stays in the reading for a moment. An anchor is created by the caller, who
// may then need as long as its patience lasts to reach the service.
constexpr int64_t kStrayAfterMs = 2000, kStrayAnchorAfterMs = 60000;

}  // namespace

void StrayCleaner::On(const ClusterReading& reading) {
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
  for (const auto& id : reading.reserved) look_at(id);
  if (reading.full) {
    for (const auto& id : reading.waiting) look_at(id);
  } else {
    // Only a full reading can show that a waiting stray has gone.
    strays.merge(strays_);
  }
  strays_ = std::move(strays);
}

}  // namespace rpg
