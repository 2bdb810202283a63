#include "core/placement/back_offs.h"

#include <algorithm>

namespace rpg {
namespace {

// The pauses double from half a second to 32.
constexpr int kMostRefusals = 8, kRefusalsOfAPass = 6;
constexpr int64_t kLongestUnchangedMs = 3600000;

}  // namespace

void BackOffs::Pause(BackOff& back_off, const Node& node, const Shape& shape, int64_t now_ms) {
  back_off.refusals = std::min(back_off.refusals + 1, kMostRefusals);
  back_off.until_ms = now_ms + (back_off.refusals == 1 ? 1 : 125 << back_off.refusals);
  back_off.room.clear();
  if (back_off.refusals < kMostRefusals) return;
  for (const auto& [name, units] : shape.whole().resources.units()) {
    back_off.room[name] = node.room_now.Get(name);
  }
}

void BackOffs::Refused(const Node& node, const Shape& shape, int64_t now_ms) {
  BackOff& back_off = by_node_[node.id];
  if (back_off.until_ms <= now_ms) Pause(back_off, node, shape, now_ms);
}

void BackOffs::PassedOver(const Node& node, const Shape& shape, int64_t now_ms) {
  BackOff& back_off = by_node_[node.id];
  back_off.refusals = std::max(back_off.refusals, kRefusalsOfAPass - 1);
  if (back_off.until_ms <= now_ms || back_off.refusals < kRefusalsOfAPass) {
    Pause(back_off, node, shape, now_ms);
  }
}

std::set<std::string> BackOffs::Excluded(const ClusterCache& cluster, int64_t now_ms) {
  std::set<std::string> excluded;
  for (auto& [node_id, back_off] : by_node_) {
    const Node* node = cluster.Find(node_id);
    if (node == nullptr) continue;
    const auto unchanged = [&](const auto& had) {
      return node->room_now.Get(had.first) == had.second;
    };
    if (!std::all_of(back_off.room.begin(), back_off.room.end(), unchanged)) back_off.room.clear();
    const int64_t until_ms = back_off.until_ms + (back_off.room.empty() ? 0 : kLongestUnchangedMs);
    if (back_off.refusals > 1 && until_ms > now_ms) excluded.insert(node_id);
  }
  return excluded;
}

}  // namespace rpg
