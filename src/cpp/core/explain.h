// Says why bundles wait, and what would help.
#pragma once

#include "core/placer.h"

namespace rpg {

// Bundles that wait for the same reason share an explanation.
std::vector<Explanation> ExplainWaiting(Group& group, const Cluster& cluster, const Placer& placer);

}  // namespace rpg
