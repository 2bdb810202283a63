#include "core/policy/shares.h"
#include "sim/fair_shares.h"
#include "sim/world.h"
#include "tests/story.h"

namespace rpg {
namespace {

Queue Team(const std::string& name, Amounts guarantee, Amounts limit = {}) {
  return {name, std::move(guarantee), std::move(limit), 1, 0, 300};
}

TEST(Shares, AreThoseOfAPlainReference) {
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    sim::Random random(seed);
    const auto any_amount = [&](int64_t most) { return random.Between(0, 4 * most) / 4.0; };
    std::vector<Queue> settings;
    Amounts demands{{kDefaultQueue, any_amount(10)}};
    for (auto i = random.Between(1, 8); i > 0; --i) {
      const double guarantee = random.Chance(0.3) ? 0 : any_amount(6);
      Queue& queue = settings.emplace_back(Team(
          i == 1 && random.Chance(0.3) ? kDefaultQueue : std::to_string(i), {{"GPU", guarantee}}));
      if (i == 1 && settings.size() > 1 && random.Chance(0.5)) queue.guarantee.clear();
      if (random.Chance(0.3)) queue.limit["GPU"] = guarantee + any_amount(5);
      queue.weight = random.Pick<double>({0.1, 1, 1, 3, 1000});
      queue.priority = random.Between(-1, 1);
      demands[queue.name] = random.Chance(0.2) ? 0 : any_amount(20);
    }
    const double capacity = any_amount(40);
    Queues queues;
    queues.Replace(settings);
    queues.SetCapacity(Resources::Reported({{"GPU", capacity}}));
    for (auto& [name, account] : queues.accounts())
      account.Shift(Resources::Reported({{"GPU", demands[name]}}), {}, {true});
    ShareOut(queues);
    Resources all;
    for (const auto& [name, fair] : sim::FairShares(settings, "GPU", capacity, demands)) {
      const Account& account = queues.accounts().at(name);
      ASSERT_NEAR(account.entitled.ToAmounts()["GPU"], fair.entitled, sim::kSlip) << seed;
      ASSERT_NEAR(account.share.ToAmounts()["GPU"], fair.share, sim::kSlip) << seed;
      all.Add(account.share);
    }
    ASSERT_TRUE(queues.capacity().Covers(all)) << seed;
  }
}

class WithQueues : public Story {
 protected:
  void Join(const char* queue) {
    Ask(Configure{kGroup, queue, "", 0, {{}, true, {}, {}, {}, queue}});
  }
  void Hold(int seconds) {
    for (const int64_t until_ms = now_ms_ + 1000 * seconds; now_ms_ < until_ms;) Look();
  }
  UsageRow Take() {
    Ask(TakeUsage{});
    return reply_.usage.value().rows.at(0);
  }
};

TEST_F(WithQueues, UsageIsSplitAtTheGuarantee) {
  Begin({{'a', 12}}, std::vector(12, Cpus(1)));
  Ask(SetQueues{{Team("batch", {{"CPU", 4}})}});
  Join("batch");
  Take();
  Hold(3600);
  Remove({8, 9, 10, 11});
  Obey();
  Hold(3600);
  const UsageRow row = Take();
  EXPECT_EQ(row.queue + " " + row.resource, "batch CPU");
  EXPECT_NEAR(row.held / 3600, 20, 0.01);
  EXPECT_NEAR(row.borrowed / 3600, 12, 0.01);
  EXPECT_EQ(row.idle, row.held);
}

TEST_F(WithQueues, ARefusalOrADryRunChangesNothing) {
  Begin({{'a', 12}}, {Cpus(6)});
  EXPECT_EQ(Ask(Configure{kGroup, "1", "", 0, {{}, {}, {}, {}, {}, "batch"}}), "refuse");
  Ask(SetQueues{{Team("batch", {{"CPU", 4}})}});
  Join("batch");
  const size_t stored = journal_.size();
  EXPECT_EQ(Ask(SetQueues{{Team("other", {})}}), "refuse");
  EXPECT_TRUE(Has(reply_.message, "Cannot remove queue 'batch'")) << reply_.message;
  EXPECT_EQ(Ask(SetQueues{{Team("batch", {{"CPU", 4}}, {{"CPU", 3}})}}), "refuse");
  Ask(SetQueues{{Team("batch", {}, {{"CPU", 2}})}, /*dry_run=*/true});
  EXPECT_EQ(reply_.queues.value().queues.at(0).share, (Amounts{{"CPU", 2}}));
  EXPECT_EQ(journal_.size(), stored);
  for (bool restarted : {false, true}) {
    if (restarted) Restart(), Obey();
    Ask(ListQueues{});
    const auto& queues = reply_.queues.value().queues;
    EXPECT_EQ(queues.at(0).share, (Amounts{{"CPU", 6}}));
    EXPECT_EQ(queues.at(1).guarantee, (Amounts{{"CPU", 8}}));
  }
}

TEST_F(WithQueues, ADryRunStopsAtTheLimit) {
  Begin({{'a', 12}}, {Cpus(1)});
  Ask(SetQueues{{Team("batch", {}, {{"CPU", 4}})}});
  Join("batch");
  for (int i = 0; i < 2; ++i) {
    Ask(Preview{kGroup, {}, Resize{kGroup, "", "", 0, 10}});
    EXPECT_EQ(reply_.preview.value().would_wait, 6u);
  }
  ResizeTo(10);
  Obey();
  EXPECT_EQ(group().Count(BundleState::kReady), 4u);
}

}  // namespace
}  // namespace rpg
