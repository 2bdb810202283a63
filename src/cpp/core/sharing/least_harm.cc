#include "core/sharing/least_harm.h"

#include <algorithm>
#include <queue>

#include "core/sharing/puzzle.h"

namespace rpg {
namespace {

constexpr size_t kMostWork = 100000;
// A second go takes as long again, and seldom spares more than a bundle or two.
constexpr size_t kMostPolished = 64;

// How many bundles suffer at each level, the worst first, for each piece that this gains.
using Harm = std::vector<std::pair<Level, double>>;

Harm HarmOf(const std::vector<Loss>& losses, size_t gain = 1) {
  Harm harm;
  for (const Loss& loss : losses) {
    if (harm.empty() || !(harm.back().first == loss.level)) harm.emplace_back(loss.level, 0);
    ++harm.back().second;
  }
  for (auto& [level, count] : harm) count /= static_cast<double>(gain);
  return harm;
}

// One go at the puzzle on some nodes.
class Attempt {
 public:
  Attempt(const ClusterCache& cluster, const Holdings& holdings, const Preemptor& preemptor,
          const Puzzle& puzzle, const std::vector<size_t>& nodes, bool may_move)
      : cluster_(cluster),
        holdings_(holdings),
        demand_(preemptor.demand),
        puzzle_(puzzle),
        nodes_(nodes),
        statement_(cluster, holdings, preemptor, may_move),
        chosen_(puzzle.count) {}

  // The `given` losses count as suffered already.
  std::optional<Nomination> Run(bool backwards, const std::vector<Loss>& given, size_t most_work) {
    for (const Loss& loss : given) statement_.Inflict(loss);
    const size_t kinds = puzzle_.kinds.size();
    for (size_t i = 0; i < kinds; ++i) {
      if (!Place(puzzle_.kinds[backwards ? kinds - 1 - i : i], most_work)) return std::nullopt;
    }
    if (puzzle_.strategy == Strategy::kStrictPack)
      chosen_.assign(chosen_.size(), size_t{chosen_[0]});
    Nomination nomination{{}, statement_.Needed(puzzle_.all.resources)};
    auto next = chosen_.begin();
    for (const Shape* shape : demand_.bundles) {
      auto& node_ids = nomination.plan.node_ids.emplace_back();
      while (node_ids.size() < shape->parts.size()) {
        node_ids.push_back(cluster_.nodes()[puzzle_.in_parts ? *next++ : *next].id);
      }
      next += !puzzle_.in_parts;
    }
    return nomination;
  }
  size_t work() const { return statement_.work(); }

 private:
  struct Proposal {
    Harm harm;
    double bulk = 0;
    int64_t owed = 0;
    bool unlike = false;
    int64_t spare = 0, crowd = 0;
    size_t node = 0, gain = 1;
    std::vector<Loss> losses{};

    auto Cost() const { return std::tie(harm, bulk); }
    // The best is the largest, as a heap has it.
    bool operator<(const Proposal& other) const {
      return std::tie(harm, bulk, owed, unlike, other.spare, crowd, node) >
             std::tie(other.harm, other.bulk, other.owed, other.unlike, spare, other.crowd,
                      other.node);
    }
  };

  std::optional<Proposal> ProposalOf(size_t node, const Piece& piece, size_t count) {
    Resources need;
    need.Add(piece.resources, count);
    auto losses = statement_.Cheapest(node, need);
    if (!losses) return std::nullopt;
    Proposal proposal{HarmOf(*losses, count)};
    for (const Loss& loss : *losses) {
      proposal.bulk += statement_.Bulk(loss.holding, need);
      proposal.unlike |= !statement_.IsAlike(loss.holding);
    }
    if (!losses->empty()) {
      const size_t holder = holdings_.all[losses->front().holding].holder;
      proposal.owed = statement_.Owed(holder);
      proposal.spare = holdings_.holders[holder].spare - proposal.owed;
    }
    const auto own = demand_.by_node.find(cluster_.nodes()[node].id);
    proposal.crowd = placed_[node] + (own == demand_.by_node.end() ? 0 : own->second);
    if (puzzle_.strategy == Strategy::kPack) proposal.crowd = -proposal.crowd;
    proposal.node = node;
    proposal.gain = count;
    proposal.losses = std::move(*losses);
    return proposal;
  }

  std::optional<Proposal> BestOn(size_t node, const Piece& piece, size_t left) {
    const bool apart = puzzle_.strategy == Strategy::kStrictSpread;
    if (apart && placed_[node] > 0) return std::nullopt;
    std::optional<Proposal> best = ProposalOf(node, piece, 1);
    if (!best || best->losses.empty() || apart || !statement_.HasLarger(node, piece.resources))
      return best;
    // One large victim may make room for several.
    const size_t most = cluster_.nodes()[node].total.TimesCovered(piece.resources, left);
    for (size_t count = 1; count < most;) {
      count = std::min(count < 4 ? count + 1 : 2 * count, most);
      auto proposal = ProposalOf(node, piece, count);
      if (!proposal) break;
      if (proposal->harm < best->harm) best = std::move(proposal);
    }
    return best;
  }

  // Proposals go stale as others are taken, and are made anew only when they come to the top.
  bool Place(const Kind& kind, size_t most_work) {
    const Piece& piece = *kind.piece;
    size_t left = kind.positions.size();
    std::priority_queue<Proposal> proposals;
    for (size_t node : nodes_) {
      if (!Suits(piece, cluster_.nodes()[node], cluster_.nodes()[node].total)) continue;
      if (auto proposal = BestOn(node, piece, left)) proposals.push(std::move(*proposal));
    }
    // The holders that have no bundle to give for that harm.
    std::map<Harm, std::vector<bool>> out_of_reach;
    while (left > 0 && !proposals.empty() && statement_.work() < most_work) {
      std::optional<Proposal> proposal = BestOn(proposals.top().node, piece, left);
      proposals.pop();
      if (!proposal) continue;

      const bool is_best = proposals.empty() || !(*proposal < proposals.top());
      const bool as_cheap = is_best || proposal->Cost() <= proposals.top().Cost();
      if (as_cheap && IsFair(*proposal, out_of_reach[proposal->harm], is_best) &&
          (is_best || !proposal->losses.empty())) {
        for (const Loss& loss : proposal->losses) statement_.Inflict(loss);
        statement_.Occupy(proposal->node, piece.resources, proposal->gain);
        placed_[proposal->node] += proposal->gain;
        for (size_t i = 0; i < proposal->gain; ++i)
          chosen_[kind.positions[--left]] = proposal->node;
        // What is left over there may make the next piece cheaper.
        if (left > 0) proposal = BestOn(proposal->node, piece, left);
      }
      if (proposal) proposals.push(std::move(*proposal));
    }
    return left == 0;
  }

  // Whether no group that could give instead has given less. That is so of the best proposal.
  bool IsFair(const Proposal& proposal, std::vector<bool>& out_of_reach, bool is_best) const {
    out_of_reach.resize(holdings_.holders.size());
    for (size_t holder = 0; holder < out_of_reach.size() && !proposal.losses.empty(); ++holder) {
      if (out_of_reach[holder] || statement_.Owed(holder) >= proposal.owed) continue;
      if (!is_best) return false;
      out_of_reach[holder] = true;
    }
    return true;
  }

  const ClusterCache& cluster_;
  const Holdings& holdings_;
  const Demand& demand_;
  const Puzzle& puzzle_;
  const std::vector<size_t>& nodes_;
  Statement statement_;
  std::vector<size_t> chosen_;
  std::unordered_map<size_t, int64_t> placed_;
};

}  // namespace

std::optional<Nomination> FindLeastHarm(const ClusterCache& cluster, const Holdings& holdings,
                                        const Preemptor& preemptor, size_t& work) {
  const Puzzle puzzle(preemptor.demand);
  const size_t most_work = work + kMostWork;
  const bool is_one_piece = puzzle.kinds.size() == 1 && puzzle.kinds[0].positions.size() == 1;
  std::optional<Nomination> best;
  // What its own queue must give up anyway need not be reclaimed.
  std::vector<Loss> own;
  if (preemptor.entitlement.Reclaims() && !preemptor.entitlement.shortfall.empty()) {
    const auto cheapest =
        Statement(cluster, holdings, preemptor, /*may_move=*/false).CheapestInItsQueue();
    if (!cheapest) return std::nullopt;
    own = *cheapest;
  }
  for (const auto& [domain, nodes] : Domains(cluster, preemptor.demand)) {
    const auto run = [&, &nodes = nodes](bool may_move, bool backwards,
                                         const std::vector<Loss>& given) {
      if (work >= most_work) return std::optional<Nomination>();
      Attempt attempt(cluster, holdings, preemptor, puzzle, nodes,
                      may_move && !preemptor.only_alike);
      std::optional<Nomination> nomination = attempt.Run(backwards, given, most_work - work);
      work += 1 + attempt.work();
      if (nomination && (!best || HarmOf(nomination->losses) < HarmOf(best->losses)))
        best = nomination;
      return nomination;
    };
    for (bool backwards : {false, true}) {
      if (backwards && puzzle.kinds.size() == 1) break;
      const std::optional<Nomination> nomination = run(true, backwards, own);
      if (is_one_piece) break;
      // A move may have taken room that a later piece needed.
      if (!nomination) run(false, backwards, own);
      if (!nomination || HarmOf(nomination->losses).size() < 2 ||
          nomination->losses.size() > kMostPolished)
        continue;
      // The worst losses cannot be helped, and may free enough to spare milder ones.
      std::vector<Loss> worst = nomination->losses;
      while (!(worst.back().level == worst.front().level)) worst.pop_back();
      run(true, backwards, worst);
    }
  }
  if (!best || preemptor.entitlement.shortfall.empty()) return best;
  Statement statement(cluster, holdings, preemptor, /*may_move=*/false);
  for (const Loss& loss : best->losses) statement.Inflict(loss);
  const auto more = statement.CheapestInItsQueue();
  work += statement.work();
  if (!more) return std::nullopt;
  best->losses.insert(best->losses.end(), more->begin(), more->end());
  return best;
}

}  // namespace rpg
