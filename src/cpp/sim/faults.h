// What goes wrong.
#pragma once

#include "sim/stage.h"

namespace rpg::sim {

using Fault = void (*)(Stage&);

Weather AnyWeather(Random& random, bool large);
// The kinds of fault that one run has.
std::vector<Fault> AnyFaults(Random& random);
void AddNode(Stage& stage);

}  // namespace rpg::sim
