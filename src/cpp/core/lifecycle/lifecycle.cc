#include "core/lifecycle/lifecycle.h"

namespace rpg {
namespace {

// For an evicted bundle's work to end, and its submitters to say so.
constexpr int64_t kEvictionMs = 10000;
// The same for one that its owner has removed, and may be waiting to see gone.
constexpr int64_t kHandBackMs = 3000;
// For a victim's actors to get their workers, after its deadline.
constexpr int64_t kWorkerStartMs = 10000;
constexpr size_t kRemovedGroupsKept = 100;

}  // namespace

const Job* Lifecycle::FindJob(const std::string& job_id) const {
  const auto it = jobs_.find(job_id);
  return it == jobs_.end() ? nullptr : it->second.get();
}

std::vector<Group*> Lifecycle::GroupsUnder(Group& group) {
  std::vector<Group*> groups{&group};
  if (group.settings().role != Role::kWork) return groups;
  for (const auto& id : group.job()->group_ids) {
    if (id != group.id() && !groups_.at(id).record().closing) groups.push_back(&groups_.at(id));
  }
  return groups;
}

void Lifecycle::JoinJob(Group& group) {
  const GroupSettings& settings = group.settings();
  if (settings.role == Role::kAlone || group.removed()) return;
  if (settings.role == Role::kWork) {
    const JobLimit limit = SharingOf(group.record()).limit.value_or(JobLimit{});
    jobs_[settings.job_id] = std::make_shared<Job>(Job{group.id(), {}, limit.resources});
  }
  if (const auto job = jobs_.find(settings.job_id); job != jobs_.end()) group.JoinJob(job->second);
}

Group& Lifecycle::Create(const CreateGroup& request) {
  GroupRecord record;
  record.id = request.group_id;
  record.settings = request.settings;
  record.sharing = request.sharing;
  if (record.settings.role > Role::kWork) {
    const Group& work = groups_.at(jobs_.at(record.settings.job_id)->work_group_id);
    record.sharing = Changed(SharingOf(work.record()), request.sharing.value_or(Sharing{}));
    record.sharing->limit.reset();
  }
  Group& group = groups_.try_emplace(request.group_id, context_, std::move(record)).first->second;
  group.OpenAccount(queues_);
  JoinJob(group);
  group.SetState(request.bundles.empty() ? GroupState::kCreated : GroupState::kPending);
  auto& sharing = context_.Decide(Event::kGroupCreated, PartyOf(group.record())).sharing;
  if ((sharing = group.record().sharing)) sharing->offered.reset();
  Watch(group);
  AddBatch(group, request.bundles);
  return group;
}

void Lifecycle::Recover() {
  for (bool work_groups : {true, false}) {
    for (auto& [id, group] : groups_) {
      if ((group.settings().role == Role::kWork) == work_groups) JoinJob(group);
    }
  }
  for (auto& [id, group] : groups_) Recover(group);
  placer_.carriers().Requeue();
  for (auto& [id, group] : groups_) RecoverTransfers(group);
}

void Lifecycle::RecoverTransfers(Group& group) {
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

void Lifecycle::Recover(Group& group) {
  if (group.removed()) {
    removed_groups_.push_back(group.id());
    natives_.Retire(group.id());
  } else {
    Watch(group);
    if (group.record().closing) closing_.insert(group.id());
  }
  for (uint32_t index : group.draining()) {
    drain_deadlines_.emplace(group.At(index).record.drain_deadline_ms, group.id(), index);
  }
  placer_.Recover(group);
  usage_.Recover(group);
}

// The group goes when its anchor does, or its manager.
void Lifecycle::Watch(const Group& group) {
  natives_.Adopt(group.id());
  const std::string& manager = group.settings().manager_actor_id;
  if (!manager.empty()) managed_.emplace(manager, group.id());
}

void Lifecycle::AddBatch(Group& group, const std::vector<BundleSpec>& specs) {
  if (specs.empty()) return;
  const uint32_t batch = group.record().next_index;
  std::vector<Bundle*> bundles;
  for (const auto& spec : specs)
    bundles.push_back(&group.Append(spec, batch, {}, {}, usage_.ids().Take(group)));
  placer_.Add(group, bundles);
}

void Lifecycle::AddAlone(Group& group, const BundleSpec& spec, const std::string& first_choice) {
  const uint32_t index = group.record().next_index;
  AddBatch(group, {spec});
  if (!first_choice.empty())
    placer_.batches().Of(group, group.At(index)).batch->first_choice = {first_choice};
}

std::pair<Group*, Bundle*> Lifecycle::PeerOf(const Group& group, const Bundle& bundle) {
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

void Lifecycle::Remove(Group& group, Bundle& bundle, TransferStage for_heir) {
  const auto [to, heir] = PeerOf(group, bundle);
  const bool leaving = IsLeaving(bundle.record);
  drain_deadlines_.erase({bundle.record.drain_deadline_ms, group.id(), bundle.record.index});
  usage_.OnRemoved(group, bundle);
  placer_.carriers().Remove(group, bundle);
  if (leaving && heir != nullptr) placer_.carriers().PlaceAnew(*to, *heir, for_heir);
}

int64_t Lifecycle::DeadlineIn(double drain_s) const {
  const int64_t ms = MsIn(drain_s);
  return ms == kNever ? kNever : context_.now_ms + ms;
}

void Lifecycle::Drain(Group& group, Bundle& bundle, BundleRecord record, int64_t deadline_ms) {
  drain_deadlines_.erase({record.drain_deadline_ms, group.id(), record.index});
  drain_deadlines_.emplace(record.drain_deadline_ms = deadline_ms, group.id(), record.index);
  record.state = BundleState::kDraining;
  record.used = true;
  group.Publish(bundle, std::move(record));
}

void Lifecycle::Evict(Group& group, Bundle& bundle) {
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
void Lifecycle::HandBack(Group& group, Bundle& bundle) {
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

void Lifecycle::Expire(Group& group, Bundle& bundle) {
  HandBack(group, bundle);
  if (!IsLeaving(bundle.record) || PeerOf(group, bundle).second == nullptr) {
    if (BundleRecord record = bundle.record; record.drain_deadline_ms > context_.now_ms) {
      // So that a deadline which is still to come means that the bundle went for being idle.
      drain_deadlines_.erase(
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

void Lifecycle::OnDrained(Group& group, Bundle& bundle) {
  placer_.carriers().EndSuccession(group, bundle.record.index);
  HandBack(group, bundle);
  const auto [to, heir] = PeerOf(group, bundle);
  if (heir == nullptr) return Remove(group, bundle);
  drain_deadlines_.erase({bundle.record.drain_deadline_ms, group.id(), bundle.record.index});
  usage_.OnRemoved(group, bundle);
  placer_.carriers().Bequeath(group, bundle, *to, *heir);
}

void Lifecycle::Transfer(Group& group, Bundle& bundle, Group& to, double drain_s) {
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

void Lifecycle::Configure(Group& group, const Sharing& changes) {
  group.Configure(changes);
  if (changes.priority || changes.queue) placer_.batches().Reorder(&group);
  placer_.batches().wants_reading = true;
  if (changes.notice_s) HastenVictims(group);
}

void Lifecycle::HastenVictims(Group& group) {
  for (uint32_t index : std::set(group.draining())) {
    Bundle& bundle = *group.Find(index);
    if (IsOusted(bundle.record) && !bundle.record.yields->group_id.empty())
      Hasten(group, bundle, Policy::NoticeFor(group, bundle));
  }
}

void Lifecycle::Hasten(Group& group, Bundle& bundle, double drain_s, const Group* for_group) {
  const int64_t deadline_ms = DeadlineIn(drain_s);
  if (HasEnded(bundle.record) || deadline_ms >= bundle.record.drain_deadline_ms) return;
  BundleRecord record = bundle.record;
  if (for_group != nullptr) record.cause = {Origin::kScheduler, "", PartyOf(for_group->record())};
  Drain(group, bundle, std::move(record), deadline_ms);
}

Bundle& Lifecycle::AddReplacement(Group& group, const BundleSpec& spec, Replacing replaces) {
  Bundle& bundle = group.Append(spec, group.record().next_index, {}, std::move(replaces),
                                usage_.ids().Take(group));
  placer_.Add(group, {&bundle});
  return bundle;
}

void Lifecycle::Oust(Group& group, Bundle& bundle, Yield yields, double drain_s, const Home* heir) {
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

void Lifecycle::Excuse(Group& group, Bundle& bundle, bool stays) {
  const auto [to, heir] = PeerOf(group, bundle);
  BundleRecord record = bundle.record;
  const bool was_leaving = IsAt(record, TransferStage::kLeaving);
  if (IsLeaving(record) && heir != nullptr) placer_.carriers().Disinherit(*to, *heir);
  if (was_leaving) record.transfer->stage = TransferStage::kArrived;
  if (was_leaving && !HasInherited(record)) record.transfer.reset();
  record.yields = {record.yields->reason};
  if (TakesWork(record.state) || stays) record.yields.reset();
  if (!TakesWork(record.state) && stays) {
    drain_deadlines_.erase({std::exchange(record.drain_deadline_ms, 0), group.id(), record.index});
    record.state = BundleState::kReady;
  }
  if (was_leaving || record.state != bundle.record.state)
    return group.Publish(bundle, std::move(record));
  group.Note(bundle, std::move(record));
}

// The owner wants it gone, so its drain is never called off.
void Lifecycle::MarkRequested(Group& group, Bundle& bundle) {
  placer_.carriers().EndSuccession(group, bundle.record.index);
  if (!bundle.record.yields) return;
  BundleRecord record = bundle.record;
  if (TakesWork(record.state)) record.yields->reason = DrainReason::kRequested;
  if (const auto replacement = std::exchange(record.yields->replacement, {})) {
    context_.changed_victims.emplace(group.id(), *replacement);
  }
  group.Note(bundle, std::move(record));
}

std::vector<uint32_t> Lifecycle::Shrink(Group& group, const std::vector<uint32_t>& indexes,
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

void Lifecycle::Remove(Group& group) {
  if (group.removed()) return;
  for (Group* other : GroupsUnder(group)) {
    if (other != &group) Remove(*other);
  }
  for (auto& [index, bundle] : group.bundles()) {
    if (bundle.record.state == BundleState::kRemoved) continue;
    if (!group.record().closing) MarkRequested(group, bundle);
    Expire(group, bundle);
  }
  if (group.LiveCount() > 0) {
    closing_.insert(group.id());
    return group.MarkClosing();
  }
  closing_.erase(group.id());
  if (group.job() != nullptr) group.job()->group_ids.erase(group.id());
  if (group.settings().role == Role::kWork) jobs_.erase(group.settings().job_id);
  group.SetState(GroupState::kRemoved);
  context_.Decide(Event::kGroupRemoved, PartyOf(group.record()));
  removed_groups_.push_back(group.id());
  for (auto [it, end] = managed_.equal_range(group.settings().manager_actor_id); it != end;) {
    it = it->second == group.id() ? managed_.erase(it) : std::next(it);
  }
  if (natives_.Tracks(group.id())) natives_.Retire(group.id());
}

void Lifecycle::FollowCarriers() {
  for (const auto& [id, index] : placer_.TakeCancelled()) {
    Group& group = groups_.at(id);
    context_.Because({Origin::kCancellation}, [&, index = index] {
      group.record().state == GroupState::kPending ? Remove(group)
                                                   : void(Shrink(group, {index}, 0));
    });
  }
  for (const auto& [id, index] : placer_.carriers().TakeLost()) {
    Group& group = groups_.at(id);
    if (Bundle* bundle = group.FindLive(index))
      context_.Because({Origin::kLoss}, [&] { Remove(group, *bundle); });
    if (group.record().state == GroupState::kPending && group.LiveCount() == 0) {
      group.SetState(GroupState::kCreated);
    }
  }
  for (const auto& [id, record] : placer_.carriers().TakeFreed()) usage_.ids().Add(id, record);
}

int64_t Lifecycle::NextWake() const {
  return drain_deadlines_.empty() ? kNever : std::get<0>(*drain_deadlines_.begin());
}

void Lifecycle::ExpireOverdue() {
  auto overdue = std::exchange(overdue_, {});
  for (const auto& [drain, op] : overdue) {
    const auto& [deadline, id, index] = drain;
    Group* group = FindGroup(groups_, id);
    const Bundle* bundle = group == nullptr ? nullptr : group->FindLive(index);
    if (bundle != nullptr && bundle->record.drain_deadline_ms == deadline)
      drain_deadlines_.insert(drain);
  }
  while (NextWake() <= context_.now_ms) {
    const auto drain = *drain_deadlines_.begin();
    const auto& [deadline, id, index] = drain;
    Group& group = groups_.at(id);
    Bundle& bundle = *group.Find(index);
    const auto [it, is_new] = overdue.emplace(drain, context_.last_op);
    if (IsOusted(bundle.record) && !IsLeaving(bundle.record) &&
        context_.now_ms - deadline < kWorkerStartMs &&
        usage_.actors().AwaitWorkers(group, bundle, it->second)) {
      if (is_new) usage_.actors().ReadAwaited(group, bundle);
      overdue_.insert(*it);
      drain_deadlines_.erase(drain);
    } else {
      Expire(group, bundle);
    }
  }
}

void Lifecycle::EndDrains() {
  ExpireOverdue();
  auto dirty = usage_.TakeDirty();
  dirty.insert(context_.unpublished.begin(), context_.unpublished.end());
  for (const auto& id : dirty) {
    Group* group = FindGroup(groups_, id);
    if (group == nullptr) continue;
    for (uint32_t index : usage_.Drained(*group)) OnDrained(*group, *group->Find(index));
  }
  for (const auto& id : std::set(closing_)) Remove(groups_.at(id));
}

void Lifecycle::AddForTheRevived(const ActorList& list) {
  for (const ActorInfo& actor : list.actors) {
    const auto revived = usage_.actors().NeedsABundle(actor, list.op);
    if (!revived) continue;
    Bundle& bundle = AddReplacement(revived->group, revived->spec, {revived->succeeds.index});
    BundleRecord record = bundle.record;
    record.succeeds = revived->succeeds;
    revived->group.Publish(bundle, std::move(record));
  }
}

void Lifecycle::On(const ActorList& list) {
  for (const ActorInfo& actor : list.actors) {
    while (actor.dead && managed_.count(actor.actor_id) != 0) {
      OnOwnerGone(groups_.at(managed_.find(actor.actor_id)->second));
    }
  }
}

void Lifecycle::CheckManagers() {
  if (managed_.empty()) return;
  ReadActors read{context_.NextOp(), {}};
  for (auto it = managed_.begin(); it != managed_.end(); it = managed_.upper_bound(it->first)) {
    read.actor_ids.push_back(it->first);
  }
  context_.effects.push_back(std::move(read));
}

void Lifecycle::ForgetOldGroups(const std::function<bool(const std::string&)>& held) {
  while (removed_groups_.size() > kRemovedGroupsKept) {
    const std::string& id = removed_groups_.front();
    if (!groups_.at(id).Finished() || natives_.Tracks(id) || context_.unstored.count(id) != 0 ||
        held(id)) {
      return;
    }
    placer_.batches().Forget(id);
    usage_.Forget(id);
    journal_.Forget(id);
    removed_groups_.pop_front();
  }
}

}  // namespace rpg
