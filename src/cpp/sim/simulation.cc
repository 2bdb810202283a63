#include "sim/simulation.h"

#include <cmath>
#include <exception>

#include "sim/contests.h"
#include "sim/faults.h"
#include "sim/settled.h"
#include "sim/workload.h"

namespace rpg::sim {
namespace {

// The slowest repairs wait a minute, and may have to wait for a late message first.
constexpr int64_t kLongestSettlingMs = 200000, kLookEveryMs = 1499;

void Storm(Stage& stage) {
  World& world = stage.world;
  Random& random = world.random;
  world.weather = AnyWeather(random, stage.large);
  const std::vector<Fault> faults = AnyFaults(random);
  for (auto i = stage.large ? 1000 : random.Between(1, 5); i > 0; --i) AddNode(stage);
  for (auto i = random.Between(1, 3); i > 0; --i) stage.AddClient();
  if (!stage.large)
    stage.host.tuning = {random.Pick<size_t>({2, 4, 100}), random.Pick<int64_t>({2000, 20000}),
                         random.Pick<int64_t>({2000, 10000}), random.Pick<size_t>({1, 4})};
  stage.shares = random.Chance(0.5) || stage.queues || stage.jobs;
  if (!stage.large && random.Chance(0.2)) stage.host.tuning.looks_in_a_pass = 2;
  stage.host.tuning.ids_before_reuse = random.Pick<size_t>({1, SIZE_MAX});
  stage.cordons = random.Chance(0.25);
  stage.host.Start();
  if (stage.queues) {
    SetAnyQueues(stage);
    world.RunFor(random.Between(0, 500));
  }
  CreateGroups(stage);

  const int64_t pace_ms = stage.large ? 300 : random.Pick<int64_t>({20, 100, 400});
  const double fault_share = random.Pick<double>({0.05, 0.2, 0.4});
  // Now and then a run is long enough for the journal to be replaced by a compaction.
  const int64_t steps = stage.large || random.Chance(0.005) ? 1000 : random.Between(10, 70);
  for (int64_t i = 0; i < steps && world.failure().empty(); ++i) {
    random.Chance(fault_share) ? random.Pick(faults)(stage) : Act(stage);
    world.RunFor(random.Between(0, pace_ms));
  }
}

void Calm(Stage& stage) {
  World& world = stage.world;
  world.Note("faults stopped");
  world.weather = Weather{};
  std::string why;
  // Twice in a row, so that a moment in the middle of a livelock does not pass for rest.
  int good_looks = 0;
  for (int64_t waited = 0; waited < kLongestSettlingMs * (stage.large ? 3 : 1);
       waited += kLookEveryMs) {
    world.RunFor(kLookEveryMs);
    if (!world.failure().empty()) return;
    const std::string now = Unsettled(stage);
    good_looks = now.empty() ? good_looks + 1 : 0;
    if (good_looks == 2) return;
    if (!now.empty()) why = now;
  }
  world.Fail("it never settled: " + why);
}

}  // namespace

Result Simulate(uint64_t seed, const Options& options) {
  Stage stage(seed, options.large, options.trace);
  stage.queues = options.queues;
  stage.jobs = options.jobs;
  try {
    const bool is_contest =
        !options.large && !options.jobs && stage.world.random.Chance(options.contests ? 1 : 0.1);
    is_contest ? Contest(stage) : Storm(stage);
    Calm(stage);
  } catch (const std::exception& error) {
    stage.world.Fail(std::string("an exception escaped: ") + error.what());
  }
  return {stage.world.failure(), stage.world.notes};
}

std::string OverItsCeiling(const std::map<std::string, uint64_t>& notes, uint64_t seeds) {
  constexpr std::pair<const char*, double> kIn100000[] = {{"used carrier lost the race", 12},
                                                          {"used carrier broke the strategy", 60},
                                                          {"work lost with a spoiled id", 20},
                                                          {"restart cut off", 5}};
  for (const auto& [what, rate] : kIn100000) {
    // Chance counts for more in a short run.
    const double expected = rate * seeds / 100000, ceiling = expected + 3 * std::sqrt(expected) + 2;
    const auto count = notes.find(what);
    if (count != notes.end() && count->second > ceiling) return what;
  }
  return "";
}

std::string ReplayCommand(uint64_t seed, const Options& options) {
  return "bazel/run run //src/cpp/sim:simulate -- --seeds 1 --first " + std::to_string(seed) +
         (options.large ? " --large" : "") + (options.contests ? " --contests" : "") +
         (options.queues ? " --queues" : "") + (options.jobs ? " --jobs" : "") + " --trace";
}

}  // namespace rpg::sim
