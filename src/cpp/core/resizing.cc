// The handlers that change a table. Each checks all that it needs before it changes anything.
#include <algorithm>
#include <cmath>

#include "core/core.h"
#include "model/ids.h"
#include "model/text.h"
#include "model/validation.h"

namespace rpg {
namespace {

// A drain of more than 30 years has no deadline.
constexpr double kLongestDrainS = 1e9;

}  // namespace

template <typename Resizing>
Group* Core::Admit(uint64_t call, const Resizing& request) {
  if (request.request_id.empty() || request.request_id.size() > 128) {
    context_.Refuse(call, Refusal::kInvalidArgument,
                    "Invalid request_id: it must have 1 to 128 bytes, and be the same in a retry.");
    return nullptr;
  }
  if (auto it = receipts_.find(request.group_id + request.request_id); it != receipts_.end()) {
    Repeat(call, FindGroup(groups_, request.group_id), it->second, request.since);
    return nullptr;
  }
  Group* group = FindLiveGroup(call, request.group_id);
  if (group == nullptr || !AdmitManager(call, *group, request.manager)) return nullptr;
  if (group->record().state == GroupState::kPending) {
    context_.Refuse(call, Refusal::kGroupScheduling,
                    "Cannot resize: the placement group is in scheduling now. Wait until its first "
                    "bundles are placed, with wait() or ready(), or create it empty.");
    return nullptr;
  }
  return group;
}

bool Core::AdmitManager(uint64_t call, const Group& group, const std::string& manager) {
  if (manager == group.settings().manager) return true;
  context_.Refuse(call, Refusal::kManaged,
                  group.settings().manager.empty()
                      ? "The placement group has no manager, but the request names one."
                      : "The placement group belongs to " + Quoted(group.settings().manager) +
                            ", which alone may change it. Change the deployment instead.");
  return false;
}

bool Core::AdmitGrowth(uint64_t call, const Group& group, size_t count) {
  if (group.LiveCount() + count > kMostBundles) {
    context_.Refuse(call, Refusal::kLimit,
                    "Too many bundles: the group has " + std::to_string(group.LiveCount()) +
                        ", and " + std::to_string(count) + " more would pass the limit of 10000.");
    return false;
  }
  if (group.record().next_index + count > kMostIndexes) {
    context_.Refuse(call, Refusal::kLimit, "The group has used up its indexes. Create another.");
    return false;
  }
  return true;
}

bool Core::AdmitDrain(uint64_t call, double timeout_s) {
  if (timeout_s >= 0) return true;
  context_.Refuse(call, Refusal::kInvalidArgument,
                  "Invalid drain_timeout_s " + Number(timeout_s) + ": it must be zero or more.");
  return false;
}

void Core::Repeat(uint64_t call, const Group* group, const Receipt& receipt, uint64_t since) {
  Answer answer;
  for (uint32_t i = 0; i < receipt.added_count; ++i)
    answer.added.push_back(receipt.first_added + i);
  answer.removed = receipt.removed;
  if (group != nullptr && since != 0) answer.update = group->UpdateSince(since);
  context_.Answer(call, std::move(answer));
}

void Core::Acknowledge(uint64_t call, Group& group, Receipt receipt, uint64_t since) {
  receipt.group_id = group.id();
  receipt.at_ms = context_.now_ms;
  Repeat(call, &group, receipt, since);
  if (receipt.added_count > 0 || !receipt.removed.empty()) {
    context_.effects.push_back(Measure{Metric::kResizes, 1});
    surveyor_.NoteActivity();
  }
  // Even a request that changed nothing: repeated later, it might.
  context_.must_store = true;
  unstored_receipts_.push_back(receipt);
  Remember(std::move(receipt));
}

void Core::AddBatch(Group& group, const std::vector<BundleSpec>& specs) {
  if (specs.empty()) return;
  const uint32_t batch = group.record().next_index;
  std::vector<Bundle*> bundles;
  for (const auto& spec : specs) bundles.push_back(&group.Append(spec, batch));
  placer_.Add(group, bundles);
}

void Core::RemoveNow(Group& group, Bundle& bundle) {
  drain_deadlines_.erase({bundle.record.drain_deadline_ms, group.id(), bundle.record.index});
  occupancy_.OnRemoved(bundle);
  placer_.Remove(group, bundle);
}

std::vector<uint32_t> Core::Shrink(Group& group, const std::vector<uint32_t>& indexes,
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
      RemoveNow(group, *bundle);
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

void Core::Dissolve(Group& group) {
  if (group.removed()) return;
  for (auto& [index, bundle] : group.bundles()) {
    if (bundle.record.state != BundleState::kRemoved) RemoveNow(group, bundle);
  }
  group.SetState(GroupState::kRemoved);
  removed_groups_.push_back(group.id());
  for (auto [it, end] = managed_.equal_range(group.settings().manager_actor_id); it != end;) {
    it = it->second == group.id() ? managed_.erase(it) : std::next(it);
  }
  if (natives_.Tracks(group.id())) natives_.Retire(group.id());
}

void Core::Handle(uint64_t call, const CreateGroup& request) {
  const std::string& id = request.group_id;
  if (!AdmitProcess(call, request.process)) return;
  Group* group = FindGroup(groups_, id);
  if (group == nullptr) {
    std::string why = CheckSettings(request.settings);
    if (why.empty()) why = CheckBundles(request.bundles, request.settings);
    if (why.empty() &&
        (KindOf(id) != IdKind::kAnchor || IsManaged(id) == request.settings.manager.empty())) {
      why = "Invalid group_id " + Quoted(id) + ".";
    }
    if (!why.empty()) return context_.Refuse(call, Refusal::kInvalidArgument, why);
    if (!IsHex(request.settings.job_id, 8) || natives_.Tracks(id) || forgotten_.count(id) != 0) {
      return context_.Refuse(call, Refusal::kGroupRemoved,
                             "The placement group's anchor was removed, or never created.");
    }
    if (groups_.size() - removed_groups_.size() >= kMostGroups) {
      natives_.Retire(id);
      return context_.Refuse(call, Refusal::kLimit,
                             "Too many resizable placement groups: a cluster holds at most 5000.");
    }
    GroupRecord record;
    record.id = id;
    record.settings = request.settings;
    group = &groups_.try_emplace(id, context_, std::move(record)).first->second;
    group->SetState(request.bundles.empty() ? GroupState::kCreated : GroupState::kPending);
    Anchor(*group);
    AddBatch(*group, request.bundles);
    surveyor_.NoteActivity();
  }
  occupancy_.Join(*group, request.process);
  Answer answer;
  answer.update = group->UpdateSince(0);
  context_.Answer(call, std::move(answer));
  for (const auto& [early_call, read] : strangers_.Take(id)) Handle(early_call, read);
}

void Core::Handle(uint64_t call, const AddBundles& request) {
  Group* group = Admit(call, request);
  if (group == nullptr) return;
  if (auto why = CheckBundles(request.bundles, group->settings()); !why.empty()) {
    return context_.Refuse(call, Refusal::kInvalidArgument, why);
  }
  if (!AdmitGrowth(call, *group, request.bundles.size())) return;
  Receipt receipt;
  receipt.request_id = request.request_id;
  receipt.first_added = group->record().next_index;
  receipt.added_count = request.bundles.size();
  AddBatch(*group, request.bundles);
  Acknowledge(call, *group, std::move(receipt), request.since);
}

void Core::Handle(uint64_t call, const RemoveBundles& request) {
  Group* group = Admit(call, request);
  if (group == nullptr || !AdmitDrain(call, request.drain_timeout_s)) return;
  for (int64_t index : request.indexes) {
    if (index < 0 || index >= group->record().next_index) return RefuseIndex(call, *group, index);
  }
  Receipt receipt;
  receipt.request_id = request.request_id;
  receipt.removed =
      Shrink(*group, {request.indexes.begin(), request.indexes.end()}, request.drain_timeout_s);
  Acknowledge(call, *group, std::move(receipt), request.since);
}

// Pending bundles go first, then idle ones. Among equals: those that lost their node, are about
// to, or are on the nodes that are soonest emptied.
std::vector<uint32_t> Core::ChooseSurplus(Group& group, const std::set<uint32_t>& indexes,
                                          size_t count) {
  using Rank = std::tuple<bool, bool, bool, bool, int, std::string_view, int64_t>;
  std::vector<Rank> ranks;
  for (uint32_t index : indexes) {
    const Bundle& bundle = *group.Find(index);
    const bool placed = bundle.record.state == BundleState::kReady;
    ranks.emplace_back(bundle.record.state != BundleState::kPending, Occupancy::HasWork(bundle),
                       placed, !bundle.record.node_draining,
                       placed ? group.seats.at(bundle.seat[0]) : 0,
                       placed ? std::string_view(bundle.seat[0]) : "", -int64_t{index});
  }
  std::partial_sort(ranks.begin(), ranks.begin() + count, ranks.end());
  std::vector<uint32_t> surplus;
  for (size_t i = 0; i < count; ++i) surplus.push_back(-std::get<6>(ranks[i]));
  std::sort(surplus.begin(), surplus.end());
  return surplus;
}

void Core::Handle(uint64_t call, const Resize& request) {
  // Whatever becomes of the request, the caller will not tell of these births again.
  occupancy_.On(request.report);
  Group* group = Admit(call, request);
  if (group == nullptr || !AdmitDrain(call, request.drain_timeout_s)) return;
  const auto refuse = [&](std::string why) {
    context_.Refuse(call, Refusal::kInvalidArgument, std::move(why));
  };
  if (request.count < 0 || request.count > static_cast<int64_t>(kMostBundles)) {
    return refuse("Invalid count " + std::to_string(request.count) + ": it must be 0 to 10000.");
  }
  Receipt receipt;
  receipt.request_id = request.request_id;
  receipt.first_added = group->record().next_index;

  const auto& by_spec = group->by_spec();
  BundleSpec spec{{request.bundle}};
  if (request.bundle.resources.empty()) {
    if (by_spec.empty() && request.count == 0) {
      return Acknowledge(call, *group, std::move(receipt), request.since);
    }
    spec = by_spec.empty() ? group->record().last_spec : by_spec.begin()->first;
    if (by_spec.size() > 1 || spec.parts.empty()) {
      return refuse(std::string("Cannot tell which bundles to count: the group has ") +
                    (by_spec.empty() ? "none" : "several shapes") +
                    ". Name the shape, as in resize(4, {'CPU': 1}).");
    }
    if (!request.bundle.label_selector.empty()) {
      spec.parts[0].label_selector = request.bundle.label_selector;
    }
  }
  if (auto why = CheckBundle(spec, group->settings()); !why.empty()) {
    return refuse("Invalid bundle: " + why + ".");
  }
  const auto alike = by_spec.find(Normalized(spec));
  const size_t have = alike == by_spec.end() ? 0 : alike->second.size();
  const auto want = static_cast<size_t>(request.count);
  if (want > have) {
    if (!AdmitGrowth(call, *group, want - have)) return;
    receipt.added_count = want - have;
    for (size_t i = have; i < want; ++i) AddBatch(*group, {spec});
  } else if (want < have) {
    receipt.removed =
        Shrink(*group, ChooseSurplus(*group, alike->second, have - want), request.drain_timeout_s);
  }
  Acknowledge(call, *group, std::move(receipt), request.since);
}

void Core::Handle(uint64_t call, const RemoveGroup& request) {
  Group* group = FindGroup(groups_, request.group_id);
  if (group == nullptr) return context_.Answer(call);
  if (!AdmitManager(call, *group, request.manager)) return;
  Dissolve(*group);
  Hold(group->id(), {call, request});
}

}  // namespace rpg
