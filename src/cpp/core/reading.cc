// The handlers that read a table, or wait for it to change.
#include <algorithm>

#include "core/core.h"
#include "core/explain.h"
#include "model/ids.h"
#include "model/text.h"

namespace rpg {

Group* Core::FindLiveGroup(uint64_t call, const std::string& group_id) {
  Group* group = FindGroup(groups_, group_id);
  if (group != nullptr && !group->removed()) return group;
  if (KindOf(group_id) == IdKind::kAnchor) {
    context_.Refuse(call, Refusal::kGroupRemoved,
                    "The placement group " + group_id + " was removed. Create another.");
  } else {
    context_.Refuse(call, Refusal::kInvalidArgument, "Invalid group_id " + Quoted(group_id) + ".");
  }
  return nullptr;
}

bool Core::AdmitProcess(uint64_t call, const Process& process) {
  if (process.worker_id.empty() || (IsHex(process.worker_id, 56) && IsHex(process.node_id, 56))) {
    return true;
  }
  context_.Refuse(call, Refusal::kInvalidArgument, "Invalid process: its ids must be in hex.");
  return false;
}

void Core::RefuseIndex(uint64_t call, Group& group, int64_t index) {
  context_.Refuse(call, Refusal::kInvalidIndex,
                  InvalidIndex(index, group.record().next_index, group.FindLive(index) != nullptr,
                               group.WorkingIndexes()));
}

void Core::Hold(const std::string& group_id, Held held) {
  held.since_op = context_.last_op;
  Group& group = groups_.at(group_id);
  if (!std::visit([&](const auto& each) { return Serve(held, group, each); }, held.request)) {
    held_[group_id].push_back(std::move(held));
  }
}

void Core::ServeHeld(const std::string& group_id) {
  auto it = held_.find(group_id);
  if (it == held_.end()) return;
  Group& group = groups_.at(group_id);
  const auto served = [&](const Held& held) {
    return std::visit([&](const auto& each) { return Serve(held, group, each); }, held.request);
  };
  it->second.erase(std::remove_if(it->second.begin(), it->second.end(), served), it->second.end());
  if (it->second.empty()) held_.erase(it);
}

void Core::Handle(uint64_t call, const GetGroup& request) {
  if (!AdmitProcess(call, request.process)) return;
  Group* group = FindGroup(groups_, request.group_id);
  if (group != nullptr && !request.process.worker_id.empty() &&
      !request.process.knows_generations &&
      group->submitters().count(request.process.worker_id) == 0 && group->HasRenewedIds()) {
    return context_.Refuse(call, Refusal::kInvalidArgument,
                           "This process runs a release of ray-pg-resize that cannot reach all the "
                           "bundles of the placement group " +
                               group->id() + ". Restart it on the service's release.");
  }
  if (group != nullptr) occupancy_.Join(*group, request.process);
  occupancy_.On(request.report);
  if (group != nullptr) return Hold(group->id(), {call, request});
  if (KindOf(request.group_id) != IdKind::kAnchor) {
    return void(FindLiveGroup(call, request.group_id));
  }
  strangers_.Hold(call, request);
}

bool Core::Serve(const Held& held, Group& group, const GetGroup& request) {
  if (request.wait_for_change && request.since == group.record().version && !group.removed()) {
    return false;
  }
  Answer answer;
  answer.update = group.UpdateSince(request.since, request.with_removed);
  if (request.with_loads) {
    group.AddLoads(*answer.update, request.loads_since, request.report.worker_id);
  }
  if (request.with_idle) {
    for (const auto& [index, bundle] : group.bundles()) {
      if (bundle.record.state != BundleState::kRemoved && occupancy_.LooksIdle(group, bundle)) {
        answer.idle.push_back(index);
      }
    }
  }
  context_.Answer(held.call, std::move(answer));
  return true;
}

void Core::Handle(uint64_t call, const ListGroups&) {
  Answer answer;
  for (const auto& [id, group] : groups_) {
    GroupSummary& summary = answer.groups.emplace_back(GroupSummary{group.record(), {}});
    for (int state = 0; state < static_cast<int>(BundleState::kRemoved); ++state) {
      summary.bundles_by_state.push_back(group.Count(static_cast<BundleState>(state)));
    }
  }
  context_.Answer(call, std::move(answer));
}

void Core::Handle(uint64_t call, const WaitReady& request) {
  if (FindLiveGroup(call, request.group_id) == nullptr) return;
  WaitReady wanted = request;
  std::sort(wanted.indexes.rbegin(), wanted.indexes.rend());  // The newest is the last to be ready.
  wanted.indexes.erase(std::unique(wanted.indexes.begin(), wanted.indexes.end()),
                       wanted.indexes.end());
  const auto named = static_cast<int64_t>(wanted.indexes.size());
  if (wanted.counted && (wanted.min_ready < 0 || (wanted.named && wanted.min_ready > named))) {
    return context_.Refuse(call, Refusal::kInvalidArgument,
                           "Invalid min_ready " + std::to_string(wanted.min_ready) +
                               ": it must be zero or more, and no more than the bundles named.");
  }
  Hold(request.group_id, {call, std::move(wanted)});
}

bool Core::Serve(const Held& held, Group& group, const WaitReady& request) {
  if (FindLiveGroup(held.call, group.id()) == nullptr) return true;
  bool ready;
  if (request.named) {
    const auto named = static_cast<int64_t>(request.indexes.size());
    const int64_t needed = request.counted ? request.min_ready : named;
    int64_t placed = 0, lost = 0;
    for (int64_t index : request.indexes) {
      const Bundle* bundle = group.Find(index);
      if (bundle != nullptr && TakesWork(bundle->record.state)) {
        placed += bundle->record.state == BundleState::kReady;
      } else if (index < 0 || index >= group.record().next_index || named - ++lost < needed) {
        RefuseIndex(held.call, group, index);
        return true;
      }
    }
    ready = placed >= needed;
  } else if (request.counted) {
    ready = group.Count(BundleState::kReady) >= request.min_ready;
  } else {
    ready = group.Count(BundleState::kPending) + group.Count(BundleState::kRescheduling) == 0;
  }
  if (!ready && !request.at_once) return false;
  Answer answer;
  answer.ready = ready;
  if (request.since != 0) answer.update = group.UpdateSince(request.since);
  context_.Answer(held.call, std::move(answer));
  return true;
}

void Core::Handle(uint64_t call, const UseBundle& request) {
  if (FindLiveGroup(call, request.group_id) != nullptr) Hold(request.group_id, {call, request});
}

bool Core::Serve(const Held& held, Group& group, const UseBundle& request) {
  if (FindLiveGroup(held.call, group.id()) == nullptr) return true;
  Bundle* bundle = group.FindLive(request.index);
  if (bundle == nullptr) {
    RefuseIndex(held.call, group, request.index);
    return true;
  }
  // Work sent to a carrier that is being given back would die with it, or wait on a spoiled id.
  const bool unsure = bundle->carrier == Carrier::kLeaving || bundle->carrier == Carrier::kUnknown;
  if (unsure && !bundle->record.used) return false;
  group.MarkUsed(*bundle);
  Answer answer;
  if (request.since != 0) answer.update = group.UpdateSince(request.since);
  context_.Answer(held.call, std::move(answer));
  return true;
}

bool Core::Serve(const Held& held, Group& group, const RemoveGroup&) {
  // Until the anchor has gone, the group's name is taken.
  if (natives_.Tracks(group.id())) return false;
  context_.Answer(held.call);
  return true;
}

void Core::Handle(uint64_t call, const ClaimBundle& request) {
  occupancy_.On(request.report);
  if (FindLiveGroup(call, request.group_id) != nullptr) occupancy_.Claim(call, request);
}

void Core::Handle(uint64_t call, const Explain& request) {
  if (FindLiveGroup(call, request.group_id) == nullptr) return;
  surveyor_.Hurry();
  Hold(request.group_id, {call, request});
}

bool Core::Serve(const Held& held, Group& group, const Explain&) {
  if (!cluster_.NewerThan(held.since_op)) return false;
  Answer answer;
  answer.explanations = ExplainWaiting(group, cluster_, placer_);
  context_.Answer(held.call, std::move(answer));
  return true;
}

}  // namespace rpg
