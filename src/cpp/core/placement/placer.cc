#include "core/placement/placer.h"

#include <algorithm>

#include "core/placement/doubts.h"
#include "core/placement/draining_nodes.h"
#include "core/placement/specs.h"

namespace rpg {
namespace {

// How long a planned batch waits for room that should be on its way back.
constexpr int64_t kRoomPatienceMs = 3000;
// How long lower priorities wait to learn what a batch needs.
constexpr int64_t kLongestUndecidedMs = 3000;
constexpr size_t kMostReconsidered = 16, kMostLookedAt = 200;

bool IsWaiting(const Batch& batch) { return batch.weighed || batch.Count(Carrier::kWaiting) > 0; }

}  // namespace

void Placer::Add(Group& group, const std::vector<Bundle*>& bundles) {
  const uint64_t serial = batches_.Start(group);
  for (Bundle* bundle : bundles) batches_.Join(group, *bundle, serial);
}

void Placer::Rerank(const Group& group) {
  std::vector<uint64_t> serials;
  for (const auto& [serial, batch] : batches_.all()) {
    if (batch.group_id == group.id()) serials.push_back(serial);
  }
  for (uint64_t serial : serials) {
    const uint64_t renamed = batches_.Rerank(group, serial);
    line_.Rerank(serial, renamed);
    probes_.Rerank(batches_.all().at(renamed), renamed);
    gathering_.Rerank(serial, renamed);
  }
}

void Placer::Recover(Group& group) {
  for (uint32_t serial : group.probes()) natives_.Retire(ProbeId(group.id(), serial));
  carriers_.Recover(group);
}

Urgency Placer::urgency() const {
  if (batches_.wants_snapshot) return Urgency::kWantsSnapshot;
  if (awaits_room_) return Urgency::kAwaitsRoom;
  return batches_.all().empty() ? Urgency::kNone : Urgency::kBatchesWait;
}

void Placer::On(const NativeEvent& event) {
  if (event.kind == NativeEvent::kHeldUp) return void(held_up_ = true);
  if (event.kind == NativeEvent::kGone) cluster_.Gone(event.id);
  if (event.kind != NativeEvent::kParked) line_.Leave(event.id);
  const Home home = homes_.Of(event.id);
  Group* group = FindGroup(groups_, home.group_id);
  if (group == nullptr) return;
  if (KindOf(event.id) == IdKind::kCarrier) {
    Bundle* bundle = group->Find(home.index);
    if (bundle != nullptr && event.id == CarrierOf(*group, *bundle)) {
      if (event.cancelled) Cancel(*group, batches_.Of(*group, *bundle).batch);
      carriers_.On(*group, *bundle, event);
    }
    return;
  }
  if (event.cancelled) Cancel(*group, probes_.BatchOf(event.id));
  if (event.kind == NativeEvent::kGone) group->EndProbe(home.index);
  probes_.On(event);
  beacons_.On(event);
}

// A displaced bundle has had work, and stays.
void Placer::Cancel(const Group& group, uint64_t serial) {
  if (serial == 0) return;
  for (uint32_t index : batches_.all().at(serial).members) {
    if (group.At(index).record.state == BundleState::kPending)
      cancelled_.push_back({group.id(), index});
  }
}

void Placer::OnSnapshot() {
  batches_.wants_snapshot = awaits_room_ = false;
  all_advanced_ = true;
  for (auto& [serial, batch] : batches_.all()) {
    waiting_.DropPromise(batch);
    batches_.dirty.insert(batches_.dirty.end(), serial);
  }
  MarkDrainingNodes(cluster_, batches_, groups_);
}

// So that room which has just been given back goes to those that come first. Beyond the line and a
// few more they wait for the next snapshot, so that a crowd does not slow every add.
void Placer::Reconsider(RoomMaker& room_maker) {
  std::vector<const Node*> nodes;
  for (const auto& node_id : cluster_.TakeReleased()) {
    if (const Node* node = cluster_.Find(node_id)) nodes.push_back(node);
  }
  const auto might_gain = [&](uint64_t serial, Batch& batch) {
    if (batch.members.empty()) return false;
    if (precedence_.Hopeless(batch)) return false;
    return batch.clearing || room_maker.HasVictimsFor(Batches::PriorityOf(serial)) ||
           precedence_.MightFitWith(batch, nodes);
  };
  auto it = batches_.all().begin();
  for (size_t looks = 0, found = 0;
       it != batches_.all().end() && looks < kMostLookedAt && found < kMostReconsidered;
       ++it, ++looks) {
    if (!IsWaiting(it->second) || !might_gain(it->first, it->second)) continue;
    batches_.dirty.insert(it->first);
    ++found;
  }
  if (it == batches_.all().end()) return;
  for (uint64_t serial : line_.BatchesAfter(it->first - 1)) {
    const auto batch = batches_.all().find(serial);
    if (batch != batches_.all().end() && might_gain(serial, batch->second))
      batches_.dirty.insert(serial);
  }
}

bool Placer::WantsRoom(uint64_t serial) const {
  const auto it = batches_.all().find(serial);
  return it != batches_.all().end() && it->second.Count(Carrier::kNone) > 0;
}

void Placer::Advance(RoomMaker& room_maker) {
  for (const auto& id : carriers_.TakeNeverCreated()) On({NativeEvent::kGone, id, {}});
  if (std::exchange(held_up_, false)) withdrawals_.StepAside();
  while (!batches_.dirty.empty()) {
    if (cluster_.HasReleased() && WantsRoom(*batches_.dirty.begin())) Reconsider(room_maker);
    const uint64_t serial = batches_.dirty.extract(batches_.dirty.begin()).value();
    auto it = batches_.all().find(serial);
    if (it == batches_.all().end()) continue;
    Batch& batch = it->second;
    Group& group = groups_.at(batch.group_id);
    batches_.undecided.erase(serial);
    if (!batch.members.empty()) Advance(serial, batch, group, room_maker);
    if (batches_.undecided.count(serial) == 0) batch.undecided_since_ms = kNever;
    if (!batch.members.empty()) continue;
    if (batch.clearing) room_maker.Forget(batch, group);
    batches_.undecided.erase(serial);
    probes_.Forget(batch);
    waiting_.Forget(serial, batch);
    batches_.all().erase(it);
  }
  room_maker.EndPass(all_advanced_);
  precedence_.EndPass();
  if (std::exchange(all_advanced_, false)) beacons_.Update();
  no_room_.clear();
  in_the_way_.clear();
  waiting_.EndPass();
  gathering_.EndPass();
  withdrawals_.EndPass();
}

bool Placer::Undecided(uint64_t serial, Batch& batch) {
  batch.undecided_since_ms = std::min(batch.undecided_since_ms, context_.now_ms);
  batches_.undecided.insert(serial);
  return context_.now_ms - batch.undecided_since_ms < kLongestUndecidedMs;
}

bool Placer::BehindTheUndecided(uint64_t serial) {
  const uint64_t end = Batches::StartOf(Batches::PriorityOf(serial));
  for (auto it = batches_.undecided.begin(); it != batches_.undecided.end() && *it < end; ++it) {
    Batch& higher = batches_.all().at(*it);
    if (context_.now_ms - higher.undecided_since_ms >= kLongestUndecidedMs) continue;
    if (!cluster_.NewerThan(0) || !precedence_.Hopeless(higher)) return true;
  }
  return false;
}

void Placer::Advance(uint64_t serial, Batch& batch, Group& group, RoomMaker& room_maker) {
  waiting_.DropPromise(batch);
  if (batches_.Of(group).unknown_carriers == 0) {
    for (Bundle* bundle : batches_.Members(batch, group, Carrier::kLanded)) {
      JudgeLanded(serial, batch, group, *bundle);
    }
  }
  if (!batch.probe_holds.empty()) return HandOver(serial, batch);
  if (batches_.Of(group).Unsure()) {
    ForgoDeadNodes(batch, group, room_maker);
    return void(Undecided(serial, batch));
  }
  if (batch.clearing) {
    room_maker.Tend(serial, batch, group);
    if (!batch.clearing) no_room_.clear();
  }
  if (const auto& clearing = batch.clearing) {
    awaits_room_ |= !clearing->begun || clearing->broken || clearing->short_since_ms != kNever;
  } else {
    waiting_.Review(serial, batch, group);
    if (batch.Count(Carrier::kLeaving) > 0) return void(Undecided(serial, batch));
    const bool lacks_room = batch.CountUnplaced() > 0;
    if (lacks_room && !AssignNodes(serial, batch, group, room_maker)) return;
    batch.handing_over |= !batch.probe_id.empty();
    probes_.Drop(batch);
  }
  if (batch.Count(Carrier::kPlanned) > 0) return CreateCarriers(serial, batch, group);
  if (batch.Count(Carrier::kHeld) == batch.members.size()) Finish(batch, group);
}

// While a member is meant for a dead node, it cannot be told where its siblings may land.
void Placer::ForgoDeadNodes(Batch& batch, Group& group, RoomMaker& room_maker) {
  if (batches_.Of(group).unknown_carriers > 0 || !cluster_.NewerThan(0)) return;
  const auto is_lost = [&](const Bundle* bundle) {
    return cluster_.Find(batches_.Of(group, *bundle).node_ids[0]) == nullptr;
  };
  for (Bundle* bundle : batches_.Members(batch, group, Carrier::kPlanned)) {
    if (is_lost(bundle)) carriers_.Release(group, *bundle);
  }
  const std::vector<Bundle*> awaited = batches_.Members(batch, group, Carrier::kAwaited);
  if (batch.clearing && std::any_of(awaited.begin(), awaited.end(), is_lost))
    room_maker.Forget(batch, group);
}

// A carrier keeps the selectors that it was created with, however its group changes. So when its
// node dies, Ray can place it where the strategy no longer allows.
void Placer::JudgeLanded(uint64_t serial, Batch& batch, Group& group, Bundle& bundle) {
  if (bundle.record.batch == kMovedBatch && !withdrawals_.ClearForDisplaced(group)) {
    return void(awaits_room_ = true);
  }
  const GroupPlacement& placement = batches_.Of(group);
  const std::vector<std::string> node_ids = placement.landed.at(bundle.record.index);
  const std::string& label = group.settings().topology_label;
  const Node* node = cluster_.Find(node_ids[0]);
  const auto open = OpenNodes(cluster_, group.settings(), placement.by_node);
  const bool chooses_for_all = MovesAsOne(group.settings()) && placement.by_node.empty() &&
                               batch.members.size() > 1 && MayLeadTheWay(bundle);
  const bool fresh = cluster_.NewerThan(batch.changed_op);
  if (!open || (node == nullptr && (!label.empty() || chooses_for_all)) ||
      (chooses_for_all && !fresh)) {
    batches_.wants_snapshot |= !fresh;
    return;
  }
  const Labels labels = node != nullptr ? node->labels : Labels{{kNodeIdLabel, node_ids[0]}};
  const bool strands =
      chooses_for_all && !LeavesRoomForTheRest(serial, batch, group, bundle, node_ids[0]);
  // It may be the rest that took the room, and their news is on its way.
  if (strands && gathering_.Gathers(serial) && HasPatience(batch)) return;
  if (!open->Matches(labels) || (!label.empty() && labels.count(label) == 0) || strands) {
    batch.lost_hand_over = false;
    return carriers_.Release(group, bundle);
  }
  batches_.Assign(group, bundle, node_ids);
  batches_.SetCarrier(group, bundle, Carrier::kHeld);
}

bool Placer::LeavesRoomForTheRest(uint64_t serial, const Batch& batch, Group& group,
                                  const Bundle& first, const std::string& node_id) const {
  // More nodes may join a domain, and what a batch gathers goes back in time.
  if (gathering_.Gathers(serial) && !first.record.used &&
      group.settings().strategy != Strategy::kStrictPack) {
    return true;
  }
  const BundlesByNode by_node{{node_id, 1}};
  Demand rest{group.settings(), by_node, {}, {}};
  for (uint32_t index : batch.members) {
    const Bundle& member = group.At(index);
    if (batches_.Of(group, member).carrier != Carrier::kLanded)
      rest.bundles.push_back(member.shape.get());
  }
  return rest.bundles.empty() || MakePlan(cluster_, rest);
}

// Ray has placed the probe. It keeps the room until the carriers can be planned on it at once.
void Placer::HandOver(uint64_t serial, Batch& batch) {
  if (!cluster_.NewerThan(batch.changed_op)) return void(batches_.wants_snapshot = true);
  if (!withdrawals_.ClearWay(serial, batch, batch.probe_holds) && HasPatience(batch)) return;
  probes_.Drop(batch);
  batch.handing_over = true;
  batch.room_deadline_ms = kNever;
  no_room_.clear();
  batches_.dirty.insert(serial);
}

bool Placer::AssignNodes(uint64_t serial, Batch& batch, Group& group, RoomMaker& room_maker) {
  if (batches_.YieldsToMove(group, serial)) {
    withdrawals_.Leave(batch, group);
    return false;
  }
  if (BehindTheUndecided(serial)) {
    awaits_room_ = true;
    return false;
  }
  const std::vector<Bundle*> bundles = batches_.Unplaced(batch, group);
  Demand demand = batches_.DemandOf(group, bundles);
  if (batch.Count(Carrier::kWaiting) == 0 && in_the_way_.count(demand.bundles) != 0) return false;
  demand.excluded = batch.back_offs.Excluded(cluster_, context_.now_ms);

  std::optional<Plan> plan;
  if (no_room_.count(demand.bundles) == 0 && (!batch.weighed || precedence_.MightFit(batch))) {
    if (!batch.first_choice.empty()) plan = MakePlanAmong(cluster_, demand, batch.first_choice);
    if (!plan) plan = MakePlan(cluster_, demand);
    if (!plan && demand.IsPlain()) no_room_.insert(demand.bundles);
  }
  const bool trusted = plan && plan->ideal && !batch.lost_room;
  if (!trusted && !cluster_.NewerThan(batch.changed_op)) {
    batches_.wants_snapshot = true;
    Undecided(serial, batch);
    return false;
  }
  if (plan && !plan->ideal && MayDoBetterSoon(cluster_, demand) && Undecided(serial, batch)) {
    awaits_room_ = true;
    return false;
  }
  // The probe's nodes are kept until tried, since a plan may rest on room that is not there.
  if (!plan) plan = probes_.Follow(batch, demand);
  if (!plan) {
    OnNoRoom(serial, batch, group, demand, room_maker);
    return false;
  }
  batch.unshown = false;
  if (batch.Count(Carrier::kWaiting) > 0) {
    waiting_.Promise(batch, group, demand, *plan);
    return false;
  }
  if (!withdrawals_.ClearGroup(serial, group, /*has_room=*/true)) {
    in_the_way_.insert(demand.bundles);
    awaits_room_ |= batches_.Of(group).waiting.empty();
    return false;
  }
  for (size_t i = 0; i < bundles.size(); ++i) {
    carriers_.Plan(group, *bundles[i], std::move(plan->node_ids[i]));
  }
  batches_.dirty.erase(serial);
  batch.room_deadline_ms = batch.promised_since_ms = kNever;
  return true;
}

void Placer::OnNoRoom(uint64_t serial, Batch& batch, Group& group, const Demand& demand,
                      RoomMaker& room_maker) {
  const bool room_is_coming = gathering_.ReclaimFromGatherer(serial, demand);
  if (!room_is_coming && !precedence_.Hopeless(batch) &&
      !room_maker.Weigh(serial, batch, group, demand) && !batch.weighed &&
      Undecided(serial, batch)) {
    awaits_room_ = true;
    return;
  }
  batch.weighed = true;
  if (!batch.clearing && waiting_.Wait(serial, batch, group, demand)) no_room_.clear();
}

bool Placer::HasPatience(Batch& batch) {
  batch.room_deadline_ms = std::min(batch.room_deadline_ms, context_.now_ms + kRoomPatienceMs);
  awaits_room_ = true;
  return context_.now_ms < batch.room_deadline_ms;
}

void Placer::CreateCarriers(uint64_t serial, Batch& batch, Group& group) {
  const std::vector<Bundle*> bundles = batches_.Members(batch, group, Carrier::kPlanned);
  Footprint all;
  bool ids_free = true;
  for (const Bundle* bundle : bundles) {
    AddTo(all, FootprintOf(*bundle->shape, batches_.Of(group, *bundle).node_ids));
    ids_free &= !natives_.Tracks(CarrierOf(group, *bundle));
  }
  const bool clear = withdrawals_.ClearWay(serial, batch, all);
  if (!batch.probe_id.empty() || (!clear && HasPatience(batch))) return;  // They could take it.
  if (!ids_free || !cluster_.HasRoom(all, &Node::room_now)) {
    if (HasPatience(batch) && !cluster_.Overbooked(all)) return;
    batch.lost_room = true;
    batch.changed_op = context_.last_op;
    for (Bundle* bundle : bundles) carriers_.Release(group, *bundle);
    return;
  }
  if (CouldScatter(cluster_, batch, group.settings(), all))
    return void(batches_.wants_snapshot = true);
  for (Bundle* bundle : bundles) {
    const std::string id = CarrierOf(group, *bundle);
    std::vector<std::string> pins = batches_.Of(group, *bundle).node_ids;
    NativeSpec carrier = MakeCarrier(group, *bundle, pins);
    if (!carrier.soft_target_node_id.empty()) pins.clear();
    cluster_.Create(id);
    natives_.Create(id, std::move(carrier), std::move(pins));
    batches_.SetCarrier(group, *bundle, Carrier::kCreating);
  }
}

void Placer::Finish(Batch& batch, Group& group) {
  for (Bundle* bundle : batches_.Members(batch, group, Carrier::kHeld)) {
    BundleRecord record = bundle->record;
    if (record.state == BundleState::kPending) {
      context_.effects.push_back(Measure{Metric::kSecondsToReady,
                                         (context_.now_ms - batch.started_ms) / 1000.0,
                                         group.priority()});
    } else if (record.state == BundleState::kRescheduling) {
      context_.effects.push_back(Measure{Metric::kBundlesRecovered, 1});
    }
    if (record.state != BundleState::kDraining) record.state = BundleState::kReady;
    record.node_ids = batches_.Of(group, *bundle).node_ids;
    record.aimed_at.clear();
    group.Publish(*bundle, std::move(record));
    batches_.Leave(group, *bundle);
  }
  if (group.record().state == GroupState::kPending) group.SetState(GroupState::kCreated);
}

}  // namespace rpg
