#include "tests/story.h"

namespace rpg {
namespace {

// Node a has three bundles of one CPU, and another tenant has the rest of it. A submitter that
// stays silent keeps every victim draining.
class Victims : public Story {
 protected:
  void SetUp() override {
    Begin({{'a', 7}}, {Cpus(1), Cpus(1), Cpus(1)});
    nodes_['a'].available["CPU"] = 3;
    nodes_['a'].labels["zone"] = "a";
    Join('1');
    Ask(Configure{kGroup, "preemptible", "", 0, {0, true, 0, 600}});
    Obey();
  }

  // The tenant frees two CPUs, and the GCS has given one of them to a carrier that it has yet to
  // list. So a reading shows none free where there is one.
  void AddOneThatIsCountedTwice(const std::string& carrier) {
    nodes_['a'].available["CPU"] = 5;
    Look();
    ASSERT_TRUE(Has(Add({Cpus(1)}), "create " + carrier + " @a"));
    Done("create " + carrier);
    nodes_['a'].available["CPU"] = 4;
  }

  void List(const std::string& carrier) {
    nodes_['a'].available["CPU"] = 5;
    Seen(carrier, kPlaced, "a");
    Obey();
  }

  void RivalAsks(const std::vector<BundleSpec>& bundles, int64_t priority = 1) {
    CreateRival(bundles, priority);
    Obey();
  }

  void Set(const Sharing& changes) {
    Ask(Configure{kGroup, std::to_string(last_call_), "", 0, changes});
    Obey();
  }

  // The submitter speaks.
  std::string Works(std::vector<uint32_t> busy) {
    return Tell(Report{kGroup,
                       WorkerId('1'),
                       ++reports_,
                       version(),
                       std::move(busy),
                       {},
                       0,
                       0,
                       /*clear_version=*/version()});
  }

  // Ids are free for use again once the submitter has spoken and the actors have been counted.
  void LetIdsClear() {
    Obey();
    Works({});
    for (int i = 0; i < 3; ++i) {
      After(2000);
      Obey();
    }
  }

  Decision LastDecision(Event event) const {
    Decision last;
    for (const Entry& entry : journal_) {
      for (const Decision& each : entry.decisions) last = each.event == event ? each : last;
    }
    return last;
  }

  size_t Draining() const { return group().draining().size(); }

  uint64_t reports_ = 0;
};

constexpr char kUntouched[] = "0:READY@a 1:READY@a 2:READY@a";

TEST_F(Victims, AreNotTakenForAnEqual) {
  RivalAsks({Cpus(1)}, 0);
  EXPECT_EQ(Table(), kUntouched);
}

TEST_F(Victims, AreNotTakenUnlessTheWholeGangWouldFit) {
  RivalAsks({Cpus(2), Cpus(2)});
  EXPECT_EQ(Table(), kUntouched);
}

TEST_F(Victims, LeaveTheirGroupItsMinBundles) {
  Set({{}, {}, 2});
  RivalAsks({Cpus(2)});
  EXPECT_EQ(Table(), kUntouched);
  Set({{}, {}, 1});
  EXPECT_EQ(Draining(), 2u);
}

TEST_F(Victims, AreIdleIfAnyBundleIs) {
  Works({0, 2});
  RivalAsks({Cpus(1)});
  EXPECT_EQ(Table(), "0:READY@a 1:DRAINING@a 2:READY@a 3:PENDING");
}

TEST_F(Victims, HaveTheirNoticeThroughARestartAndThenHandTheirCarriersOver) {
  RivalAsks({Cpus(1)});
  After(590000);
  Restart();
  Obey();
  EXPECT_EQ(Table(kRival), "0:PENDING");
  After(10000);
  EXPECT_FALSE(Has(Works({}), "remove"));
  Obey();
  EXPECT_EQ(Table(kRival), "0:READY@a");
  EXPECT_EQ(specs_.count("c100"), 0u);
}

TEST_F(Victims, GetAShorterNoticeAtOnceButNeverALongerOne) {
  RivalAsks({Cpus(1)});
  const int64_t deadline_ms = now_ms_ + 5000;
  Set({{}, {}, {}, 5});
  Set({{}, {}, {}, 900});
  EXPECT_EQ(group().At(2).record.drain_deadline_ms, deadline_ms);
}

TEST_F(Victims, AreSparedWhenTheNeedGoes) {
  RivalAsks({Cpus(2)});
  ASSERT_EQ(Draining(), 2u);
  Ask(RemoveGroup{kRival});
  Obey();
  EXPECT_EQ(Table(), kUntouched);
}

TEST_F(Victims, AreSparedWhenTheirGroupNoLongerOptsIn) {
  RivalAsks({Cpus(1)});
  Set({{}, false});
  EXPECT_EQ(Table(), kUntouched);
}

TEST_F(Victims, AreMovedIfTheyHaveRoomElsewhereEvenAtMinBundles) {
  nodes_['b'] = {NodeId('b'), {}, {{"CPU", 1}}, {{"CPU", 1}}};
  Set({{}, {}, 3});
  RivalAsks({Cpus(1, {{"zone", "a"}})}, 0);
  EXPECT_EQ(Table(), "0:READY@a 1:READY@a 2:DRAINING@a 3:READY@b");
}

TEST_F(Victims, ButNotBelowMinBundlesIfTheirActorsMustRestartThere) {
  nodes_['b'] = {NodeId('b'), {}, {{"CPU", 1}}, {{"CPU", 1}}};
  Set({{}, {}, 3});
  std::vector<ActorInfo> actors;
  for (uint32_t index : {0, 1, 2})
    actors.push_back(
        {ActorId('1' + index), false, CarrierId(kGroup, index), {}, /*may_restart=*/true});
  Restart();
  Recount(actors);
  Works({});
  RivalAsks({Cpus(1, {{"zone", "a"}})}, 0);
  EXPECT_EQ(Table(), kUntouched);
  Set({{}, {}, 2});
  EXPECT_EQ(Table(), "0:READY@a 1:READY@a 2:DRAINING@a 3:PENDING");
  EXPECT_EQ(group().SuccessorOf(2), 3u);
}

// Bundle 0 had a restartable actor, which has ended, and then the bundle was let go.
class FinishedActor : public Story {
 protected:
  void Finish(Role role) {
    settings_.role = role;
    Begin({{'a', 4}}, {});
    nodes_['a'].labels["zone"] = "a";
    tuning_.ids_before_reuse = 1;
    Restart();
    Obey();
    Add({Cpus(2, {{"zone", "a"}})});
    Obey();
    Tell(Report{kGroup, WorkerId('1'), 1, version(), {}, {{actor_.actor_id, 0, {}, "", 0, true}}});
    Tell(ActorList{0, {{actor_.actor_id, /*dead=*/true}}});
    Tell(ProcessDied{WorkerId('1')});
    Remove({0});
    for (int i = 0; i < 3; ++i) {
      Obey();
      After(2000);
    }
    Obey();
    actor_.revived = true;
  }

  std::string Revive() {
    After(2000);
    Tell(ActorList{0, {actor_}});
    return Recount({actor_});
  }

  ActorInfo actor_{ActorId('1'), false, CarrierId(kGroup, 0), {{"CPU", 2}}, true, true};
};

TEST_F(FinishedActor, OfAJobIsRevivedInALikeBundleUnderItsOldId) {
  Finish(Role::kWork);
  Add({Cpus(1)});
  Obey();
  EXPECT_NE(CarrierOf(kGroup, group().At(1).record), actor_.placement_group_id);
  EXPECT_FALSE(Has(Revive(), "kill"));
  Obey();
  EXPECT_EQ(Table(), "1:READY@a 2:READY@a");
  EXPECT_EQ(CarrierOf(kGroup, group().At(2).record), actor_.placement_group_id);
  EXPECT_EQ(group().At(2).record.spec->parts[0].label_selector.count("zone"), 1u);
}

TEST_F(FinishedActor, WaitsWithinItsJobsLimitThroughRestarts) {
  Finish(Role::kWork);
  Sharing limited;
  limited.limit = {{{"CPU", 2}}};
  Ask(Configure{kGroup, "limit", "", 0, limited});
  Add({Cpus(1)});
  Obey();
  for (int i = 0; i < 2; ++i) {
    Restart();
    EXPECT_FALSE(Has(Recount({actor_}), "kill"));
    Obey();
    EXPECT_EQ(Table(), "1:READY@a 2:PENDING");
  }
  Remove({1});
  Obey();
  EXPECT_EQ(Table(), "2:READY@a");
  EXPECT_EQ(CarrierOf(kGroup, group().At(2).record), actor_.placement_group_id);
}

TEST_F(FinishedActor, WhoseOwnerRemovedItsBundleIsEndedAndNotLeftWaiting) {
  Finish(Role::kAlone);
  EXPECT_PRED2(Has, Revive(), "kill");
  EXPECT_EQ(Table(), "");
}

class StartingVictim : public Victims {
 protected:
  void SetUp() override {
    Victims::SetUp();
    Set({{}, {}, 2, /*notice_s=*/1});
    for (uint32_t index : {0, 1, 2})
      actors_.push_back({ActorId('1' + index), false, CarrierId(kGroup, index), {}, true});
    Restart();
    Recount(actors_);
    Works({});
    RivalAsks({Cpus(1)});
    After(1000);
  }
  std::string Read(bool starting) {
    actors_[2].starting = starting;
    Tell(ActorList{UINT64_MAX, {actors_[2]}});
    return Table();
  }

  std::vector<ActorInfo> actors_;
};

TEST_F(StartingVictim, KeepsItsCarrierUntilItsActorHasAWorker) {
  EXPECT_TRUE(Has(Read(/*starting=*/true), "2:DRAINING"));
  EXPECT_FALSE(Has(Read(/*starting=*/false), "2:DRAINING"));
}

TEST_F(StartingVictim, GoesAllTheSameAfterTenSeconds) {
  After(9000);
  EXPECT_TRUE(Has(Read(/*starting=*/true), "2:DRAINING"));
  After(1000);
  EXPECT_FALSE(Has(Table(), "2:DRAINING"));
}

TEST_F(Victims, AreNotChosenOnAReadingThatMissesANewCarrier) {
  nodes_['a'].available["CPU"] = 4;
  Look();
  unlisted_ = {"c3"};
  overwritten_ = true;
  Add({Cpus(1)});
  RivalAsks({Cpus(1), Cpus(1), Cpus(1), Cpus(1)});
  EXPECT_EQ(Draining(), 0u);
  unlisted_.clear();
  Obey();
  EXPECT_EQ(Draining(), 4u);
}

TEST_F(Victims, AreNotChosenOnSuchAReadingLongAfterAnEarlierOne) {
  const auto add_unseen = [&](const std::string& carrier, double cpus) {
    nodes_['a'].available["CPU"] = cpus;
    Look();
    unlisted_ = {carrier};
    overwritten_ = true;
    Add({Cpus(1)});
  };
  Set({{}, {}, /*min_bundles=*/1});
  add_unseen("c3", 4);
  RivalAsks({Cpus(4)});
  unlisted_.clear();
  Obey();
  After(5000);
  Obey();
  ASSERT_EQ(Draining(), 0u);
  Set({/*priority=*/2, {}, /*min_bundles=*/0});
  add_unseen("c4", 5);
  Obey();
  Set({/*priority=*/0});
  EXPECT_EQ(Draining(), 0u);
  unlisted_.clear();
  Obey();
  EXPECT_EQ(Draining(), 4u);
}

TEST_F(Victims, AreChosenAllTheSameIfTheDoubtLasts) {
  nodes_['a'].available["CPU"] = 4;
  Look();
  unlisted_ = {"c3"};
  Add({Cpus(1)});
  RivalAsks({Cpus(1)});
  After(1000);
  Obey();
  EXPECT_EQ(Draining(), 1u);
}

TEST_F(Victims, KeepARestartableActorThatIsOnlyClaimedEvenWithoutANotice) {
  Set({{}, {}, {}, /*notice_s=*/0});
  ClaimBundle claim{kGroup, "x", 0, {{"CPU", 1}}, {{"CPU", 1}}, {}, {2}};
  claim.may_restart = true;
  Ask(claim);
  RivalAsks({Cpus(1), Cpus(1), Cpus(1)});
  EXPECT_PRED2(Has, Table(), "2:DRAINING");
  EXPECT_FALSE(IsLeaving(group().At(2).record));
  EXPECT_TRUE(group().SuccessorOf(2));
}

TEST_F(Victims, KeepARestartableActorThatWasOnItsWayWhenTheyWereChosen) {
  RivalAsks({Cpus(1), Cpus(1), Cpus(1)});
  ASSERT_TRUE(IsLeaving(group().At(2).record));
  Tell(Report{kGroup, WorkerId('1'), 1, 1, {}, {{ActorId('1'), 2, {}, "", 0, true}}});
  Look();
  Obey();
  EXPECT_PRED2(Has, Table(), "2:DRAINING");
  EXPECT_FALSE(IsLeaving(group().At(2).record));
  EXPECT_TRUE(group().SuccessorOf(2));
}

TEST_F(Victims, GetTheCarrierBackThatTheirPreemptorLetsGoOf) {
  RivalAsks({Cpus(1)});
  Works({});
  Obey();
  ASSERT_EQ(Table(kRival), "0:READY@a");
  EXPECT_FALSE(Has(Ask(RemoveBundles{kRival, "over", "", 0, {0}, 0}), "remove c2"));
  EXPECT_EQ(Table(), "0:READY@a 1:READY@a 3:READY@a");
}

TEST_F(Victims, LeaveNoIdForReuseThatANewServiceWouldRetire) {
  tuning_.ids_before_reuse = 1;
  Restart();
  Works({});
  Obey();
  nodes_['a'].available["CPU"] = 4;
  Look();
  Add({Cpus(1)});
  Obey();
  Remove({3});
  nodes_['a'].available["CPU"] = 3;
  LetIdsClear();
  RivalAsks({Cpus(1)});
  Works({});
  Obey();
  ASSERT_EQ(group().At(4).record.reused_carrier, CarrierId(kGroup, 3));

  // The rival's silent submitter holds the hand-back up, and the heir is removed meanwhile.
  GetGroup join;
  join.group_id = kRival;
  join.process = {WorkerId('2'), NodeId('a')};
  Ask(join);
  Ask(RemoveBundles{kRival, "over", "", 0, {0}, 0});
  ASSERT_TRUE(IsArriving(group().At(4).record));
  Remove({4});
  nodes_['a'].available["CPU"] = 4;
  LetIdsClear();
  Add({Cpus(1)});
  Obey();
  ASSERT_EQ(Table(), "0:READY@a 1:READY@a 5:READY@a");
  Restart();
  Obey();
  EXPECT_EQ(LastDecision(Event::kLost).indexes, std::vector<uint32_t>{});
  EXPECT_EQ(group().At(5).record.reused_carrier, "");
}

TEST_F(Victims, AreNotBlamedOnAnOwnerThatLetsGoEarly) {
  RivalAsks({Cpus(1)});
  Tell(Request{++last_call_, RemoveBundles{kGroup, "early", "", 0, {2}, 0}, kJob});
  const Decision last = LastDecision(Event::kPreempted);
  EXPECT_EQ(last.cause.for_group.value().group_id, kRival);
  EXPECT_EQ(last.cause.job_id, "");
}

TEST_F(Victims, OfAnEndlessDrainOfTheirNodeKeepNoReplacementWaitingForTheirActors) {
  nodes_['b'] = {NodeId('b'), {}, {{"CPU", 3}}, {{"CPU", 3}}};
  Restart();
  Recount({{ActorId('1'), false, CarrierId(kGroup, 0), {}, /*may_restart=*/true}});
  Works({});
  Look();
  Ask(DrainNode{NodeId('a'), INFINITY});
  Look();
  for (const std::string name : {"c3", "c4", "c5"}) {
    Done("create " + name);
    Seen(name, kPlaced, "b");
  }
  EXPECT_EQ(Table(), "0:DRAINING@a 1:DRAINING@a 2:DRAINING@a 3:READY@b 4:READY@b 5:READY@b");
}

TEST_F(Victims, AreNotChosenOnAReadingThatCountsACarrierTwice) {
  CreateRival({}, 1);
  Obey();
  AddOneThatIsCountedTwice("c3");
  Ask(AddBundles{kRival, "rival", "", 0, {Cpus(3)}});
  Look();
  Look();
  List("c3");
  EXPECT_EQ(Draining(), 2u) << Table();
}

TEST_F(Victims, AMoveKeepsARestartableActorThatTheGcsHasYetToConfirm) {
  MoveBundles move{kGroup, "move", 0, {0}};
  move.report = {kGroup, WorkerId('1'), 1, version(), {}, {{ActorId('7'), 0, {}, "", 0, true}}};
  Ask(move);
  EXPECT_TRUE(group().At(3).record.succeeds);
}

TEST_F(Victims, AMoveWaitsUntilANewServiceKnowsOfTheActors) {
  nodes_['b'] = {NodeId('b'), {}, {{"CPU", 1}}, {{"CPU", 1}}};
  Restart();
  Look();
  EXPECT_FALSE(Has(Ask(MoveBundles{kGroup, "move", 0, {0}}) + Look(), "create c3"));
  Recount({{ActorId('7'), false, CarrierId(kGroup, 0), {}, true}});
  EXPECT_PRED2(Has, Look(), "create c3");
  EXPECT_TRUE(group().At(3).record.succeeds);
}

TEST_F(Victims, NorAreTheyWhenThePlanIsMadeAgain) {
  nodes_['b'] = {NodeId('b'), {}, {{"CPU", 3}}, {{"CPU", 3}}};
  Look();
  Add({Cpus(3)});
  Obey();
  CreateRival({Cpus(3)}, 1);
  Obey();
  ASSERT_EQ(Table(), "0:READY@a 1:READY@a 2:READY@a 3:DRAINING@b 4:PENDING");
  AddOneThatIsCountedTwice("c5");
  nodes_.erase('b');
  for (int i = 0; i < 4; ++i) Look();
  List("c5");
  EXPECT_EQ(Draining(), 2u) << Table();
}

}  // namespace
}  // namespace rpg
