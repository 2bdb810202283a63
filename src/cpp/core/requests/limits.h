// The limits that keep any one tenant from outgrowing the service.
#pragma once

#include "core/state/group.h"

namespace rpg {

// A group is to grow by `times` each of the valid specs.
struct Growth {
  const Group* group;  // Null if it is about to be created,
  std::vector<const BundleSpec*> specs;
  size_t times = 1;
  std::string job_id{};  // by this job.
};

// Why it cannot, if it cannot.
//
// Waiting costs a tenant nothing. So of each of the cluster's limits, a job may have only as much
// waiting as it leaves free for others.
std::string CheckGrowth(const Groups& groups, const Growth& growth);

}  // namespace rpg
