#include "core/requests/read_handler.h"

#include <algorithm>

#include "core/placement/explain.h"
#include "core/requests/checks.h"
#include "core/sharing/reports.h"
#include "model/ids.h"
#include "model/text.h"

namespace rpg {

void ReadHandler::Hold(const std::string& group_id, Held held) {
  held.since_op = context_.last_op;
  Group& group = groups_.at(group_id);
  if (!std::visit([&](const auto& each) { return Serve(held, group, each); }, held.request)) {
    held_[group_id].push_back(std::move(held));
  }
}

void ReadHandler::ServeHeld(const std::string& group_id) {
  auto it = held_.find(group_id);
  if (it == held_.end()) return;
  Group& group = groups_.at(group_id);
  const auto served = [&](const Held& held) {
    return std::visit([&](const auto& each) { return Serve(held, group, each); }, held.request);
  };
  it->second.erase(std::remove_if(it->second.begin(), it->second.end(), served), it->second.end());
  if (it->second.empty()) held_.erase(it);
}

void ReadHandler::MarkAllDirty() {
  for (const auto& [id, held] : held_) dirty_.insert(id);
}

void ReadHandler::Advance() {
  dirty_.insert(context_.unpublished.begin(), context_.unpublished.end());
  for (const auto& id : std::exchange(dirty_, {})) ServeHeld(id);
}

void ReadHandler::On(const Abandon& abandon) {
  unknown_.On(abandon);
  auto it = held_.find(abandon.group_id);
  if (it == held_.end()) return;
  auto& calls = it->second;
  const auto abandoned = [&](const Held& each) { return each.call == abandon.call; };
  calls.erase(std::remove_if(calls.begin(), calls.end(), abandoned), calls.end());
  if (calls.empty()) held_.erase(it);
}

void ReadHandler::OnCreated(const std::string& group_id) {
  for (const auto& [call, request] : unknown_.Take(group_id)) Handle(call, request);
}

void ReadHandler::Handle(uint64_t call, const GetGroup& request) {
  if (!AdmitProcess(context_, call, request.process)) return;
  Group* group = FindGroup(groups_, request.group_id);
  if (group != nullptr) usage_.submitters().Join(*group, request.process);
  usage_.submitters().On(request.report);
  if (group != nullptr) return Hold(group->id(), {call, request});
  if (KindOf(request.group_id) != IdKind::kAnchor) {
    return void(FindLiveGroup(context_, groups_, call, request.group_id));
  }
  unknown_.Hold(call, request);
}

bool ReadHandler::Serve(const Held& held, Group& group, const GetGroup& request) {
  if (request.wait_for_change && request.since == group.record().version && !group.removed()) {
    return false;
  }
  TableReply answer;
  answer.update = group.UpdateSince(request.since, request.with_removed);
  if (request.with_loads) usage_.AddLoads(answer.update, group, request);
  if (request.with_idle) {
    for (const auto& [index, bundle] : group.bundles()) {
      if (bundle.record.state != BundleState::kRemoved && usage_.LooksIdle(group, bundle)) {
        answer.idle.push_back(index);
      }
    }
  }
  context_.Answer(held.call, std::move(answer));
  return true;
}

std::vector<GroupSummary> ReadHandler::Listing() const {
  std::unordered_map<const Group*, int64_t> waited_ms;
  for (const auto& [rank, batch] : batches_.all()) {
    int64_t& longest_ms = waited_ms[&batch.group];
    longest_ms = std::max(longest_ms, context_.now_ms - batch.started_ms);
  }
  std::vector<GroupSummary> summaries;
  for (const auto& [id, group] : groups_) {
    GroupSummary& summary = summaries.emplace_back(GroupSummary{group.PublicRecord(), {}});
    summary.waiting = usage_.submitters().Waiting(group);
    summary.held = group.Sum(/*placed=*/true).ToAmounts();
    summary.wanted = group.Sum(/*placed=*/false).ToAmounts();
    summary.waited_s = waited_ms[&group] / 1000.0;
    for (int state = 0; state < static_cast<int>(BundleState::kRemoved); ++state) {
      summary.bundles_by_state.push_back(group.Count(static_cast<BundleState>(state)));
    }
  }
  return summaries;
}

void ReadHandler::Handle(uint64_t call, const ListGroups& request) {
  ListGroupsReply answer{Listing()};
  for (GroupSummary& summary : answer.groups) {
    if (!request.with_submitters) break;
    for (const auto& [worker_id, process] : groups_.at(summary.group.id).submitters())
      summary.submitters.push_back(process);
  }
  context_.Answer(call, std::move(answer));
}

void ReadHandler::Handle(uint64_t call, const Survey&) {
  SurveyReply answer{Listing()};
  SurveyCluster(answer, groups_, cluster_, batches_, context_.now_ms);
  context_.Answer(call, std::move(answer));
}

void ReadHandler::Handle(uint64_t call, const WaitReady& request) {
  if (FindLiveGroup(context_, groups_, call, request.group_id) == nullptr) return;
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

bool ReadHandler::Serve(const Held& held, Group& group, const WaitReady& request) {
  if (FindLiveGroup(context_, groups_, held.call, group.id()) == nullptr) return true;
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
        RefuseIndex(context_, held.call, group, index);
        return true;
      }
    }
    ready = placed >= needed;
  } else if (request.counted) {
    ready = group.Count(BundleState::kReady) >= request.min_ready;
  } else {
    // Nobody asked for these, and the bundles that they are to replace are still there.
    const auto unasked =
        std::count_if(group.moves().begin(), group.moves().end(), [&](uint32_t index) {
          const BundleRecord& record = group.At(index).record;
          return record.replaces->node_drains && record.state == BundleState::kPending;
        });
    ready = group.Count(BundleState::kPending) + group.Count(BundleState::kRescheduling) == unasked;
  }
  if (!ready && !request.at_once) return false;
  WaitReadyReply answer;
  answer.ready = ready;
  if (request.since != 0) answer.update = group.UpdateSince(request.since);
  context_.Answer(held.call, std::move(answer));
  return true;
}

void ReadHandler::Handle(uint64_t call, const UseBundle& request) {
  if (FindLiveGroup(context_, groups_, call, request.group_id) != nullptr)
    Hold(request.group_id, {call, request});
}

bool ReadHandler::Serve(const Held& held, Group& group, const UseBundle& request) {
  if (FindLiveGroup(context_, groups_, held.call, group.id()) == nullptr) return true;
  Bundle* bundle = group.FindLive(request.index);
  if (bundle == nullptr) {
    RefuseIndex(context_, held.call, group, request.index);
    return true;
  }
  // Work sent to a carrier that is being given back would die with it, or wait on a spoiled id.
  // In one that is still another bundle's, it would pass for that bundle's work.
  const Carrier carrier = batches_.Of(group, *bundle).carrier;
  const bool arriving = AwaitsCarrier(bundle->record);
  const bool unsure = carrier == Carrier::kLeaving || carrier == Carrier::kUnknown ||
                      carrier == Carrier::kLanded || arriving ||
                      preemptions_.IsUndecided(group, *bundle);
  if (!(arriving && request.unless_arriving)) {
    if (unsure && !bundle->record.used) return false;
    group.MarkUsed(*bundle);
  }
  UseBundleReply answer;
  answer.ready = request.unless_arriving && !arriving;
  if (request.since != 0) answer.update = group.UpdateSince(request.since);
  context_.Answer(held.call, std::move(answer));
  return true;
}

void ReadHandler::AwaitRemoval(uint64_t call, const RemoveGroup& request) {
  Hold(request.group_id, {call, request});
}

bool ReadHandler::Serve(const Held& held, Group& group, const RemoveGroup&) {
  // Until the anchor has gone, the group's name is taken.
  if (natives_.Tracks(group.id())) return false;
  context_.Answer(held.call, RemoveGroupReply{});
  return true;
}

void ReadHandler::Handle(uint64_t call, const ClaimBundle& request) {
  usage_.submitters().On(request.report);
  if (FindLiveGroup(context_, groups_, call, request.group_id) != nullptr)
    usage_.claims().Add(call, request);
}

void ReadHandler::Handle(uint64_t call, const FindBundle& request) {
  if (KindOf(request.carrier_id) != IdKind::kCarrier) {
    return context_.Refuse(call, Refusal::kInvalidArgument,
                           "Invalid carrier_id " + Quoted(request.carrier_id) + ".");
  }
  const Home home = homes_.Of(request.carrier_id);
  FindBundleReply answer;
  answer.group_id = home.group_id;
  answer.index = home.index;
  context_.Answer(call, std::move(answer));
}

void ReadHandler::Handle(uint64_t call, const Explain& request) {
  if (FindLiveGroup(context_, groups_, call, request.group_id) == nullptr) return;
  poller_.Hurry();
  Hold(request.group_id, {call, request});
}

bool ReadHandler::Serve(const Held& held, Group& group, const Explain&) {
  if (!cluster_.NewerThan(held.since_op)) return false;
  ExplainReply answer;
  answer.explanations = ExplainWaiting(group, cluster_, batches_);
  NameNames(answer.explanations, group, groups_, cluster_, batches_);
  if (const auto& rest = group.record().rest; rest && rest->until_ms > context_.now_ms) {
    answer.rests_until_ms = rest->until_ms;
  }
  answer.waiting = usage_.submitters().Waiting(group);
  constexpr size_t kMostHoldersNamed = 10;
  auto& holders = answer.drain_holders = usage_.DrainHolders(group);
  answer.more_drain_holders = holders.size() - std::min(holders.size(), kMostHoldersNamed);
  holders.resize(holders.size() - answer.more_drain_holders);
  context_.Answer(held.call, std::move(answer));
  return true;
}

}  // namespace rpg
