#include "core/scheduler/cycle.h"

#include <algorithm>

namespace rpg {

void Cycle::Run() {
  preemptions_.FollowVictims();
  placer_.CatchUp();
  if (over_all_batches_) admission_.Measure();
  admission_.Review();
  while (!batches_.dirty.empty()) {
    if (batches_.dirty.begin()->tier == Tier::kUnranked) admission_.Review();
    if (cluster_.HasReleased()) AllocateReleasedRoom();
    Batch& batch = batches_.all().at(batches_.dirty.extract(batches_.dirty.begin()).value());
    batches_.deferred.erase(batch.rank);
    const size_t shown = batch.CountForBeacons();
    if (!batch.members.empty()) Schedule(batch);
    if (batch.CountForBeacons() < shown) queue_.OnShownLess();
    if (batches_.deferred.count(batch.rank) == 0) batch.deferred_since_ms = kNever;
    if (batch.members.empty()) End(batch);
  }
  preemptions_.EndPass(over_all_batches_);
  backfill_.EndPass();
  precedence_.EndPass();
  allocator_.EndPass();
  queue_.EndPass(std::exchange(over_all_batches_, false));
}

void Cycle::Schedule(Batch& batch) {
  placer_.reservations().CallOffPromise(batch);
  batch.held_back = false;
  if (!IsKnown(batch)) return;
  const Backfill::Scope kept =
      backfill_.KeepFrom(batch.group, batch.rank, ShapesThatMayTakeRoom(batch));
  if (batch.Preempts()) {
    preemptions_.Advance(batch);
    if (!batch.Preempts()) allocator_.OnRoomFreed();
  }
  if (!batch.Preempts()) {
    admission_.Bars(batch);
    queue_.Review(batch);
    if (batch.Count(Carrier::kLeaving) > 0) {
      queue_.KeepRoomWhileLeaving(batch);
      return void(allocator_.Defer(batch));
    }
    if (batch.CountUnplaced() > 0 && !FindRoom(batch, kept)) return;
    queue_.HandOver(batch);
  }
  binder_.Bind(batch);
}

// Returns whether all the members now have free room.
bool Cycle::FindRoom(Batch& batch, const Backfill::Scope& kept) {
  if (!allocator_.HasTurn(batch)) return false;
  const Demand demand = allocator_.DemandOf(batch);

  // 1. Allocate free room.
  const Allocator::Verdict verdict = allocator_.Allocate(batch, demand);
  if (verdict != Allocator::kNoRoom) return verdict == Allocator::kPlanned;
  backfill_.OnNoRoom(batch, demand, kept, candidates_.AnyFor(batch.group));

  // 2. Take it back from a gang that holds only part of its room, or move and preempt victims.
  const bool decided = batch.bar.kind == Bar::kJobLimit ||
                       queue_.gathering().ReclaimFromGatherer(batch, demand) ||
                       precedence_.Hopeless(batch) || preemptions_.Plan(batch, demand);
  if (batch.Preempts()) return false;
  if (!decided && batch.Is<phase::New>() && allocator_.Defer(batch)) {
    batches_.awaits_room = true;
    return false;
  }

  // 3. Wait, in Ray's queue if that takes nothing from those that come first.
  if (batch.Is<phase::New>()) batch.phase = phase::Waiting{};
  const BundleRecord& first = batch.group.At(*batch.members.begin()).record;
  if (Policy::MayHaveVictims(first) && !batch.bar && !precedence_.Hopeless(batch))
    backfill_.OnWaiting(batch);
  if (queue_.Wait(batch, demand)) allocator_.OnRoomFreed();
  return false;
}

// None, if it is quickly seen that there is no room for the batch to take.
std::vector<const Shape*> Cycle::ShapesThatMayTakeRoom(Batch& batch) {
  std::vector<const Shape*> shapes;
  if (batch.CountUnplaced() + batch.Count(Carrier::kAwaited) == 0 ||
      batches_.IsAmongTheFirst(batch))
    return shapes;
  if (!batch.Is<phase::New>() && !batch.Preempts() && !precedence_.MightFit(batch) &&
      !candidates_.AnyToPreemptFor(batch.group))
    return shapes;
  for (const Bundle* member : batches_.Members(batch)) {
    if (shapes.empty() || shapes.back() != member->shape.get())
      shapes.push_back(member->shape.get());
  }
  return shapes;
}

// Takes up what Ray has done with the batch. Returns whether it is then known what room it holds.
bool Cycle::IsKnown(Batch& batch) {
  for (Bundle* bundle : binder_.JudgeLanded(batch)) {
    if (!AwaitsRestarts(batch.group, *bundle)) placer_.carriers().Release(batch.group, *bundle);
  }
  if (!batch.queue.probe.holds.empty()) {
    if (binder_.ReleaseProbe(batch)) allocator_.OnRoomFreed();
    return false;
  }
  Bundle& first = *batch.group.Find(*batch.members.begin());
  yields_.ConsiderSuccession(batch.group, first);
  if (batches_.Of(batch.group).Unsure()) {
    ForgoDeadNodes(batch);
  } else if (IsMove(first.record) && actors_.AwaitsRecount(batch.group.id())) {
    batches_.awaits_room = true;  // It may have to be a successor.
  } else if (!first.record.succeeds || placer_.carriers().Succeed(batch.group, first)) {
    return true;
  }
  allocator_.Defer(batch);
  return false;
}

bool Cycle::AwaitsRestarts(const Group& group, const Bundle& misplaced) {
  constexpr int64_t kLongestRestartMs = 30000;
  const Landing& landing = batches_.Of(group).landed.at(misplaced.record.index);
  return misplaced.record.used && context_.now_ms - landing.at_ms < kLongestRestartMs &&
         actors_.AwaitWorkers(group, misplaced, landing.op);
}

// While a member is meant for a dead node, it cannot be told where its siblings may land.
void Cycle::ForgoDeadNodes(Batch& batch) {
  if (batches_.Of(batch.group).unknown_carriers > 0 || !cluster_.NewerThan(0)) return;
  const auto is_lost = [&](const Bundle* bundle) {
    return cluster_.Find(batches_.Of(batch.group, *bundle).node_ids[0]) == nullptr;
  };
  for (Bundle* bundle : batches_.Members(batch, Carrier::kPlanned)) {
    if (is_lost(bundle)) placer_.carriers().Release(batch.group, *bundle);
  }
  const std::vector<Bundle*> awaited = batches_.Members(batch, Carrier::kAwaited);
  if (batch.Preempts() && std::any_of(awaited.begin(), awaited.end(), is_lost))
    preemptions_.CallOff(batch);
}

void Cycle::End(Batch& batch) {
  if (batch.Preempts()) preemptions_.CallOff(batch);
  queue_.probes().Forget(batch);
  queue_.Forgo(batch);
  batches_.End(batch);
}

void Cycle::OnReading() {
  batches_.wants_reading = batches_.awaits_room = false;
  over_all_batches_ = true;
  backfill_.OnReading();
  for (auto& [rank, batch] : batches_.all()) {
    placer_.reservations().CallOffPromise(batch);
    batches_.dirty.insert(batches_.dirty.end(), rank);
  }
}

// Room that has just been given back must go to those that come first, so they join the pass as
// soon as any batch could take it. Beyond the line and a few more they wait for the next reading,
// so that a crowd does not slow every add.
void Cycle::AllocateReleasedRoom() {
  constexpr size_t kMostTries = 16, kMostLookedAt = 200;
  if (batches_.all().at(*batches_.dirty.begin()).Count(Carrier::kNone) == 0) return;
  std::vector<const Node*> nodes;
  for (const auto& node_id : cluster_.TakeReleased()) {
    if (const Node* node = cluster_.Find(node_id)) nodes.push_back(node);
  }
  const auto try_to_allocate = [&](Batch& batch) {
    const bool might_gain = !batch.members.empty() && !precedence_.Hopeless(batch) &&
                            (batch.Preempts() || candidates_.AnyToPreemptFor(batch.group) ||
                             precedence_.MightFitWith(batch, nodes));
    if (might_gain) batches_.dirty.insert(batch.rank);
    return might_gain;
  };
  auto it = batches_.all().begin();
  for (size_t looks = 0, tries = 0;
       it != batches_.all().end() && looks < kMostLookedAt && tries < kMostTries; ++it, ++looks) {
    Batch& batch = it->second;
    tries +=
        (!batch.Is<phase::New>() || batch.Count(Carrier::kWaiting) > 0) && try_to_allocate(batch);
  }
  if (it == batches_.all().end()) return;
  for (Batch* batch : queue_.InLineAfter(std::prev(it)->first)) try_to_allocate(*batch);
}

}  // namespace rpg
