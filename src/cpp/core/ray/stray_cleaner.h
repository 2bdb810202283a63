// Removes strays: native groups with ids of ours that no table owns.
#pragma once

#include "core/ray/native_groups.h"

namespace rpg {

class StrayCleaner {
 public:
  StrayCleaner(Context& context, NativeGroups& natives) : context_(context), natives_(natives) {}

  void On(const ClusterReading& reading);

 private:
  Context& context_;
  NativeGroups& natives_;
  std::map<std::string, int64_t> strays_;  // When each was first seen.
};

}  // namespace rpg
