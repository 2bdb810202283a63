#include "core/requests/resize_handler.h"

#include <algorithm>
#include <cmath>

#include "core/requests/checks.h"
#include "core/requests/job_handler.h"
#include "core/requests/queue_handler.h"
#include "core/requests/transfers.h"
#include "core/sharing/reports.h"
#include "model/ids.h"
#include "model/text.h"
#include "model/validation.h"

namespace rpg {
namespace {

std::vector<const BundleSpec*> PointersTo(const std::vector<BundleSpec>& specs) {
  std::vector<const BundleSpec*> pointers;
  for (const BundleSpec& spec : specs) pointers.push_back(&spec);
  return pointers;
}

}  // namespace

template <typename Resizing>
bool ResizeHandler::AdmitRequest(uint64_t call, const Resizing& request) {
  if (request.request_id.empty() || request.request_id.size() > 128) {
    context_.Refuse(call, Refusal::kInvalidArgument,
                    "Invalid request_id: it must have 1 to 128 bytes, and be the same in a retry.");
    return false;
  }
  if (const Receipt* receipt = receipts_.Find(request.group_id, request.request_id)) {
    Repeat(call, FindGroup(groups_, request.group_id), *receipt, request.since);
    return false;
  }
  return true;
}

template <typename Resizing>
Group* ResizeHandler::Admit(uint64_t call, const Resizing& request, const std::string& manager) {
  return AdmitRequest(call, request) ? AdmitGroup(call, request.group_id, manager) : nullptr;
}

Group* ResizeHandler::AdmitGroup(uint64_t call, const std::string& group_id,
                                 const std::string& manager) {
  Group* group = FindLiveGroup(context_, groups_, call, group_id);
  if (group == nullptr || !AdmitManager(call, *group, manager)) return nullptr;
  if (group->record().state == GroupState::kPending) {
    context_.Refuse(call, Refusal::kGroupScheduling,
                    "Cannot resize: the placement group is in scheduling now. Wait until its first "
                    "bundles are placed, with wait() or ready(), or create it empty.");
    return nullptr;
  }
  return group;
}

bool ResizeHandler::AdmitManager(uint64_t call, const Group& group, const std::string& manager) {
  if (manager == group.settings().manager) return true;
  context_.Refuse(call, Refusal::kManaged,
                  group.settings().manager.empty()
                      ? "The placement group has no manager, but the request names one."
                      : "The placement group belongs to " + Quoted(group.settings().manager) +
                            ", which alone may change it. Change the deployment instead.");
  return false;
}

bool ResizeHandler::AdmitGrowth(uint64_t call, const Growth& growth) {
  const std::string why = CheckGrowth(groups_, growth);
  if (!why.empty()) context_.Refuse(call, Refusal::kLimit, why);
  return why.empty();
}

bool ResizeHandler::AdmitDrain(uint64_t call, double timeout_s) {
  if (timeout_s >= 0) return true;
  context_.Refuse(call, Refusal::kInvalidArgument,
                  "Invalid drain_timeout_s " + Number(timeout_s) + ": it must be zero or more.");
  return false;
}

bool ResizeHandler::AdmitBatch(uint64_t call, const Group& group,
                               const std::vector<BundleSpec>& specs) {
  const std::string why = CheckBundles(specs, group.settings());
  if (!why.empty()) context_.Refuse(call, Refusal::kInvalidArgument, why);
  return why.empty() && AdmitGrowth(call, {&group, PointersTo(specs)});
}

std::optional<Difference> ResizeHandler::AdmitCount(uint64_t call, const Group& group,
                                                    const Resize& request) {
  Difference difference;
  if (auto why = FindDifference(difference, group, request, batches_, usage_); !why.empty()) {
    context_.Refuse(call, Refusal::kInvalidArgument, why);
    return std::nullopt;
  }
  if (difference.missing > 0 &&
      !AdmitGrowth(call, {&group, {&difference.spec}, difference.missing}))
    return std::nullopt;
  return difference;
}

std::optional<std::vector<Bundle*>> ResizeHandler::AdmitReady(uint64_t call, Group& group,
                                                              const std::vector<int64_t>& indexes,
                                                              const std::string& cannot) {
  std::vector<Bundle*> bundles;
  std::set<int64_t> named;
  for (int64_t index : indexes) {
    Bundle* bundle = group.FindLive(index);
    const auto refuse = [&](Refusal refusal, const char* why) {
      context_.Refuse(call, refusal, cannot + ": bundle " + std::to_string(index) + why);
      return std::nullopt;
    };
    if (bundle == nullptr || !TakesWork(bundle->record.state)) {
      RefuseIndex(context_, call, group, index);
      return std::nullopt;
    }
    if (bundle->record.state != BundleState::kReady) {
      return refuse(Refusal::kInvalidIndex, " is not READY, so it has no room to give.");
    }
    if ((bundle->record.yields && !LeavesItsNode(group, *bundle)) || IsMove(bundle->record)) {
      return refuse(Refusal::kInvalidIndex, " is being moved or preempted already.");
    }
    if (!named.insert(index).second) return refuse(Refusal::kInvalidArgument, " is named twice.");
    bundles.push_back(bundle);
  }
  return bundles;
}

void ResizeHandler::Repeat(uint64_t call, const Group* group, const Receipt& receipt,
                           uint64_t since) {
  ChangeReply answer;
  for (uint32_t i = 0; i < receipt.added_count; ++i) {
    answer.added.push_back(receipt.first_added + i);
  }
  answer.removed = receipt.removed;
  if (group != nullptr && since != 0) answer.update = group->UpdateSince(since);
  context_.Answer(call, std::move(answer));
}

void ResizeHandler::Acknowledge(uint64_t call, Group& group, Receipt receipt, uint64_t since) {
  receipt.group_id = group.id();
  receipt.at_ms = context_.now_ms;
  Repeat(call, &group, receipt, since);
  if (receipt.added_count > 0 || !receipt.removed.empty()) poller_.NoteActivity();
  // Even a request that changed nothing: repeated later, it might.
  receipts_.Add(std::move(receipt));
}

void ResizeHandler::Handle(uint64_t call, const CreateGroup& request) {
  const std::string& id = request.group_id;
  if (!AdmitProcess(context_, call, request.process)) return;
  Group* group = FindGroup(groups_, id);
  if (group == nullptr) {
    std::string why = CheckSettings(request.settings);
    if (why.empty()) why = CheckSharing(request.sharing.value_or(Sharing{}));
    if (why.empty()) why = CheckQueueExists(queues_, request.sharing.value_or(Sharing{}));
    if (why.empty()) why = CheckOwnsLimit(request.settings, request.sharing.value_or(Sharing{}));
    if (why.empty()) why = CheckRole(lifecycle_, groups_, request.settings);
    if (why.empty()) why = CheckBundles(request.bundles, request.settings);
    if (why.empty() &&
        (KindOf(id) != IdKind::kAnchor || IsManaged(id) == request.settings.manager.empty())) {
      why = "Invalid group_id " + Quoted(id) + ".";
    }
    if (!why.empty()) return context_.Refuse(call, Refusal::kInvalidArgument, why);
    if (!IsHex(request.settings.job_id, 8) || natives_.Tracks(id) || journal_.HasForgotten(id)) {
      return context_.Refuse(call, Refusal::kGroupRemoved,
                             "The placement group's anchor was removed, or never created.");
    }
    if (!AdmitGrowth(call, {nullptr, PointersTo(request.bundles), 1, request.settings.job_id}))
      return natives_.Retire(id);
    group = &lifecycle_.Create(request);
    candidates_.Notice(*group);
    poller_.NoteActivity();
  }
  usage_.submitters().Join(*group, request.process);
  TableReply answer;
  answer.update = group->UpdateSince(0);
  context_.Answer(call, std::move(answer));
  reads_.OnCreated(id);
}

void ResizeHandler::Handle(uint64_t call, const AddBundles& request) {
  Group* group = Admit(call, request, request.manager);
  if (group == nullptr || !AdmitBatch(call, *group, request.bundles)) return;
  const auto& choices = request.first_choices;
  if (!choices.empty() && choices.size() != request.bundles.size()) {
    return context_.Refuse(call, Refusal::kInvalidArgument,
                           "Invalid first_choices: there must be one for each bundle.");
  }
  Receipt receipt;
  receipt.request_id = request.request_id;
  receipt.first_added = group->record().next_index;
  receipt.added_count = request.bundles.size();
  if (choices.empty()) lifecycle_.AddBatch(*group, request.bundles);
  for (size_t i = 0; i < choices.size(); ++i)
    lifecycle_.AddAlone(*group, request.bundles[i], choices[i]);
  Acknowledge(call, *group, std::move(receipt), request.since);
}

void ResizeHandler::Handle(uint64_t call, const RemoveBundles& request) {
  Group* group = Admit(call, request, request.manager);
  if (group == nullptr || !AdmitDrain(call, request.drain_timeout_s)) return;
  for (int64_t index : request.indexes) {
    if (index < 0 || index >= group->record().next_index)
      return RefuseIndex(context_, call, *group, index);
  }
  Receipt receipt;
  receipt.request_id = request.request_id;
  receipt.removed = lifecycle_.drains().Shrink(
      *group, {request.indexes.begin(), request.indexes.end()}, request.drain_timeout_s);
  Acknowledge(call, *group, std::move(receipt), request.since);
}

void ResizeHandler::Handle(uint64_t call, const Resize& request) {
  // Whatever becomes of the request, the caller will not tell of these actors again.
  usage_.submitters().On(request.report);
  Group* group = Admit(call, request, request.manager);
  if (group == nullptr || !AdmitDrain(call, request.drain_timeout_s)) return;
  const auto difference = AdmitCount(call, *group, request);
  if (!difference) return;
  Receipt receipt;
  receipt.request_id = request.request_id;
  receipt.first_added = group->record().next_index;
  receipt.added_count = difference->missing;
  for (size_t i = 0; i < difference->missing; ++i) lifecycle_.AddBatch(*group, {difference->spec});
  if (!difference->surplus.empty()) {
    receipt.removed =
        lifecycle_.drains().Shrink(*group, difference->surplus, request.drain_timeout_s);
  }
  Acknowledge(call, *group, std::move(receipt), request.since);
}

void ResizeHandler::Handle(uint64_t call, const Preview& request) {
  const Group* group = AdmitGroup(call, request.group_id, request.manager);
  if (group == nullptr) return;
  if (request.add.has_value() == request.resize.has_value()) {
    return context_.Refuse(call, Refusal::kInvalidArgument, "Invalid preview: set add or resize.");
  }
  PreviewReply answer;
  std::vector<BundleSpec> specs;
  size_t times = 1;
  if (request.add) {
    if (!AdmitBatch(call, *group, specs = request.add->bundles)) return;
  } else {
    auto difference = AdmitCount(call, *group, *request.resize);
    if (!difference) return;
    specs = {std::move(difference->spec)};
    times = difference->missing;
    answer.removed = std::move(difference->surplus);
  }
  for (uint32_t i = 0; i < specs.size() * times; ++i)
    answer.added.push_back(group->record().next_index + i);
  if (!answer.added.empty())
    Foresee(answer, *group, specs, times, cluster_, placer_, candidates_, backfill_);
  context_.Answer(call, std::move(answer));
}

void ResizeHandler::Handle(uint64_t call, const Configure& request) {
  if (!AdmitRequest(call, request)) return;
  Group* group = FindLiveGroup(context_, groups_, call, request.group_id);
  if (group == nullptr || !AdmitManager(call, *group, request.manager)) return;
  std::string why = CheckSharing(request.sharing);
  if (why.empty()) why = CheckQueueExists(queues_, request.sharing);
  if (why.empty()) why = CheckOwnsLimit(group->settings(), request.sharing);
  if (!why.empty()) return context_.Refuse(call, Refusal::kInvalidArgument, why);
  const std::vector<Group*> groups = lifecycle_.GroupsUnder(*group);
  why = CheckChangeOfQueue(queues_, groups, request.sharing);
  if (!why.empty()) return context_.Refuse(call, Refusal::kLimit, why);
  Sharing changes = request.sharing;
  for (Group* each : groups) {
    lifecycle_.Configure(*each, changes);
    candidates_.Notice(*each);
    changes.limit.reset();
  }
  Acknowledge(call, *group, {request.request_id}, request.since);
}

void ResizeHandler::Handle(uint64_t call, const MoveBundles& request) {
  usage_.submitters().On(request.report);
  Group* group = Admit(call, request, request.manager);
  if (group == nullptr) return;
  const double drain_s = request.drain_timeout_s.value_or(NoticeOf(group->record()));
  if (!AdmitDrain(call, drain_s)) return;
  const auto bundles = AdmitReady(call, *group, request.indexes, "Cannot move");
  if (!bundles) return;
  std::set<std::string> off;
  std::vector<const BundleSpec*> specs;
  for (const Bundle* bundle : *bundles) {
    off.insert(bundle->record.node_ids.begin(), bundle->record.node_ids.end());
    specs.push_back(&bundle->shape->spec);
  }
  if (auto why = CheckMoves(*group, *bundles, off); !why.empty()) {
    return context_.Refuse(call, Refusal::kInvalidArgument, "Cannot move: " + why + ".");
  }
  const std::set<std::string> to(request.to_node_ids.begin(), request.to_node_ids.end());
  if (!to.empty()) {
    if (bundles->size() != 1) {
      return context_.Refuse(call, Refusal::kInvalidArgument,
                             "Cannot move: to_node_ids takes one bundle at a time.");
    }
    Demand demand = batches_.DemandOf(*group, *bundles);
    demand.off = off;
    if (!MakePlanAmong(cluster_, demand, to)) {
      return context_.Refuse(call, Refusal::kInvalidArgument,
                             "Cannot move: the nodes in to_node_ids have no room for it.");
    }
  }
  if (!AdmitGrowth(call, {group, specs})) return;
  Receipt receipt;
  receipt.request_id = request.request_id;
  receipt.first_added = group->record().next_index;
  receipt.added_count = bundles->size();
  for (Bundle* bundle : *bundles) yields_.CallOffNodeMove(*group, *bundle);
  for (Bundle* bundle : *bundles)
    yields_.MoveByHand(*group, *bundle, {bundle->record.index, {off.begin(), off.end()}, drain_s},
                       to);
  Acknowledge(call, *group, std::move(receipt), request.since);
}

bool ResizeHandler::CanJudge(const TransferBundles& request) const {
  const Group* to = FindGroup(groups_, request.to_group_id);
  if (to == nullptr || !IsConstrained(to->settings())) return true;
  if (!cluster_.NewerThan(0) || batches_.Of(*to).Unsure()) return false;
  if (placer_.queue().IsReadyForHeirs(*to)) return true;
  // Nothing leaves Ray's queue for a request that will be refused.
  Group* from = FindGroup(groups_, request.group_id);
  std::vector<Bundle*> bundles;
  for (int64_t index : request.indexes) {
    bundles.push_back(from == nullptr || from == to ? nullptr : from->Find(index));
    if (bundles.back() == nullptr || bundles.back()->record.state != BundleState::kReady)
      return true;
  }
  return !CheckArrivals(cluster_, batches_, *to, bundles).empty();
}

void ResizeHandler::Prepare(const TransferBundles& request) {
  // It is asked again at each tick, for as long as the request waits.
  constexpr int64_t kPatienceMs = 5000;
  const Group* to = FindGroup(groups_, request.to_group_id);
  if (to != nullptr && batches_.MayClash(*to))
    placer_.batches().ExpectHeirs(*to, context_.now_ms + kPatienceMs);
}

void ResizeHandler::Handle(uint64_t call, const TransferBundles& request) {
  if (const Group* to = FindGroup(groups_, request.to_group_id))
    placer_.batches().ExpectHeirs(*to, 0);
  Group* group = Admit(call, request, "");
  if (group == nullptr || !AdmitDrain(call, request.drain_timeout_s)) return;
  Group* to = AdmitGroup(call, request.to_group_id, "");
  if (to == nullptr) return;
  const std::string cannot = "Cannot transfer to the placement group " + to->id();
  const auto refuse = [&](const std::string& why) {
    context_.Refuse(call, Refusal::kInvalidArgument, cannot + ": " + why + ".");
  };
  if (to == group) return refuse("the bundles are in it already");
  const auto ready = AdmitReady(call, *group, request.indexes, cannot);
  if (!ready) return;
  const std::vector<Bundle*>& bundles = *ready;
  if (auto why = CheckArrivals(cluster_, batches_, *to, bundles); !why.empty()) {
    return refuse(why);
  }
  for (const auto check : {CheckTransferToQueue, CheckTransferToJob}) {
    if (auto why = check(*group, *to, SumOf(bundles)); !why.empty())
      return context_.Refuse(call, Refusal::kLimit, cannot + ": " + why + ".");
  }
  std::vector<const BundleSpec*> specs;
  for (const Bundle* bundle : bundles) specs.push_back(&bundle->shape->spec);
  if (!AdmitGrowth(call, {to, specs})) return;
  Receipt receipt;
  receipt.request_id = request.request_id;
  receipt.first_added = to->record().next_index;
  receipt.added_count = bundles.size();
  for (Bundle* bundle : bundles) {
    receipt.removed.push_back(bundle->record.index);
    yields_.CallOffNodeMove(*group, *bundle);
    lifecycle_.drains().Transfer(*group, *bundle, *to, request.drain_timeout_s);
  }
  Acknowledge(call, *group, std::move(receipt), request.since);
}

void ResizeHandler::Handle(uint64_t call, const RemoveGroup& request) {
  Group* group = FindGroup(groups_, request.group_id);
  if (group == nullptr) return context_.Answer(call, RemoveGroupReply{});
  if (!AdmitManager(call, *group, request.manager)) return;
  lifecycle_.Remove(*group);
  reads_.AwaitRemoval(call, request);
}

}  // namespace rpg
