#include "core/placement/ray_queue.h"

#include <algorithm>

#include "core/placement/specs.h"

namespace rpg {
namespace {

// The GCS tries a parked group again within two seconds.
constexpr int64_t kPromiseMs = 3000;

bool SameSelectors(const std::vector<Part>& a, const std::vector<Part>& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](const Part& x, const Part& y) {
    return x.label_selector == y.label_selector;
  });
}

}  // namespace

void RayQueue::On(const NativeEvent& event) {
  if (event.kind != NativeEvent::kParked) line_.Leave(event.id);
  probes_.On(event);
  beacons_.On(event);
}

void RayQueue::EndPass(bool over_all_batches) {
  beacons_.EndPass(over_all_batches);
  gathering_.EndPass();
  learnt_ = {};
}

void RayQueue::HandOver(Batch& batch) {
  if (!batch.queue.probe.id.empty() && batch.Is<phase::Waiting>())
    batch.phase = phase::HandingOver{};
  probes_.Drop(batch);
}

void RayQueue::Forgo(Batch& batch) {
  reservations_.CallOffPromise(batch);
  gathering_.EndTurn(batch);
  left_to_planner_.erase(batch.id());
}

bool RayQueue::KeepsOut(Batch& batch) {
  return batch.bar || batch.quota.competes || batch.job_quota.competes ||
         context_.now_ms < batches_.Of(batch.group).expects_heirs_until_ms ||
         precedence_.StandsAside(batch);
}

bool RayQueue::WaitsAsCarriers(const Batch& batch) const {
  return gathering_.Gathers(batch) ||
         (batch.members.size() == 1 &&
          HasModestSelectors(*batch.group.At(*batch.members.begin()).shape));
}

// Ray knows nothing of a carrier's siblings, now or when it must place it again, and the autoscaler
// buys a node for each carrier by itself. That is worth it only to keep room from a rival.
bool RayQueue::IsLeftToThePlanner(const Batch& batch, const Demand& demand) {
  const Group& group = batch.group;
  if (gathering_.Gathers(batch) || batch.queue.wanted_in_line || !beacons_.CanShow(demand))
    return false;
  // Each withdrawal can spoil an id, so one that has taken a place keeps it.
  for (const Bundle* bundle : batches_.Members(batch, Carrier::kWaiting)) {
    if (bundle->record.used || !batches_.Of(group).waiting.at(bundle->record.index).refused)
      return false;
  }
  return (group.LiveCount() > 1 || IsConstrained(group.settings())) &&
         !HasRivals(batch, demand.bundles[0]->whole().resources);
}

// Those are others' queued work, and the batches in line that should come after it.
bool RayQueue::HasRivals(const Batch& batch, const Resources& need) {
  if (cluster_.HasBacklogFor(need)) return true;
  if (!learnt_.last_in_line) {
    auto& last = learnt_.last_in_line.emplace();
    for (Batch* each : InLineAfter(batches_.all().begin()->first)) {
      for (const auto& [name, units] : precedence_.NeedOf(*each).units()) last[name] = each->rank;
    }
  }
  return std::any_of(need.units().begin(), need.units().end(), [&](const auto& each) {
    const auto last = learnt_.last_in_line->find(each.first);
    return last != learnt_.last_in_line->end() && batch.rank < last->second;
  });
}

// Ray tries groups in the order of their creation. Returns whether some have yet to go first, in
// which case the batch takes its place after the next reading.
bool RayQueue::CallsOthersIntoLine(Batch& batch) {
  if (std::exchange(batch.queue.has_called, true)) return false;
  bool any = false;
  for (auto it = left_to_planner_.begin(); it != left_to_planner_.end();) {
    Batch& other = *batches_.Find(*it);
    const bool goes_first = other.rank < batch.rank && !other.members.empty() &&
                            precedence_.NeedOf(other).Overlaps(precedence_.NeedOf(batch));
    it = goes_first ? left_to_planner_.erase(it) : std::next(it);
    if (!goes_first) continue;
    any = other.queue.wanted_in_line = true;
    batches_.dirty.insert(other.rank);
  }
  return any;
}

Line::Place RayQueue::PlaceFor(const Batch& batch, const Demand& demand) const {
  const bool gathers = gathering_.Gathers(batch);
  return {batch.id(), demand.bundles[0],
          WaitingBytes(
              demand, cluster_.cordoned().size() + (gathers ? gathering_.passed_over().size() : 0)),
          batch.rank.displaced ? Line::kDisplaced
          : gathers            ? Line::kGathering
                               : Line::kOrdinary};
}

std::optional<NativeSpec> RayQueue::WaitingCarrier(const Batch& batch, Bundle& bundle) const {
  const Group& group = batch.group;
  const BundlesByNode& by_node = batches_.Of(group).by_node;
  auto spec = MakeWaiting(cluster_, batches_.DemandOf(group, {&bundle}));
  if (!spec) return std::nullopt;
  spec->name = NativeName(group, "bundle", bundle.record.index);
  if (!gathering_.Gathers(batch)) return spec;
  if (MovesAsOne(group.settings()) && by_node.empty() && !MayLeadTheWay(bundle))
    return std::nullopt;
  for (Part& part : spec->parts) {
    Selector selector(part.label_selector);
    selector.Narrow(kNodeIdLabel, {true, gathering_.passed_over()});
    if (selector.Satisfiable()) part.label_selector = selector.Written();
  }
  return spec;
}

void RayQueue::Review(Batch& batch) {
  gathering_.EndTurnIfOver(batch);
  if (batch.Count(Carrier::kWaiting) == 0) return;
  if (KeepsOut(batch)) return WithdrawCarriers(batch);
  gathering_.TakeTurn(batch);
  Group& group = batch.group;
  const bool may_wait = WaitsAsCarriers(batch);
  const auto& waiting = batches_.Of(group).waiting;
  for (Bundle* bundle : batches_.Members(batch, Carrier::kWaiting)) {
    const auto wanted = may_wait ? WaitingCarrier(batch, *bundle) : std::nullopt;
    if (!wanted || !SameSelectors(wanted->parts, waiting.at(bundle->record.index).parts) ||
        (batches_.MayClash(group) && waiting.size() > 1 &&
         !(gathering_.Gathers(batch) && MayWaitTogether(group)))) {
      // A gatherer's selectors go stale just as Ray is filling a new node with its carriers.
      carriers_.Withdraw(group, *bundle, /*likely=*/gathering_.Gathers(batch));
    }
  }
}

bool RayQueue::Wait(Batch& batch, const Demand& demand) {
  batch.queue.promised_since_ms = kNever;
  const bool stands_aside = KeepsOut(batch);
  stands_aside ? Forgo(batch) : gathering_.TakeTurn(batch);
  if (!gathering_.Gathers(batch) && carriers_.GiveBack(batch)) return true;
  if (stands_aside) {
    WaitOutOfLine(batch);
    return false;
  }
  const Batch* older = batches_.Find(batch.queue.made_way_for);
  if (older != nullptr && !older->queue.probe.holds.empty()) return false;
  // Older carriers may be in Ray's queue already, and must get their places first.
  if (batches_.AnyUnknown()) return false;
  if (WaitsAsCarriers(batch)) {
    for (Bundle* bundle : batches_.Members(batch, Carrier::kPlanned)) {
      carriers_.Release(batch.group, *bundle);
    }
    probes_.Drop(batch);
    if (!batch.queue.probe.id.empty()) return false;
    if (IsLeftToThePlanner(batch, demand)) {
      left_to_planner_.insert(batch.id());
      WaitOutOfLine(batch);
    } else {
      left_to_planner_.erase(batch.id());
      StandCarriers(batch);
    }
  } else if (!batch.queue.probe.id.empty()) {
    probes_.DropIfStale(batch, demand);
  } else {
    StandProbe(batch, demand);
  }
  return false;
}

void RayQueue::WaitOutOfLine(Batch& batch) {
  Leave(batch);
  // The autoscaler must buy no node for what a queue or a job may not have.
  batch.queue.unshown = batch.quota.shown && (!batch.job_quota.competes || batch.job_quota.shown);
}

void RayQueue::StandProbe(Batch& batch, const Demand& demand) {
  const Line::Place place = PlaceFor(batch, demand);
  if (!line_.Admits(batch.group.id(), place) || learnt_.without_probe.count(demand.bundles) != 0) {
    batch.queue.unshown = true;
  } else if (!WouldTakePlannedRoom(demand) && !CallsOthersIntoLine(batch)) {
    batch.queue.unshown = !probes_.Start(place, batch, demand);
    if (batch.queue.unshown) learnt_.without_probe.insert(demand.bundles);
  }
}

void RayQueue::StandCarriers(Batch& batch) {
  Group& group = batch.group;
  bool unshown = false;
  for (Bundle* bundle : batches_.Unplaced(batch)) {
    const std::string id = CarrierOf(group, *bundle);
    if (line_.Has(id)) continue;
    const Demand demand = batches_.DemandOf(group, {bundle});
    const Line::Place place = PlaceFor(batch, demand);
    const bool admitted = line_.Admits(group.id(), place);
    if (batches_.Of(group, *bundle).carrier == Carrier::kWaiting) {
      admitted ? line_.Enter(id, place) : carriers_.Withdraw(group, *bundle);
      continue;
    }
    const bool may_stand = admitted && !natives_.Tracks(id);
    auto spec = may_stand ? WaitingCarrier(batch, *bundle) : std::nullopt;
    // One that could go nowhere must not push its siblings out.
    if (may_stand && !spec) continue;
    if (!may_stand || !ClearGroup(batch, /*has_room=*/false)) {
      unshown = true;
      continue;
    }
    if (WouldTakePlannedRoom(demand) || CallsOthersIntoLine(batch)) return;

    line_.Enter(id, place);
    batches_.SetWaiting(group, *bundle, {spec->parts});
    natives_.CreateToWait(id, std::move(*spec));
  }
  batch.queue.unshown = unshown;
}

// Ray tries a new group at once, and knows nothing of plans and promises.
bool RayQueue::WouldTakePlannedRoom(const Demand& demand) {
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

void RayQueue::KeepRoomWhileLeaving(Batch& batch) {
  if (KeepsOut(batch)) return;
  std::vector<Bundle*> bundles = batches_.Unplaced(batch);
  for (Bundle* bundle : batches_.Members(batch, Carrier::kLeaving)) bundles.push_back(bundle);
  if (const auto plan = MakePlan(cluster_, batches_.DemandOf(batch.group, bundles)))
    reservations_.Promise(batch, bundles, *plan);
}

void RayQueue::Promise(Batch& batch, const Demand& demand, const Plan& plan) {
  const std::vector<Bundle*> bundles = batches_.Unplaced(batch);
  const auto& waiting = batches_.Of(batch.group).waiting;
  // Ray might go on choosing the node that is excluded, and cannot choose one out of reach.
  bool will_find_it = demand.excluded.empty(), at_front = false;
  for (size_t i = 0; i < batch.Count(Carrier::kWaiting); ++i) {
    const Standing& standing = waiting.at(bundles[i]->record.index);
    at_front |= standing.at_front;
    will_find_it &= Selector(standing.parts[0].label_selector)
                        .Matches(cluster_.Find(plan.node_ids[i][0])->labels);
  }
  if (!will_find_it) return WithdrawCarriers(batch);

  int64_t& since_ms = batch.queue.promised_since_ms;
  since_ms = std::min(since_ms, context_.now_ms);
  if (context_.now_ms - since_ms < kPromiseMs) return reservations_.Promise(batch, bundles, plan);
  since_ms = kNever;
  if ((natives_.Stalled() && StepAside()) || at_front) return;
  // So the room is not what it seems.
  for (size_t i = 0; i < batch.Count(Carrier::kWaiting); ++i) {
    for (const auto& node_id : plan.node_ids[i]) {
      batch.back_offs.PassedOver(*cluster_.Find(node_id), *bundles[i]->shape, context_.now_ms);
    }
  }
}

}  // namespace rpg
