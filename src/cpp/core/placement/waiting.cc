#include "core/placement/waiting.h"

#include <algorithm>

#include "core/placement/specs.h"

namespace rpg {
namespace {

// The GCS tries a parked group again within two seconds.
constexpr int64_t kPromiseMs = 3000;

// A gatherer's carriers that belong together all go to the next node that joins. If two join at
// once, those on the second are removed.
bool MayWaitTogether(const Group& group) { return MostPerNode(group.settings()) == 0; }

std::set<const Shape*> ShapesOf(const Batch& batch, const Group& group) {
  std::set<const Shape*> shapes;
  for (uint32_t index : batch.members) shapes.insert(group.At(index).shape.get());
  return shapes;
}

bool SameSelectors(const std::vector<Part>& a, const std::vector<Part>& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](const Part& x, const Part& y) {
    return x.label_selector == y.label_selector;
  });
}

}  // namespace

// Gathering.

void Waiting::TakeTurn(uint64_t serial, Batch& batch, const Group& group) {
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
void Waiting::PassOverFullNodes(const Batch& batch, const Group& group) {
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

void Waiting::EndTurn() {
  batches_.all().at(gatherer_).lost_hand_over = false;
  batches_.dirty.insert(std::exchange(gatherer_, 0));
  turn_ends_ms_ = kNever;
  passed_over_.clear();
}

bool Waiting::ReclaimFromGatherer(uint64_t serial, const Demand& demand) {
  if (gatherer_ <= serial || !learnt_.not_kept_out_by_gatherer.insert(demand.bundles).second)
    return false;
  const Batch& gatherer = batches_.all().at(gatherer_);
  Group& group = groups_.at(gatherer.group_id);
  Footprint held;
  for (const Bundle* bundle : batches_.Members(gatherer, group, Carrier::kHeld)) {
    if (bundle->record.used) continue;
    AddTo(held, FootprintOf(*bundle->shape, batches_.Of(group, *bundle).node_ids));
  }
  if (held.empty() || !FitsWith(held, demand)) return false;
  EndTurn();
  return true;
}

bool Waiting::FitsWith(const Footprint& more_room, const Demand& demand) {
  cluster_.Suppose(more_room, 1);
  const bool fits = MakePlan(cluster_, demand).has_value();
  cluster_.Suppose(more_room, -1);
  return fits;
}

void Waiting::Forget(uint64_t serial, Batch& batch) {
  DropPromise(batch);
  if (Gathers(serial)) EndTurn();
}

// Standing in line.

bool Waiting::WaitsAsCarriers(uint64_t serial, const Batch& batch, const Group& group) const {
  return Gathers(serial) ||
         (batch.members.size() == 1 && HasModestSelectors(*group.At(*batch.members.begin()).shape));
}

std::optional<NativeSpec> Waiting::WaitingCarrier(uint64_t serial, const Group& group,
                                                  Bundle& bundle) const {
  const BundlesByNode& by_node = batches_.Of(group).by_node;
  auto spec = MakeWaiting(cluster_, batches_.DemandOf(group, {&bundle}));
  if (!spec) return std::nullopt;
  spec->name = NativeName(group, "bundle", bundle.record.index);
  if (!Gathers(serial)) return spec;
  if (MovesAsOne(group.settings()) && by_node.empty() && !MayLeadTheWay(bundle))
    return std::nullopt;
  for (Part& part : spec->parts) {
    Selector selector(part.label_selector);
    selector.Narrow(kNodeIdLabel, {true, passed_over_});
    if (selector.Satisfiable()) part.label_selector = selector.Written();
  }
  return spec;
}

void Waiting::Review(uint64_t serial, Batch& batch, Group& group) {
  if (Gathers(serial) && (context_.now_ms >= turn_ends_ms_ || !batch.lost_hand_over)) EndTurn();
  if (batch.Count(Carrier::kWaiting) == 0) return;
  if (precedence_.StandsAside(serial, batch)) return WithdrawCarriers(batch, group);
  TakeTurn(serial, batch, group);
  const bool may_wait = WaitsAsCarriers(serial, batch, group);
  const auto& waiting = batches_.Of(group).waiting;
  for (Bundle* bundle : batches_.Members(batch, group, Carrier::kWaiting)) {
    const auto wanted = may_wait ? WaitingCarrier(serial, group, *bundle) : std::nullopt;
    if (!wanted || !SameSelectors(wanted->parts, waiting.at(bundle->record.index).parts) ||
        (batches_.MayClash(group) && waiting.size() > 1 &&
         !(Gathers(serial) && MayWaitTogether(group)))) {
      // A gatherer's selectors go stale just as Ray is filling a new node with its carriers.
      carriers_.Withdraw(group, *bundle, /*likely=*/Gathers(serial));
    }
  }
}

bool Waiting::Wait(uint64_t serial, Batch& batch, Group& group, const Demand& demand) {
  batch.promised_since_ms = kNever;
  const bool stands_aside = precedence_.StandsAside(serial, batch);
  stands_aside ? Forget(serial, batch) : TakeTurn(serial, batch, group);
  if (!Gathers(serial) && carriers_.GiveBack(batch, group)) return true;
  if (stands_aside) {
    Leave(batch, group);
    batch.unshown = true;
    return false;
  }
  const auto older = batches_.all().find(batch.made_way_for);
  if (older != batches_.all().end() && !older->second.probe_holds.empty()) return false;
  // Older carriers may be in Ray's queue already, and must get their places first.
  if (batches_.AnyUnknown()) return false;
  if (WaitsAsCarriers(serial, batch, group)) {
    for (Bundle* bundle : batches_.Members(batch, group, Carrier::kPlanned)) {
      carriers_.Release(group, *bundle);
    }
    probes_.Drop(batch);
    if (batch.probe_id.empty()) StandCarriers(serial, batch, group);
  } else if (!batch.probe_id.empty()) {
    probes_.DropIfStale(batch, demand);
  } else {
    StandProbe(serial, batch, group, demand);
  }
  return false;
}

void Waiting::StandProbe(uint64_t serial, Batch& batch, Group& group, const Demand& demand) {
  const Line::Place place{serial, demand.bundles[0], WaitingBytes(demand)};
  if (!line_.Admits(group.id(), place) || learnt_.without_probe.count(demand.bundles) != 0) {
    batch.unshown = true;
  } else if (!WouldTakePlannedRoom(demand)) {
    batch.unshown = !probes_.Start(place, batch, group, demand);
    if (batch.unshown) learnt_.without_probe.insert(demand.bundles);
  }
}

void Waiting::StandCarriers(uint64_t serial, Batch& batch, Group& group) {
  bool unshown = false;
  for (Bundle* bundle : batches_.Unplaced(batch, group)) {
    const std::string id = CarrierOf(group, *bundle);
    if (line_.Has(id)) continue;
    const Demand demand = batches_.DemandOf(group, {bundle});
    const size_t bytes = WaitingBytes(demand, Gathers(serial) ? passed_over_.size() : 0);
    const Line::Place place{serial, bundle->shape.get(), bytes, Gathers(serial)};
    const bool admitted = line_.Admits(group.id(), place);
    if (batches_.Of(group, *bundle).carrier == Carrier::kWaiting) {
      admitted ? line_.Enter(id, place) : carriers_.Withdraw(group, *bundle);
      continue;
    }
    const bool may_stand = admitted && !natives_.Tracks(id);
    auto spec = may_stand ? WaitingCarrier(serial, group, *bundle) : std::nullopt;
    // One that could go nowhere must not push its siblings out.
    if (may_stand && !spec) continue;
    if (!may_stand || !ClearGroup(serial, group, /*has_room=*/false)) {
      unshown = true;
      continue;
    }
    if (WouldTakePlannedRoom(demand)) return;

    line_.Enter(id, place);
    batches_.SetWaiting(group, *bundle, {spec->parts});
    natives_.CreateToWait(id, std::move(*spec));
  }
  batch.unshown = unshown;
}

// Ray tries a new group at once, and knows nothing of plans and promises.
bool Waiting::WouldTakePlannedRoom(const Demand& demand) {
  const std::set<const Shape*> shapes(demand.bundles.begin(), demand.bundles.end());
  for (const Shape* shape : shapes) {
    if (learnt_.behind_a_plan.count(shape) != 0) return true;
    for (const Node& node : cluster_.nodes()) {
      if (node.planned.units().empty()) continue;
      Resources room = node.room_soon;
      room.Add(node.planned);
      if (AnyPartSuits(*shape, node, room)) return learnt_.behind_a_plan.insert(shape).second;
    }
  }
  return false;
}

void Waiting::WithdrawCarriers(Batch& batch, Group& group) {
  for (Bundle* bundle : batches_.Members(batch, group, Carrier::kWaiting)) {
    carriers_.Withdraw(group, *bundle);
  }
}

void Waiting::Leave(Batch& batch, Group& group) {
  WithdrawCarriers(batch, group);
  probes_.Drop(batch);
  batch.unshown = false;
}

// Keeping order.

void Waiting::DropPromise(Batch& batch) {
  for (const auto& id : std::exchange(batch.promised, {})) cluster_.Unplan(id);
}

void Waiting::Promise(Batch& batch, Group& group, const Demand& demand, const Plan& plan) {
  const std::vector<Bundle*> bundles = batches_.Unplaced(batch, group);
  const auto& waiting = batches_.Of(group).waiting;
  // Ray might go on choosing the node that is excluded, and cannot choose one out of reach.
  bool will_find_it = demand.excluded.empty(), at_front = false;
  for (size_t i = 0; i < batch.Count(Carrier::kWaiting); ++i) {
    const Standing& standing = waiting.at(bundles[i]->record.index);
    at_front |= standing.at_front;
    will_find_it &= Selector(standing.parts[0].label_selector)
                        .Matches(cluster_.Find(plan.node_ids[i][0])->labels);
  }
  if (!will_find_it) return WithdrawCarriers(batch, group);

  batch.promised_since_ms = std::min(batch.promised_since_ms, context_.now_ms);
  if (context_.now_ms - batch.promised_since_ms < kPromiseMs) {
    for (size_t i = 0; i < bundles.size(); ++i) {
      batch.promised.push_back(CarrierOf(group, *bundles[i]));
      cluster_.Plan(batch.promised.back(), FootprintOf(*bundles[i]->shape, plan.node_ids[i]));
    }
    return;
  }
  batch.promised_since_ms = kNever;
  if ((natives_.Stalled() && StepAside()) || at_front) return;
  // So the room is not what it seems.
  for (size_t i = 0; i < batch.Count(Carrier::kWaiting); ++i) {
    for (const auto& node_id : plan.node_ids[i]) {
      batch.back_offs.PassedOver(*cluster_.Find(node_id), *bundles[i]->shape, context_.now_ms);
    }
  }
}

bool Waiting::StepAside() {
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

bool Waiting::ClearGroup(uint64_t serial, Group& group, bool has_room) {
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

bool Waiting::ClearOpenings() {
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

bool Waiting::ClearForDisplaced(Group& group) {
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
bool Waiting::CouldTakeRoomOf(const Batch& batch, uint64_t rival) {
  const bool only_planned = batch.probe_holds.empty();
  if (only_planned && learnt_.harmless_probes.count(rival) != 0) return false;
  Footprint room = batch.probe_holds;
  for (const Node& node : cluster_.nodes()) {
    if (!node.planned.units().empty()) room[node.id].Add(node.planned);
  }
  const Batch& other = batches_.all().at(rival);
  Group& group = groups_.at(other.group_id);
  const Demand demand = batches_.DemandOf(group, batches_.Unplaced(other, group));
  const bool fits = !demand.bundles.empty() && FitsWith(room, demand);
  if (!fits && only_planned) learnt_.harmless_probes.insert(rival);
  return fits;
}

bool Waiting::ClearWay(uint64_t serial, Batch& batch, const Footprint& room) {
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
