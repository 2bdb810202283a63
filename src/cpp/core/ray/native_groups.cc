#include "core/ray/native_groups.h"

#include <algorithm>

#include "model/ids.h"

namespace rpg {
namespace {

constexpr size_t kMostOps = 64, kMostAdmitted = 16;
constexpr int64_t kFirstLookMs = 15, kLongestPauseMs = 250;
// The GCS's pause before another attempt starts at 100 ms and grows by half, by default to 1 s.
constexpr int64_t kShortestRetryMs = 100, kLongestRetryMs = 30000;
// A group that has had no turn for this long, while none was placed, is held up.
constexpr int64_t kHeldUpAfterMs = 1000;

// Whether it has lost a node that it insists on, so that no attempt can reserve anything.
bool IsStranded(const NativeInfo& seen) {
  const auto pinned = [](const Part& part) {
    auto it = part.label_selector.find(kNodeIdLabel);
    return it != part.label_selector.end() && IsHex(it->second, 56);
  };
  return seen.was_placed && !seen.parts.empty() &&
         std::all_of(seen.parts.begin(), seen.parts.end(), pinned);
}

}  // namespace

void NativeGroups::Create(const std::string& id, NativeSpec spec, std::vector<std::string> pins) {
  Native& native = natives_[id];
  native.spec = std::move(spec);
  native.pinned = !pins.empty();
  native.node_ids = std::move(pins);
  native.expects_room = true;
  native.step = Step::kQueued;
  queued_[GroupOf(id)].push_back(id);
}

void NativeGroups::CreateToWait(const std::string& id, NativeSpec spec) {
  Native& native = natives_[id];
  native.spec = std::move(spec);
  Schedule(id, native, Step::kCreate);
}

void NativeGroups::Adopt(const std::string& id) {
  if (!Tracks(id)) Schedule(id, natives_[id], Step::kRead);
}

void NativeGroups::AdoptPlaced(const std::string& id, std::vector<std::string> node_ids) {
  Native& native = natives_[id];
  native.node_ids = std::move(node_ids);
  native.placed = true;
}

void NativeGroups::Retire(const std::string& id) { Pursue(id, Goal::kRetire, 0); }

void NativeGroups::RetireForGood(const std::string& id) {
  natives_[id].for_good = true;
  Retire(id);
}

void NativeGroups::Withdraw(const std::string& id, int64_t patience_ms) {
  Pursue(id, Goal::kRetireUnlessPlaced, patience_ms);
}

void NativeGroups::Pursue(const std::string& id, Goal goal, int64_t patience_ms) {
  context_.must_store = true;
  Native& native = natives_[id];
  const bool unsent = native.step == Step::kCreate && native.op == 0;
  if (native.step == Step::kQueued || unsent) return Forget(id);
  native.goal = goal;
  if (native.step != Step::kRest) return;  // The step under way leads on to the goal.
  // Another look at a placed one would not help: its node can die at any moment.
  const bool at_once = native.placed && goal == Goal::kRetire;
  Schedule(id, native, at_once ? Step::kRemove : Step::kRead, patience_ms);
}

bool NativeGroups::MayTakeRoom(const std::string& id) const {
  auto it = natives_.find(id);
  return it != natives_.end() && !it->second.removed;
}

bool NativeGroups::Stalled() const { return context_.now_ms - last_placed_ms_ >= kHeldUpAfterMs; }

void NativeGroups::SetTimer(const std::string& id, Native& native, int64_t due_ms) {
  if (native.due_ms != kNever) timers_.erase({native.due_ms, id});
  native.due_ms = due_ms;
  if (due_ms != kNever) timers_.emplace(due_ms, id);
}

void NativeGroups::DropOp(Native& native) { ops_.erase(std::exchange(native.op, 0)); }

void NativeGroups::Schedule(const std::string& id, Native& native, Step step, int64_t delay_ms) {
  DropOp(native);
  native.step = step;
  const bool sends = step != Step::kRest && step != Step::kFence;
  SetTimer(id, native, sends && delay_ms > 0 ? context_.now_ms + delay_ms : kNever);
  if (!sends || delay_ms > 0) return;
  // What was just read goes stale, so a removal that rests on it does not queue.
  if (step == Step::kRemove && !native.placed) return Send(id, native);
  sendable_.push_back(id);
}

void NativeGroups::Send(const std::string& id, Native& native) {
  const uint64_t op = native.op = context_.NextOp();
  ops_[op] = id;
  SetTimer(id, native, context_.now_ms + kAnswerTimeoutMs);
  auto& effects = context_.effects;
  if (native.step == Step::kCreate) effects.push_back(CreateNative{op, id, native.spec});
  if (native.step == Step::kRead) effects.push_back(ReadNative{op, id});
  if (native.step == Step::kRemove) effects.push_back(RemoveNative{op, id});
  if (native.step == Step::kReleaseLeak) effects.push_back(ReleaseLeak{op, id, native.node_ids});
}

void NativeGroups::Retry(const std::string& id, Native& native) {
  // Reading and releasing twice are harmless. The others are safe only after another look: a create
  // may no longer be wanted, or may have been applied and its group removed since.
  native.unconfirmed |= native.step == Step::kCreate;
  native.tainted |= native.step != Step::kRead;
  Schedule(id, native, native.step == Step::kReleaseLeak ? Step::kReleaseLeak : Step::kRead,
           kLongestPauseMs);
}

// Waiting tells of success soonest. Only a read tells of failure, and this says when to make one.
int64_t NativeGroups::Await(const std::string& id, Native& native) {
  native.unawaited = false;
  awaits_[native.await_op = context_.NextOp()] = id;
  context_.effects.push_back(AwaitNative{native.await_op, id});
  return native.pause_ms = kFirstLookMs * static_cast<int64_t>(std::max<size_t>(admitted_ / 2, 1));
}

void NativeGroups::EndAdmission(Native& native) {
  if (std::exchange(native.admitted, false)) --admitted_;
}

void NativeGroups::Rest(const std::string& id, Native& native, NativeEvent::Kind verdict,
                        const NativeInfo& seen) {
  Schedule(id, native, Step::kRest);
  EndAdmission(native);
  native.goal = Goal::kKeep;
  native.placed = verdict == NativeEvent::kPlaced;
  native.parked = !native.placed;
  native.rested_at_op = context_.last_op;
  native.pause_ms = 0;
  native.expects_room = false;
  native.spec = {};
  if (id != fence_) {
    return events_.push_back({verdict, id, native.node_ids, false, seen.parts,
                              seen.was_placed && native.parked, false,
                              seen.pinned || native.pinned});
  }
  EndFence(true);
  Retire(id);
}

void NativeGroups::Forget(std::string id) {
  Native& native = natives_.at(id);
  Schedule(id, native, Step::kRest);
  EndAdmission(native);
  awaits_.erase(native.await_op);
  const bool spoiled = native.spoiled, cancelled = native.cancelled;
  const bool reusable = !spoiled && !native.tainted;
  natives_.erase(id);
  if (id == fence_) EndFence(false);
  if (!reusable) own_fences_.erase(id);
  if (KindOf(id) == IdKind::kFence) return;
  events_.push_back(
      {NativeEvent::kGone, std::move(id), {}, spoiled, {}, false, cancelled, false, reusable});
}

void NativeGroups::On(const Done& done) {
  if (auto await = awaits_.extract(done.op)) {
    const std::string& id = await.mapped();
    Native& native = natives_.at(id);
    if (native.step != Step::kRead && native.step != Step::kRest) return;
    if (native.pinned && native.goal == Goal::kKeep) {
      if (native.placed) return;
      last_placed_ms_ = context_.now_ms;
      Rest(id, native, NativeEvent::kPlaced);
    } else {
      // A read that is under way may predate this, and must not lead to a removal.
      Schedule(id, native, Step::kRead);
    }
    return;
  }
  auto op = ops_.extract(done.op);
  if (!op) return;
  const std::string& id = op.mapped();
  Native& native = natives_.at(id);
  if (native.step == Step::kCreate) {
    // Only a read tells where Ray has put a group that is not pinned, and by then it often has.
    native.unawaited = true;
    Schedule(id, native, Step::kRead, native.pinned ? Await(id, native) : 0);
  } else if (native.step == Step::kReleaseLeak ||
             (native.step == Step::kRemove && native.placed && native.pinned)) {
    // Ray never moves a pinned group, so that one was not in the middle of an attempt.
    Forget(id);
  } else {
    Schedule(id, native, Step::kRead);
  }
}

void NativeGroups::On(const Failed& failed) {
  if (auto await = awaits_.extract(failed.op)) {
    Native& native = natives_.at(await.mapped());
    if (native.step == Step::kRest) Schedule(await.mapped(), native, Step::kRead);
  } else if (auto op = ops_.extract(failed.op)) {
    Retry(op.mapped(), natives_.at(op.mapped()));
  }
}

void NativeGroups::On(const NativeInfo& seen) {
  auto op = ops_.extract(seen.op);
  if (!op) return;
  const std::string& id = op.mapped();
  Native& native = natives_.at(id);
  if (native.step != Step::kRead) return Retry(id, native);
  if (seen.state == NativeState::kRemoved) return OnRemoved(id, native, seen);
  const bool resend = std::exchange(native.unconfirmed, false) && native.goal == Goal::kKeep;
  if (seen.state == NativeState::kAbsent) {
    return resend ? Schedule(id, native, Step::kCreate) : Forget(id);
  }
  awaits_.erase(seen.state == NativeState::kPlaced ? native.await_op : 0);
  const bool was_there = native.placed && native.node_ids == seen.node_ids;
  native.placed = seen.state == NativeState::kPlaced;
  native.queued_since_ms = seen.state == NativeState::kQueued
                               ? std::min(native.queued_since_ms, context_.now_ms)
                               : kNever;
  if (native.placed) {
    native.unawaited = false;
    if (!was_there) last_placed_ms_ = context_.now_ms;
    native.node_ids = seen.node_ids;
    if (native.goal == Goal::kRetire) return Schedule(id, native, Step::kRemove);
    Rest(id, native, NativeEvent::kPlaced, seen);
  } else if (seen.state == NativeState::kParked) {
    if (native.goal != Goal::kKeep) return Schedule(id, native, Step::kRemove);
    if (native.unawaited && id != fence_) Await(id, native);
    Rest(id, native, NativeEvent::kParked, seen);
  } else if (native.unawaited) {
    Schedule(id, native, Step::kRead, Await(id, native));
  } else {
    OnNoVerdict(id, native, seen);
  }
}

void NativeGroups::OnNoVerdict(const std::string& id, Native& native, const NativeInfo& seen) {
  if (native.queued_since_ms <= context_.now_ms - kHeldUpAfterMs && Stalled()) {
    // One at the front may be what holds the others up, so it must be able to go.
    if (native.goal == Goal::kRetire || (native.goal != Goal::kKeep && seen.was_placed)) {
      return Schedule(id, native, Step::kRemove);
    }
    if (native.goal == Goal::kKeep && (!native.expects_room || seen.was_placed) && id != fence_) {
      return Rest(id, native, NativeEvent::kParked, seen);
    }
    events_.push_back({NativeEvent::kHeldUp, id, {}});
  }
  native.pause_ms = std::clamp<int64_t>(native.pause_ms * 2, 2, kLongestPauseMs);
  Schedule(id, native, Step::kRead, native.pause_ms);
}

void NativeGroups::OnRemoved(const std::string& id, Native& native, const NativeInfo& seen) {
  native.cancelled |= !native.removed && native.parked && native.goal == Goal::kKeep;
  native.removed = true;
  if (seen.settled || IsStranded(seen) || !IsHex(seen.job_id, 8)) return Forget(id);
  // With fewer nodes than parts, those are left from before it lost one.
  const bool reserved = !seen.node_ids.empty() && seen.node_ids.size() >= seen.parts.size();
  // Of the others, only one that Ray could never place is sure not to be queued once more.
  native.tainted |= reserved || native.for_good || KindOf(id) == IdKind::kFence;
  if (KindOf(id) == IdKind::kCarrier && !native.for_good) {
    native.spoiled = reserved;
    native.linger_ms = 2 * std::clamp(seen.retry_ms, kShortestRetryMs, kLongestRetryMs);
  } else if (!reserved) {
    return Forget(id);
  }
  if (id == fence_) EndFence(false);
  EndAdmission(native);
  native.node_ids = reserved ? seen.node_ids : std::vector<std::string>{};
  native.spec.job_id = seen.job_id;
  AwaitFence(id, native);
}

void NativeGroups::AwaitFence(const std::string& id, Native& native) {
  Schedule(id, native, Step::kFence);
  need_fence_.push_back(id);
}

void NativeGroups::StartFence() {
  behind_fence_ = std::exchange(need_fence_, {});
  // The GCS aborts on a job that it does not know, so the fence borrows one that it does.
  const std::string job_id = natives_.at(behind_fence_.front()).spec.job_id;
  const auto spare = std::find_if(own_fences_.begin(), own_fences_.end(),
                                  [this](const std::string& id) { return !Tracks(id); });
  fence_ = spare != own_fences_.end() ? *spare : MakeFenceId(random_(), job_id);
  own_fences_.insert(fence_);
  Native& fence = natives_[fence_];
  fence.spec = {"rpg/" + fence_.substr(0, 20) + "/fence",
                job_id,
                Strategy::kStrictPack,
                "",
                {Part{{{"nothing", 0}}, {}}}};
  // On a node that has stopped answering, it would hold up every other group.
  fence.spec.soft_target_node_id = *head_id_;
  Schedule(fence_, fence, Step::kCreate);
}

void NativeGroups::EndFence(bool passed) {
  fence_.clear();
  for (const auto& id : std::exchange(behind_fence_, {})) {
    Native& native = natives_.at(id);
    if (!passed) {
      need_fence_.push_back(id);
    } else if (!native.node_ids.empty()) {
      Schedule(id, native, Step::kReleaseLeak);
    } else if (native.linger_ms > 0) {
      Schedule(id, native, Step::kLinger, std::exchange(native.linger_ms, 0));
    } else {
      Forget(id);
    }
  }
}

void NativeGroups::Compare(const ClusterReading& reading,
                           const std::unordered_set<std::string>& reserved) {
  std::unordered_set<std::string> alive, waiting;
  if (!head_id_) head_id_ = "";
  for (const auto& node : reading.nodes) {
    alive.insert(node.id);
    if (node.total.count("node:__internal_head__") != 0) head_id_ = node.id;
  }
  waiting.insert(reading.waiting.begin(), reading.waiting.end());
  // One that seems merely parked may have been placed and lost its node, all between two looks.
  const bool held_up = reading.full && Stalled() &&
                       std::any_of(natives_.begin(), natives_.end(), [&](const auto& each) {
                         return each.second.step == Step::kRead &&
                                each.second.queued_since_ms <= context_.now_ms - kHeldUpAfterMs;
                       });
  for (auto& [id, native] : natives_) {
    if (native.step != Step::kRest || native.rested_at_op >= reading.op) continue;
    bool contradicted = (reserved.count(id) != 0) != native.placed;
    if (native.placed) {
      for (const auto& node_id : native.node_ids) contradicted |= alive.count(node_id) == 0;
    } else {
      contradicted |= held_up || (reading.full && waiting.count(id) == 0);
    }
    if (contradicted) Schedule(id, native, Step::kRead);
  }
}

void NativeGroups::Admit() {
  while (admitted_ < kMostAdmitted && !queued_.empty()) {
    auto turn = queued_.upper_bound(last_turn_);
    if (turn == queued_.end()) turn = queued_.begin();
    last_turn_ = turn->first;
    auto it = natives_.find(turn->second.front());
    turn->second.pop_front();
    if (turn->second.empty()) queued_.erase(turn);
    if (it == natives_.end() || it->second.step != Step::kQueued) continue;
    it->second.admitted = true;
    ++admitted_;
    Schedule(it->first, it->second, Step::kCreate);
  }
}

void NativeGroups::Advance() {
  while (NextWake() <= context_.now_ms) {
    const std::string id = timers_.begin()->second;
    Native& native = natives_.at(id);
    if (native.op != 0) {
      Retry(id, native);
    } else if (native.step == Step::kLinger) {
      AwaitFence(id, native);
    } else {
      Schedule(id, native, native.step);
    }
  }
  Admit();
  // No record names a fence, so what it leaked could be lost. On the head, Ray never moves it.
  if (fence_.empty() && !need_fence_.empty() && head_id_) StartFence();
  for (; ops_.size() < kMostOps && !sendable_.empty(); sendable_.pop_front()) {
    auto it = natives_.find(sendable_.front());
    if (it == natives_.end()) continue;
    Native& native = it->second;
    const bool sends = native.step == Step::kCreate || native.step == Step::kRead ||
                       native.step == Step::kRemove || native.step == Step::kReleaseLeak;
    if (sends && native.due_ms == kNever) Send(it->first, native);
  }
}

}  // namespace rpg
