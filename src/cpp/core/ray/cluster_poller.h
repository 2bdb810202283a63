// Decides when to read the cluster's nodes, and puts what it reads in the cache.
#pragma once

#include "core/ray/cluster_cache.h"

namespace rpg {

// How much the bundles that wait depend on the next reading.
enum class Urgency {
  kNone,
  kBatchesWait,
  kOutOfLine,     // Ray cannot place some of them, so a reading alone shows them room.
  kAwaitsRoom,    // A batch is planned on room that is on its way back.
  kWantsReading,  // A batch cannot go on without a newer one.
};

class ClusterPoller {
 public:
  ClusterPoller(Context& context, ClusterCache& cluster) : context_(context), cluster_(cluster) {}

  // Returns whether the reading is the one that was asked for, and so is now in the cache.
  bool On(const ClusterReading& reading);
  void On(const Failed& failed);
  // The next reading is wanted without delay.
  void Hurry() { hurried_ = true; }
  // A request has changed what waits, so readings are wanted more often for a while.
  void NoteActivity() { active_ms_ = context_.now_ms; }
  void Advance(Urgency urgency);
  int64_t NextWake(Urgency urgency) const;

 private:
  Context& context_;
  ClusterCache& cluster_;
  uint64_t op_ = 0;
  bool hurried_ = true, failed_ = false;
  int64_t asked_ms_ = 0, answered_ms_ = 0, full_ms_ = 0, active_ms_ = 0;
  int64_t backlog_ms_ = 0, backlog_took_ms_ = 0;
};

}  // namespace rpg
