// Pieces of the messages that people read.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "model/records.h"

namespace rpg {

// In quotes, cut to a readable length, with control characters replaced.
std::string Quoted(const std::string& text);
std::string Number(double value);
// "{CPU: 2, GPU: 1}"
std::string Describe(const Amounts& amounts);
std::string Describe(const Labels& labels);
std::string Describe(Strategy strategy);
// "0, 2-5" for ascending indexes. A long list ends in "...".
std::string Ranges(const std::vector<uint32_t>& indexes);
// "Invalid bundle index 1: it was removed. The group's bundles are 0, 2-5."
std::string InvalidIndex(int64_t index, uint32_t next_index, bool draining,
                         const std::vector<uint32_t>& valid);

}  // namespace rpg
