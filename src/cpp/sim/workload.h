// What users do.
#pragma once

#include "sim/stage.h"

namespace rpg::sim {

// Its id is then the last of the stage's.
void Create(Stage& stage, const GroupSettings& settings, std::vector<BundleSpec> bundles,
            std::optional<Sharing> sharing = {});
// Creates a few groups. On a large stage, they have 10,000 bundles between them.
void CreateGroups(Stage& stage);
void SetAnyQueues(Stage& stage);
// One client makes one call.
void Act(Stage& stage);

}  // namespace rpg::sim
