// The book-keeping of placement: each bundle's carrier and assigned nodes, and the batches in which
// bundles wait. None of it is stored: a new service asks Ray.
#pragma once

#include <array>
#include <unordered_map>
#include <variant>

#include "core/placement/back_offs.h"
#include "core/placement/planner.h"
#include "core/placement/shared_devices.h"
#include "core/policy/policy.h"
#include "core/ray/native_groups.h"
#include "core/state/homes.h"
#include "model/validation.h"

namespace rpg {

// Where a bundle's carrier stands.
enum class Carrier {
  kNone,
  kUnknown,
  kPlanned,
  kCreating,
  kWaiting,  // It is in Ray's queue.
  kLanded,   // Ray has placed it on nodes that the group's strategy may not allow.
  kHeld,
  kLeaving,
  kAwaited,  // Other bundles have it, or its room, until they have drained.
};

// What is known of a carrier that waits.
struct Standing {
  std::vector<Part> parts;  // Only their selectors count.
  bool at_front = false;
  bool refused = false;  // It was meant to find room.
};

// Where Ray has put a carrier, and when that was heard.
struct Landing {
  std::vector<std::string> node_ids;
  bool pinned = false;
  int64_t at_ms = 0;
  uint64_t op = 0;
};

struct Batch;

struct Assignment {
  Carrier carrier = Carrier::kNone;
  std::vector<std::string> node_ids;  // That the carrier has or is meant for, by part.
  Batch* batch = nullptr;             // That the bundle waits in, if it waits.
};

struct GroupPlacement {
  std::unordered_map<uint32_t, Assignment> assignments;
  BundlesByNode by_node;
  // Nothing is planned while any carrier is unknown, or has landed.
  size_t unknown_carriers = 0;
  std::map<uint32_t, Landing> landed;
  std::map<uint32_t, Standing> waiting;
  std::set<uint32_t> leaving, awaited;
  // The batch that displaced bundles join, in a group that must move as one.
  Batch* moving_batch = nullptr;
  // Until then its carriers keep out of Ray's queue, because a transfer is to add a node.
  int64_t expects_heirs_until_ms = 0;

  // An earlier service knew the bundles below this index, and may yet act on their carriers' ids.
  uint32_t first_own_index = 0;

  bool Unsure() const { return unknown_carriers > 0 || !landed.empty(); }
};

// A batch's phases. In each, its members' carriers may be at any stage.
namespace phase {

// It has not been found to lack room.
struct New {};
// There is no room for it, and none can be made.
struct Waiting {};
// It has let go of its probe, in order to take room.
struct HandingOver {};
// It has found that room gone. It gathers when it has the turn.
struct Gathering {};
// Victims make room for it. Their records and the members' are what is stored of this.
struct Preempting {
  std::vector<Home> victims;
  size_t members = 0;  // How many the batch had when it was planned.
  // Until it has begun, the victims are only marked. A broken one must be planned again.
  bool begun = false, broken = false;
  bool harmless = false;          // It has no victims of its own.
  bool ignores_minimums = false;  // Some are below their groups' min_bundles, as the queues allow.
  bool queues_changed = false;    // Since the victims were last checked.
  int64_t planned_ms = 0, short_since_ms = kNever;
  int64_t compared_ms = 0;     // When other victims were last looked for.
  uint64_t checked_op = 0;     // Only a reading newer than this can show more.
  std::set<uint32_t> tried{};  // The members that have gone for their room.
};

}  // namespace phase

// A batch's entry in the Reservations, which alone change it.
struct Reservation {
  // What it needs on its nominated nodes, and what its victims still hold there.
  Footprint wanted, coming;
  // The waiting carriers that have room until Ray's next attempt.
  std::vector<std::string> promised;
};

struct Probe {
  std::string id;
  NativeSpec spec;
  bool leaving = false;
  Footprint holds;
  std::vector<std::string> node_ids;  // Where Ray placed it.
};

// What the RayQueue knows of a batch.
struct InQueue {
  Probe probe;
  // Younger native groups that must be out of Ray's queue before it takes its room.
  std::vector<std::string> rivals;
  BatchId made_way_for = 0;  // The latest batch to which it was such a rival.
  int64_t promised_since_ms = kNever;
  // Its members without carriers have nothing in Ray's queue that stands for them.
  bool unshown = false;
  // A younger batch is to stand behind it, or someone who removed a beacon wants to cancel it.
  bool wanted_in_line = false;
  bool has_called = false;  // The older ones, before it first took a place.
};

// What a batch asks for, against all that the nodes would have if they were empty.
struct Reach {
  uint64_t layout = 0;  // The cluster's, when this was worked out.
  std::vector<std::shared_ptr<const Shape>> shapes;
  bool hopeless = false;
  Resources need, missing;
  bool stranger = false;  // No node has the labels that one of the shapes asks for.
};

// Bundles that are placed together or not at all: a gang, or a lone bundle.
struct Batch {
  Group& group;
  Rank rank;
  int64_t started_ms;
  uint64_t changed_op;  // Only a reading newer than this can prove that there is no room.
  std::variant<phase::New, phase::Waiting, phase::HandingOver, phase::Gathering, phase::Preempting>
      phase{};
  std::set<uint32_t> members{};
  std::array<size_t, 9> carriers{};      // How many members are in each Carrier state.
  std::set<std::string> first_choice{};  // The nodes that it was asked to go to.
  Reservation reservation{};
  InQueue queue{};
  Reach reach{};
  BackOffs back_offs{};
  // Since when the cycle cannot tell if it has room, and until when it waits for room that it has.
  int64_t deferred_since_ms = kNever, room_deadline_ms = kNever;
  int64_t in_doubt_since_ms = kNever;  // Since when its choice of victims waits for a sure reading.
  struct {
    int64_t since_ms = kNever;
    int turns = 0;
  } keeping{};  // See HasTurnToKeep.
  // The Admission sets these. Its queue may not have all that waits there if it `competes`, and
  // then this one is `shown` to the autoscaler only if it comes early enough.
  struct {
    bool competes = false, shown = true;
    Bar kept{};
  } quota{};
  // The same for its job's limit.
  struct {
    bool competes = false, shown = false;
  } job_quota{};
  Bar bar{};
  bool held_back = false;  // It would fit, but for room that is kept for another.
  bool lost_room = false;
  bool changed_plans = false;  // It has spared victims that would have gone, for a better prospect.

  BatchId id() const { return rank.id; }
  template <typename Phase>
  bool Is() const {
    return std::holds_alternative<Phase>(phase);
  }
  bool Preempts() const { return Is<phase::Preempting>(); }
  phase::Preempting& preemption() { return std::get<phase::Preempting>(phase); }
  size_t Count(Carrier carrier) const { return carriers[static_cast<int>(carrier)]; }
  size_t CountForBeacons() const { return queue.unshown ? Count(Carrier::kNone) : 0; }
  size_t CountUnplaced() const { return Count(Carrier::kNone) + Count(Carrier::kWaiting); }
};

// Whether room, or what is left of a queue's limit, may now be kept for the batch. The holders may
// never end, so that is done in turns, each counted from when it first holds another back. A turn
// is followed by a pause three times as long, and the next is twice as long.
bool HasTurnToKeep(Batch& keeper, const Context& context);

class Batches {
 public:
  explicit Batches(Context& context) : context_(context) {}

  // For a group or bundle that has never been placed or waited, these are empty.
  const GroupPlacement& Of(const Group& group) const;
  const Assignment& Of(const Group& group, const Bundle& bundle) const;
  std::map<Rank, Batch>& all() { return batches_; }
  const std::map<Rank, Batch>& all() const { return batches_; }
  // Null if it has ended.
  Batch* Find(BatchId id);
  std::vector<Bundle*> Members(const Batch& batch) const;
  std::vector<Bundle*> Members(const Batch& batch, Carrier carrier) const;
  // It is quick, and true only if no other outranks it.
  bool IsAmongTheFirst(const Batch& batch) const {
    return !(batches_.begin()->first < Policy::StartOfEquals(batch.rank));
  }
  // Whether the batch must let the group's displaced bundles choose a node or domain first.
  bool YieldsToMove(const Batch& batch) const;

  // Whether where Ray puts one of the group's carriers could rule out where it puts another.
  bool MayClash(const Group& group) const;
  // Whether its carrier, which waits or has landed, has lost the node that it had.
  bool HasMoved(const Group& group, const Bundle& bundle) const;
  // Of the members that have no room yet.
  std::vector<Bundle*> Unplaced(const Batch& batch) const;
  Demand DemandOf(const Group& group, const std::vector<Bundle*>& bundles) const;
  // The carriers at the front of Ray's queue, by group id and index.
  const std::set<std::pair<std::string, uint32_t>>& at_front() const { return at_front_; }
  // Whether a new service has yet to learn of some carrier, in any group.
  bool AnyUnknown() const { return unknown_carriers_ > 0; }

  Batch& Start(Group& group, bool displaced = false);
  // Takes one without members.
  void End(const Batch& batch);
  // That group's settings have changed, or with null the queues, and so perhaps the batches' ranks.
  void Reorder(const Group* group);
  void SetRank(Batch& batch, const Rank& rank);
  // The batch for a displaced bundle: its own, unless the group must move as one.
  Batch& ForDisplaced(Group& group);
  void Join(Batch& batch, const Bundle& bundle);
  void Leave(const Group& group, const Bundle& bundle);
  void SetCarrier(Group& group, const Bundle& bundle, Carrier carrier);
  void SetWaiting(Group& group, const Bundle& bundle, Standing standing);
  void SetLanded(Group& group, const Bundle& bundle, const NativeEvent& placed);
  void Recover(const Group& group) {
    groups_[group.id()].first_own_index = group.record().next_index;
  }
  void ExpectHeirs(const Group& group, int64_t until_ms);
  void Assign(const Group& group, const Bundle& bundle, std::vector<std::string> node_ids);
  // These take what has no batch any more.
  void Forget(Group& group, const Bundle& bundle);
  void Forget(const std::string& group_id) { groups_.erase(group_id); }

  SharedDevices devices;
  // The batches that something has happened to since the cycle last took them up.
  std::set<Rank> dirty;
  // Those that may yet turn out to have room, or victims. Lower priorities wait for them.
  std::set<Rank> deferred;
  // Whether one cannot go on without a newer reading, and whether one counts on room to come.
  bool wants_reading = false, awaits_room = false;

 private:
  Context& context_;
  std::unordered_map<std::string, GroupPlacement> groups_;
  std::map<Rank, Batch> batches_;
  std::unordered_map<BatchId, Batch*> by_id_;
  std::set<std::pair<std::string, uint32_t>> at_front_;
  size_t unknown_carriers_ = 0;
  BatchId last_id_ = 0;
};

// What all the parts of the scheduler work on. Each derives from this.
struct SchedulerPart {
  Context& context_;
  Groups& groups_;
  ClusterCache& cluster_;
  NativeGroups& natives_;
  Batches& batches_;
  Queues& queues_;
};

}  // namespace rpg
