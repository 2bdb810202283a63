#include "core/lifecycle/lifecycle.h"

namespace rpg {
namespace {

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
  for (auto& [id, group] : groups_) drains_.RecoverTransfers(group);
}

void Lifecycle::Recover(Group& group) {
  if (group.removed()) {
    removed_groups_.push_back(group.id());
    natives_.Retire(group.id());
  } else {
    Watch(group);
    if (group.record().closing) closing_.insert(group.id());
  }
  drains_.Recover(group);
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

void Lifecycle::Configure(Group& group, const Sharing& changes) {
  group.Configure(changes);
  if (changes.priority || changes.queue) placer_.batches().Reorder(&group);
  placer_.batches().wants_reading = true;
  if (changes.notice_s) drains_.HastenVictims(group);
}

Bundle& Lifecycle::AddReplacement(Group& group, const BundleSpec& spec, Replacing replaces) {
  Bundle& bundle = group.Append(spec, group.record().next_index, {}, std::move(replaces),
                                usage_.ids().Take(group));
  placer_.Add(group, {&bundle});
  return bundle;
}

void Lifecycle::Remove(Group& group) {
  if (group.removed()) return;
  for (Group* other : GroupsUnder(group)) {
    if (other != &group) Remove(*other);
  }
  drains_.ExpireAll(group);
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
                                                   : void(drains_.Shrink(group, {index}, 0));
    });
  }
  for (const auto& [id, index] : placer_.carriers().TakeLost()) {
    Group& group = groups_.at(id);
    if (Bundle* bundle = group.FindLive(index))
      context_.Because({Origin::kLoss}, [&] { drains_.Remove(group, *bundle); });
    if (group.record().state == GroupState::kPending && group.LiveCount() == 0) {
      group.SetState(GroupState::kCreated);
    }
  }
  for (const auto& [id, record] : placer_.carriers().TakeFreed()) usage_.ids().Add(id, record);
}

void Lifecycle::EndDrains() {
  drains_.End();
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
