// The real core and real views against a simulated Ray, all driven by one seed.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace rpg::sim {

struct Options {
  bool large = false;     // 1,000 nodes and 10,000 bundles.
  bool trace = false;     // Prints every input and effect.
  bool contests = false;  // Only those, where otherwise one seed in ten is one.
  bool queues = false;    // Queues are set.
  bool jobs = false;      // Most groups belong to a job that has a limit.
};

struct Result {
  std::string failure;                    // Empty if every invariant held.
  std::map<std::string, uint64_t> notes;  // How often each rare thing happened.
};

Result Simulate(uint64_t seed, const Options& options = {});
// Some harm cannot be ruled out, and must stay rare. Says which has not in so many seeds, if any.
std::string OverItsCeiling(const std::map<std::string, uint64_t>& notes, uint64_t seeds);
// The command that runs one seed again.
std::string ReplayCommand(uint64_t seed, const Options& options = {});

}  // namespace rpg::sim
