// Ray's GCS and raylets, with the real ones' faults.
//
// It places one native group at a time: it acquires room in its own view, prepares it on the
// raylets, writes the nodes into the record, and commits. Removing a group between the last two
// steps leaks the room, and spoils its id: creating that again is a crash, until the GCS restarts.
// A group that is removed in mid-attempt also goes back into the queue. If its id exists again
// when its turn comes, it is placed beside the new one.
//
// A group that has lost a node goes first, and holds up all others while it lacks only free room.
// Groups that no node could hold reach a new one before queued tasks do. Room that is let go goes
// to the tasks.
#pragma once

#include <deque>
#include <set>

#include "core/step/effects.h"
#include "core/step/inputs.h"
#include "sim/world.h"

namespace rpg::sim {

inline constexpr char kJob[] = "01000000";
inline constexpr char kHeadMarker[] = "node:__internal_head__";
// The name of a group with an id of ours that the service did not create.
inline constexpr char kStrayName[] = "stray";

class Gcs {
 public:
  struct Holding {
    Resources resources;
    bool committed = false;
  };
  struct Raylet {
    Labels labels;
    Resources total, free;
    std::map<std::string, Holding> held;  // By native group.
    bool alive = true, draining = false;
    bool known_to_tasks = false;
    // What the GCS believes, which lags.
    Resources seen_free;
    std::multiset<std::string> seen_held;
  };
  enum class Phase { kWaiting, kPrepared, kCreated, kRemoved };
  struct Native {
    NativeSpec spec;
    Phase phase = Phase::kWaiting;
    bool parked = false, was_placed = false, settled = false;
    int64_t created_ms = 0, retry_ms = 0, placed_ms = 0;
    // It was placed, and then lost a node, or someone other than the service removed it.
    bool lost = false;
    std::vector<std::string> node_ids;
    uint64_t attempts = 0;
    uint64_t ticket = 0;  // Only its latest entry in the queue counts.
    std::vector<std::function<void(bool)>> waiters;
  };

  explicit Gcs(World& world) : world_(world) {}

  // The RPCs. None may be called while the GCS is down.
  bool up() const { return up_; }
  void Create(const std::string& id, const NativeSpec& spec);
  void Await(const std::string& id, std::function<void(bool placed)> waiter);
  NativeInfo Read(const std::string& id) const;
  void Remove(const std::string& id);
  void ReleaseLeak(const std::string& id, const std::vector<std::string>& node_ids);
  ClusterReading Read(const ReadCluster& poll);

  // What happens to a cluster.
  std::string AddNode(const Amounts& total, Labels labels);
  void KillNode(const std::string& node_id);
  void DrainNode(const std::string& node_id) { raylets_.at(node_id).draining = true; }
  // Another tenant's task, if there is room for it. The GCS hears of it late.
  void Occupy(const std::string& node_id, const Resources& need, int64_t duration_ms);
  // For that long another tenant has tasks queued, each of which runs until then.
  void QueueTasks(const Resources& need, int64_t duration_ms);
  void RemoveByHand(const std::string& id);
  void Restart(int64_t downtime_ms);

  // The truth, for the checks.
  Backlog BacklogAt(int64_t when_ms) const;
  const std::map<std::string, Raylet>& raylets() const { return raylets_; }
  const std::map<std::string, Native>& natives() const { return natives_; }
  const Native* Find(const std::string& id) const;
  bool Registered(const std::string& id) const;
  bool Placed(const std::string& id) const;
  bool Pinned(const std::string& id) const;
  // Whether an actor there has yet to get its worker.
  bool StartsActors(const std::string& id) const {
    return !Placed(id) || world_.now() - Find(id)->placed_ms < 1500;
  }
  bool Placing(const std::string& id) const { return attempt_.id == id; }
  bool SafeToCreate(const std::string& id) const {
    return !Placing(id) && spoiled_.count(id) == 0 && ghosts_.count(id) == 0;
  }
  std::function<void(const std::string& id)> on_placed;

 private:
  struct Attempt {
    std::string id;
    std::vector<std::string> node_ids;
    std::map<std::string, Resources> needs;  // By node.
  };

  void Enqueue(const std::string& id);
  void Retry(const std::string& id);
  void Park(const std::string& id, bool feasible);
  std::optional<std::vector<std::string>> Choose(const NativeSpec& spec, Resources Raylet::* room);
  void StartTasks(const std::string& node_id);
  void StartAttempt();
  void NextPhase(void (Gcs::*phase)());
  void Prepare();
  void Commit();
  void AbortAttempt();
  void QueueGhost(const std::string& id);
  void Reschedule(const std::string& id);
  void Release(const std::string& id, const std::string& node_id);

  World& world_;
  std::map<std::string, Raylet> raylets_;
  std::map<std::string, Native> natives_;
  std::deque<std::pair<std::string, uint64_t>> front_, queue_;
  bool front_rests_ = false;
  Resources queued_need_;
  int64_t queued_since_ms_ = 0, queued_until_ms_ = 0;
  std::set<std::string> infeasible_, spoiled_;
  std::multiset<std::string> ghosts_;  // Removed groups that will have one more turn.
  Attempt attempt_;
  bool up_ = true;
  uint64_t run_ = 0, last_ticket_ = 0;
  int64_t hazy_until_ms_ = 0;
};

}  // namespace rpg::sim
