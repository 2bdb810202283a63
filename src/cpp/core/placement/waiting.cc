#include "core/placement/waiting.h"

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

void Waiting::Forget(uint64_t serial, Batch& batch) {
  DropPromise(batch);
  if (gathering_.Gathers(serial)) gathering_.EndTurn();
}

bool Waiting::WaitsAsCarriers(uint64_t serial, const Batch& batch, const Group& group) const {
  return gathering_.Gathers(serial) ||
         (batch.members.size() == 1 && HasModestSelectors(*group.At(*batch.members.begin()).shape));
}

std::optional<NativeSpec> Waiting::WaitingCarrier(uint64_t serial, const Group& group,
                                                  Bundle& bundle) const {
  const BundlesByNode& by_node = batches_.Of(group).by_node;
  auto spec = MakeWaiting(cluster_, batches_.DemandOf(group, {&bundle}));
  if (!spec) return std::nullopt;
  spec->name = NativeName(group, "bundle", bundle.record.index);
  if (!gathering_.Gathers(serial)) return spec;
  if (MovesAsOne(group.settings()) && by_node.empty() && !MayLeadTheWay(bundle))
    return std::nullopt;
  for (Part& part : spec->parts) {
    Selector selector(part.label_selector);
    selector.Narrow(kNodeIdLabel, {true, gathering_.passed_over()});
    if (selector.Satisfiable()) part.label_selector = selector.Written();
  }
  return spec;
}

void Waiting::Review(uint64_t serial, Batch& batch, Group& group) {
  gathering_.EndTurnIfOver(serial, batch);
  if (batch.Count(Carrier::kWaiting) == 0) return;
  if (precedence_.StandsAside(serial, batch)) return withdrawals_.WithdrawCarriers(batch, group);
  gathering_.TakeTurn(serial, batch, group);
  const bool may_wait = WaitsAsCarriers(serial, batch, group);
  const auto& waiting = batches_.Of(group).waiting;
  for (Bundle* bundle : batches_.Members(batch, group, Carrier::kWaiting)) {
    const auto wanted = may_wait ? WaitingCarrier(serial, group, *bundle) : std::nullopt;
    if (!wanted || !SameSelectors(wanted->parts, waiting.at(bundle->record.index).parts) ||
        (batches_.MayClash(group) && waiting.size() > 1 &&
         !(gathering_.Gathers(serial) && MayWaitTogether(group)))) {
      // A gatherer's selectors go stale just as Ray is filling a new node with its carriers.
      carriers_.Withdraw(group, *bundle, /*likely=*/gathering_.Gathers(serial));
    }
  }
}

bool Waiting::Wait(uint64_t serial, Batch& batch, Group& group, const Demand& demand) {
  batch.promised_since_ms = kNever;
  const bool stands_aside = precedence_.StandsAside(serial, batch);
  stands_aside ? Forget(serial, batch) : gathering_.TakeTurn(serial, batch, group);
  if (!gathering_.Gathers(serial) && carriers_.GiveBack(batch, group)) return true;
  if (stands_aside) {
    withdrawals_.Leave(batch, group);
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
    const size_t bytes =
        WaitingBytes(demand, gathering_.Gathers(serial) ? gathering_.passed_over().size() : 0);
    const Line::Place place{serial, bundle->shape.get(), bytes, gathering_.Gathers(serial)};
    const bool admitted = line_.Admits(group.id(), place);
    if (batches_.Of(group, *bundle).carrier == Carrier::kWaiting) {
      admitted ? line_.Enter(id, place) : carriers_.Withdraw(group, *bundle);
      continue;
    }
    const bool may_stand = admitted && !natives_.Tracks(id);
    auto spec = may_stand ? WaitingCarrier(serial, group, *bundle) : std::nullopt;
    // One that could go nowhere must not push its siblings out.
    if (may_stand && !spec) continue;
    if (!may_stand || !withdrawals_.ClearGroup(serial, group, /*has_room=*/false)) {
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
  if (!will_find_it) return withdrawals_.WithdrawCarriers(batch, group);

  batch.promised_since_ms = std::min(batch.promised_since_ms, context_.now_ms);
  if (context_.now_ms - batch.promised_since_ms < kPromiseMs) {
    for (size_t i = 0; i < bundles.size(); ++i) {
      batch.promised.push_back(CarrierOf(group, *bundles[i]));
      cluster_.Plan(batch.promised.back(), FootprintOf(*bundles[i]->shape, plan.node_ids[i]));
    }
    return;
  }
  batch.promised_since_ms = kNever;
  if ((natives_.Stalled() && withdrawals_.StepAside()) || at_front) return;
  // So the room is not what it seems.
  for (size_t i = 0; i < batch.Count(Carrier::kWaiting); ++i) {
    for (const auto& node_id : plan.node_ids[i]) {
      batch.back_offs.PassedOver(*cluster_.Find(node_id), *bundles[i]->shape, context_.now_ms);
    }
  }
}

}  // namespace rpg
