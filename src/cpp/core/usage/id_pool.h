// Keeps the carrier ids of removed bundles for their group's next ones. The GCS never forgets a
// native group, but keeps one record for an id however often it is created.
//
// Work that still names an id would start in the new bundle. So an id is reused only after every
// submitter has said that it has no work left there, and a later list of all actors has none there.
// Nothing here is stored.
#pragma once

#include <deque>

#include "core/usage/submitters.h"

namespace rpg {

class IdPool {
 public:
  IdPool(Context& context, Groups& groups, const Submitters& submitters, Actors& actors)
      : context_(context), groups_(groups), submitters_(submitters), actors_(actors) {}

  // Takes a removed bundle whose carrier is gone.
  void Add(const std::string& group_id, const BundleRecord& record);
  // Empty if there is none.
  std::string Take(const Group& group);
  void Forget(const std::string& group_id) { pools_.erase(group_id); }
  void Advance();

 private:
  struct Freed {
    std::string id;
    uint32_t index;
    uint64_t version;
  };
  // An id passes through these in order.
  struct Pool {
    std::deque<Freed> unclear, uncounted;
    std::deque<std::string> ready;
    uint64_t clear_op = 0;  // When the uncounted were found to be clear of tasks.
  };
  void Advance(const Group& group, Pool& pool);

  Context& context_;
  Groups& groups_;
  const Submitters& submitters_;
  Actors& actors_;
  std::map<std::string, Pool> pools_;
  std::set<std::string> busy_;  // The groups whose pools have anything to wait for.
  int64_t advanced_ms_ = 0;
};

}  // namespace rpg
