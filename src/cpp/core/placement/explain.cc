#include "core/placement/explain.h"

#include <algorithm>

#include "model/text.h"

namespace rpg {
namespace {

struct Reason {
  Obstacle obstacle;
  std::string text;
};

using Nodes = std::vector<const Node*>;

template <typename Test>
Nodes Keep(const Nodes& nodes, Test test) {
  Nodes kept;
  std::copy_if(nodes.begin(), nodes.end(), std::back_inserter(kept), test);
  return kept;
}

std::string Counted(size_t count) {
  return count == 1 ? "the 1 node" : "the " + std::to_string(count) + " nodes";
}

// The first resource of which no node has enough, with the most that one has.
std::string Scarcest(const Nodes& nodes, const Resources& need, Resources Node::* room) {
  for (const auto& [name, amount] : need.ToAmounts()) {
    Resources::Units most = 0;
    for (const Node* node : nodes) most = std::max(most, (node->*room).Get(name));
    if (most >= need.Get(name)) continue;
    return "it needs " + Number(amount) + " of " + Quoted(name) + ", and the most that a node has" +
           (room == &Node::total ? "" : " free") + " is " +
           Number(static_cast<double>(most) * kSmallestAmount);
  }
  return "no one node has all of " + Describe(need.ToAmounts()) +
         (room == &Node::total ? "" : " free");
}

std::string StrategyObstacle(const GroupSettings& settings) {
  const std::string domain = settings.topology_label.empty()
                                 ? ""
                                 : " in the group's " + Quoted(settings.topology_label) + " domain";
  if (settings.strategy == Strategy::kStrictPack) {
    return "STRICT_PACK keeps it on the group's node" + domain +
           ", which cannot take it. Ask for less, or use another group.";
  }
  if (settings.strategy == Strategy::kStrictSpread) {
    return "STRICT_SPREAD needs a node that the group does not use yet, and no suitable one is "
           "left" +
           domain + ". Add a node, or remove a bundle.";
  }
  if (settings.most_per_node > 0) {
    return "every suitable node has the group's limit of " +
           std::to_string(settings.most_per_node) +
           " for each node. Add a node, or raise the limit.";
  }
  return "its topology strategy keeps it" + domain +
         ", where no node can take it. Add a node there.";
}

// Why a piece could not be placed even if it were alone.
std::optional<Reason> Alone(const Piece& piece, const Group& group, const ClusterCache& cluster,
                            const Batches& batches) {
  Nodes all;
  for (const Node& node : cluster.nodes()) all.push_back(&node);
  const Nodes large = Keep(all, [&](auto* node) { return node->total.Covers(piece.resources); });
  if (large.empty()) {
    return Reason{Obstacle::kTooLarge,
                  "no node is large enough: " + Scarcest(all, piece.resources, &Node::total) +
                      ". Add a larger node, or ask for less."};
  }
  const Nodes matching =
      Keep(large, [&](auto* node) { return piece.selector.Matches(node->labels); });
  if (matching.empty()) {
    return Reason{Obstacle::kSelector, "its label selector " + Describe(piece.selector.Written()) +
                                           " rules out " + Counted(large.size()) +
                                           " large enough. Add a node with such labels."};
  }
  const auto open = OpenNodes(cluster, group.settings(), batches.Of(group).by_node);
  const std::string& label = group.settings().topology_label;
  const Nodes allowed = Keep(matching, [&](auto* node) {
    return open && open->Matches(node->labels) && (label.empty() || node->labels.count(label));
  });
  if (allowed.empty()) return Reason{Obstacle::kStrategy, StrategyObstacle(group.settings())};
  const Nodes staying = Keep(allowed, [](auto* node) { return !node->draining; });
  if (staying.empty()) {
    return Reason{Obstacle::kDraining,
                  "every node that could take it is draining. Add a node, or resume one."};
  }
  for (const Node* node : staying) {
    if (node->room_soon.Covers(piece.resources)) return std::nullopt;
  }
  return Reason{Obstacle::kBusy, Counted(staying.size()) + " that could take it " +
                                     (staying.size() == 1 ? "is" : "are") + " busy: " +
                                     Scarcest(staying, piece.resources, &Node::room_soon) +
                                     ". It is placed when other work ends or a node is added."};
}

std::optional<Reason> Alone(const Shape& shape, const Group& group, const ClusterCache& cluster,
                            const Batches& batches) {
  if (shape.spec.strategy == Strategy::kStrictPack)
    return Alone(shape.whole(), group, cluster, batches);
  for (const Piece& part : shape.parts) {
    if (auto reason = Alone(part, group, cluster, batches)) return reason;
  }
  return std::nullopt;
}

bool HasRoomComing(const Assignment& assignment) {
  return assignment.carrier == Carrier::kLanded ||
         !assignment.batch->reservation.promised.empty() ||
         !assignment.batch->queue.probe.holds.empty();
}

// Why a bundle that has room waits all the same.
Reason Together(const Bundle& bundle, const Group& group, const ClusterCache& cluster,
                const Batches& batches) {
  const Batch& batch = *batches.Of(group, bundle).batch;
  if (batches.YieldsToMove(batch)) {
    return {Obstacle::kStrategy,
            "the group lost its node, and the displaced bundles choose the next one first."};
  }
  const auto& members = batch.members;
  Demand demand{group.settings(), batches.Of(group).by_node, {}, {}};
  for (uint32_t index : members) {
    const Bundle& member = group.At(index);
    if (batches.Of(group, member).node_ids.empty()) demand.bundles.push_back(member.shape.get());
  }
  if (IsMove(bundle.record)) {
    const auto& off = bundle.record.replaces->off_node_ids;
    demand.off = {off.begin(), off.end()};
  }
  if (demand.bundles.empty() || HasRoomComing(batches.Of(group, bundle)) ||
      MakePlan(cluster, demand)) {
    return {Obstacle::kPlacing, "there is room, and Ray is reserving it."};
  }
  if (!demand.off.empty()) {
    return {Obstacle::kBusy,
            "it replaces a bundle that is being moved, and only the nodes that it is to leave "
            "have room. It is placed when other work ends or a node is added."};
  }
  if (members.size() == 1) {
    return {Obstacle::kStrategy, "its parts do not all fit under " +
                                     Describe(bundle.shape->spec.strategy) + ". Add a node."};
  }
  return {Obstacle::kBatch,
          "it would fit, but its batch (" + Ranges({members.begin(), members.end()}) +
              ") is placed together, and does not fit under " +
              Describe(group.settings().strategy) + ". Make room, or remove some of the batch."};
}

}  // namespace

std::vector<Explanation> ExplainWaiting(const Group& group, const ClusterCache& cluster,
                                        const Batches& batches) {
  std::vector<Explanation> explanations;
  std::map<const Shape*, std::optional<Reason>> alone;
  std::map<const Batch*, Reason> together;
  std::map<std::pair<const Shape*, std::string>, size_t> positions;
  const auto note = [&](uint32_t index, const Shape* shape, const Reason& reason) {
    auto [it, added] = positions.try_emplace({shape, reason.text}, explanations.size());
    if (added) {
      explanations.push_back(
          {{}, (shape->brief ? *shape->brief : *shape).spec, reason.obstacle, reason.text});
    }
    explanations[it->second].indexes.push_back(index);
  };
  for (const auto& [index, bundle] : group.bundles()) {
    const Assignment& assignment = batches.Of(group, bundle);
    const Shape* shape = bundle.shape.get();
    if (assignment.carrier == Carrier::kAwaited && assignment.batch == nullptr) {
      note(index, shape,
           {Obstacle::kTransfer,
            "it is being transferred, and is ready once it has drained in the placement group " +
                bundle.record.transfer->group_id + ". That group's explain() says what holds it."});
    }
    if (assignment.batch == nullptr) continue;
    if (bundle.record.succeeds && assignment.carrier == Carrier::kHeld) {
      note(index, shape,
           {Obstacle::kTransfer, "it has room, and is ready once bundle " +
                                     std::to_string(bundle.record.succeeds->index) +
                                     " has drained, whose actors then restart in it."});
      continue;
    }
    if (const Bar& bar = assignment.batch->bar; bar && !assignment.batch->Preempts()) {
      note(index, shape, {Obstacle::kQueue, InWords(bar, group) + "."});
      continue;
    }
    if (assignment.batch->held_back) {
      const char* whom = group.account() ? "that comes first" : "of higher priority";
      note(index, shape,
           {Obstacle::kBusy, "the free room is kept for a batch " + std::string(whom) +
                                 ". A preemptible group may borrow it."});
      continue;
    }
    if (assignment.batch->Preempts()) {
      note(index, shape, {Obstacle::kClearing, "room is being made for it."});
      continue;
    }
    if (alone.count(shape) == 0) alone[shape] = Alone(*shape, group, cluster, batches);
    // Room that is set aside for it looks taken.
    const bool has_room = !assignment.node_ids.empty() || HasRoomComing(assignment);
    std::optional<Reason> reason = has_room ? std::nullopt : alone[shape];
    if (!reason) {
      if (together.count(assignment.batch) == 0) {
        together.emplace(assignment.batch, Together(bundle, group, cluster, batches));
      }
      reason = together.at(assignment.batch);
    }
    note(index, shape, *reason);
  }
  return explanations;
}

}  // namespace rpg
