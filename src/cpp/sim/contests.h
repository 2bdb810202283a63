// Runs without faults on a full cluster, in which it is known who must get the room.
#pragma once

#include "sim/stage.h"

namespace rpg::sim {

void Contest(Stage& stage);
// Those between priorities, on the stage that the former has set.
void PriorityContest(Stage& stage);

// What both kinds use.
void Pause(Stage& stage);
std::string AddGpus(Stage& stage, double count);
void QueueTasks(Stage& stage);
bool IsReady(const Stage& stage, const std::string& group_id);
void Expect(Stage& stage, const std::string& group_id, const char* what);

}  // namespace rpg::sim
