// The simulated GCS's placement policy. It shares no code with the planner, and it backtracks,
// so it finds fits that the planner misses.
#pragma once

#include <optional>

#include "core/step/effects.h"

namespace rpg::sim {

struct OpenNode {
  const Labels* labels;
  const Resources* room;
};

// For each part, a position in `open_nodes`.
std::optional<std::vector<size_t>> Fit(const NativeSpec& spec,
                                       const std::vector<OpenNode>& open_nodes);

}  // namespace rpg::sim
