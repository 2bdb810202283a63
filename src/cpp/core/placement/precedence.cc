#include "core/placement/precedence.h"

#include <algorithm>

namespace rpg {
namespace {

bool AnyPartMatches(const Shape& shape, const Node& node) {
  return std::any_of(shape.parts.begin(), shape.parts.end(),
                     [&](const Piece& part) { return part.selector.Matches(node.labels); });
}

}  // namespace

Reach Precedence::WorkOut(const Group& group, const std::vector<const Shape*>& bundles) const {
  Reach reach;
  std::map<const Shape*, size_t> counts;
  for (const Shape* shape : bundles) ++counts[shape];
  Resources supply;
  std::vector<bool> counted(cluster_.nodes().size());
  const BundlesByNode none;
  for (const auto& [shape, count] : counts) {
    reach.need.Add(shape->whole().resources, count);
    bool known = shape->whole().selector.empty();
    for (size_t n = 0; n < counted.size(); ++n) {
      const Node& node = cluster_.nodes()[n];
      known = known || AnyPartMatches(*shape, node);
      if (counted[n] || node.draining || !AnyPartSuits(*shape, node, node.total)) continue;
      counted[n] = true;
      supply.Add(node.total);
    }
    reach.stranger |= !known;
    // The planner misses no fit of equal bundles.
    if (reach.hopeless || shape->parts.size() > 1) continue;
    const Demand alone{group.settings(), none, {count, shape}, {}, {}, &Node::total};
    reach.hopeless = !MakePlan(cluster_, alone);
  }
  reach.missing = reach.need.Beyond(supply);
  reach.hopeless |= !reach.missing.empty();
  return reach;
}

const Reach& Precedence::ReachOf(Batch& batch) {
  if (batch.reach.layout == cluster_.layout()) return batch.reach;
  const Group& group = batch.group;
  std::vector<const Shape*> bundles;
  for (uint32_t index : batch.members) bundles.push_back(group.At(index).shape.get());
  const auto [it, is_new] = learnt_.reaches.try_emplace(bundles);
  if (is_new) {
    it->second = WorkOut(group, bundles);
    it->second.layout = cluster_.layout();
    std::set<const Shape*> seen;
    for (uint32_t index : batch.members) {
      const auto& shape = group.At(index).shape;
      if (seen.insert(shape.get()).second) it->second.shapes.push_back(shape);
    }
  }
  return batch.reach = it->second;
}

bool Precedence::MightFit(Batch& batch) {
  if (Hopeless(batch)) return false;
  if (batch.CountUnplaced() < batch.members.size()) return true;
  const Reach& reach = ReachOf(batch);
  const auto& [largest, sum] = cluster_.MostRoom();
  for (const auto& shape : reach.shapes) {
    for (const Piece& part : shape->parts) {
      if (!largest.Covers(part.resources)) return false;
    }
  }
  return sum.Covers(reach.need);
}

bool Precedence::MightFitWith(Batch& batch, const std::vector<const Node*>& nodes) {
  for (const auto& shape : ReachOf(batch).shapes) {
    const auto suits = [&](const Node* node) {
      return AnyPartSuits(*shape, *node, node->room_soon);
    };
    if (std::any_of(nodes.begin(), nodes.end(), suits)) return MightFit(batch);
  }
  return false;
}

// Whether the room that the shape would take could be room that the rival needs.
bool Precedence::Competes(const Rival& rival, const Shape& shape) {
  const Piece &own = shape.whole(), &other = rival.shape->whole();
  if (!own.resources.Overlaps(other.resources)) return false;
  if (!learnt_.largest) {
    Resources& largest = learnt_.largest.emplace();
    for (const Node& node : cluster_.nodes()) largest.Add(node.total.Beyond(largest));
  }
  for (const auto& [name, missing] : rival.missing.units()) {
    if (!Policy::MayEverFit(missing, learnt_.largest->Get(name), own.resources.Get(name)))
      return false;
  }
  if (rival.stranger) return own.selector.Written() == other.selector.Written();
  if (own.selector.empty() || other.selector.empty()) return true;
  if (shape.parts.size() > 1 || rival.shape->parts.size() > 1) return true;
  Selector both = own.selector;
  both.Narrow(other.selector);
  return both.Satisfiable();
}

bool Precedence::Outranked(const Rank& rank, const Shape& shape) {
  const Rank end = Policy::StartOfEquals(rank);
  auto& all = batches_.all();
  auto& until = learnt_.rivals_until;
  for (auto it = until ? all.lower_bound(*until) : all.begin(); it != all.end() && it->first < end;
       ++it) {
    Batch& batch = it->second;
    const size_t with_room = batch.Count(Carrier::kPlanned) + batch.Count(Carrier::kCreating) +
                             batch.Count(Carrier::kLanded) + batch.Count(Carrier::kHeld);
    if (batch.Is<phase::New>() || with_room == batch.members.size() ||
        batch.bar.kind == Bar::kJobLimit)
      continue;
    const Reach& reach = ReachOf(batch);
    for (const auto& each : reach.shapes) {
      learnt_.rivals.try_emplace({each, reach.missing, reach.stranger, batch.rank.queue},
                                 batch.rank);
    }
  }
  until = std::max(until.value_or(end), end);
  const auto has_rival = [&] {
    return std::any_of(learnt_.rivals.begin(), learnt_.rivals.end(), [&](const auto& each) {
      return Policy::Outranks(each.second, rank) && Competes(each.first, shape);
    });
  };
  // Another queue's batch may come between two of one group.
  if (rank.queue != 0) return has_rival();
  const auto [it, is_new] = learnt_.outranked.try_emplace(&shape);
  if (is_new) it->second = has_rival();
  return it->second;
}

bool Precedence::CouldTakeNominatedRoom(Batch& batch) {
  if (reservations_.nominated().empty()) return false;
  if (std::exchange(learnt_.reservations_version, reservations_.version()) !=
      reservations_.version()) {
    learnt_.near_nominated_room.clear();
  }
  for (const auto& shape : ReachOf(batch).shapes) {
    const auto [it, is_new] = learnt_.near_nominated_room.try_emplace(shape.get());
    for (const auto& [node_id, there] : reservations_.nominated()) {
      if (!is_new || it->second) break;
      const Node* node = cluster_.Find(node_id);
      if (node == nullptr || !shape->whole().resources.Overlaps(there.wanted)) continue;
      Resources room = node->room_soon;
      room.Add(node->planned);
      room.Add(there.coming);
      it->second = AnyPartSuits(*shape, *node, room);
    }
    if (it->second) return true;
  }
  return false;
}

bool Precedence::IsOutranked(Batch& batch) {
  if (batches_.IsAmongTheFirst(batch)) return false;
  const auto& shapes = ReachOf(batch).shapes;
  return std::any_of(shapes.begin(), shapes.end(),
                     [&](const auto& shape) { return Outranked(batch.rank, *shape); });
}

}  // namespace rpg
