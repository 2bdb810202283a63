#include "core/lifecycle/lifecycle.h"

#include <cmath>

namespace rpg {
namespace {

// A drain of more than 30 years has no deadline.
constexpr double kLongestDrainS = 1e9;
constexpr size_t kRemovedGroupsKept = 100;

}  // namespace

Group& Lifecycle::Create(const CreateGroup& request) {
  GroupRecord record;
  record.id = request.group_id;
  record.settings = request.settings;
  Group& group = groups_.try_emplace(request.group_id, context_, std::move(record)).first->second;
  group.SetState(request.bundles.empty() ? GroupState::kCreated : GroupState::kPending);
  Watch(group);
  AddBatch(group, request.bundles);
  return group;
}

void Lifecycle::Recover(Group& group) {
  if (group.removed()) {
    removed_groups_.push_back(group.id());
    natives_.Retire(group.id());
  } else {
    Watch(group);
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
  for (const auto& spec : specs) bundles.push_back(&group.Append(spec, batch));
  placer_.Add(group, bundles);
}

void Lifecycle::Remove(Group& group, Bundle& bundle) {
  drain_deadlines_.erase({bundle.record.drain_deadline_ms, group.id(), bundle.record.index});
  usage_.OnRemoved(group, bundle);
  placer_.Remove(group, bundle);
}

std::vector<uint32_t> Lifecycle::Shrink(Group& group, const std::vector<uint32_t>& indexes,
                                        double drain_s) {
  const int64_t deadline = drain_s > kLongestDrainS
                               ? kNever
                               : context_.now_ms + static_cast<int64_t>(std::ceil(drain_s * 1000));
  std::vector<uint32_t> changed;
  group.RememberSpec();
  for (uint32_t index : indexes) {
    Bundle* bundle = group.FindLive(index);
    if (bundle == nullptr) continue;
    BundleRecord record = bundle->record;
    if (drain_s == 0 || (record.state == BundleState::kPending && !record.used)) {
      Remove(group, *bundle);
    } else if (record.state != BundleState::kDraining || deadline < record.drain_deadline_ms) {
      drain_deadlines_.erase({record.drain_deadline_ms, group.id(), index});
      drain_deadlines_.emplace(record.drain_deadline_ms = deadline, group.id(), index);
      record.state = BundleState::kDraining;
      record.used = true;
      group.Publish(*bundle, std::move(record));
    } else {
      continue;
    }
    changed.push_back(index);
  }
  return changed;
}

void Lifecycle::Remove(Group& group) {
  if (group.removed()) return;
  for (auto& [index, bundle] : group.bundles()) {
    if (bundle.record.state != BundleState::kRemoved) Remove(group, bundle);
  }
  group.SetState(GroupState::kRemoved);
  removed_groups_.push_back(group.id());
  for (auto [it, end] = managed_.equal_range(group.settings().manager_actor_id); it != end;) {
    it = it->second == group.id() ? managed_.erase(it) : std::next(it);
  }
  if (natives_.Tracks(group.id())) natives_.Retire(group.id());
}

void Lifecycle::RemoveLostBundles() {
  for (const auto& [id, index] : placer_.TakeLost()) {
    Group& group = groups_.at(id);
    if (Bundle* bundle = group.FindLive(index)) Remove(group, *bundle);
    if (group.record().state == GroupState::kPending && group.LiveCount() == 0) {
      group.SetState(GroupState::kCreated);
    }
  }
}

int64_t Lifecycle::NextWake() const {
  return drain_deadlines_.empty() ? kNever : std::get<0>(*drain_deadlines_.begin());
}

void Lifecycle::EndDrains() {
  while (NextWake() <= context_.now_ms) {
    const auto [deadline, id, index] = *drain_deadlines_.begin();
    Group& group = groups_.at(id);
    Remove(group, *group.Find(index));
  }
  auto dirty = usage_.TakeDirty();
  dirty.insert(context_.unpublished.begin(), context_.unpublished.end());
  for (const auto& id : dirty) {
    Group* group = FindGroup(groups_, id);
    if (group == nullptr) continue;
    for (uint32_t index : usage_.Drained(*group)) Remove(*group, *group->Find(index));
  }
}

void Lifecycle::On(const ActorList& list) {
  for (const ActorInfo& actor : list.actors) {
    while (actor.dead && managed_.count(actor.actor_id) != 0) {
      Remove(groups_.at(managed_.find(actor.actor_id)->second));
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
    placer_.Forget(id);
    usage_.Forget(id);
    journal_.Forget(id);
    removed_groups_.pop_front();
  }
}

}  // namespace rpg
