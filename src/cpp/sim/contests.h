// Runs without faults on a full cluster, in which it is known who must get the room.
#pragma once

#include "sim/stage.h"

namespace rpg::sim {

void Contest(Stage& stage);
// Those between priorities, about what becomes of victims, and between queues, on the stage that
// the former has set.
void PriorityContest(Stage& stage);
void VictimContest(Stage& stage);
void QueueContest(Stage& stage);

}  // namespace rpg::sim
