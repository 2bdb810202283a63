#include "core/requests/resize_handler.h"

#include <algorithm>
#include <cmath>

#include "core/requests/checks.h"
#include "core/requests/limits.h"
#include "core/requests/transfers.h"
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
Group* ResizeHandler::Admit(uint64_t call, const Resizing& request, const std::string& manager) {
  if (request.request_id.empty() || request.request_id.size() > 128) {
    context_.Refuse(call, Refusal::kInvalidArgument,
                    "Invalid request_id: it must have 1 to 128 bytes, and be the same in a retry.");
    return nullptr;
  }
  if (const Receipt* receipt = receipts_.Find(request.group_id, request.request_id)) {
    Repeat(call, FindGroup(groups_, request.group_id), *receipt, request.since);
    return nullptr;
  }
  return AdmitGroup(call, request.group_id, manager);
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

bool ResizeHandler::AdmitGrowth(uint64_t call, const Group* group,
                                const std::vector<const BundleSpec*>& specs, size_t times) {
  const std::string why = CheckGrowth(groups_, group, specs, times);
  if (!why.empty()) context_.Refuse(call, Refusal::kLimit, why);
  return why.empty();
}

bool ResizeHandler::AdmitDrain(uint64_t call, double timeout_s) {
  if (timeout_s >= 0) return true;
  context_.Refuse(call, Refusal::kInvalidArgument,
                  "Invalid drain_timeout_s " + Number(timeout_s) + ": it must be zero or more.");
  return false;
}

void ResizeHandler::Repeat(uint64_t call, const Group* group, const Receipt& receipt,
                           uint64_t since) {
  Answer answer;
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
  if (receipt.added_count > 0 || !receipt.removed.empty()) {
    context_.effects.push_back(Measure{Metric::kResizes, 1});
    poller_.NoteActivity();
  }
  // Even a request that changed nothing: repeated later, it might.
  receipts_.Add(std::move(receipt));
}

void ResizeHandler::Handle(uint64_t call, const CreateGroup& request) {
  const std::string& id = request.group_id;
  if (!AdmitProcess(context_, call, request.process)) return;
  Group* group = FindGroup(groups_, id);
  if (group == nullptr) {
    std::string why = CheckSettings(request.settings);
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
    if (!AdmitGrowth(call, nullptr, PointersTo(request.bundles))) return natives_.Retire(id);
    group = &lifecycle_.Create(request);
    poller_.NoteActivity();
  }
  usage_.submitters().Join(*group, request.process);
  Answer answer;
  answer.update = group->UpdateSince(0);
  context_.Answer(call, std::move(answer));
  reads_.OnCreated(id);
}

void ResizeHandler::Handle(uint64_t call, const AddBundles& request) {
  Group* group = Admit(call, request, request.manager);
  if (group == nullptr) return;
  if (auto why = CheckBundles(request.bundles, group->settings()); !why.empty()) {
    return context_.Refuse(call, Refusal::kInvalidArgument, why);
  }
  if (!AdmitGrowth(call, group, PointersTo(request.bundles))) return;
  Receipt receipt;
  receipt.request_id = request.request_id;
  receipt.first_added = group->record().next_index;
  receipt.added_count = request.bundles.size();
  lifecycle_.AddBatch(*group, request.bundles);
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
  receipt.removed = lifecycle_.Shrink(*group, {request.indexes.begin(), request.indexes.end()},
                                      request.drain_timeout_s);
  Acknowledge(call, *group, std::move(receipt), request.since);
}

// Pending bundles go first, then idle ones, and last those that a transfer is bringing. Among
// equals: those that lost their node, are about to, or are on the nodes that are soonest emptied.
std::vector<uint32_t> ResizeHandler::ChooseSurplus(const Group& group,
                                                   const std::set<uint32_t>& indexes,
                                                   size_t count) const {
  using Rank = std::tuple<bool, bool, bool, bool, bool, int, std::string_view, int64_t>;
  std::vector<Rank> ranks;
  for (uint32_t index : indexes) {
    const Bundle& bundle = group.At(index);
    const bool placed = bundle.record.state == BundleState::kReady;
    const std::string_view node_id = placed ? std::string_view(bundle.record.node_ids[0]) : "";
    ranks.emplace_back(IsAt(bundle.record, TransferStage::kArriving),
                       bundle.record.state != BundleState::kPending, usage_.HasWork(group, bundle),
                       placed, !bundle.record.node_draining,
                       placed ? batches_.Of(group).by_node.at(bundle.record.node_ids[0]) : 0,
                       node_id, -int64_t{index});
  }
  std::partial_sort(ranks.begin(), ranks.begin() + count, ranks.end());
  std::vector<uint32_t> surplus;
  for (size_t i = 0; i < count; ++i) surplus.push_back(-std::get<7>(ranks[i]));
  std::sort(surplus.begin(), surplus.end());
  return surplus;
}

void ResizeHandler::Handle(uint64_t call, const Resize& request) {
  // Whatever becomes of the request, the caller will not tell of these actors again.
  usage_.submitters().On(request.report);
  Group* group = Admit(call, request, request.manager);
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
  // A shape that an earlier release stored can be counted, however large it is.
  const auto check = group->HasShape(Normalized(spec)) ? CheckBundle : CheckNewBundle;
  if (auto why = check(spec, group->settings()); !why.empty()) {
    return refuse("Invalid bundle: " + why + ".");
  }
  const auto alike = by_spec.find(Normalized(spec));
  const size_t have = alike == by_spec.end() ? 0 : alike->second.size();
  const auto want = static_cast<size_t>(request.count);
  if (want > have) {
    if (!AdmitGrowth(call, group, {&spec}, want - have)) return;
    receipt.added_count = want - have;
    for (size_t i = have; i < want; ++i) lifecycle_.AddBatch(*group, {spec});
  } else if (want < have) {
    receipt.removed = lifecycle_.Shrink(*group, ChooseSurplus(*group, alike->second, have - want),
                                        request.drain_timeout_s);
  }
  Acknowledge(call, *group, std::move(receipt), request.since);
}

bool ResizeHandler::CanJudge(const TransferBundles& request) const {
  const Group* to = FindGroup(groups_, request.to_group_id);
  // A submitter that seems old may be about to say otherwise, or where it has work.
  for (const Group* each : {static_cast<const Group*>(FindGroup(groups_, request.group_id)), to}) {
    if (each != nullptr && !each->CanInherit() && !usage_.Informed(*each)) return false;
  }
  return to == nullptr || !IsConstrained(to->settings()) ||
         (cluster_.NewerThan(0) && !batches_.Of(*to).Unsure());
}

void ResizeHandler::Handle(uint64_t call, const TransferBundles& request) {
  Group* group = Admit(call, request, "");
  if (group == nullptr || !AdmitDrain(call, request.drain_timeout_s)) return;
  Group* to = AdmitGroup(call, request.to_group_id, "");
  if (to == nullptr) return;
  const auto refuse = [&](Refusal refusal, const std::string& why) {
    context_.Refuse(call, refusal,
                    "Cannot transfer to the placement group " + to->id() + ": " + why + ".");
  };
  if (to == group) return refuse(Refusal::kInvalidArgument, "the bundles are in it already");
  std::vector<Bundle*> bundles;
  std::set<int64_t> named;
  for (int64_t index : request.indexes) {
    Bundle* bundle = group->FindLive(index);
    if (bundle == nullptr || !TakesWork(bundle->record.state)) {
      return RefuseIndex(context_, call, *group, index);
    }
    const std::string which = "bundle " + std::to_string(index);
    if (bundle->record.state != BundleState::kReady) {
      return refuse(Refusal::kInvalidIndex, which + " is not READY, so it has no room to give");
    }
    if (!named.insert(index).second)
      return refuse(Refusal::kInvalidArgument, which + " is named twice");
    if (std::isfinite(request.drain_timeout_s) && !usage_.submitters().CanEvict(*group, index)) {
      return refuse(Refusal::kInvalidArgument,
                    which +
                        " has tasks from a process whose release of ray-pg-resize could not "
                        "end them at the deadline. Let them finish, with drain_timeout_s=math.inf");
    }
    bundles.push_back(bundle);
  }
  if (auto why = CheckArrivals(cluster_, batches_, *to, bundles); !why.empty()) {
    return refuse(Refusal::kInvalidArgument, why);
  }
  std::vector<const BundleSpec*> specs;
  for (const Bundle* bundle : bundles) specs.push_back(&bundle->shape->spec);
  if (!AdmitGrowth(call, to, specs)) return;
  Receipt receipt;
  receipt.request_id = request.request_id;
  receipt.first_added = to->record().next_index;
  receipt.added_count = bundles.size();
  for (Bundle* bundle : bundles) {
    receipt.removed.push_back(bundle->record.index);
    lifecycle_.Transfer(*group, *bundle, *to, request.drain_timeout_s);
  }
  Acknowledge(call, *group, std::move(receipt), request.since);
}

void ResizeHandler::Handle(uint64_t call, const RemoveGroup& request) {
  Group* group = FindGroup(groups_, request.group_id);
  if (group == nullptr) return context_.Answer(call);
  if (!AdmitManager(call, *group, request.manager)) return;
  lifecycle_.Remove(*group);
  reads_.AwaitRemoval(call, request);
}

}  // namespace rpg
