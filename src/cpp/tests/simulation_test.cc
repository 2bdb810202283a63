#include "sim/simulation.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace rpg::sim {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr uint64_t kSeeds = 1000;
#else
constexpr uint64_t kSeeds = 2000;
#endif

// A run that no longer reaches these would pass without proving much.
constexpr const char* kRare[] = {"actor killed",
                                 "bundle displaced",
                                 "carrier given back",
                                 "fence",
                                 "drain ended early",
                                 "id renewed",
                                 "removed during an attempt",
                                 "shape shared",
                                 "stray removed",
                                 "beacon",
                                 "bundle transferred",
                                 "transfer given up",
                                 "hand-over lost",
                                 "queue held up",
                                 "bundle preempted",
                                 "bundle moved",
                                 "victim spared",
                                 "victim's carrier promised",
                                 "id passed to a successor",
                                 "bundle leaves a draining node",
                                 "notice shortened",
                                 "id reused",
                                 "bundle leaves a cordoned node"};

TEST(Simulation, KeepsEveryPromiseUnderFaults) {
  std::map<std::string, uint64_t> notes;
  const auto reached = [&](const char* rare) { return notes[rare] > 0; };
  // Any change to the core changes which seeds reach them.
  uint64_t seed = 0;
  while (seed < kSeeds ||
         (seed < 3 * kSeeds && !std::all_of(std::begin(kRare), std::end(kRare), reached))) {
    const Result result = Simulate(++seed);
    ASSERT_EQ(result.failure, "") << "Replay: " << ReplayCommand(seed);
    for (const auto& [what, count] : result.notes) notes[what] += count;
  }
  EXPECT_EQ(OverItsCeiling(notes, seed), "");
  for (const char* rare : kRare) EXPECT_TRUE(reached(rare)) << rare;
}

// In these, a younger gang's carriers are on their way to the room that an older one's probe gets.
TEST(Simulation, KeepsAProbesRoomFromCarriersThatAreBeingCreated) {
  for (uint64_t seed : {377104, 651872})
    EXPECT_EQ(Simulate(seed).failure, "") << "Replay: " << ReplayCommand(seed);
}

// In this one, a bundle is preempted while its move by hand waits at its queue's limit.
TEST(Simulation, AdmitsTheSuccessorOfAMoveThatBecomesAPreemption) {
  Options options;
  options.queues = true;
  EXPECT_EQ(Simulate(17700, options).failure, "") << "Replay: " << ReplayCommand(17700, options);
}

TEST(Simulation, GivesTheRoomToTheRightBatchInEveryContest) {
  const Options contests{false, false, true};
  for (uint64_t seed = 1; seed <= kSeeds / 4; ++seed)
    ASSERT_EQ(Simulate(seed, contests).failure, "") << "Replay: " << ReplayCommand(seed, contests);
}

TEST(Simulation, KeepsTheRulesOfQueues) {
  std::map<std::string, uint64_t> notes;
  const Options queues{false, false, false, true};
  const auto rares = {"bundle reclaimed", "queue at its limit", "minimum beyond the guarantee",
                      "drain cut short for a queue"};
  const auto reached = [&](const char* rare) { return notes[rare] > 0; };
  for (uint64_t seed = 1;
       seed <= kSeeds / 4 || (seed <= kSeeds && !std::all_of(rares.begin(), rares.end(), reached));
       ++seed) {
    const Result result = Simulate(seed, queues);
    ASSERT_EQ(result.failure, "") << "Replay: " << ReplayCommand(seed, queues);
    for (const auto& [what, count] : result.notes) notes[what] += count;
  }
  for (const char* rare : rares) EXPECT_TRUE(reached(rare)) << rare;
}

TEST(Simulation, KeepsAJobWithinItsLimit) {
  std::map<std::string, uint64_t> notes;
  for (uint64_t seed = 1; seed <= kSeeds / 5; ++seed) {
    const Options jobs{false, false, false, /*queues=*/seed % 2 == 0, true};
    const Result result = Simulate(seed, jobs);
    ASSERT_EQ(result.failure, "") << "Replay: " << ReplayCommand(seed, jobs);
    for (const auto& [what, count] : result.notes) notes[what] += count;
  }
  for (const char* rare : {"job's bundle admitted", "bundle back under its old index"})
    EXPECT_GT(notes[rare], 0u) << rare;
}

TEST(Simulation, ReplaysASeedExactly) {
  const auto trace = [] {
    testing::internal::CaptureStdout();
    Simulate(7, {false, true});
    return testing::internal::GetCapturedStdout();
  };
  const std::string first = trace();
  EXPECT_GT(first.size(), 1000u);
  EXPECT_TRUE(first == trace());
}

}  // namespace
}  // namespace rpg::sim
