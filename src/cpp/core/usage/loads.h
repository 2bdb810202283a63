// What is in each live bundle, as far as the service knows: the actors, what they hold, and how
// many submitters have tasks there. Views follow the actors' part, and claims choose by all of it.
#pragma once

#include <unordered_map>
#include <utility>

#include "core/state/group.h"
#include "model/chooser.h"
#include "model/devices.h"

namespace rpg {

struct Load {
  std::set<std::string> actors;  // By their keys in Actors.
  Resources held;
  Devices devices;
  int64_t last_added_ms = 0;
  uint32_t busy_submitters = 0;
  uint64_t version = 0;

  bool HasWork() const { return !actors.empty() || busy_submitters != 0; }
};

class Loads {
 public:
  explicit Loads(Context& context) : context_(context) {}

  const Load& Of(const Group& group, uint32_t index) const;
  // Adds what has changed since that version of the loads.
  void AddTo(Update& update, const Group& group, uint64_t since) const;
  // Those of `among`, or the first few of all, that take work and are large enough, best first.
  std::vector<Choice> Rank(const Group& group, const Resources& need,
                           const std::vector<uint32_t>& among);

  // These take a live bundle.
  void AddActor(const Group& group, uint32_t index, const std::string& key, const Resources& held);
  void RenameActor(const Group& group, uint32_t index, const std::string& key,
                   const std::string& new_key);
  void RemoveActor(const Group& group, uint32_t index, const std::string& key,
                   const Resources& held);
  void CountBusySubmitter(const Group& group, uint32_t index, int sign);
  // Has views read its load again.
  void Publish(const Group& group, uint32_t index);
  void Forget(const Group& group, uint32_t index);
  void Forget(const std::string& group_id) { groups_.erase(group_id); }

  // Groups in which something may have become idle.
  std::set<std::string> dirty;

 private:
  struct GroupLoads {
    std::unordered_map<uint32_t, Load> bundles;
    std::map<uint64_t, uint32_t> log;  // Each bundle's index, by its load's version.
    uint64_t version = 1;              // Zero is for a caller that has no loads yet.
    // It is brought up to date only when it is asked: with the table's events after
    // `ranked_version`, and with the loads of the `unranked` bundles.
    Chooser chooser;
    uint64_t ranked_version = 0;
    std::set<uint32_t> unranked;
  };

  const GroupLoads& Of(const Group& group) const;

  Context& context_;
  std::unordered_map<std::string, GroupLoads> groups_;
};

}  // namespace rpg
