#include "core/lifecycle/drains.h"

namespace rpg {
namespace {

// For an evicted bundle's work to end, and its submitters to say so.
constexpr int64_t kEvictionMs = 10000;
// The same for one that its owner has removed, and may be waiting to see gone.
constexpr int64_t kHandBackMs = 3000;
// For a victim's actors to get their workers, after its deadline.
constexpr int64_t kWorkerStartMs = 10000;

}  // namespace

void Drains::Recover(const Group& group) {
  for (uint32_t index : group.draining()) {
    deadlines_.emplace(group.At(index).record.drain_deadline_ms, group.id(), index);
  }
}

void Drains::RecoverTransfers(Group& group) {
  for (auto& [index, bundle] : group.bundles()) {
    if (bundle.record.state == BundleState::kRemoved) continue;
    // Nobody could tell the service of the work's end while it was down.
    if (IsAt(bundle.record, TransferStage::kEvicted)) Evict(group, bundle);
    if (!IsArriving(bundle.record)) continue;
    const Bundle* source = PeerOf(group, bundle).second;
    source != nullptr ? placer_.carriers().Await(group, bundle, source->record.node_ids)
                      : placer_.carriers().PlaceAnew(group, bundle, TransferStage::kLost);
  }
}

std::pair<Group*, Bundle*> Drains::PeerOf(const Group& group, const Bundle& bundle) {
  const auto& transfer = bundle.record.transfer;
  Group* other = transfer ? FindGroup(groups_, transfer->group_id) : nullptr;
  Bundle* peer = other == nullptr ? nullptr : other->FindLive(transfer->index);
  if (peer == nullptr || !peer->record.transfer || peer->record.transfer->group_id != group.id() ||
      peer->record.transfer->index != bundle.record.index) {
    return {};
  }
  const auto passes = [](const Bundle& from, const Bundle& to) {
    return IsLeaving(from.record) && IsArriving(to.record);
  };
  return passes(bundle, *peer) || passes(*peer, bundle) ? std::pair(other, peer)
                                                        : std::pair<Group*, Bundle*>();
}

void Drains::Remove(Group& group, Bundle& bundle, TransferStage for_heir) {
  const auto [to, heir] = PeerOf(group, bundle);
  const bool leaving = IsLeaving(bundle.record);
  deadlines_.erase({bundle.record.drain_deadline_ms, group.id(), bundle.record.index});
  usage_.OnRemoved(group, bundle);
  placer_.carriers().Remove(group, bundle);
  if (leaving && heir != nullptr) placer_.carriers().PlaceAnew(*to, *heir, for_heir);
}

int64_t Drains::DeadlineIn(double drain_s) const {
  const int64_t ms = MsIn(drain_s);
  return ms == kNever ? kNever : context_.now_ms + ms;
}

void Drains::Drain(Group& group, Bundle& bundle, BundleRecord record, int64_t deadline_ms) {
  deadlines_.erase({record.drain_deadline_ms, group.id(), record.index});
  deadlines_.emplace(record.drain_deadline_ms = deadline_ms, group.id(), record.index);
  record.state = BundleState::kDraining;
  record.used = true;
  group.Publish(bundle, std::move(record));
}

void Drains::Evict(Group& group, Bundle& bundle) {
  BundleRecord record = bundle.record;
  record.transfer->stage = TransferStage::kEvicted;
  if (record.transfer->evicted_ms == 0) {
    record.transfer->evicted_ms = std::min(record.drain_deadline_ms, context_.now_ms);
  }
  const int64_t patience_ms = IsHandedBack(record) ? kHandBackMs : kEvictionMs;
  Drain(group, bundle, std::move(record), context_.now_ms + patience_ms);
  usage_.actors().End(group, bundle);
}

// Room that is let go on a busy cluster is lost to queued tasks.
void Drains::HandBack(Group& group, Bundle& bundle) {
  BundleRecord record = bundle.record;
  if (record.node_ids.empty() || record.node_draining || record.yields || IsLeaving(record) ||
      placer_.batches().Of(group, bundle).carrier != Carrier::kHeld) {
    return;
  }
  Batch* batch = placer_.NextInLineFor(group, bundle);
  if (batch == nullptr) return;
  Group& to = batch->group;
  Bundle& heir = *to.Find(*batch->members.begin());
  placer_.batches().Leave(to, heir);
  placer_.carriers().Release(to, heir);
  placer_.carriers().Await(to, heir, record.node_ids);
  const Home home{to.id(), heir.record.index};
  Oust(group, bundle, {DrainReason::kRequested}, 0, &home);
}

void Drains::Expire(Group& group, Bundle& bundle) {
  HandBack(group, bundle);
  if (!IsLeaving(bundle.record) || PeerOf(group, bundle).second == nullptr) {
    if (BundleRecord record = bundle.record; record.drain_deadline_ms > context_.now_ms) {
      // So that a deadline which is still to come means that the bundle went for being idle.
      deadlines_.erase(
          {std::exchange(record.drain_deadline_ms, context_.now_ms), group.id(), record.index});
      group.Note(bundle, std::move(record));
    }
    Remove(group, bundle);
  } else if (IsAt(bundle.record, TransferStage::kLeaving)) {
    Evict(group, bundle);
  } else if (bundle.record.drain_deadline_ms <= context_.now_ms) {
    Remove(group, bundle, TransferStage::kGivenUp);
  }
}

void Drains::OnDrained(Group& group, Bundle& bundle) {
  placer_.carriers().EndSuccession(group, bundle.record.index);
  HandBack(group, bundle);
  const auto [to, heir] = PeerOf(group, bundle);
  if (heir == nullptr) return Remove(group, bundle);
  deadlines_.erase({bundle.record.drain_deadline_ms, group.id(), bundle.record.index});
  usage_.OnRemoved(group, bundle);
  placer_.carriers().Bequeath(group, bundle, *to, *heir);
}

void Drains::Transfer(Group& group, Bundle& bundle, Group& to, double drain_s) {
  group.RememberSpec();
  Bundle& heir = to.Append(bundle.shape->spec, to.record().next_index,
                           {{TransferStage::kArriving, group.id(), bundle.record.index, ""}});
  placer_.carriers().Await(to, heir, bundle.record.node_ids);
  BundleRecord record = bundle.record;
  record.transfer = {TransferStage::kLeaving, to.id(), heir.record.index,
                     record.transfer ? record.transfer->carrier : ""};
  record.cause = {Origin::kRequest, "", PartyOf(to.record())};
  Drain(group, bundle, std::move(record), DeadlineIn(drain_s));
}

void Drains::HastenVictims(Group& group) {
  for (uint32_t index : std::set(group.draining())) {
    Bundle& bundle = *group.Find(index);
    if (IsOusted(bundle.record) && !bundle.record.yields->group_id.empty())
      Hasten(group, bundle, Policy::NoticeFor(group, bundle));
  }
}

void Drains::Hasten(Group& group, Bundle& bundle, double drain_s, const Group* for_group) {
  const int64_t deadline_ms = DeadlineIn(drain_s);
  if (HasEnded(bundle.record) || deadline_ms >= bundle.record.drain_deadline_ms) return;
  BundleRecord record = bundle.record;
  if (for_group != nullptr) record.cause = {Origin::kScheduler, "", PartyOf(for_group->record())};
  Drain(group, bundle, std::move(record), deadline_ms);
}

void Drains::Oust(Group& group, Bundle& bundle, Yield yields, double drain_s, const Home* heir) {
  BundleRecord record = bundle.record;
  const int64_t deadline_ms =
      TakesWork(record.state) ? DeadlineIn(drain_s) : record.drain_deadline_ms;
  if (const Group* taker = FindGroup(groups_, yields.group_id);
      taker != nullptr && yields.reason != DrainReason::kRequested) {
    record.cause = {Origin::kScheduler, "", PartyOf(taker->record())};
  }
  record.yields = std::move(yields);
  if (heir != nullptr) {
    Group& to = groups_.at(heir->group_id);
    placer_.carriers().MakeHeir(to, *to.Find(heir->index), {group.id(), record.index});
    record.transfer = {TransferStage::kLeaving, heir->group_id, heir->index,
                       record.transfer ? record.transfer->carrier : ""};
  } else if (!TakesWork(record.state)) {
    return group.Note(bundle, std::move(record));
  }
  Drain(group, bundle, std::move(record), deadline_ms);
}

void Drains::Excuse(Group& group, Bundle& bundle, bool stays) {
  const auto [to, heir] = PeerOf(group, bundle);
  BundleRecord record = bundle.record;
  const bool was_leaving = IsAt(record, TransferStage::kLeaving);
  if (IsLeaving(record) && heir != nullptr) placer_.carriers().Disinherit(*to, *heir);
  if (was_leaving) record.transfer->stage = TransferStage::kArrived;
  if (was_leaving && !HasInherited(record)) record.transfer.reset();
  record.yields = {record.yields->reason};
  if (TakesWork(record.state) || stays) record.yields.reset();
  if (!TakesWork(record.state) && stays) {
    deadlines_.erase({std::exchange(record.drain_deadline_ms, 0), group.id(), record.index});
    record.state = BundleState::kReady;
  }
  if (was_leaving || record.state != bundle.record.state)
    return group.Publish(bundle, std::move(record));
  group.Note(bundle, std::move(record));
}

// The owner wants it gone, so its drain is never called off.
void Drains::MarkRequested(Group& group, Bundle& bundle) {
  placer_.carriers().EndSuccession(group, bundle.record.index);
  if (!bundle.record.yields) return;
  BundleRecord record = bundle.record;
  if (TakesWork(record.state)) record.yields->reason = DrainReason::kRequested;
  if (const auto replacement = std::exchange(record.yields->replacement, {})) {
    context_.changed_victims.emplace(group.id(), *replacement);
  }
  group.Note(bundle, std::move(record));
}

std::vector<uint32_t> Drains::Shrink(Group& group, const std::vector<uint32_t>& indexes,
                                     double drain_s) {
  const int64_t deadline = DeadlineIn(drain_s);
  std::vector<uint32_t> changed;
  group.RememberSpec();
  for (uint32_t index : indexes) {
    Bundle* bundle = group.FindLive(index);
    if (bundle == nullptr || IsAt(bundle->record, TransferStage::kEvicted)) continue;
    MarkRequested(group, *bundle);
    const BundleRecord& record = bundle->record;
    if (drain_s == 0 || (record.state == BundleState::kPending && !record.used)) {
      Expire(group, *bundle);
    } else if (record.state != BundleState::kDraining || deadline < record.drain_deadline_ms) {
      Drain(group, *bundle, record, deadline);
    } else {
      continue;
    }
    changed.push_back(index);
  }
  // Its tasks turn over quickly, and what waits below its limit should not lose time at each turn.
  if (group.settings().role == Role::kWork && !placer_.batches().all().empty())
    placer_.batches().wants_reading = true;
  return changed;
}

void Drains::ExpireAll(Group& group) {
  for (auto& [index, bundle] : group.bundles()) {
    if (bundle.record.state == BundleState::kRemoved) continue;
    if (!group.record().closing) MarkRequested(group, bundle);
    Expire(group, bundle);
  }
}

int64_t Drains::NextWake() const {
  return deadlines_.empty() ? kNever : std::get<0>(*deadlines_.begin());
}

void Drains::ExpireOverdue() {
  auto overdue = std::exchange(overdue_, {});
  for (const auto& [drain, op] : overdue) {
    const auto& [deadline, id, index] = drain;
    Group* group = FindGroup(groups_, id);
    const Bundle* bundle = group == nullptr ? nullptr : group->FindLive(index);
    if (bundle != nullptr && bundle->record.drain_deadline_ms == deadline) deadlines_.insert(drain);
  }
  while (NextWake() <= context_.now_ms) {
    const auto drain = *deadlines_.begin();
    const auto& [deadline, id, index] = drain;
    Group& group = groups_.at(id);
    Bundle& bundle = *group.Find(index);
    const auto [it, is_new] = overdue.emplace(drain, context_.last_op);
    if (IsOusted(bundle.record) && !IsLeaving(bundle.record) &&
        context_.now_ms - deadline < kWorkerStartMs &&
        usage_.actors().AwaitWorkers(group, bundle, it->second)) {
      if (is_new) usage_.actors().ReadAwaited(group, bundle);
      overdue_.insert(*it);
      deadlines_.erase(drain);
    } else {
      Expire(group, bundle);
    }
  }
}

void Drains::End() {
  ExpireOverdue();
  auto dirty = usage_.TakeDirty();
  dirty.insert(context_.unpublished.begin(), context_.unpublished.end());
  for (const auto& id : dirty) {
    Group* group = FindGroup(groups_, id);
    if (group == nullptr) continue;
    for (uint32_t index : usage_.Drained(*group)) OnDrained(*group, *group->Find(index));
  }
}

}  // namespace rpg
