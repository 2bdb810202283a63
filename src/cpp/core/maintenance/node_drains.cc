#include "core/maintenance/node_drains.h"

#include "core/maintenance/occupants.h"
#include "core/sharing/holdings.h"
#include "model/text.h"

namespace rpg {
namespace {

// Each new native group's selector names them all.
constexpr size_t kMostCordons = 256;
// A GCS that has restarted leaves out live nodes for a few seconds.
constexpr int64_t kDeadAfterMs = 60000;

// Ray can be told of another deadline, and a bundle of several parts has the earliest.
bool IsNews(const Node& node, const BundleRecord& known) {
  const bool sooner = node.deadline_ms != 0 &&
                      (known.node_deadline_ms == 0 || node.deadline_ms < known.node_deadline_ms);
  const bool changed = known.node_ids.size() == 1 && node.deadline_ms != known.node_deadline_ms;
  return !known.node_draining || sooner || changed;
}

}  // namespace

template <typename Visit>
void NodeDrains::EachBundleOn(const std::string& node_id, Visit visit) {
  for (auto& [id, group] : groups_) {
    if (batches_.Of(group).by_node.count(node_id) == 0) continue;
    for (auto& [index, bundle] : group.bundles()) {
      const auto& node_ids = bundle.record.node_ids;
      if (bundle.record.state != BundleState::kRemoved &&
          std::count(node_ids.begin(), node_ids.end(), node_id) != 0) {
        visit(group, bundle);
      }
    }
  }
}

bool NodeDrains::CanJudge() const {
  return cluster_.NewerThan(0) &&
         std::all_of(groups_.begin(), groups_.end(), [&](const auto& each) {
           return each.second.removed() || usage_.Informed(each.second);
         });
}

void NodeDrains::Handle(uint64_t call, const DrainNode& request) {
  const std::string& node_id = request.node_id;
  if (!IsHex(node_id, 56)) {
    return context_.Refuse(
        call, Refusal::kInvalidArgument,
        "Invalid node_id " + Quoted(node_id) + ": it must be a node's id in hex.");
  }
  if (!(request.drain_timeout_s.value_or(0) >= 0)) {
    return context_.Refuse(call, Refusal::kInvalidArgument,
                           "Invalid drain_timeout_s: it must be zero or more.");
  }
  const auto known = cordons_.find(node_id);
  if (known == cordons_.end() && cordons_.size() >= kMostCordons) {
    return context_.Refuse(call, Refusal::kLimit,
                           "Too many nodes are drained: the limit is 256. Resume or stop some.");
  }
  DrainNodeReply answer{OccupantsOf(node_id, groups_, cluster_, batches_, usage_)};
  if (!request.dry_run &&
      (known == cordons_.end() || known->second.drain_timeout_s != request.drain_timeout_s)) {
    const Cordon& cordon =
        cordons_[node_id] = {node_id, request.drain_timeout_s, context_.cause->job_id};
    context_.Decide(Event::kNodeDrained).node_ids = {node_id};
    journal_.StoreCordons();
    ShowCordons();
    // The moves that still wait for room get the new timeout.
    EachBundleOn(node_id, [&](Group& group, Bundle& bundle) {
      if (!LeavesItsNode(group, bundle)) return;
      Bundle& replacement = *group.Find(*bundle.record.yields->replacement);
      BundleRecord record = replacement.record;
      record.replaces->drain_timeout_s = cordon.drain_timeout_s.value_or(NoticeOf(group.record()));
      group.Note(replacement, std::move(record));
    });
    Empty(cordon);
  }
  context_.Answer(call, std::move(answer));
}

void NodeDrains::Handle(uint64_t call, const ResumeNode& request) {
  const bool was_drained = cordons_.erase(request.node_id) != 0;
  if (was_drained) {
    context_.Decide(Event::kNodeResumed).node_ids = {request.node_id};
    journal_.StoreCordons();
    ShowCordons();
    EachBundleOn(request.node_id, [&](Group& group, Bundle& bundle) {
      if (!bundle.record.node_draining) yields_.CallOffNodeMove(group, bundle);
    });
  }
  context_.Answer(call, ResumeNodeReply{was_drained});
}

void NodeDrains::ShowCordons() {
  std::set<std::string> node_ids;
  for (const auto& [node_id, cordon] : cordons_) node_ids.insert(node_ids.end(), node_id);
  cluster_.SetCordoned(std::move(node_ids));
  batches_.wants_reading = true;  // So that what waits in Ray's queue is reviewed.
}

void NodeDrains::OnReading() {
  ForgetDeadNodes();
  for (const auto& [node_id, cordon] : cordons_) Empty(cordon);
  for (const Node& node : cluster_.nodes()) {
    if (node.leaving) OnLeaving(node);
  }
}

void NodeDrains::ForgetDeadNodes() {
  auto before = std::exchange(missing_since_ms_, {});
  for (const auto& [node_id, cordon] : cordons_) {
    if (cluster_.Find(node_id) == nullptr)
      missing_since_ms_[node_id] = before.try_emplace(node_id, context_.now_ms).first->second;
  }
  for (const auto& [node_id, since_ms] : missing_since_ms_) {
    if (context_.now_ms - since_ms < kDeadAfterMs) continue;
    cordons_.erase(node_id);
    journal_.StoreCordons();
    ShowCordons();
  }
}

void NodeDrains::OnLeaving(const Node& node) {
  EachBundleOn(node.id, [&](Group& group, Bundle& bundle) {
    if (!IsNews(node, bundle.record)) return;
    BundleRecord record = bundle.record;
    const bool is_first = !std::exchange(record.node_draining, true);
    record.node_deadline_ms = node.deadline_ms;
    group.Publish(bundle, std::move(record));
    if (!is_first || !Policy::LeavesDrainingNodes(group)) return;
    // Nobody needs its room, so its work may run for as long as the node does.
    context_.Because({Origin::kNodeDrain},
                     [&] { StartMove(group, bundle, bundle.record.node_ids, INFINITY); });
  });
}

// Bundles can still arrive there, so this is done after each reading.
void NodeDrains::Empty(const Cordon& cordon) {
  context_.Because({Origin::kNodeDrain, cordon.job_id}, [&] {
    EachBundleOn(cordon.node_id, [&](Group& group, Bundle& bundle) {
      if (!TakesWork(bundle.record.state)) {
        if (cordon.drain_timeout_s)
          lifecycle_.drains().Hasten(group, bundle, *cordon.drain_timeout_s);
      } else if (!WhyBound(group, bundle, cordon.node_id)) {
        StartMove(group, bundle, {cordon.node_id},
                  cordon.drain_timeout_s.value_or(NoticeOf(group.record())));
      }
    });
  });
}

void NodeDrains::StartMove(Group& group, Bundle& bundle, std::vector<std::string> off,
                           double drain_s) {
  const BundleRecord& record = bundle.record;
  if (CanReplace(group) && record.state == BundleState::kReady && !record.yields && !IsMove(record))
    yields_.MoveByHand(group, bundle, {record.index, std::move(off), drain_s, true}, {});
}

}  // namespace rpg
