// Runs without faults on a full cluster, in which it is known who must get the room.
#pragma once

#include "sim/stage.h"

namespace rpg::sim {

void Contest(Stage& stage);

}  // namespace rpg::sim
