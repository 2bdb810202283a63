// Creates, watches and removes native placement groups without tripping Ray's faults. Removing a
// group while the GCS is placing it can do three kinds of harm:
//
//   1. The room that the raylets had reserved stays reserved.
//   2. If room was reserved, the id may be spoiled: creating it again, however much later, crashes
//      the GCS. Creating it before the attempt has ended always does.
//   3. The removed group goes back into the queue. If its id exists again when its turn comes, both
//      are placed.
//
// So a group is removed only once it was seen placed or parked. A parked one can be retried at any
// moment, so its removal is followed by a fence: the GCS places one group at a time, so when a
// group created after the removal has had its turn, no earlier attempt is still running. If room
// was reserved, the raylets are then told to drop it, and the id is reported spoiled. If not, a
// carrier's id lingers until the removed group is due again, and then behind a second fence.
//
// A group that has lost a node is at the front of the GCS's queue. For as long as it finds no room
// on a node that is large enough, no other group gets a turn.
#pragma once

#include <deque>
#include <map>
#include <random>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "core/step/context.h"
#include "core/step/inputs.h"

namespace rpg {

struct NativeEvent {
  enum Kind {
    kPlaced,
    kParked,  // It found no room, or lost its node.
    kGone,    // Whether or not that was asked for. It holds nothing.
    kHeldUp,  // A verdict on it is needed, but it gets no turn.
  };
  Kind kind;
  std::string id;
  std::vector<std::string> node_ids;
  bool spoiled = false;  // For kGone: the id must never be created again.
  // For kParked: a carrier's selectors, and whether it is at the front of the queue.
  std::vector<Part> parts{};
  bool at_front = false;
  bool cancelled = false;  // For kGone: someone else removed it while it waited for room.
  bool pinned = false;     // For kPlaced, as in NativeInfo.
  bool reusable =
      false;  // For kGone: nothing in Ray, or on its way there, could meet the id again.
};

class NativeGroups {
 public:
  NativeGroups(Context& context, uint64_t seed) : context_(context), random_(seed) {}

  // These take an id that is not tracked. The first is for a group that should find room. `pins`
  // are the nodes that its spec insists on, if it does.
  void Create(const std::string& id, NativeSpec spec, std::vector<std::string> pins);
  void CreateToWait(const std::string& id, NativeSpec spec);
  // Tracks a group in an unknown state, or one that is known to have been placed.
  void Adopt(const std::string& id);
  void AdoptPlaced(const std::string& id, std::vector<std::string> node_ids);
  // These end in kGone. The second takes no trouble to keep the id usable.
  void Retire(const std::string& id);
  void RetireForGood(const std::string& id);
  // Ends in kGone, or in kPlaced if Ray places it first, for which it has `patience_ms` more.
  void Withdraw(const std::string& id, int64_t patience_ms = 0);
  bool Tracks(const std::string& id) const { return natives_.count(id) != 0; }
  // False from its removal on, which can be long before it is gone.
  bool MayTakeRoom(const std::string& id) const;
  // Whether Ray has placed none of them for a while.
  bool Stalled() const;

  // Each ignores an op that it is not waiting for.
  void On(const Done& done);
  void On(const Failed& failed);
  void On(const NativeInfo& seen);
  // Reads again every group that the reading contradicts.
  void Compare(const ClusterReading& reading, const std::unordered_set<std::string>& reserved);

  // Sends whatever is due.
  void Advance();
  int64_t NextWake() const { return timers_.empty() ? kNever : timers_.begin()->first; }
  bool HasEvents() const { return !events_.empty(); }
  std::vector<NativeEvent> TakeEvents() { return std::exchange(events_, {}); }

 private:
  // What is being sent for a group, or will be next.
  enum class Step { kQueued, kCreate, kRead, kRest, kRemove, kFence, kLinger, kReleaseLeak };
  enum class Goal { kKeep, kRetire, kRetireUnlessPlaced };
  struct Native {
    Step step = Step::kRest;
    Goal goal = Goal::kKeep;
    NativeSpec spec;
    std::vector<std::string> node_ids;
    bool pinned = false;
    bool placed = false, removed = false;
    bool expects_room = false, unawaited = false;
    bool for_good = false;
    bool unconfirmed = false;  // Its create failed, and may not have been applied.
    bool admitted = false;     // It counts against the groups being placed at once.
    bool spoiled = false;
    bool tainted = false;  // A call about it may yet arrive, or its removal was not seen through.
    bool parked = false, cancelled = false;  // The first is as of its last verdict.
    uint64_t op = 0, await_op = 0, rested_at_op = 0;
    int64_t due_ms = kNever, pause_ms = 0, linger_ms = 0, queued_since_ms = kNever;
  };

  void Pursue(const std::string& id, Goal goal, int64_t patience_ms);
  void Schedule(const std::string& id, Native& native, Step step, int64_t delay_ms = 0);
  void SetTimer(const std::string& id, Native& native, int64_t due_ms);
  void Send(const std::string& id, Native& native);
  void DropOp(Native& native);
  void Retry(const std::string& id, Native& native);
  void Rest(const std::string& id, Native& native, NativeEvent::Kind verdict,
            const NativeInfo& seen = {});
  void OnNoVerdict(const std::string& id, Native& native, const NativeInfo& seen);
  void OnRemoved(const std::string& id, Native& native, const NativeInfo& seen);
  void Forget(std::string id);
  int64_t Await(const std::string& id, Native& native);
  void EndAdmission(Native& native);
  void Admit();
  void AwaitFence(const std::string& id, Native& native);
  void StartFence();
  void EndFence(bool passed);

  Context& context_;
  std::mt19937_64 random_;
  std::map<std::string, Native> natives_;
  std::unordered_map<uint64_t, std::string> ops_, awaits_;
  std::set<std::pair<int64_t, std::string>> timers_;
  std::deque<std::string> sendable_;
  // Groups take turns at creating, so that a large resize does not hold up a small one.
  std::map<std::string, std::deque<std::string>> queued_;
  std::string last_turn_;
  size_t admitted_ = 0;
  int64_t last_placed_ms_ = 0;
  std::string fence_;
  std::set<std::string> own_fences_;    // Each id is used again once its fence has gone.
  std::optional<std::string> head_id_;  // From the first reading on. Empty while none has shown it.
  std::vector<std::string> behind_fence_, need_fence_;
  std::vector<NativeEvent> events_;
};

}  // namespace rpg
