// The limits that keep any one tenant from outgrowing the service.
#pragma once

#include "core/state/group.h"

namespace rpg {

// Why the group cannot grow by `times` each of the valid specs, if it cannot. For a group that is
// about to be created, `group` is null.
std::string CheckGrowth(const Groups& groups, const Group* group,
                        const std::vector<const BundleSpec*>& specs, size_t times);

}  // namespace rpg
