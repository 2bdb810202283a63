#include <cmath>

#include "tests/story.h"

namespace rpg {
namespace {

using Resizing = Story;

TEST_F(Resizing, AnAddIsStoredBeforeItIsAnsweredOrActedOn) {
  Begin({{'a', 4}}, {Cpus(1)});
  EXPECT_EQ(Add({Cpus(1)}), "store; reply added 1; create c1 @a");
  EXPECT_EQ(Done("create c1"), "read c1");
  EXPECT_EQ(Table(), "0:READY@a 1:PENDING");
  EXPECT_EQ(Seen("c1", NativeState::kPlaced, "a"), "store");
  EXPECT_EQ(Table(), "0:READY@a 1:READY@a");
}

TEST_F(Resizing, ARemovalTouchesOnlyItsCarrierAndItsIndexIsNotReused) {
  Begin({{'a', 4}}, {Cpus(1), Cpus(1)});
  EXPECT_EQ(Remove({1}), "store; reply removed 1; remove c1");
  EXPECT_EQ(Remove({1}), "store; reply");
  EXPECT_EQ(Add({Cpus(1)}), "store; reply added 2; create c2 @a");
}

TEST_F(Resizing, OneBadIndexRefusesTheWholeRemoval) {
  Begin({{'a', 4}}, {Cpus(1), Cpus(1)});
  EXPECT_EQ(Remove({0, 7}), "refuse");
  EXPECT_EQ(reply_.refusal, Refusal::kInvalidIndex);
  EXPECT_EQ(reply_.message,
            "Invalid bundle index 7: the group never had it. The group's bundles are 0-1.");
  EXPECT_EQ(Table(), "0:READY@a 1:READY@a");
}

TEST_F(Resizing, IsRefusedUntilTheFirstBundlesArePlaced) {
  Begin({{'a', 1}}, {Cpus(2)});
  EXPECT_EQ(Add({Cpus(1)}), "refuse");
  EXPECT_EQ(reply_.refusal, Refusal::kGroupScheduling);
}

TEST_F(Resizing, IsRefusedPastTheLimitOrUnderAnotherManagersName) {
  Begin({{'a', 1}}, {Cpus(1)});
  EXPECT_EQ(Add(std::vector<BundleSpec>(10000, Cpus(1))), "refuse");
  EXPECT_EQ(reply_.refusal, Refusal::kLimit);
  EXPECT_EQ(Ask(RemoveGroup{kGroup, "serve"}), "refuse");
  EXPECT_EQ(reply_.refusal, Refusal::kManaged);
  EXPECT_EQ(Remove({0}, NAN), "refuse");
}

TEST_F(Resizing, RemovingTheGroupIsAnsweredOnceItsNameIsFree) {
  Begin({{'a', 4}}, {Cpus(1)});
  EXPECT_EQ(Ask(RemoveGroup{kGroup, ""}), "store; remove c0; remove anchor");
  EXPECT_EQ(Done("remove anchor"), "read anchor");
  EXPECT_EQ(Seen("anchor", NativeState::kRemoved, "a"), "reply");
  EXPECT_EQ(Add({Cpus(1)}), "refuse");
  EXPECT_EQ(reply_.refusal, Refusal::kGroupRemoved);
}

TEST_F(Resizing, TheGroupGoesWithItsAnchor) {
  Begin({{'a', 4}}, {Cpus(1)});
  EXPECT_EQ(Restart(), "recount; read anchor");
  Seen("anchor", NativeState::kAbsent);
  EXPECT_TRUE(group().removed());
  EXPECT_EQ(Done("remove c0"), "read c0");
}

// A process has found the anchor, but the service has no table for it.
class UnknownGroup : public Story {
 protected:
  void SetUp() override {
    Restart();
    ASSERT_EQ(Join('1'), "read anchor");
  }
};

TEST_F(UnknownGroup, IsCalledRemovedOnceItsAnchorIsGone) {
  EXPECT_EQ(Failed("read anchor"), "");
  EXPECT_EQ(After(250), "read anchor");
  EXPECT_EQ(Seen("anchor", NativeState::kRemoved), "reply");
  EXPECT_EQ(reply_.table.value().update.group.state, GroupState::kRemoved);
}

TEST_F(UnknownGroup, IsWaitedForWhileItsAnchorLives) {
  EXPECT_EQ(Seen("anchor", NativeState::kPlaced, "a"), "");
  CreateGroup request{kGroup, {}, {}, {}};
  request.settings.job_id = kJob;
  EXPECT_EQ(Ask(request), "store; reply; reply; read anchor");
  EXPECT_EQ(reply_.table.value().update.group.state, GroupState::kCreated);
}

TEST_F(UnknownGroup, IsNoLongerLookedForOnceTheCallerHasGone) {
  Seen("anchor", NativeState::kPlaced, "a");
  Tell(Abandon{last_call_, kGroup});
  EXPECT_EQ(After(250), "");
}

using RequestIds = Story;

TEST_F(RequestIds, ARetryAppliesOnceEvenAcrossARestart) {
  Begin({{'a', 4}}, {});
  Add({Cpus(1), Cpus(1)}, "once");
  EXPECT_EQ(Add({Cpus(1), Cpus(1)}, "once"), "reply added 0-1");
  now_ms_ += 30000;
  Restart();
  EXPECT_EQ(Add({Cpus(1), Cpus(1)}, "once"), "reply added 0-1");
  EXPECT_EQ(Table(), "0:PENDING 1:PENDING");
}

TEST_F(RequestIds, ARetryOfARequestThatChangedNothingChangesNothing) {
  Begin({{'a', 4}}, {Cpus(1)});
  const Resize one{kGroup, "one", "", 0, 1, {}, 0, {}};
  EXPECT_EQ(Ask(one), "store; reply");
  Add({Cpus(1)});
  EXPECT_EQ(Ask(one), "reply");
}

TEST_F(RequestIds, AreForgottenAfterAMinute) {
  Begin({{'a', 4}}, {});
  Add({Cpus(1)}, "old");
  now_ms_ += 61000;
  Add({Cpus(1)});
  Add({Cpus(1)}, "old");
  EXPECT_EQ(reply_.change.value().added, std::vector<uint32_t>{2});
}

using ResizeToCount = Story;

TEST_F(ResizeToCount, CountsOneShapeAndRemembersItAtZero) {
  Begin({{'a', 8}}, {Cpus(1), Cpus(2), Cpus(1)});
  EXPECT_EQ(ResizeTo(1), "refuse");
  EXPECT_EQ(ResizeTo(0, Cpus(1).parts[0]), "store; reply removed 0, 2; remove c0; remove c2");
  EXPECT_EQ(ResizeTo(0), "store; reply removed 1; remove c1");
  ResizeTo(1);
  EXPECT_EQ(*group().bundles().at(3).record.spec, Cpus(2));
}

TEST_F(ResizeToCount, UsesWhatItCanGet) {
  Begin({{'a', 2}}, {Cpus(1)});
  ResizeTo(3);
  Obey();
  EXPECT_EQ(Table(), "0:READY@a 1:READY@a 2:PENDING");
}

TEST_F(ResizeToCount, DropsPendingBundlesThenIdleOnes) {
  Begin({{'a', 3}}, {Cpus(1), Cpus(1), Cpus(1)});
  Add({Cpus(1)});
  Join('1');
  const Report busy{kGroup, WorkerId('1'), 1, version(), {0, 2, 3}, {}};
  ResizeTo(3, {}, busy);
  EXPECT_EQ(reply_.change.value().removed, std::vector<uint32_t>{3});
  ResizeTo(2);
  EXPECT_EQ(reply_.change.value().removed, std::vector<uint32_t>{1});
}

TEST_F(ResizeToCount, FreesANodeWhenItCan) {
  Begin({{'a', 2}, {'b', 1}}, {Cpus(1), Cpus(1), Cpus(1)}, Strategy::kSpread);
  ASSERT_EQ(Table(), "0:READY@b 1:READY@a 2:READY@a");
  EXPECT_EQ(ResizeTo(2), "store; reply removed 0; remove c0");
}

class MovingToNodes : public Story {
 protected:
  // Left to itself, a move would take the tightest fit, which is b.
  void SetUp() override {
    Begin({{'a', 2}, {'b', 3}, {'c', 8}, {'d', 1}}, {Cpus(2)});
    ASSERT_EQ(Table(), "0:READY@a");
  }

  void MoveTo(char node) {
    Ask(MoveBundles{kGroup, std::to_string(last_call_), 0, {0}, 0, "", {NodeId(node)}});
  }
};

TEST_F(MovingToNodes, GoesThere) {
  MoveTo('c');
  Obey();
  EXPECT_EQ(Table(), "1:READY@c");
}

TEST_F(MovingToNodes, IsRefusedIfTheyHaveNoRoom) {
  for (char node : {'a', 'd', 'e'}) {
    MoveTo(node);
    EXPECT_EQ(Table(), "0:READY@a");
  }
}

using Waits = Story;

TEST_F(Waits, EndsWhenTheNamedBundlesAreReady) {
  Begin({{'a', 2}}, {Cpus(1)});
  Add({Cpus(1)});
  Add({Cpus(9)});
  EXPECT_EQ(Ask(WaitReady{kGroup, 0, true, {1}}), "");
  EXPECT_EQ(Ask(WaitReady{kGroup, 0, false, {}, true, 1}), "reply ready");
  EXPECT_EQ(Ask(WaitReady{kGroup, 0, false, {}, false, 0, true}), "reply");
  Done("create c1");
  EXPECT_EQ(Seen("c1", NativeState::kPlaced, "a"), "store; reply ready");
}

TEST_F(Waits, IsRefusedWhenItsBundleIsRemovedUnlessAbandoned) {
  Begin({{'a', 1}}, {Cpus(1)});
  Add({Cpus(1)});
  Ask(WaitReady{kGroup, 0, true, {1}});
  Ask(WaitReady{kGroup, 0, true, {1}});
  Tell(Abandon{last_call_, kGroup});
  EXPECT_EQ(Remove({1}), "store; reply removed 1; refuse");
}

class Events : public Story {
 protected:
  Update Since(uint64_t since) {
    GetGroup request;
    request.group_id = kGroup;
    request.since = since;
    Ask(request);
    return reply_.table.value().update;
  }
  void Churn(int times) {
    for (int i = 0; i < times; ++i) {
      Add({Cpus(9)});
      Remove({group().record().next_index - 1});
    }
  }
};

TEST_F(Events, ComeInOrderWithoutAGapAcrossARestart) {
  Begin({{'a', 4}}, {Cpus(1)});
  const uint64_t before = version();
  Add({Cpus(1)});
  Obey();
  Remove({0});
  Restart();
  const Update update = Since(before);
  EXPECT_FALSE(update.whole);
  std::vector<std::tuple<uint64_t, uint32_t, BundleState>> events;
  for (const auto& each : update.bundles) events.emplace_back(each.version, each.index, each.state);
  EXPECT_EQ(events, (decltype(events){{before + 1, 1, BundleState::kPending},
                                      {before + 2, 1, BundleState::kReady},
                                      {before + 3, 0, BundleState::kRemoved}}));
}

TEST_F(Events, AReaderThatFellBehindGetsAWholeTable) {
  Begin({{'a', 4}}, {Cpus(1)});
  const uint64_t before = version();
  Churn(600);
  EXPECT_TRUE(Since(before).whole);
  EXPECT_EQ(Since(before).bundles.size(), 1u);
  EXPECT_FALSE(Since(version() - 900).whole);
}

TEST_F(Events, TheJournalAndTheTableDoNotGrowWithHistory) {
  Begin({{'a', 4}}, {Cpus(1)});
  Churn(1200);
  EXPECT_TRUE(journal_.front().compaction);
  EXPECT_EQ(group().bundles().size(), 1001u);
  const uint64_t before = version();
  Restart();
  EXPECT_EQ(version(), before);
  EXPECT_EQ(Table(), "0:READY@a");
  Add({Cpus(1)});
  EXPECT_EQ(reply_.change.value().added, std::vector<uint32_t>{1201});
}

TEST_F(Events, AForgottenGroupCannotComeBackAndSpoilTheJournal) {
  Begin({{'a', 4}}, {});
  const auto create = [this](int number) {
    CreateGroup request{
        MakeGroupId(std::to_string(100000000000 + number), kJob, false), {}, {}, {}};
    request.settings.job_id = kJob;
    Ask(request);
  };
  for (int i = 0; i < 101; ++i) {
    create(i);
    Seen("anchor", NativeState::kAbsent);
  }
  Look();
  create(0);
  EXPECT_EQ(reply_.refusal, Refusal::kGroupRemoved);
  Restart();
}

class Explaining : public Story {
 protected:
  Explanation Why(const std::vector<BundleSpec>& bundles) {
    Add(bundles);
    Obey();
    EXPECT_EQ(Ask(Explain{kGroup}), "") << "it should wait for a new reading";
    Obey();
    return reply_.explain.value().explanations.at(0);
  }
};

TEST_F(Explaining, SaysWhenNoNodeIsLargeEnough) {
  Begin({{'a', 4}}, {});
  EXPECT_EQ(Why({Cpus(5)}).text,
            "no node is large enough: it needs 5 of 'CPU', and the most that a node has is 4. Add "
            "a larger node, or ask for less.");
}

TEST_F(Explaining, BlamesTheSelector) {
  Begin({{'a', 4}}, {});
  EXPECT_EQ(Why({Cpus(1, {{"zone", "x"}})}).obstacle, Obstacle::kSelector);
}

TEST_F(Explaining, BlamesTheStrategy) {
  Begin({{'a', 4}}, {Cpus(1)}, Strategy::kStrictSpread);
  EXPECT_EQ(Why({Cpus(1)}).obstacle, Obstacle::kStrategy);
}

TEST_F(Explaining, BlamesADrainingNode) {
  Begin({{'a', 4}}, {});
  nodes_['a'].draining = true;
  Look();
  EXPECT_EQ(Why({Cpus(1)}).obstacle, Obstacle::kDraining);
}

TEST_F(Explaining, BlamesBusyNodes) {
  Begin({{'a', 4}}, {Cpus(3)});
  EXPECT_EQ(Why({Cpus(2)}).obstacle, Obstacle::kBusy);
}

TEST_F(Explaining, BlamesTheBatchOnceForBundlesThatAreAlike) {
  Begin({{'a', 4}}, {});
  const Explanation why = Why({Cpus(3), Cpus(3)});
  EXPECT_EQ(why.obstacle, Obstacle::kBatch);
  EXPECT_EQ(why.indexes, (std::vector<uint32_t>{0, 1}));
}

}  // namespace
}  // namespace rpg
