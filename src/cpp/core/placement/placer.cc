#include "core/placement/placer.h"

#include "core/placement/specs.h"

namespace rpg {

void Placer::Add(Group& group, const std::vector<Bundle*>& bundles) {
  Batch& batch = batches_.Start(group);
  for (Bundle* bundle : bundles) {
    homes_.Reuse(group, bundle->record);
    batches_.Join(batch, *bundle);
  }
}

void Placer::Recover(Group& group) {
  for (uint32_t serial : group.probes()) natives_.Retire(ProbeId(group.id(), serial));
  carriers_.Recover(group);
}

Urgency Placer::urgency() const {
  if (batches_.wants_reading) return Urgency::kWantsReading;
  if (batches_.awaits_room) return Urgency::kAwaitsRoom;
  if (queue_.HasBeacons()) return Urgency::kOutOfLine;
  return batches_.all().empty() ? Urgency::kNone : Urgency::kBatchesWait;
}

void Placer::On(const NativeEvent& event) {
  if (event.kind == NativeEvent::kHeldUp) return void(held_up_ = true);
  if (event.kind == NativeEvent::kGone) cluster_.Gone(event.id);
  if (event.kind != NativeEvent::kPlaced) batches_.devices.GiveBack(event.id);
  if (event.cancelled) Cancel(queue_.probes().BatchOf(event.id));
  queue_.On(event);
  const Home home = homes_.Of(event.id);
  Group* group = FindGroup(groups_, home.group_id);
  if (group == nullptr) return;
  if (KindOf(event.id) != IdKind::kCarrier) {
    if (event.kind == NativeEvent::kGone) group->EndProbe(home.index);
  } else if (Bundle* bundle = group->Find(home.index);
             bundle != nullptr && event.id == CarrierOf(*group, *bundle)) {
    if (event.cancelled) Cancel(batches_.Of(*group, *bundle).batch);
    if (event.kind == NativeEvent::kPlaced && event.node_ids.size() == 1)
      batches_.devices.Take(event.id, *bundle->shape, event.node_ids[0]);
    carriers_.On(*group, *bundle, event);
  }
}

// A displaced bundle has had work, and stays.
void Placer::Cancel(const Batch* batch) {
  if (batch == nullptr) return;
  for (const Bundle* member : batches_.Members(*batch)) {
    if (member->record.state == BundleState::kPending)
      cancelled_.push_back({batch->group.id(), member->record.index});
  }
}

Batch* Placer::NextInLineFor(const Group& group, const Bundle& bundle) {
  constexpr size_t kMostLookedAt = 200;
  const std::vector<std::string>& node_ids = bundle.record.node_ids;
  for (const auto& node_id : node_ids) {
    if (cluster_.cordoned().count(node_id) != 0) return nullptr;
  }
  const auto is_open = [&](Batch& batch) {
    if (!IsConstrained(batch.group.settings())) return true;
    const Node* node = cluster_.Find(node_ids[0]);
    const auto open = OpenNodes(cluster_, batch.group.settings(), batches_.Of(batch.group).by_node);
    const std::string& label = batch.group.settings().topology_label;
    return node != nullptr && open && open->Matches(node->labels) &&
           (label.empty() || node->labels.count(label) != 0) && !batches_.YieldsToMove(batch) &&
           queue_.IsReadyForHeirs(batch.group, &batch);
  };
  auto& all = batches_.all();
  auto it = all.lower_bound(Policy::EndOfEquals(group));
  for (size_t looks = 0; it != all.end() && looks < kMostLookedAt; ++it, ++looks) {
    Batch& batch = it->second;
    if (batch.members.size() != 1 || !batch.Is<phase::Waiting>()) continue;
    const Bundle& member = batch.group.At(*batch.members.begin());
    if (batch.CountUnplaced() + batch.Count(Carrier::kLeaving) == 1 &&
        (Policy::Outranks(group, batch.group) || Policy::IsReclaim(batch.group, group, bundle)) &&
        Policy::MayGetBack(member.record) && CanServe(*bundle.shape, *member.shape) &&
        !admission_.Bars(batch) && is_open(batch) && !precedence_.IsOutranked(batch)) {
      return &batch;
    }
  }
  return nullptr;
}

void Placer::CatchUp() {
  for (const NativeEvent& gone : carriers_.TakeNeverCreated()) On(gone);
  if (std::exchange(held_up_, false)) queue_.StepAside();
}

}  // namespace rpg
