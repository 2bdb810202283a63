// Limits the bytes of all that waits in Ray. Ray keeps a copy of a selector for each bundle of each
// waiting group, and sends them all to whoever asks what waits.
//
// A batch that gets no place there is still placed when the planner sees room for it.
#pragma once

#include <map>
#include <string>

#include "model/ids.h"

namespace rpg {

class ProbeBudget {
 public:
  // Of each group. It may have one probe that is larger, if it has no other.
  static constexpr size_t kShare = 2 << 20;

  bool Allows(const std::string& group_id, size_t bytes) const {
    if (bytes <= kFreeBytes) return true;
    auto it = by_group_.find(group_id);
    if (it == by_group_.end() && bytes <= kModest) return total_ + bytes <= kTotal + kReserve;
    const bool fits = it == by_group_.end() ? bytes <= kLargestProbe : it->second + bytes <= kShare;
    return fits && total_ + bytes <= kTotal;
  }

  void Take(const std::string& probe_id, size_t bytes) {
    if (bytes <= kFreeBytes) return;
    by_probe_[probe_id] = bytes;
    by_group_[GroupOf(probe_id)] += bytes;
    total_ += bytes;
  }

  // Takes any id.
  void GiveBack(const std::string& probe_id) {
    const auto probe = by_probe_.extract(probe_id);
    if (!probe) return;
    total_ -= probe.mapped();
    if ((by_group_[GroupOf(probe_id)] -= probe.mapped()) == 0) by_group_.erase(GroupOf(probe_id));
  }

 private:
  static constexpr size_t kFreeBytes = 1 << 10;
  static constexpr size_t kLargestProbe = 24 << 20, kTotal = 32 << 20;
  // Kept for each group's first probe, if that is modest, so that a few groups cannot take all.
  static constexpr size_t kReserve = 32 << 20, kModest = 256 << 10;

  std::map<std::string, size_t> by_probe_, by_group_;
  size_t total_ = 0;
};

}  // namespace rpg
