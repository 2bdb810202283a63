#include "core/placement/withdrawals.h"

#include <algorithm>

#include "core/placement/gathering.h"
#include "core/placement/specs.h"

namespace rpg {

void Withdrawals::WithdrawCarriers(Batch& batch, Group& group) {
  for (Bundle* bundle : batches_.Members(batch, group, Carrier::kWaiting)) {
    carriers_.Withdraw(group, *bundle);
  }
}

void Withdrawals::Leave(Batch& batch, Group& group) {
  WithdrawCarriers(batch, group);
  probes_.Drop(batch);
  batch.unshown = false;
}

bool Withdrawals::StepAside() {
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

bool Withdrawals::ClearGroup(uint64_t serial, Group& group, bool has_room) {
  if (!batches_.MayClash(group)) return true;
  const GroupPlacement& placement = batches_.Of(group);
  for (const auto& [index, standing] : std::map(placement.waiting)) {
    Bundle& bundle = *group.Find(index);
    const uint64_t other = batches_.Of(group, bundle).batch;
    if (other == serial && MayWaitTogether(group)) continue;
    // An older one makes way only if it has no room itself.
    if (other <= serial && (!has_room || batches_.all().at(other).promised_since_ms != kNever)) {
      return false;
    }
    carriers_.Withdraw(group, bundle);
  }
  return std::none_of(placement.leaving.begin(), placement.leaving.end(), [&](uint32_t index) {
    return natives_.MayTakeRoom(CarrierOf(group, group.At(index)));
  });
}

bool Withdrawals::ClearOpenings() {
  bool clear = true;
  for (const auto& [id, place] : line_.places()) {
    const auto it = batches_.all().find(place.serial);
    if (it == batches_.all().end() || !natives_.MayTakeRoom(id)) continue;
    Batch& rival = it->second;
    if (!rival.probe_holds.empty() || !precedence_.CouldTakeAnOpening(rival)) continue;
    Leave(rival, groups_.at(rival.group_id));
    clear = false;
  }
  return clear;
}

bool Withdrawals::ClearForDisplaced(Group& group) {
  if (MostPerNode(group.settings()) == 0) return true;
  const GroupPlacement& placement = batches_.Of(group);
  const auto has_new_work = [&](uint32_t index) {
    const BundleRecord& record = group.At(index).record;
    return record.used && record.batch != kMovedBatch;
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
bool Withdrawals::CouldTakeRoomOf(const Batch& batch, uint64_t rival) {
  const bool only_planned = batch.probe_holds.empty();
  if (only_planned && harmless_probes_.count(rival) != 0) return false;
  Footprint room = batch.probe_holds;
  for (const Node& node : cluster_.nodes()) {
    if (!node.planned.units().empty()) room[node.id].Add(node.planned);
  }
  const Batch& other = batches_.all().at(rival);
  Group& group = groups_.at(other.group_id);
  const Demand demand = batches_.DemandOf(group, batches_.Unplaced(other, group));
  const bool fits = !demand.bundles.empty() && MakePlanWith(cluster_, room, demand);
  if (!fits && only_planned) harmless_probes_.insert(rival);
  return fits;
}

bool Withdrawals::ClearWay(uint64_t serial, Batch& batch, const Footprint& room) {
  Footprint spare;
  for (uint64_t younger : line_.BatchesAfter(serial)) {
    auto it = batches_.all().find(younger);
    if (it == batches_.all().end()) continue;
    Batch& rival = it->second;
    Group& group = groups_.at(rival.group_id);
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
    for (Bundle* bundle : batches_.Members(rival, group, Carrier::kWaiting)) {
      // Withdrawing one that work waits for could end that work.
      const bool equal = Batches::PriorityOf(younger) == Batches::PriorityOf(serial);
      if ((bundle->record.used && equal) || !rival.promised.empty() || !competes(bundle)) continue;
      batch.rivals.push_back(CarrierOf(group, *bundle));
      rival.made_way_for = serial;
      carriers_.Withdraw(group, *bundle);
    }
    if (rival.probe_id.empty() || rival.probe_leaving || !rival.probe_holds.empty()) continue;
    if (!CouldTakeRoomOf(batch, younger)) continue;
    batch.rivals.push_back(rival.probe_id);
    rival.made_way_for = serial;
    probes_.Drop(rival);
  }
  auto& rivals = batch.rivals;
  const auto out = [&](const std::string& id) {
    return !natives_.MayTakeRoom(id) || !line_.Has(id);
  };
  rivals.erase(std::remove_if(rivals.begin(), rivals.end(), out), rivals.end());
  return rivals.empty();
}

}  // namespace rpg
