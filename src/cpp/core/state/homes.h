// Says whose each carrier is. Its id does, unless it has been transferred or the id is reused.
#pragma once

#include <unordered_map>

#include "core/state/group.h"

namespace rpg {

struct Home {
  std::string group_id;
  uint32_t index = 0;
};

class Homes {
 public:
  // Takes an id of ours, of any kind. The bundle may be removed, or long forgotten.
  Home Of(const std::string& id) const {
    auto it = inherited_.find(id);
    return it == inherited_.end() ? Home{GroupOf(id), NumberOf(id)} : it->second;
  }

  void Inherit(const Group& group, const Bundle& bundle) {
    inherited_[CarrierOf(group, bundle)] = {group.id(), bundle.record.index};
  }
  void Reuse(const Group& group, const BundleRecord& record) {
    if (!record.reused_carrier.empty())
      inherited_[record.reused_carrier] = {group.id(), record.index};
  }
  // No bundle has it any more.
  void Forget(const std::string& carrier_id) { inherited_.erase(carrier_id); }

 private:
  std::unordered_map<std::string, Home> inherited_;
};

}  // namespace rpg
