#include "core/ray/cluster_cache.h"

#include <algorithm>

#include "model/ids.h"

namespace rpg {
namespace {

// After this long, a reading that disagrees with a correction is right.
constexpr int64_t kLongestLagMs = 2000;
// A raylet reports every 100 ms.
constexpr int64_t kUsualLagMs = 200;

}  // namespace

void ClusterCache::Replace(const ClusterReading& reading) {
  reading_op_ = reading.op;
  read_ms_ = context_.now_ms;
  released_on_.clear();
  in_doubt_.clear();
  unreported_.clear();
  most_room_.reset();
  reserved_ = {reading.reserved.begin(), reading.reserved.end()};
  if (const auto& backlog = reading.backlog)
    backlog_ = {backlog->resources.begin(), backlog->resources.end()};
  const std::vector<Node> before = std::exchange(nodes_, {});
  for (const auto& seen : reading.nodes) {
    if (!IsHex(seen.id, 56)) continue;  // It could not be stored as a bundle's node.
    const Resources available = Resources::Reported(seen.available);
    nodes_.push_back({seen.id,
                      seen.labels,
                      seen.draining || cordoned_.count(seen.id) != 0,
                      Resources::Reported(seen.total),
                      available,
                      available,
                      {},
                      seen.draining,
                      seen.deadline_ms});
    nodes_.back().labels[kNodeIdLabel] = seen.id;
  }
  std::sort(nodes_.begin(), nodes_.end(), [](const Node& a, const Node& b) { return a.id < b.id; });
  const auto same = [](const Node& a, const Node& b) {
    return a.draining == b.draining && a.total == b.total && a.labels == b.labels;
  };
  layout_ += !std::equal(nodes_.begin(), nodes_.end(), before.begin(), before.end(), same);
  positions_.clear();
  for (size_t i = 0; i < nodes_.size(); ++i) positions_[nodes_[i].id] = i;

  for (auto it = takings_.begin(); it != takings_.end();) {
    Correction& taking = it->second;
    taking.listed = reserved_.count(it->first) != 0;
    const bool placed_before = taking.done_ms != kNever && NewerThan(taking.done_op);
    taking.in_reading = taking.listed || placed_before;
    if (taking.created && !taking.in_reading) AddTo(in_doubt_, taking.footprint);
    if (placed_before && (taking.listed || context_.now_ms - taking.done_ms > kLongestLagMs)) {
      it = takings_.erase(it);
    } else {
      NoteIfUnreported(taking);
      ApplyTaking((it++)->second, 1);
    }
  }
  for (auto it = releases_.begin(); it != releases_.end();) {
    Correction& release = it->second;
    release.in_reading = Counts(it->first, release);
    const bool gone_before = release.done_ms != kNever && NewerThan(release.done_op);
    if (gone_before && (!release.in_reading || context_.now_ms - release.done_ms > kLongestLagMs)) {
      it = releases_.erase(it);
    } else {
      NoteIfUnreported(release);
      ApplyRelease((it++)->second, 1);
    }
  }
}

void ClusterCache::NoteIfUnreported(const Correction& correction) {
  if (!correction.in_reading || correction.listed) return;
  for (const auto& [node_id, resources] : correction.footprint) unreported_.insert(node_id);
}

void ClusterCache::SetCordoned(std::set<std::string> node_ids) {
  cordoned_ = std::move(node_ids);
  for (Node& node : nodes_) node.draining = node.leaving || cordoned_.count(node.id) != 0;
  ++layout_;
}

bool ClusterCache::Counts(const std::string& id, Correction& release) const {
  if (reserved_.count(id) != 0) return release.listed = true;
  // A group that came and went between two reports is never listed, so only time can tell.
  return !release.listed && NewerThan(release.placed_op) &&
         (release.done_ms == kNever || context_.now_ms - release.done_ms < kUsualLagMs);
}

const Node* ClusterCache::Find(const std::string& node_id) const {
  auto it = positions_.find(node_id);
  return it == positions_.end() ? nullptr : &nodes_[it->second];
}

const std::pair<Resources, Resources>& ClusterCache::MostRoom() const {
  if (most_room_) return *most_room_;
  auto& [largest, sum] = most_room_.emplace();
  for (const Node& node : nodes_) {
    largest.Add(node.room_soon.Beyond(largest));
    sum.Add(node.room_soon.Beyond({}));
  }
  return *most_room_;
}

bool ClusterCache::HasBacklogFor(const Resources& need) const {
  return std::any_of(need.units().begin(), need.units().end(),
                     [&](const auto& each) { return backlog_.count(each.first) != 0; });
}

bool ClusterCache::HasRoom(const Footprint& footprint, Resources Node::* room) const {
  return std::all_of(footprint.begin(), footprint.end(), [&](const auto& entry) {
    const Node* node = Find(entry.first);
    return node != nullptr && !node->draining && (node->*room).Covers(entry.second);
  });
}

bool ClusterCache::Overbooked(const Footprint& footprint) const {
  for (const auto& [node_id, resources] : footprint) {
    const Node* node = Find(node_id);
    if (node == nullptr || node->draining) return true;
    for (const auto& [name, units] : resources.units()) {
      if (node->room_soon.Get(name) < 0) return true;
    }
  }
  return false;
}

void ClusterCache::Shift(const Footprint& footprint, Resources Node::* room, int sign) {
  const bool counts = most_room_ && room == &Node::room_soon;
  for (const auto& [node_id, resources] : footprint) {
    auto it = positions_.find(node_id);
    if (it == positions_.end()) continue;
    Resources& there = nodes_[it->second].*room;
    if (counts) most_room_->second.Add(there.Beyond({}), -1);
    there.Add(resources, sign);
    if (!counts) continue;
    most_room_->first.Add(there.Beyond(most_room_->first));
    most_room_->second.Add(there.Beyond({}));
  }
}

void ClusterCache::ApplyTaking(const Correction& taking, int sign) {
  if (taking.created && taking.in_reading) return;
  Shift(taking.footprint, &Node::room_soon, -sign);
  if (taking.created) Shift(taking.footprint, &Node::room_now, -sign);
  if (taking.done_ms == kNever) Shift(taking.footprint, &Node::planned, sign);
}

void ClusterCache::ApplyRelease(const Correction& release, int sign) {
  if (release.in_reading) {
    Shift(release.footprint, &Node::room_soon, sign);
  } else {
    Shift(release.footprint, &Node::room_now, -sign);
  }
}

void ClusterCache::Plan(const std::string& id, Footprint footprint) {
  Cancel(id);
  ApplyTaking(takings_[id] = Correction{std::move(footprint)}, 1);
}

void ClusterCache::Create(const std::string& id) {
  Correction& taking = takings_[id];
  ApplyTaking(taking, -1);
  taking.created = true;
  taking.in_reading = false;
  ApplyTaking(taking, 1);
}

void ClusterCache::Placed(const std::string& id) {
  auto it = takings_.find(id);
  if (it == takings_.end()) return;
  ApplyTaking(it->second, -1);
  it->second.done_ms = context_.now_ms;
  it->second.done_op = context_.last_op;
  ApplyTaking(it->second, 1);
}

void ClusterCache::Cancel(const std::string& id) {
  if (auto taking = takings_.extract(id)) ApplyTaking(taking.mapped(), -1);
}

void ClusterCache::Unplan(const std::string& id) {
  auto it = takings_.find(id);
  if (it != takings_.end() && !it->second.created) Cancel(id);
}

void ClusterCache::Landed(const std::string& id, Footprint footprint) {
  Cancel(id);
  Correction& taking = takings_[id] = Correction{std::move(footprint), true};
  taking.in_reading = taking.listed = reserved_.count(id) != 0;
  if (!taking.in_reading) AddTo(in_doubt_, taking.footprint);
  ApplyTaking(taking, 1);
  Placed(id);
}

void ClusterCache::Release(const std::string& id, Footprint footprint) {
  auto taking = takings_.find(id);
  const bool timed = taking != takings_.end() && taking->second.done_ms != kNever;
  Correction release{std::move(footprint), true};
  release.placed_op = timed ? taking->second.done_op : context_.last_op;
  release.in_reading = Counts(id, release);
  Cancel(id);
  if (auto earlier = releases_.extract(id)) ApplyRelease(earlier.mapped(), -1);
  for (const auto& [node_id, resources] : release.footprint) released_on_.insert(node_id);
  ApplyRelease(releases_[id] = std::move(release), 1);
}

void ClusterCache::Gone(const std::string& id) {
  Cancel(id);
  auto it = releases_.find(id);
  if (it == releases_.end() || it->second.done_ms != kNever) return;
  it->second.done_ms = context_.now_ms;
  it->second.done_op = context_.last_op;
}

}  // namespace rpg
