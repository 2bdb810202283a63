#include "tests/story.h"

namespace rpg {
namespace {

using Batches = Story;

TEST_F(Batches, TurnReadyTogether) {
  Begin({{'a', 4}}, {});
  EXPECT_EQ(Add({Cpus(1), Cpus(2)}), "store; reply added 0-1; create c0 @a; create c1 @a");
  Done("create c0");
  Done("create c1");
  EXPECT_EQ(Seen("c0", kPlaced, "a"), "");
  EXPECT_EQ(Seen("c1", kPlaced, "a"), "store");
  EXPECT_EQ(Table(), "0:READY@a 1:READY@a");
}

TEST_F(Batches, StayPackedThoughAReadingCountsACarrierBeforeItListsIt) {
  Begin({{'a', 4}, {'b', 8}}, {});
  Add({Cpus(2)});
  Done("create c0");
  nodes_['a'].available["CPU"] = 2;
  Look();
  Add({Cpus(2)});
  Look();
  nodes_['a'].available["CPU"] = 4;  // From now on the story subtracts the carrier itself.
  Seen("c0", kPlaced, "a");
  Obey();
  EXPECT_EQ(Table(), "0:READY@a 1:READY@a");
}

TEST_F(Batches, StayPackedThoughAnotherTenantHasJustFilledTheirNode) {
  Begin({{'a', 2}, {'b', 4}, {'c', 8}}, {});
  After(500);
  nodes_['a'].available["CPU"] = 0;
  EXPECT_EQ(Add({Cpus(1), Cpus(1)}), "store; reply added 0-1");
  Obey();
  EXPECT_EQ(Table(), "0:READY@b 1:READY@b");
}

class FirstChoice : public Story {
 protected:
  void SetUp() override { Begin({{'a', 4}, {'b', 2}}, {Cpus(3)}); }
  void AddOnB() {
    Ask(AddBundles{kGroup, std::to_string(last_call_), "", 0, {Cpus(1)}, {NodeId('b')}});
  }
};

TEST_F(FirstChoice, IsGivenUpOnlyOnANewReading) {
  nodes_['b'].available["CPU"] = 0;
  Look();
  nodes_['b'].available["CPU"] = 1;
  AddOnB();
  Obey();
  AddOnB();
  Obey();
  EXPECT_EQ(Table(), "0:READY@a 1:READY@b 2:READY@a");
}

TEST_F(FirstChoice, IsNotGivenUpOnAReadingThatCountsACarrierTwice) {
  AddOnB();
  Done("create c1");
  nodes_['b'].available["CPU"] = 1;
  Look();
  AddOnB();
  Look();
  nodes_['b'].available["CPU"] = 2;
  Seen("c1", kPlaced, "b");
  Obey();
  EXPECT_EQ(Table(), "0:READY@a 1:READY@b 2:READY@b");
}

TEST_F(Batches, OneFollowsASiblingThatRayHasPutElsewhere) {
  Begin({{'a', 2}, {'b', 4}, {'c', 8}}, {});
  After(500);
  nodes_['a'].available["CPU"] = 0;
  EXPECT_EQ(Add({Cpus(1)}), "store; reply added 0; create c0 @a");
  EXPECT_EQ(Add({Cpus(1)}), "store; reply added 1");
  Done("create c0");
  Look();
  Look();
  Seen("c0", kPlaced, "c");
  Obey();
  EXPECT_EQ(Table(), "0:READY@c 1:READY@c");
}

TEST_F(Batches, OneThatHasKeptRoomOnADrainingNodeStillGetsTheRest) {
  Begin({{'a', 4}, {'b', 2}}, {});
  Add({Cpus(4), Cpus(2)});
  Look();
  UseUndecided(0);
  Done("create c0");
  Seen("c0", kPlaced, "a");
  nodes_['a'].draining = true;
  nodes_['b'].available["CPU"] = 0;
  Done("create c1");
  Look();
  Seen("c1", kAbsent);
  Obey();
  ASSERT_EQ(Table(), "0:PENDING 1:PENDING");
  nodes_['b'].available["CPU"] = 2;
  Look();
  Obey();
  EXPECT_EQ(Table(), "0:READY@a 1:READY@b");
}

TEST_F(Batches, OneThatDoesNotFitWaitsAsAProbeAndThenTakesItsRoom) {
  Begin({{'a', 3}}, {});
  EXPECT_EQ(Add({Cpus(2), Cpus(2)}), "store; reply added 0-1");
  EXPECT_EQ(Look(), "store; create p0");
  Done("create p0");
  nodes_['b'] = {NodeId('b'), {}, {{"CPU", 2}}, {{"CPU", 0}}};
  EXPECT_EQ(Seen("p0", kPlaced, "ab"), "");
  EXPECT_EQ(Look(), "store; remove p0");
  Done("remove p0");
  EXPECT_EQ(Seen("p0", kRemoved, "ab"), "");
  nodes_['b'].available["CPU"] = 2;
  Obey();
  EXPECT_TRUE(Table() == "0:READY@a 1:READY@b" || Table() == "0:READY@b 1:READY@a") << Table();
  EXPECT_EQ(group().record().next_probe, 1u);
}

TEST_F(Batches, OneThatThePlannerCannotPackGoesWhereRayPutItsProbe) {
  Begin({{'a', 3}, {'b', 4}}, {});
  Add({Cpus(3), Cpus(2), Cpus(2)});
  ASSERT_EQ(Look(), "store; create p0");
  Done("create p0");
  Seen("p0", kPlaced, "abb");
  nodes_['a'].available["CPU"] = nodes_['b'].available["CPU"] = 0;
  Look();
  nodes_['a'].available = nodes_['a'].total;
  nodes_['b'].available = nodes_['b'].total;
  Obey();
  Look();
  Obey();
  EXPECT_EQ(Table(), "0:READY@a 1:READY@b 2:READY@b");
}

TEST_F(Batches, OneThatNeverFitsHoldsUpNoLaterOne) {
  Begin({{'a', 4}}, {});
  Add({Cpus(9)});
  Obey();
  EXPECT_EQ(Add({Cpus(1)}), "store; reply added 1; create c1 @a");
}

TEST_F(Batches, CancellingPartOfOneChangesItsProbe) {
  Begin({{'a', 4}}, {});
  Add({Cpus(9), Cpus(8), Cpus(8)});
  Obey();
  Remove({0});
  Obey();
  EXPECT_EQ(specs_.at("p1").parts, std::vector<Part>(2, Cpus(8).parts[0]));
  EXPECT_EQ(group().probes(), std::set<uint32_t>{1});
}

TEST_F(Batches, OneThatLosesItsRoomGivesBackOnlyUnusedCarriers) {
  Begin({{'a', 3}}, {});
  Add({Cpus(1), Cpus(1), Cpus(1)});
  EXPECT_EQ(UseUndecided(0), "store; reply");
  for (const std::string name : {"c0", "c1"}) {
    Done("create " + name);
    Seen(name, kPlaced, "a");
  }
  nodes_['a'].available["CPU"] = 2;
  Done("create c2");
  Look();
  Seen("c2", kAbsent);
  EXPECT_EQ(Look(), "store; remove c1");
  Obey();
  EXPECT_EQ(specs_.at("p0").parts.size(), 2u);
}

TEST_F(Batches, ALoneBundleWithoutRivalsIsLeftToThePlanner) {
  backlog_ = {{"GPU"}};
  Begin({{'a', 1}}, {Cpus(1)});
  Add({Cpus(1)});
  Look();
  Look();
  Obey();
  EXPECT_PRED2(Has, specs_.at("p0").name, "beacon");
  nodes_['b'] = {NodeId('b'), {}, {{"CPU", 1}}, {{"CPU", 1}}};
  EXPECT_EQ(Look(), "store; read p0; create c1 @b");
}

TEST_F(Batches, ThoseOfMoreShapesThanThereAreBeaconsStandInLine) {
  Begin({}, {});
  for (int cpus = 1; cpus <= 51; ++cpus) Add({Cpus(cpus)});
  for (int i = 0; i < 4; ++i) Obey();
  EXPECT_EQ(specs_.count("c50"), 1u);
}

TEST_F(Batches, ADisplacedBundleStandsInLineBesideThoseThatItComesBefore) {
  Begin({{'a', 1}}, {Cpus(1)}, Strategy::kStrictSpread);
  CreateRival({Cpus(1)}, 0);
  Obey();
  nodes_.erase('a');
  Look();
  for (int i = 0; i < 3; ++i) Obey();
  EXPECT_TRUE(specs_.at("c0").parts[0].label_selector.empty());
}

TEST_F(Batches, ALoneBundleWithRivalsWaitsAsItsOwnCarrier) {
  backlog_ = {{"CPU"}};
  Begin({{'a', 1}}, {Cpus(1)});
  Add({Cpus(1)});
  EXPECT_EQ(Look(), "create c1");
  Obey();
  Done("await c1");
  EXPECT_EQ(Seen("c1", kPlaced, "b"), "store");
  EXPECT_EQ(Table(), "0:READY@a 1:READY@b");
}

TEST_F(Batches, OneThatLostAHandOverKeepsWhatItGetsForTwoMinutes) {
  Begin({}, {});
  Add({Cpus(1), Cpus(1)});
  Obey();
  nodes_['a'] = {NodeId('a'), {}, {{"CPU", 2}}, {{"CPU", 0}}};
  Done("await p0");
  Seen("p0", kPlaced, "aa");
  for (int i = 0; i < 15 && specs_.count("c1") == 0; ++i) Obey();
  Obey();
  nodes_['b'] = {NodeId('b'), {}, {{"CPU", 1}}, {{"CPU", 1}}};
  Done("await c0");
  Seen("c0", kPlaced, "b");
  Look();
  After(115000);
  EXPECT_FALSE(Has(Look(), "remove"));
  After(5000);
  Look();
  Obey();
  Obey();
  EXPECT_EQ(Table(), "0:PENDING 1:PENDING");
  EXPECT_EQ(specs_.at("p1").parts.size(), 2u);
}

TEST_F(Batches, OnlyTheOldestFourThatAskForTheSameHaveProbes) {
  Begin({}, {});
  for (int i = 0; i < 20; ++i) Add({Cpus(1), Cpus(1)});
  Obey();
  Look();
  size_t probes = 0, bundles_shown = 0;
  for (uint32_t number : group().probes()) {
    const NativeSpec& spec = specs_.at("p" + std::to_string(number));
    probes += Has(spec.name, "probe");
    bundles_shown += spec.parts.size();
  }
  EXPECT_EQ(probes, 4u);
  EXPECT_EQ(bundles_shown, 40u);
}

TEST_F(Batches, AHandOverWithdrawsOnlyTheProbesThatFitItsRoom) {
  Begin({}, {});
  Add({Cpus(1), Cpus(1)});
  Add({Cpus(1), Cpus(1), Cpus(1)});
  Add({Cpus(1), Cpus(0.5)});
  Obey();
  nodes_['a'] = {NodeId('a'), {}, {{"CPU", 2}}, {{"CPU", 0}}};
  Done("await p0");
  Seen("p0", kPlaced, "aa");
  EXPECT_EQ(Look(), "store; read p2");
}

TEST_F(Batches, ThoseThatMustBeApartAreShownAsFarAsTheBudgetGoes) {
  backlog_ = {{"CPU"}};
  Begin({}, {}, Strategy::kStrictSpread);
  Part part = Cpus(1).parts[0];
  for (char key = 'a'; key <= 'z'; ++key) part.label_selector[{key}] = "!" + std::string(60, key);
  ResizeTo(5000, part);
  Obey();
  Look();
  ASSERT_EQ(group().probes().size(), 1u);
  EXPECT_GT(specs_.at("p" + std::to_string(*group().probes().begin())).parts.size(), 500u);
}

TEST_F(Batches, OneThatCouldGoNowhereLeavesItsSiblingInLine) {
  backlog_ = {{"CPU"}};
  Begin({{'a', 2}}, {Cpus(1)}, Strategy::kStrictSpread);
  Add({Cpus(1, {{kNodeIdLabel, NodeId('a')}})});
  Add({Cpus(1)});
  Look();
  EXPECT_EQ(Look(), "create c2");
  Obey();
  for (int i = 0; i < 5; ++i) EXPECT_EQ(Look(), "");
}

TEST(BackOffs, ANodeThatKeepsRefusingIsLeftOutUntilItsRoomChanges) {
  Context context;
  ClusterCache cluster(context);
  const auto show = [&](const Amounts& available) {
    cluster.Replace({1, {{NodeId('a'), {}, {{"CPU", 8}, {"GPU", 2}}, available}}});
  };
  const Shape gpu({{{{{"GPU", 1}}, {}}}});
  show({{"CPU", 8}, {"GPU", 1}});
  BackOffs back_offs;
  int64_t now_ms = 0;
  int tries = 0;
  for (; now_ms < 3000000; now_ms += 100) {
    if (!back_offs.Excluded(cluster, now_ms).empty()) continue;
    back_offs.Refused(cluster.nodes()[0], gpu, now_ms);
    ++tries;
  }
  EXPECT_EQ(tries, 8);
  show({{"CPU", 3}, {"GPU", 1}});
  EXPECT_EQ(back_offs.Excluded(cluster, now_ms).size(), 1u);
  show({{"CPU", 3}, {"GPU", 1.5}});
  EXPECT_EQ(back_offs.Excluded(cluster, now_ms).size(), 0u);
}

using Recovery = Story;

TEST_F(Recovery, OneThatNoNodeCouldHoldKeepsItsCarrierWhenTheQueueIsHeldUp) {
  Begin({{'a', 1}, {'b', 2}}, {Cpus(2)});
  nodes_.erase('b');
  Look();
  Seen("c0", kParked);
  Look();
  Add({Cpus(1)});
  Done("create c1");
  for (int i = 0; i < 10; ++i) {
    ASSERT_FALSE(Has(Seen("c1", NativeState::kQueued) + After(250), "c0"));
  }
}

TEST_F(Recovery, ABundleWhoseNodeDiedReturnsUnderItsIndex) {
  Begin({{'a', 2}, {'b', 1}}, {Cpus(1)}, Strategy::kStrictSpread);
  nodes_.erase('b');
  EXPECT_EQ(Look(), "read c0");
  EXPECT_EQ(Seen("c0", kParked), "store; read c0");
  EXPECT_EQ(Table(), "0:RESCHEDULING");
  Obey();
  EXPECT_EQ(Table(), "0:READY@a");
}

TEST_F(Recovery, RayPlacesItAgainWhereTheStrategyAllows) {
  Begin({{'a', 2}, {'b', 1}}, {Cpus(1)});
  const uint64_t before = version();
  nodes_.erase('b');
  EXPECT_EQ(Look(), "read c0");
  EXPECT_EQ(Seen("c0", kPlaced, "a"), "store");
  EXPECT_EQ(Table(), "0:READY@a");
  EXPECT_EQ(group().UpdateSince(before).bundles.at(0).state, BundleState::kRescheduling);
}

TEST_F(Recovery, OneThatRayMovesAgainstTheStrategyIsNeverReadyThere) {
  backlog_ = {{"CPU"}};
  Begin({}, {}, Strategy::kStrictSpread);
  Add({Cpus(1)});
  Obey();
  nodes_['a'] = {NodeId('a'), {}, {{"CPU", 1}}, {{"CPU", 1}}};
  Done("await c0");
  Seen("c0", kPlaced, "a");
  nodes_['b'] = {NodeId('b'), {}, {{"CPU", 2}}, {{"CPU", 2}}};
  Add({Cpus(1)});
  Obey();
  nodes_.erase('a');
  Look();
  EXPECT_EQ(Seen("c0", kPlaced, "b"), "store; remove c0");
  EXPECT_EQ(Table(), "0:RESCHEDULING 1:READY@b");
}

TEST_F(Recovery, ANewServiceKeepsWhatTheOldOnePlacedThoughTheRestNoLongerFits) {
  Begin({{'a', 4}, {'b', 2}}, {Cpus(1), Cpus(1)}, Strategy::kStrictPack);
  nodes_.erase('a');
  Look();
  Obey();
  ASSERT_EQ(Table(), "0:READY@b 1:READY@b");
  journal_.pop_back();
  nodes_['b'].available["CPU"] = 1;
  Restart();
  Seen("c0", kPlaced, "b");
  Seen("c1", kAbsent);
  EXPECT_FALSE(Has(Recount({}) + Look() + Look(), "remove c0"));
}

TEST_F(Recovery, OneThatLostItsNodeBeforeItWasReadyGivesWayToASiblingWithWork) {
  Begin({}, {}, Strategy::kStrictSpread);
  Add({Cpus(1), Cpus(1)});
  Obey();
  for (uint32_t index : {0, 1}) Ask(UseBundle{kGroup, index});
  for (char node : {'a', 'b'}) nodes_[node] = {NodeId(node), {}, {{"CPU", 1}}, {{"CPU", 0}}};
  Done("await p0");
  Seen("p0", kPlaced, "ab");
  for (int i = 0; i < 15 && specs_.count("c0") == 0; ++i) Obey();
  Obey();
  nodes_['c'] = {NodeId('c'), {}, {{"CPU", 1}}, {{"CPU", 1}}};
  Done("await c0");
  Seen("c0", kPlaced, "c");
  for (int i = 0; i < 15 && specs_.count("c1") == 0; ++i) Obey();
  nodes_.erase('c');
  nodes_['d'] = {NodeId('d'), {}, {{"CPU", 2}}, {{"CPU", 2}}};
  Restart();
  Recount({});
  std::string effects = Seen("c0", kPlaced, "d");
  effects += Seen("c1", kPlaced, "d");
  effects += Look();
  EXPECT_TRUE(Has(effects, "remove c0") && !Has(effects, "remove c1")) << effects;
}

TEST_F(Recovery, AStrictPackGroupMovesAsOne) {
  Begin({{'a', 4}, {'b', 1}}, {Cpus(1), Cpus(1)}, Strategy::kStrictPack);
  nodes_.erase('a');
  Look();
  Obey();
  EXPECT_EQ(Table(), "0:RESCHEDULING 1:RESCHEDULING");
  nodes_['c'] = {NodeId('c'), {}, {{"CPU", 2}}, {{"CPU", 2}}};
  Look();
  Obey();
  EXPECT_EQ(Table(), "0:READY@c 1:READY@c");
}

TEST_F(Recovery, AnIncompleteReadingMovesNothing) {
  Begin({{'a', 1}, {'b', 2}}, {Cpus(1)});
  nodes_.erase('a');
  Look();
  EXPECT_EQ(Seen("c0", kPlaced, "a"), "");
}

TEST_F(Recovery, ANewServiceAdoptsWhatTheOldOneCreated) {
  Begin({{'a', 2}, {'b', 4}}, {});
  Add({Cpus(1)});
  EXPECT_EQ(Restart(), "recount; read anchor; read c0");
  EXPECT_EQ(Seen("c0", kPlaced, "b"), "store");
  EXPECT_EQ(Table(), "0:READY@b");
}

TEST_F(Recovery, DoesNotAdoptAGroupOfAnotherShape) {
  Begin({{'a', 2}, {'b', 4}}, {});
  Add({Cpus(1)});
  Restart();
  EXPECT_EQ(Seen("c0", kPlaced, "ab"), "store; remove c0");
  EXPECT_EQ(Table(), "0:PENDING");
}

TEST_F(Recovery, AProbeDoesNotTakeTheIdOfAStray) {
  Begin({{'a', 2}}, {});
  strays_ = {ProbeId(kGroup, 0)};
  Look();
  After(2000);
  EXPECT_EQ(Look(), "store; read p0");
  Add({Cpus(9), Cpus(9)});
  EXPECT_EQ(Look(), "store; create p1");
}

TEST_F(Recovery, AGroupGoesWhenItsManagerIsDeadForGood) {
  settings_.manager_actor_id = ActorId('1');
  Begin({{'a', 2}}, {Cpus(1)});
  Restart();
  Tell(ActorList{0, {{ActorId('1'), false, "", {}}, {ActorId('2'), true, "", {}}}});
  EXPECT_EQ(Table(), "0:READY@a");
  Tell(ActorList{0, {{ActorId('1'), true, "", {}}}});
  EXPECT_TRUE(group().removed());
}

using Readings = Story;

TEST_F(Readings, RoomThatIsTakenButNotYetListedIsCountedOnce) {
  unlisted_ = {"c0"};
  Begin({{'a', 2}, {'b', 3}}, {Cpus(1)});
  EXPECT_TRUE(Has(Add({Cpus(1)}), "create c1 @a"));
}

TEST_F(Readings, RoomThatWasNeverListedIsWaitedForWhenItIsGivenBack) {
  unlisted_ = {"c0"};
  Begin({{'a', 2}, {'b', 1}}, {Cpus(1), Cpus(1)});
  Remove({0});
  EXPECT_FALSE(Has(Add({Cpus(1)}) + Look(), "create"));
  Obey();
  Look();
  Obey();
  EXPECT_EQ(Table(), "1:READY@a 2:READY@a");
}

TEST_F(Recovery, RemovesStraysOfOursAndNobodyElses) {
  Begin({{'a', 2}}, {});
  strays_ = {CarrierId(kGroup, 7), std::string(36, 'e')};
  EXPECT_EQ(Look(), "");
  After(2000);
  EXPECT_EQ(Look(), "store; read c7");
  EXPECT_EQ(Seen("c7", kPlaced, "a"), "remove c7");
}

}  // namespace
}  // namespace rpg
