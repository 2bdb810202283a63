// Knows what each submitter last reported, and lets go of those that have died.
//
// Only who the submitters are is stored. They tell a new service what they are doing.
#pragma once

#include "core/usage/actors.h"
#include "core/usage/liveness.h"

namespace rpg {

class Submitters {
 public:
  Submitters(Context& context, Groups& groups, Loads& loads, Actors& actors, Liveness& liveness)
      : context_(context), groups_(groups), loads_(loads), actors_(actors), liveness_(liveness) {}

  void Join(Group& group, const Process& process);
  void Recover(const Group& group);
  // Takes a removed group.
  void Forget(const std::string& group_id);

  void On(const Report& report);
  void On(const StreamChanged& stream);
  void On(const ProcessDied& died);

  // The sequence of the process's latest report. Zero if there is none.
  uint64_t Heard(const std::string& group_id, const std::string& worker_id) const;
  // Whether this service has heard from all of them.
  bool AllReported(const Group& group) const { return Of(group.id()).silent == 0; }
  // The latest version of the group that every one has acknowledged.
  uint64_t SeenByAll(const Group& group) const;
  // The latest at which none had work left in a removed bundle.
  uint64_t ClearVersion(const Group& group) const;
  // Those that a draining bundle waits for, by worker id.
  std::vector<DrainHolder> Holders(const Group& group) const;
  WaitingWork Waiting(const Group& group) const;

 private:
  struct Latest {
    bool reported = false;
    uint64_t sequence = 0, version = 0;
    std::set<uint32_t> busy;
    WaitingWork waiting{};
    uint64_t clear_version = 0;
  };
  struct GroupReports {
    std::map<std::string, Latest> by_worker;
    size_t silent = 0;
  };

  Latest& Add(const Group& group, const Process& process);
  const GroupReports& Of(const std::string& group_id) const;
  // Takes the submitter's word on where it has work outstanding.
  void SetBusy(Group& group, Latest& latest, std::set<uint32_t> busy);

  Context& context_;
  Groups& groups_;
  Loads& loads_;
  Actors& actors_;
  Liveness& liveness_;
  std::unordered_map<std::string, GroupReports> reports_;
  std::unordered_map<std::string, std::set<std::string>> groups_of_;  // By worker id.
};

}  // namespace rpg
