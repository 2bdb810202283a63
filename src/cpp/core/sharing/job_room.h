// Says how much a job could have, so that its libraries can size themselves. It changes nothing.
#pragma once

#include "core/placement/batches.h"

namespace rpg {

// Fills in the nodes and the most. `work` is the job's WORK group.
void FindRoomForJob(GetJobReply& answer, const Group& work, const Groups& groups,
                    const ClusterCache& cluster, Queues& queues);

}  // namespace rpg
