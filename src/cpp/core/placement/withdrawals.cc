#include <algorithm>

#include "core/placement/ray_queue.h"
#include "core/placement/specs.h"

namespace rpg {

void RayQueue::WithdrawCarriers(Batch& batch) {
  for (Bundle* bundle : batches_.Members(batch, Carrier::kWaiting)) {
    carriers_.Withdraw(batch.group, *bundle);
  }
}

void RayQueue::Leave(Batch& batch) {
  WithdrawCarriers(batch);
  probes_.Drop(batch);
  batch.queue.unshown = false;
}

std::vector<Batch*> RayQueue::InLineAfter(const Rank& rank) {
  std::vector<Batch*> after;
  for (const auto& [id, place] : line_.places()) {
    Batch* batch = batches_.Find(place.batch);
    if (batch != nullptr && rank < batch->rank) after.push_back(batch);
  }
  std::sort(after.begin(), after.end(), [](auto* a, auto* b) { return a->rank < b->rank; });
  after.erase(std::unique(after.begin(), after.end()), after.end());
  return after;
}

bool RayQueue::StepAside() {
  bool any = false;
  std::set<const Shape*> set_aside;  // Ray does that with what no node could ever hold.
  for (const auto& [group_id, index] : std::set(batches_.at_front())) {
    Group& group = groups_.at(group_id);
    Bundle& bundle = *group.Find(index);
    const auto could_hold = [&](const Node& node) {
      return AnyPartSuits(*bundle.shape, node, node.total);
    };
    if (set_aside.count(bundle.shape.get()) != 0 ||
        std::none_of(cluster_.nodes().begin(), cluster_.nodes().end(), could_hold)) {
      set_aside.insert(bundle.shape.get());
      continue;
    }
    carriers_.Withdraw(group, bundle);
    any = true;
  }
  return any;
}

bool RayQueue::ClearGroup(Batch& batch, bool has_room) {
  Group& group = batch.group;
  if (!batches_.MayClash(group)) return true;
  for (const auto& [index, standing] : std::map(batches_.Of(group).waiting)) {
    Bundle& bundle = *group.Find(index);
    const Batch& other = *batches_.Of(group, bundle).batch;
    if (&other == &batch && MayWaitTogether(group)) continue;
    // An older one makes way only if it has no room itself.
    if (!(batch.rank < other.rank) && (!has_room || other.queue.promised_since_ms != kNever)) {
      return false;
    }
    carriers_.Withdraw(group, bundle);
  }
  return !MayYetLand(group);
}

bool RayQueue::MayYetLand(const Group& group) const {
  const std::set<uint32_t>& leaving = batches_.Of(group).leaving;
  return std::any_of(leaving.begin(), leaving.end(), [&](uint32_t index) {
    return natives_.MayTakeRoom(CarrierOf(group, group.At(index)));
  });
}

bool RayQueue::IsReadyForHeirs(const Group& group, const Batch* heirs) const {
  const size_t own = heirs == nullptr ? 0 : heirs->Count(Carrier::kWaiting);
  const GroupPlacement& placement = batches_.Of(group);
  return !placement.Unsure() &&
         (!batches_.MayClash(group) || (placement.waiting.size() == own && !MayYetLand(group)));
}

bool RayQueue::ClearNominatedNodes() {
  bool clear = true;
  for (const auto& [id, place] : line_.places()) {
    Batch* rival = batches_.Find(place.batch);
    if (rival == nullptr || !natives_.MayTakeRoom(id) || !rival->queue.probe.holds.empty() ||
        !precedence_.CouldTakeNominatedRoom(*rival)) {
      continue;
    }
    Leave(*rival);
    clear = false;
  }
  return clear;
}

bool RayQueue::ClearForDisplaced(Group& group) {
  if (!batches_.MayClash(group)) return true;
  const GroupPlacement& placement = batches_.Of(group);
  const auto has_new_work = [&](uint32_t index) {
    return group.At(index).record.used && !batches_.HasMoved(group, group.At(index));
  };
  for (const auto& [index, standing] : std::map(placement.waiting)) {
    if (has_new_work(index)) carriers_.Withdraw(group, *group.Find(index));
  }
  const auto has_landed = [&](const auto& each) { return has_new_work(each.first); };
  const auto may_land = [&](uint32_t index) {
    return has_new_work(index) && natives_.MayTakeRoom(CarrierOf(group, group.At(index)));
  };
  return std::none_of(placement.landed.begin(), placement.landed.end(), has_landed) &&
         std::none_of(placement.leaving.begin(), placement.leaving.end(), may_land);
}

// Whether the rival's probe fits, as a whole, once the room that Ray sees as free is counted.
bool RayQueue::CouldTakeRoomOf(const Batch& batch, const Batch& rival) {
  Footprint room = batch.queue.probe.holds;
  const bool only_planned = room.empty();
  if (only_planned && learnt_.harmless_probes.count(rival.id()) != 0) return false;
  for (const Node& node : cluster_.nodes()) {
    if (!node.planned.units().empty()) room[node.id].Add(node.planned);
  }
  const Demand demand = batches_.DemandOf(rival.group, batches_.Unplaced(rival));
  const bool fits = !demand.bundles.empty() && MakePlanWith(cluster_, room, demand);
  if (!fits && only_planned) learnt_.harmless_probes.insert(rival.id());
  return fits;
}

bool RayQueue::ClearWay(Batch& batch, const Footprint& room) {
  auto& rivals = batch.queue.rivals;
  Footprint spare;
  for (Batch* rival : InLineAfter(batch.rank)) {
    const auto competes = [&](const Bundle* bundle) {
      bool could_take_it = false;
      for (const auto& [node_id, resources] : room) {
        const Node* node = cluster_.Find(node_id);
        if (node == nullptr) continue;
        Resources& left = spare.try_emplace(node_id, node->room_soon).first->second;
        if (Suits(bundle->shape->whole(), *node, left)) {
          left.Add(bundle->shape->whole().resources, -1);
          return false;
        }
        Resources all = left;
        all.Add(resources);
        could_take_it |= AnyPartSuits(*bundle->shape, *node, all);
      }
      return could_take_it;
    };
    for (Bundle* bundle : batches_.Members(*rival, Carrier::kWaiting)) {
      // Withdrawing one that work waits for could end that work.
      const bool stays = bundle->record.used && !Policy::Outranks(batch.rank, rival->rank);
      if (stays || !rival->reservation.promised.empty() || !competes(bundle)) continue;
      rivals.push_back(CarrierOf(rival->group, *bundle));
      rival->queue.made_way_for = batch.id();
      carriers_.Withdraw(rival->group, *bundle);
    }
    const Probe& probe = rival->queue.probe;
    if (probe.id.empty() || probe.leaving || !probe.holds.empty()) continue;
    if (!CouldTakeRoomOf(batch, *rival)) continue;
    rivals.push_back(probe.id);
    rival->queue.made_way_for = batch.id();
    probes_.Drop(*rival);
  }
  const auto out = [&](const std::string& id) {
    return !natives_.MayTakeRoom(id) || !line_.Has(id);
  };
  rivals.erase(std::remove_if(rivals.begin(), rivals.end(), out), rivals.end());
  return rivals.empty();
}

}  // namespace rpg
