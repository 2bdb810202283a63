// Finds the bundles to move and preempt so that a whole batch fits. It is a pure function.
//
// The best choice is NP-hard. This takes, again and again, the node that has room for the least
// harm a bundle, and costs O(holdings) for each distinct shape in the batch.
#pragma once

#include "core/sharing/statement.h"

namespace rpg {

struct Nomination {
  Plan plan;
  std::vector<Loss> losses;  // The worst first, and then those for a queue's limit.
};

// It adds about the number of nodes that it looked at to `work`, and gives up past 100,000.
std::optional<Nomination> FindLeastHarm(const ClusterCache& cluster, const Holdings& holdings,
                                        const Preemptor& preemptor, size_t& work);

}  // namespace rpg
