#include "core/cluster.h"

#include <algorithm>

#include "model/ids.h"

namespace rpg {
namespace {

// After this long, a picture that disagrees with a correction is right.
constexpr int64_t kLongestLagMs = 2000;

}  // namespace

void Cluster::Replace(const Picture& picture) {
  picture_op_ = picture.op;
  reserved_ = {picture.reserved.begin(), picture.reserved.end()};
  nodes_.clear();
  for (const auto& seen : picture.nodes) {
    if (!IsHex(seen.id, 56)) continue;  // It could not be stored as a bundle's node.
    const Resources available = Resources::Reported(seen.available);
    nodes_.push_back({seen.id, seen.labels, seen.draining, Resources::Reported(seen.total),
                      available, available});
    nodes_.back().labels[kNodeIdLabel] = seen.id;
  }
  std::sort(nodes_.begin(), nodes_.end(), [](const Node& a, const Node& b) { return a.id < b.id; });
  positions_.clear();
  for (size_t i = 0; i < nodes_.size(); ++i) positions_[nodes_[i].id] = i;

  for (auto* corrections : {&takings_, &releases_}) {
    const bool taking = corrections == &takings_;
    for (auto it = corrections->begin(); it != corrections->end();) {
      Correction& correction = it->second;
      correction.in_picture = reserved_.count(it->first) != 0;
      if (correction.done_ms != kNever && NewerThan(correction.done_op) &&
          (correction.in_picture == taking ||
           context_.now_ms - correction.done_ms > kLongestLagMs)) {
        it = corrections->erase(it);
        continue;
      }
      taking ? ApplyTaking(correction, 1) : ApplyRelease(correction, 1);
      ++it;
    }
  }
}

const Node* Cluster::Find(const std::string& node_id) const {
  auto it = positions_.find(node_id);
  return it == positions_.end() ? nullptr : &nodes_[it->second];
}

bool Cluster::HasRoom(const Footprint& footprint, Resources Node::* room) const {
  return std::all_of(footprint.begin(), footprint.end(), [&](const auto& entry) {
    const Node* node = Find(entry.first);
    return node != nullptr && !node->draining && (node->*room).Covers(entry.second);
  });
}

bool Cluster::Overbooked(const Footprint& footprint) const {
  for (const auto& [node_id, resources] : footprint) {
    const Node* node = Find(node_id);
    if (node == nullptr || node->draining) return true;
    for (const auto& [name, units] : resources.units()) {
      if (node->room_soon.Get(name) < 0) return true;
    }
  }
  return false;
}

void Cluster::Shift(const Footprint& footprint, Resources Node::* room, int sign) {
  for (const auto& [node_id, resources] : footprint) {
    auto it = positions_.find(node_id);
    if (it != positions_.end()) (nodes_[it->second].*room).Add(resources, sign);
  }
}

void Cluster::ApplyTaking(const Correction& taking, int sign) {
  if (taking.created && taking.in_picture) return;
  Shift(taking.footprint, &Node::room_soon, -sign);
  if (taking.created) Shift(taking.footprint, &Node::room_now, -sign);
}

void Cluster::ApplyRelease(const Correction& release, int sign) {
  if (release.in_picture) {
    Shift(release.footprint, &Node::room_soon, sign);
  } else {
    Shift(release.footprint, &Node::room_now, -sign);
  }
}

void Cluster::Plan(const std::string& id, Footprint footprint) {
  Cancel(id);
  ApplyTaking(takings_[id] = Correction{std::move(footprint)}, 1);
}

void Cluster::Create(const std::string& id) {
  Correction& taking = takings_[id];
  ApplyTaking(taking, -1);
  taking.created = true;
  taking.in_picture = false;
  ApplyTaking(taking, 1);
}

void Cluster::Placed(const std::string& id) {
  auto it = takings_.find(id);
  if (it == takings_.end()) return;
  it->second.done_ms = context_.now_ms;
  it->second.done_op = context_.last_op;
}

void Cluster::Cancel(const std::string& id) {
  if (auto taking = takings_.extract(id)) ApplyTaking(taking.mapped(), -1);
}

void Cluster::Release(const std::string& id, Footprint footprint) {
  Cancel(id);
  if (auto earlier = releases_.extract(id)) ApplyRelease(earlier.mapped(), -1);
  ApplyRelease(releases_[id] = Correction{std::move(footprint), true, reserved_.count(id) != 0}, 1);
}

void Cluster::Gone(const std::string& id) {
  Cancel(id);
  auto it = releases_.find(id);
  if (it == releases_.end() || it->second.done_ms != kNever) return;
  it->second.done_ms = context_.now_ms;
  it->second.done_op = context_.last_op;
}

}  // namespace rpg
