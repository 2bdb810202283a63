// The book-keeping of placement: each bundle's carrier and assigned nodes, and the batches in which
// bundles wait. None of it is stored: a new service asks Ray.
#pragma once

#include <array>
#include <unordered_map>

#include "core/placement/back_offs.h"
#include "core/placement/planner.h"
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

struct Assignment {
  Carrier carrier = Carrier::kNone;
  std::vector<std::string> node_ids;  // That the carrier has or is meant for, by part.
  uint64_t batch = 0;                 // The batch that the bundle waits in, if it waits.
};

struct GroupPlacement {
  std::unordered_map<uint32_t, Assignment> assignments;
  BundlesByNode by_node;
  // Nothing is planned while any carrier is unknown, or has landed.
  size_t unknown_carriers = 0;
  std::map<uint32_t, std::vector<std::string>> landed;
  std::map<uint32_t, Standing> waiting;
  std::set<uint32_t> leaving;
  // The batch that displaced bundles join, in a group that must move as one.
  uint64_t moving_batch = 0;

  bool Unsure() const { return unknown_carriers > 0 || !landed.empty(); }
};

// The making of room for a batch. The victims' and members' records are what is stored of it.
struct Clearing {
  std::vector<Home> victims;
  size_t members = 0;  // How many the batch had when it was planned.
  // Until it has begun, the victims are only marked. A broken one must be planned again.
  bool begun = false, broken = false;
  bool harmless = false;  // It has no victims of its own.
  int64_t planned_ms = 0, short_since_ms = kNever, in_doubt_since_ms = kNever;
  uint64_t checked_op = 0;       // Only a snapshot newer than this can show more.
  std::set<uint32_t> tried{};    // The members that have gone for their room.
  Footprint wanted{}, coming{};  // Its part in the Openings.
};

// What a batch asks for, against all that the nodes would have if they were empty.
struct Reach {
  uint64_t layout = 0;  // The cluster's, when this was worked out.
  std::vector<std::shared_ptr<const Shape>> shapes;
  bool hopeless = false;
  Resources need, missing;
  bool stranger = false;  // No node has the labels that one of the shapes asks for.
};

// Bundles that are placed together or not at all.
struct Batch {
  std::string group_id;
  std::set<uint32_t> members;
  std::array<size_t, 9> carriers{};  // How many members are in each Carrier state.
  int64_t started_ms = 0;
  uint64_t changed_op = 0;  // Only a snapshot newer than this can prove that there is no room.
  int64_t room_deadline_ms = kNever;
  BackOffs back_offs;
  bool lost_room = false;
  std::set<std::string> first_choice;  // The nodes that a move was asked to go to.

  std::string probe_id;
  NativeSpec probe;
  bool probe_leaving = false;
  Footprint probe_holds;
  std::vector<std::string> probe_nodes;  // Where Ray placed the probe.

  // It has let go of its probe in order to take room, and has since found that room gone.
  bool handing_over = false, lost_hand_over = false;
  // Younger native groups that must be out of Ray's queue before it takes its room.
  std::vector<std::string> rivals;
  uint64_t made_way_for = 0;  // The latest batch to which it was such a rival.
  // The carriers for which room is set aside until Ray's next attempt, and since when there is any.
  std::vector<std::string> promised;
  int64_t promised_since_ms = kNever;
  // Its members without carriers have nothing in Ray's queue that stands for them.
  bool unshown = false;

  // It has been found to lack room, and it is known whether any can be made.
  bool weighed = false;
  int64_t undecided_since_ms = kNever;
  Reach reach;
  std::optional<Clearing> clearing;
  bool left_a_clearing = false;  // For room that had come free.

  size_t Count(Carrier carrier) const { return carriers[static_cast<int>(carrier)]; }
  size_t CountUnplaced() const { return Count(Carrier::kNone) + Count(Carrier::kWaiting); }
};

class Batches {
 public:
  explicit Batches(Context& context) : context_(context) {}

  // For a group or bundle that has never been placed or waited, these are empty.
  const GroupPlacement& Of(const Group& group) const;
  const Assignment& Of(const Group& group, const Bundle& bundle) const;
  // By serial: the highest priority first, and within one, those that have lost their room and then
  // the oldest.
  std::map<uint64_t, Batch>& all() { return batches_; }
  const std::map<uint64_t, Batch>& all() const { return batches_; }
  std::vector<Bundle*> Members(const Batch& batch, Group& group, Carrier carrier) const;
  // Whether the batch must let the group's displaced bundles choose a node or domain first.
  bool YieldsToMove(const Group& group, uint64_t serial) const;

  // Whether where Ray puts one of the group's carriers could rule out where it puts another.
  bool MayClash(const Group& group) const;
  // Of the members that have no room yet.
  std::vector<Bundle*> Unplaced(const Batch& batch, Group& group) const;
  Demand DemandOf(const Group& group, const std::vector<Bundle*>& bundles) const;
  // The carriers at the front of Ray's queue, by group id and index.
  const std::set<std::pair<std::string, uint32_t>>& at_front() const { return at_front_; }
  // Whether a new service has yet to learn of some carrier, in any group.
  bool AnyUnknown() const { return unknown_carriers_ > 0; }
  static bool GoesAhead(uint64_t serial) { return (serial & kOrdinary) == 0; }
  static int64_t PriorityOf(uint64_t serial) {
    return kMostPriority - static_cast<int64_t>(serial / kPerPriority);
  }
  // Lower than any serial of that priority.
  static uint64_t StartOf(int64_t priority) { return (kMostPriority - priority) * kPerPriority; }

  uint64_t Start(const Group& group, bool ahead = false);
  // Gives the batch its group's new priority, at the same age. Returns its new serial.
  uint64_t Rerank(const Group& group, uint64_t serial);
  // The batch for a displaced bundle: its own, unless the group must move as one.
  uint64_t ForDisplaced(const Group& group);
  void Join(const Group& group, const Bundle& bundle, uint64_t serial);
  void Leave(const Group& group, const Bundle& bundle);
  void SetCarrier(const Group& group, const Bundle& bundle, Carrier carrier);
  void SetWaiting(const Group& group, const Bundle& bundle, Standing standing);
  void SetLanded(const Group& group, const Bundle& bundle, std::vector<std::string> node_ids);
  void Assign(const Group& group, const Bundle& bundle, std::vector<std::string> node_ids);
  // These take what has no batch any more.
  void Forget(const Group& group, const Bundle& bundle);
  void Forget(const std::string& group_id) { groups_.erase(group_id); }

  // The batches that something has happened to since they were last advanced.
  std::set<uint64_t> dirty;
  // Those that may yet turn out to have room, or victims. Lower priorities wait for them.
  std::set<uint64_t> undecided;
  // Whether one of them cannot go on without a newer snapshot.
  bool wants_snapshot = false;

 private:
  static constexpr uint64_t kOrdinary = uint64_t{1} << 42, kPerPriority = 2 * kOrdinary;

  Context& context_;
  std::unordered_map<std::string, GroupPlacement> groups_;
  std::map<uint64_t, Batch> batches_;
  std::set<std::pair<std::string, uint32_t>> at_front_;
  size_t unknown_carriers_ = 0;
  uint64_t last_serial_ = 0;
};

}  // namespace rpg
