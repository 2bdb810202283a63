#include "core/sharing/backfill.h"

#include <algorithm>
#include <queue>

#include "core/sharing/puzzle.h"

namespace rpg {
namespace {

constexpr size_t kMostKeepers = 16;

const Shape& FirstShape(const Batch& batch) {
  return *batch.group.At(*batch.members.begin()).shape;
}

bool AreOfAKind(const Shape& a, const Shape& b) {
  const auto &ours = a.whole().resources.units(), &theirs = b.whole().resources.units();
  const auto same_name = [](const auto& x, const auto& y) { return x.first == y.first; };
  return std::equal(ours.begin(), ours.end(), theirs.begin(), theirs.end(), same_name) &&
         a.spec.parts[0].label_selector == b.spec.parts[0].label_selector;
}

// What is free of the places that lack least, and how many pieces' worth they lack. Nothing if the
// nodes would not do even if they were empty.
std::optional<std::pair<double, Footprint>> NearestFit(const ClusterCache& cluster,
                                                       const Puzzle& puzzle,
                                                       const std::vector<size_t>& nodes) {
  std::pair<double, Footprint> fit;
  std::map<size_t, Resources> taken;
  const auto left = [&](size_t n, Resources Node::* room) {
    const auto it = taken.find(n);
    return (cluster.nodes()[n].*room).Beyond(it == taken.end() ? Resources() : it->second);
  };
  for (const Kind& kind : puzzle.kinds) {
    const Resources& need = kind.piece->resources;
    using NodeShare = std::pair<double, size_t>;
    std::priority_queue<NodeShare, std::vector<NodeShare>, std::greater<>> by_share;
    const auto enqueue = [&](size_t n) {
      if (puzzle.strategy == Strategy::kStrictSpread && taken.count(n) != 0) return;
      if (!Suits(*kind.piece, cluster.nodes()[n], left(n, &Node::total))) return;
      const Resources lack = need.Beyond(left(n, &Node::room_soon));
      double share = 0;
      for (const auto& [name, units] : lack.units())
        share += static_cast<double>(units) / static_cast<double>(need.Get(name));
      by_share.emplace(share, n);
    };
    std::for_each(nodes.begin(), nodes.end(), enqueue);
    for (size_t i = 0; i < kind.positions.size(); ++i) {
      if (by_share.empty()) return std::nullopt;
      const auto [share, n] = by_share.top();
      by_share.pop();
      fit.first += share;
      fit.second[cluster.nodes()[n].id].Add(need.Beyond(need.Beyond(left(n, &Node::room_soon))));
      taken[n].Add(need);
      enqueue(n);
    }
  }
  return fit;
}

}  // namespace

void Backfill::OnWaiting(const Batch& batch) {
  for (BatchId& id : keepers_) {
    const Batch* other = batches_.Find(id);
    const bool gone = other == nullptr || other->members.empty();
    if (!gone && (other->rank.queue != batch.rank.queue ||
                  !AreOfAKind(FirstShape(*other), FirstShape(batch))))
      continue;
    if (gone || batch.rank < other->rank) id = batch.id();
    return;
  }
  if (keepers_.size() < kMostKeepers) keepers_.push_back(batch.id());
}

const Footprint& Backfill::RoomFor(const Batch& keeper) {
  const auto [it, is_new] = rooms_.try_emplace(keeper.id());
  if (!is_new) return it->second;
  const Demand demand = batches_.DemandOf(keeper.group, batches_.Unplaced(keeper));
  const Puzzle puzzle(demand);
  std::optional<std::pair<double, Footprint>> best;
  for (const auto& [domain, nodes] : Domains(cluster_, demand)) {
    auto fit = NearestFit(cluster_, puzzle, nodes);
    if (fit && (!best || fit->first < best->first)) best = std::move(fit);
  }
  if (best) it->second = std::move(best->second);
  return it->second;
}

Backfill::Scope Backfill::KeepFrom(const Group& group, const Rank& rank,
                                   const std::vector<const Shape*>& shapes) {
  const auto could_take = [&](const std::pair<const std::string, Resources>& kept) {
    const Node& node = *cluster_.Find(kept.first);
    return std::any_of(shapes.begin(), shapes.end(), [&](const Shape* shape) {
      return shape->whole().resources.Overlaps(kept.second) &&
             AnyPartSuits(*shape, node, node.total);
    });
  };
  Batch* first = nullptr;
  for (BatchId id : keepers_) {
    Batch* keeper = batches_.Find(id);
    if (keeper == nullptr || keeper->Preempts() || keeper->CountUnplaced() == 0 ||
        !Policy::Outranks(keeper->rank, rank) || (first != nullptr && first->rank < keeper->rank)) {
      continue;
    }
    const auto overlaps = [&](const Shape* shape) {
      return shape->whole().resources.Overlaps(keeper->reach.need);
    };
    if (Policy::MayBorrow(group, rank, keeper->rank) ||
        std::none_of(shapes.begin(), shapes.end(), overlaps))
      continue;
    const Footprint& room = RoomFor(*keeper);
    if (std::any_of(room.begin(), room.end(), could_take)) first = keeper;
  }
  if (first == nullptr || !HasTurnToKeep(*first, context_)) return {cluster_, nullptr, {}};
  // Some may have been taken since it was worked out.
  Footprint room = RoomFor(*first);
  for (auto& [node_id, kept] : room)
    kept = kept.Beyond(kept.Beyond(cluster_.Find(node_id)->room_soon));
  return {cluster_, first, std::move(room)};
}

void Backfill::OnNoRoom(Batch& batch, const Demand& demand, const Scope& scope, bool may_preempt) {
  if (scope.keeper_ == nullptr) return;
  batch.held_back = MakePlanWith(cluster_, scope.room_, demand).has_value();
  int64_t& since_ms = scope.keeper_->keeping.since_ms;
  if (batch.held_back || may_preempt) since_ms = std::min(since_ms, context_.now_ms);
}

}  // namespace rpg
