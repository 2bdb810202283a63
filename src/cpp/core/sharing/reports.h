// Tells people who holds the room, who gives it up, and who waits. Nothing here changes a table.
#pragma once

#include "core/sharing/backfill.h"
#include "core/sharing/candidates.h"

namespace rpg {

// Adds the holders, the victims and the deadlines.
void NameNames(std::vector<Explanation>& explanations, const Group& group, const Groups& groups,
               const ClusterCache& cluster, const Batches& batches);
// Fills in the nodes and the queue.
void SurveyCluster(SurveyReply& answer, const Groups& groups, const ClusterCache& cluster,
                   const Batches& batches, int64_t now_ms);
// Says what would come of adding that batch to the group, `times` in a row.
void Foresee(PreviewReply& answer, const Group& group, const std::vector<BundleSpec>& specs,
             size_t times, ClusterCache& cluster, Placer& placer, Candidates& candidates,
             Backfill& backfill);

}  // namespace rpg
