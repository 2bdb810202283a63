// What must come true, and stay true, once the faults have stopped.
#pragma once

#include "sim/stage.h"

namespace rpg::sim {

// The first thing that is not yet as it should be, or an empty string.
std::string Unsettled(const Stage& stage);

}  // namespace rpg::sim
