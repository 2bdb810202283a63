#include "core/placement/planner.h"

#include <algorithm>
#include <numeric>
#include <queue>

namespace rpg {
namespace {

using Nodes = std::vector<const Node*>;
using Pieces = std::vector<const Piece*>;

const std::string kGpu = "GPU";

// Assigns pieces to some nodes under one strategy.
class Packing {
 public:
  Packing(const Nodes& nodes, const BundlesByNode& by_node, const Pieces& pieces,
          Resources Node::* room)
      : nodes_(nodes),
        start_(room),
        has_nodes_(!by_node.empty()),
        by_node_(nodes.size()),
        result_(pieces.size()) {
    // Both are in order of id, so a node's entry is usually the next one.
    auto entry = by_node.begin();
    for (size_t n = 0; n < nodes.size() && entry != by_node.end(); ++n) {
      if (entry->first < nodes[n]->id) entry = by_node.lower_bound(nodes[n]->id);
      if (entry != by_node.end() && entry->first == nodes[n]->id) by_node_[n] = entry++->second;
    }
    std::unordered_map<const Piece*, size_t> kind_of;
    for (size_t i = 0; i < pieces.size(); ++i) {
      auto [it, added] = kind_of.emplace(pieces[i], kinds_.size());
      if (added) kinds_.push_back({pieces[i], {}});
      kinds_[it->second].positions.push_back(i);
    }
  }

  bool Solve(Strategy strategy, const std::string& favourite) {
    if (strategy == Strategy::kStrictPack) return OnOneNode(favourite, /*roomiest=*/true);
    if (strategy == Strategy::kStrictSpread) return OnDistinctNodes();
    if (strategy == Strategy::kPack && OnOneNode(favourite, /*roomiest=*/false)) return true;
    return Greedily(strategy == Strategy::kSpread);
  }

  const Nodes& result() const { return result_; }
  bool ideal() const { return ideal_; }

 private:
  struct Kind {
    const Piece* piece;
    std::vector<size_t> positions;
  };

  const Resources& RoomOn(size_t n) const {
    auto it = room_.find(n);
    return it == room_.end() ? nodes_[n]->*start_ : it->second;
  }

  size_t Capacity(size_t n, const Piece& piece, size_t most) const {
    if (!piece.selector.Matches(nodes_[n]->labels)) return 0;
    return RoomOn(n).TimesCovered(piece.resources, most);
  }

  // How well a node that has room suits a piece. The largest is best.
  using Fit = std::tuple<bool, int64_t, int64_t>;
  Fit FitOn(size_t n, const Piece& piece, size_t capacity, bool roomiest) const {
    const bool needs_gpu = piece.resources.Get(kGpu) > 0;
    const int64_t free_gpus = needs_gpu ? static_cast<int64_t>(RoomOn(n).Get(kGpu)) : 0;
    const int64_t sign = roomiest ? 1 : -1;
    return {needs_gpu || nodes_[n]->total.Get(kGpu) == 0, sign * free_gpus,
            sign * static_cast<int64_t>(capacity)};
  }

  // Among the group's own nodes if it has any. A group that can never leave its node takes the
  // roomiest, so that it can grow.
  bool OnOneNode(const std::string& favourite, bool roomiest) {
    Piece all;
    for (const auto& kind : kinds_) {
      all.resources.Add(kind.piece->resources, kind.positions.size());
      all.selector.Narrow(kind.piece->selector);
    }
    const Node* best = nullptr;
    std::tuple<bool, int, Fit> best_score;
    for (size_t n = 0; n < nodes_.size(); ++n) {
      const size_t capacity = has_nodes_ && by_node_[n] == 0 ? 0 : Capacity(n, all, kPlenty);
      if (capacity == 0) continue;
      const std::tuple score{nodes_[n]->id == favourite, by_node_[n],
                             FitOn(n, all, capacity, roomiest)};
      if (best == nullptr || score > best_score) {
        best = nodes_[n];
        best_score = score;
      }
    }
    if (best == nullptr) return false;
    std::fill(result_.begin(), result_.end(), best);
    ideal_ = has_nodes_ || favourite.empty() || best->id == favourite;
    return true;
  }

  // The kinds with the least room go first.
  void SortKinds() {
    if (kinds_.size() < 2) return;
    std::unordered_map<const Piece*, size_t> room;
    for (const auto& kind : kinds_) {
      for (size_t n = 0; n < nodes_.size(); ++n) {
        room[kind.piece] += Capacity(n, *kind.piece, kPlenty);
      }
    }
    std::stable_sort(kinds_.begin(), kinds_.end(),
                     [&](const Kind& a, const Kind& b) { return room[a.piece] < room[b.piece]; });
  }

  bool Greedily(bool spread) {
    SortKinds();
    for (const auto& kind : kinds_) {
      // The largest is best. To pack, a node that takes them all comes before the others, and of
      // those the roomiest, so that they need the fewest.
      using NodeScore = std::tuple<int, bool, bool, Fit, size_t, size_t>;
      const auto score_of = [&](size_t n, size_t capacity) {
        const bool enough = spread || capacity >= kind.positions.size();
        const Fit fit = FitOn(n, *kind.piece, capacity, !enough);
        return NodeScore{
            spread ? -by_node_[n] : by_node_[n], std::get<0>(fit), enough, fit, capacity, n};
      };
      std::vector<NodeScore> all;
      for (size_t n = 0; n < nodes_.size(); ++n) {
        if (size_t capacity = Capacity(n, *kind.piece, kPlenty))
          all.push_back(score_of(n, capacity));
      }
      std::priority_queue<NodeScore> scores({}, std::move(all));
      for (size_t position : kind.positions) {
        if (scores.empty()) return false;
        const size_t capacity = std::get<4>(scores.top()), n = std::get<5>(scores.top());
        scores.pop();
        ideal_ &= (by_node_[n]++ == 0) == spread;
        room_.try_emplace(n, nodes_[n]->*start_).first->second.Add(kind.piece->resources, -1);
        result_[position] = nodes_[n];
        if (capacity > 1) scores.push(score_of(n, capacity - 1));
      }
    }
    return true;
  }

  // A maximum matching of kinds to nodes, so this one never misses a fit.
  bool OnDistinctNodes() {
    if (result_.size() > nodes_.size()) return false;
    std::vector<std::vector<size_t>> fits(kinds_.size());
    for (size_t k = 0; k < kinds_.size(); ++k) {
      const Piece& piece = *kinds_[k].piece;
      std::vector<std::pair<Fit, size_t>> ranked;
      for (size_t n = 0; n < nodes_.size(); ++n) {
        const size_t capacity = by_node_[n] == 0 ? Capacity(n, piece, kPlenty) : 0;
        if (capacity > 0) ranked.emplace_back(FitOn(n, piece, capacity, false), n);
      }
      // The matching takes from the front, and needs no more nodes than there are pieces.
      const auto last = ranked.begin() + std::min(ranked.size(), result_.size());
      std::partial_sort(ranked.begin(), last, ranked.end(), std::greater<>());
      for (auto it = ranked.begin(); it != last; ++it) fits[k].push_back(it->second);
    }
    std::vector<size_t> holder(nodes_.size(), kNobody), next_free(kinds_.size());
    for (size_t k = 0; k < kinds_.size(); ++k) {
      for (size_t i = 0; i < kinds_[k].positions.size(); ++i) {
        if (!Augment(k, fits, holder, next_free)) return false;
      }
    }
    std::vector<size_t> filled(kinds_.size());
    for (size_t n = 0; n < nodes_.size(); ++n) {
      const size_t k = holder[n];
      if (k != kNobody) result_[kinds_[k].positions[filled[k]++]] = nodes_[n];
    }
    return true;
  }

  // Finds one more node for `start`, moving other kinds out of the way if need be.
  static bool Augment(size_t start, const std::vector<std::vector<size_t>>& fits,
                      std::vector<size_t>& holder, std::vector<size_t>& next_free) {
    // For each kind reached: the kind that wants one of its nodes, and that node.
    std::unordered_map<size_t, std::pair<size_t, size_t>> asked{{start, {kNobody, kNobody}}};
    for (std::deque<size_t> queue{start}; !queue.empty(); queue.pop_front()) {
      size_t k = queue.front();
      size_t& next = next_free[k];
      while (next < fits[k].size() && holder[fits[k][next]] != kNobody) ++next;
      if (next < fits[k].size()) {
        for (size_t n = fits[k][next]; k != kNobody; std::tie(k, n) = std::pair(asked[k])) {
          holder[n] = k;
        }
        return true;
      }
      for (size_t n : fits[k]) {
        if (asked.try_emplace(holder[n], k, n).second) queue.push_back(holder[n]);
      }
    }
    return false;
  }

  static constexpr size_t kPlenty = 1 << 20, kNobody = static_cast<size_t>(-1);

  const Nodes& nodes_;
  Resources Node::* start_;
  bool has_nodes_;
  std::vector<int> by_node_;
  std::vector<Kind> kinds_;
  std::unordered_map<size_t, Resources> room_;  // Of the nodes that this plan has used.
  Nodes result_;
  bool ideal_ = true;
};

std::optional<Plan> PlanWhole(const Nodes& nodes, const Demand& demand) {
  Pieces pieces;
  for (const Shape* shape : demand.bundles) pieces.push_back(&shape->whole());
  Packing packing(nodes, demand.by_node, pieces, demand.room);
  if (!packing.Solve(demand.settings.strategy, demand.settings.soft_target_node_id)) {
    return std::nullopt;
  }
  Plan plan{{}, packing.ideal()};
  for (size_t i = 0; i < pieces.size(); ++i) {
    plan.node_ids.emplace_back(demand.bundles[i]->parts.size(), packing.result()[i]->id);
  }
  return plan;
}

std::optional<Plan> PlanParts(const Nodes& nodes, const Shape& shape, Resources Node::* room) {
  Pieces pieces;
  for (const Piece& part : shape.parts) pieces.push_back(&part);
  Packing packing(nodes, {}, pieces, room);
  if (!packing.Solve(shape.spec.strategy, "")) return std::nullopt;
  Plan plan{{{}}, packing.ideal()};
  for (const Node* node : packing.result()) plan.node_ids[0].push_back(node->id);
  return plan;
}

std::optional<Plan> PlanOn(const Nodes& nodes, const Demand& demand) {
  if (!demand.HasSeveralParts()) return PlanWhole(nodes, demand);
  const Shape& shape = *demand.bundles[0];
  if (shape.spec.strategy == Strategy::kPack || shape.spec.strategy == Strategy::kStrictPack) {
    auto plan = PlanWhole(nodes, demand);
    if (plan || shape.spec.strategy == Strategy::kStrictPack) return plan;
  }
  return PlanParts(nodes, shape, demand.room);
}

// The nodes worth looking at. A batch that is tied to some need not pay for the cluster's size.
Nodes NodesToTry(const ClusterCache& cluster, const Demand& demand) {
  Nodes nodes;
  const auto consider = [&](const std::string& node_id) {
    if (const Node* node = cluster.Find(node_id)) nodes.push_back(node);
  };
  const bool single = demand.bundles.size() == 1 && !demand.HasSeveralParts();
  const auto* named =
      single ? demand.bundles[0]->whole().selector.OnlyValues(kNodeIdLabel) : nullptr;
  if (demand.settings.strategy == Strategy::kStrictPack && !demand.by_node.empty()) {
    consider(demand.by_node.begin()->first);
  } else if (named != nullptr) {
    std::for_each(named->begin(), named->end(), consider);
  } else {
    for (const Node& node : cluster.nodes()) nodes.push_back(&node);
  }
  return nodes;
}

// The nodes of the group's topology domain. Nothing if none of its nodes is in the reading.
std::optional<Selector> OwnDomain(const ClusterCache& cluster, const std::string& label,
                                  const BundlesByNode& by_node) {
  Selector domain;
  if (label.empty() || by_node.empty()) return domain;
  for (const auto& [node_id, count] : by_node) {
    const Node* node = cluster.Find(node_id);
    if (node == nullptr || node->labels.count(label) == 0) continue;
    domain.Narrow(label, {false, {node->labels.at(label)}});
    return domain;
  }
  return std::nullopt;
}

}  // namespace

bool AnyPartSuits(const Shape& shape, const Node& node, const Resources& room) {
  return std::any_of(shape.parts.begin(), shape.parts.end(),
                     [&](const Piece& part) { return Suits(part, node, room); });
}

Footprint FootprintOf(const Shape& shape, const std::vector<std::string>& node_ids) {
  Footprint footprint;
  for (size_t i = 0; i < std::min(node_ids.size(), shape.parts.size()); ++i) {
    footprint[node_ids[i]].Add(shape.parts[i].resources);
  }
  return footprint;
}

Footprint FootprintOf(const NativeSpec& spec, const std::vector<std::string>& node_ids) {
  Footprint footprint;
  for (size_t i = 0; i < std::min(node_ids.size(), spec.parts.size()); ++i) {
    footprint[node_ids[i]].Add(Resources::Requested(spec.parts[i].resources));
  }
  return footprint;
}

std::optional<Selector> OpenNodes(const ClusterCache& cluster, const GroupSettings& settings,
                                  const BundlesByNode& by_node) {
  auto open = OwnDomain(cluster, settings.topology_label, by_node);
  const int most = MostPerNode(settings);
  if (!open || (most == 0 && settings.strategy != Strategy::kStrictPack)) return open;
  Condition condition{most > 0, {}};
  for (const auto& [node_id, count] : by_node) {
    if (!condition.negated && cluster.Find(node_id) == nullptr) return std::nullopt;
    if (count >= most) condition.values.insert(condition.values.end(), node_id);
  }
  if (!condition.values.empty()) open->Narrow(kNodeIdLabel, condition);
  return open;
}

std::optional<Plan> MakePlan(const ClusterCache& cluster, const Demand& demand) {
  const std::string& label = demand.settings.topology_label;
  // Packing sees to the strict strategies. With a limit for each node, a batch has one bundle.
  const auto open = demand.settings.most_per_node > 0
                        ? OpenNodes(cluster, demand.settings, demand.by_node)
                        : OwnDomain(cluster, label, demand.by_node);
  if (!open) return std::nullopt;
  std::map<std::string, Nodes> domains;
  std::string favourite_domain;
  for (const Node* candidate : NodesToTry(cluster, demand)) {
    const Node& node = *candidate;
    if (!demand.Allows(node) || !open->Matches(node.labels)) continue;
    if (!label.empty() && node.labels.count(label) == 0) continue;
    const std::string domain = label.empty() ? "" : node.labels.at(label);
    domains[domain].push_back(&node);
    if (node.id == demand.settings.soft_target_node_id) favourite_domain = domain;
  }
  if (auto favourite = domains.extract(favourite_domain)) {
    if (auto plan = PlanOn(favourite.mapped(), demand)) return plan;
  }
  for (const auto& [domain, nodes] : domains) {
    if (auto plan = PlanOn(nodes, demand)) return plan;
  }
  return std::nullopt;
}

std::optional<Plan> MakePlanAmong(const ClusterCache& cluster, Demand demand,
                                  const std::set<std::string>& node_ids) {
  for (const Node& node : cluster.nodes()) {
    if (node_ids.count(node.id) == 0) demand.excluded.insert(node.id);
  }
  auto plan = MakePlan(cluster, demand);
  if (plan) plan->ideal = true;
  return plan;
}

std::optional<Plan> MakePlanWith(ClusterCache& cluster, const Footprint& more_room,
                                 const Demand& demand) {
  cluster.Suppose(more_room, 1);
  auto plan = MakePlan(cluster, demand);
  cluster.Suppose(more_room, -1);
  return plan;
}

}  // namespace rpg
