#include "core/placement/gathering.h"

#include <algorithm>

#include "core/placement/specs.h"

namespace rpg {
namespace {

std::set<const Shape*> ShapesOf(const Batch& batch, const Group& group) {
  std::set<const Shape*> shapes;
  for (uint32_t index : batch.members) shapes.insert(group.At(index).shape.get());
  return shapes;
}

}  // namespace

void Gathering::TakeTurn(uint64_t serial, Batch& batch, const Group& group) {
  batch.lost_hand_over |= std::exchange(batch.handing_over, false);
  if (batch.lost_hand_over && MovesAsOne(group.settings()) && batches_.Of(group).by_node.empty()) {
    batch.lost_hand_over =
        std::any_of(batch.members.begin(), batch.members.end(),
                    [&](uint32_t index) { return MayLeadTheWay(group.At(index)); });
  }
  if (!batch.lost_hand_over) return;
  if (gatherer_ == 0) gatherer_ = serial;
  // A turn costs others nothing until the batch holds room, or another wants one. But mixed shapes
  // may have a fit that only a probe finds.
  if (!Gathers(serial) || batch.Count(Carrier::kHeld) > 0 || ShapesOf(batch, group).size() > 1) {
    turn_ends_ms_ = std::min(turn_ends_ms_, context_.now_ms + context_.tuning.gathering_ms);
  }
  if (Gathers(serial)) PassOverFullNodes(batch, group);
}

// Ray tries a group on a new node at once only if no other node could ever hold it. Otherwise
// queued tasks get there first.
void Gathering::PassOverFullNodes(const Batch& batch, const Group& group) {
  // The first carrier would choose the place for all, and no node here has room for all.
  const bool leads = MovesAsOne(group.settings()) && batches_.Of(group).by_node.empty();
  if (group.settings().strategy == Strategy::kStrictPack && !leads) return;
  const std::set<const Shape*> shapes = ShapesOf(batch, group);
  for (const Node& node : cluster_.nodes()) {
    const auto fits = [&](const Resources& room) {
      return std::any_of(shapes.begin(), shapes.end(),
                         [&](const Shape* shape) { return AnyPartSuits(*shape, node, room); });
    };
    if (fits(node.total) && (leads || !fits(node.room_soon))) passed_over_.insert(node.id);
  }
}

void Gathering::EndTurn() {
  batches_.all().at(gatherer_).lost_hand_over = false;
  batches_.dirty.insert(std::exchange(gatherer_, 0));
  turn_ends_ms_ = kNever;
  passed_over_.clear();
}

void Gathering::EndTurnIfOver(uint64_t serial, const Batch& batch) {
  if (Gathers(serial) && (context_.now_ms >= turn_ends_ms_ || !batch.lost_hand_over)) EndTurn();
}

bool Gathering::ReclaimFromGatherer(uint64_t serial, const Demand& demand) {
  if (gatherer_ <= serial || !not_kept_out_.insert(demand.bundles).second) return false;
  const Batch& gatherer = batches_.all().at(gatherer_);
  Group& group = groups_.at(gatherer.group_id);
  Footprint held;
  for (const Bundle* bundle : batches_.Members(gatherer, group, Carrier::kHeld)) {
    if (bundle->record.used) continue;
    AddTo(held, FootprintOf(*bundle->shape, batches_.Of(group, *bundle).node_ids));
  }
  if (held.empty() || !MakePlanWith(cluster_, held, demand)) return false;
  EndTurn();
  return true;
}

}  // namespace rpg
