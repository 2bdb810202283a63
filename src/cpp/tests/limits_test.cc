#include "core/placement/probe_budget.h"
#include "model/shapes.h"
#include "tests/story.h"

namespace rpg {
namespace {

// About 57 kB, and true of no node.
Labels ThousandNodes(int variant = 0) {
  std::string ids;
  for (int i = 0; i < 1000; ++i) {
    ids += (i ? "," : "") + std::to_string(1000000 + 1000 * variant + i) + std::string(49, 'a');
  }
  return {{kNodeIdLabel, "in(" + ids + ")"}};
}

class Large : public Story {
 protected:
  void SetUp() override { Begin({{'a', 4}}, {}); }
  size_t StoredBytes() const {
    size_t bytes = 0;
    for (const Entry& entry : journal_) {
      for (const Change& change : entry.changes) {
        bytes += SelectorBytes(change.group.last_spec);
        for (const BundleSpec& spec : change.shapes) bytes += SelectorBytes(spec);
        for (const BundleRecord& record : change.bundles) bytes += SelectorBytes(*record.spec);
      }
    }
    return bytes;
  }
};

TEST_F(Large, AShapeIsStoredAndSentOnceAndSurvivesARestart) {
  ResizeTo(1900, {{{"CPU", 1}}, ThousandNodes()});
  ResizeTo(5000);
  EXPECT_LT(StoredBytes(), 120000u);
  Remove({0, 1}, 0);
  Restart();
  Obey();
  GetGroup read;
  read.group_id = kGroup;
  Ask(read);
  Update update = reply_.table.value().update;
  ASSERT_EQ(update.shapes.size(), 1u);
  EXPECT_EQ(SelectorBytes(*update.bundles.back().spec), 0u);
  ASSERT_TRUE(RestoreShapes(update.bundles, update.shapes));
  EXPECT_EQ(update.bundles.size(), 4998u);
  EXPECT_EQ(*update.bundles.back().spec, Cpus(1, ThousandNodes()));
}

TEST_F(Large, TheJournalDoesNotGrowWithResizesOfALargeShape) {
  for (int i = 0; i < 300; ++i) {
    ResizeTo(2 - i % 2, {{{"CPU", 1}}, ThousandNodes()});
    ASSERT_LT(StoredBytes(), 1u << 20);
  }
}

TEST_F(Large, ProbesStayWithinTheirBudgetAndTheOthersFollowWhenThoseGo) {
  ResizeTo(200, {{{"CPU", 1}}, ThousandNodes()});
  Obey();
  Look();
  size_t shown = 0;
  for (uint32_t number : group().probes())
    shown += specs_.at("p" + std::to_string(number)).parts.size();
  EXPECT_EQ(shown, 4u + 31);  // The next beacon would pass 36 copies of the selector.
  ResizeTo(0);
  Obey();
  ResizeTo(1);
  Obey();
  Look();
  Obey();
  EXPECT_EQ(group().probes().size(), 1u);
}

TEST_F(Large, DistinctShapesAreRefusedPastTheGroupsLimitUntilSomeAreRemoved) {
  int added = 0;
  while (Add({Cpus(1, ThousandNodes(added))}) != "refuse") ASSERT_LT(++added, 100);
  EXPECT_EQ(added, 73);
  EXPECT_PRED2(Has, reply_.message, "4 MiB in a group");
  EXPECT_PRED2(Has, Add({Cpus(1, ThousandNodes(0)), Cpus(1, {{"zone", "a"}})}), "added");
  Remove({1});
  EXPECT_EQ(SelectorBytes(*group().At(1).record.spec), 0u);
  EXPECT_PRED2(Has, Add({Cpus(1, ThousandNodes(added))}), "added");
}

TEST_F(Large, ABatchOrBundleThatIsTooLargeIsRefused) {
  EXPECT_EQ(Add(std::vector(150, Cpus(1, ThousandNodes()))), "refuse");
  EXPECT_PRED2(Has, reply_.message, "8 MiB");
  Labels five;
  for (const char* key : {"a", "b", "c", "d", "e"}) five[key] = ThousandNodes().begin()->second;
  EXPECT_EQ(ResizeTo(1, {{{"CPU", 1}}, five}), "refuse");
  EXPECT_PRED2(Has, reply_.message, "256 KiB");
  Amounts names;
  for (char letter : {'a', 'b', 'c'}) names[std::string(1000, letter)] = 1;
  EXPECT_EQ(ResizeTo(1, {names, {}}), "refuse");
  EXPECT_PRED2(Has, reply_.message, "2 KiB");
}

TEST_F(Large, ALastShapeIsStoredOnceAndSurvivesARestart) {
  ResizeTo(1, {{{"CPU", 1}}, ThousandNodes()});
  ResizeTo(0);
  const size_t before = StoredBytes();
  Add({Cpus(1)});
  EXPECT_EQ(StoredBytes(), before);
  Restart();
  EXPECT_EQ(group().record().last_spec, Cpus(1, ThousandNodes()));
}

TEST_F(Large, ManyResourcesOrShortValuesCountForTheMemoryThatTheyTake) {
  Amounts many;
  for (int i = 0; i < 64; ++i) many["r" + std::to_string(i)] = 1;
  EXPECT_EQ(ResizeTo(6251, {many, {}}), "refuse");
  EXPECT_PRED2(Has, reply_.message, "100000 in all");
  std::string values = "in(0";
  for (int i = 1; i < 10000; ++i) values += "," + std::to_string(i);
  int added = 0;
  while (Add({Cpus(1, {{"k" + std::to_string(added), values + ")"}})}) != "refuse") {
    ASSERT_LT(++added, 100);
  }
  EXPECT_EQ(added, 7);
}

TEST(ProbeBudgetTest, AFewGroupsCannotKeepAnothersFirstProbeOut) {
  const auto group = [](int n) {
    return MakeGroupId(std::to_string(100000000000 + n), "01000000", false);
  };
  ProbeBudget budget;
  for (int n = 0; n < 4; ++n) budget.Take(ProbeId(group(n), 0), 8 << 20);
  EXPECT_FALSE(budget.Allows(group(4), 1 << 20));
  EXPECT_TRUE(budget.Allows(group(4), 57000));
}

class ClusterLimits : public Large {
 protected:
  // The job's id is a number too. Returns why it was refused.
  std::string Create(int number, int job, const std::vector<BundleSpec>& bundles,
                     bool managed = false) {
    const std::string job_id = std::to_string(10000000 + job);
    CreateGroup request{
        MakeGroupId(std::to_string(100000000000 + number), job_id, managed), {}, bundles, {}};
    request.settings.name = "g" + std::to_string(number);
    request.settings.job_id = job_id;
    request.settings.manager = managed ? "serve" : "";
    Ask(request);
    return reply_.message;
  }
};

TEST_F(ClusterLimits, AllGroupsShareThem) {
  std::vector<BundleSpec> shapes;
  for (int i = 0; i < 50; ++i) shapes.push_back(Cpus(1, ThousandNodes(i)));
  for (int i = 0; i < 4; ++i) ASSERT_EQ(Create(i, i, shapes), "");
  EXPECT_PRED2(Has, Create(4, 4, shapes), "16 MiB in a cluster");
  const BundleSpec wide{std::vector<Part>(1000, {{{"CPU", 9}}, {}})};
  for (int i = 0; i < 98; ++i) ASSERT_EQ(Create(10 + i, 10 + i, {wide}, true), "");
  EXPECT_PRED2(Has, Create(200, 200, {wide}, true), "100000 in all");
}

TEST_F(ClusterLimits, OneJobsWaitingBundlesLeaveHalfAndARefusalNamesWhoHasThem) {
  const BundleSpec wide{std::vector<Part>(1000, {{{"CPU", 9}}, {}})};
  int groups = 0;
  while (Create(groups, 1, {wide}, true).empty()) ASSERT_LT(++groups, 100);
  EXPECT_EQ(groups, 50);
  EXPECT_PRED2(Has, reply_.message, "Job 10000001 has 50000, of which 50000 wait");
  EXPECT_PRED2(Has, reply_.message, "its largest group is 'g0' (priority 0)");
  EXPECT_PRED2(Has, ResizeTo(10000, {{{"CPU", 1}}, {}}), "added");
}

}  // namespace
}  // namespace rpg
