// One line for an input or an effect, for traces.
#pragma once

#include "core/step/effects.h"
#include "core/step/inputs.h"

namespace rpg::sim {

std::string Describe(const Input& input);
std::string Describe(const Effect& effect);

}  // namespace rpg::sim
