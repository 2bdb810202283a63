#include "tests/story.h"

namespace rpg {
namespace {

// Ray has been asked for c0, and the core is reading how that went.
class SafeRemoval : public Story {
 protected:
  void SetUp() override {
    Begin({{'a', 4}}, {}, Strategy::kStrictSpread);
    Add({Cpus(1)});
    Done("create c0");
    ASSERT_EQ(After(15), "read c0");
  }
  std::string PassFence() {
    Done("create fence");
    return Seen("fence", kPlaced, "a");
  }
  // The GCS retries the refused carrier just as the core removes it.
  void Spoil(const std::string& name) {
    Seen(name, kParked);
    After(group().bundles().at(0).record.used ? 1500 : 0);
    ASSERT_EQ(Seen(name, kParked), "remove " + name);
    Done("remove " + name);
    Seen(name, kRemoved, "a");
    PassFence();
    Done("release " + name);
  }
};

TEST_F(SafeRemoval, WaitsWhileRayIsPlacingTheCarrier) {
  EXPECT_EQ(Remove({0}), "store; reply removed 0");
  EXPECT_EQ(Seen("c0", kPlacing), "");
  EXPECT_EQ(After(30), "read c0");
  EXPECT_EQ(Seen("c0", kPlaced, "a"), "remove c0");
}

TEST_F(SafeRemoval, ReleasesALeakOnlyAfterTheFenceHasHadItsTurn) {
  Remove({0});
  EXPECT_EQ(Seen("c0", kParked), "remove c0");
  EXPECT_EQ(Done("remove c0"), "read c0");
  EXPECT_EQ(Seen("c0", kRemoved, "a"), "create fence");
  EXPECT_EQ(specs_.at("fence").job_id, kJob);
  EXPECT_EQ(Done("create fence"), "read fence");
  EXPECT_EQ(Seen("fence", kPlacing), "await fence");
  EXPECT_EQ(Done("await fence"), "read fence");
  EXPECT_EQ(Seen("fence", kPlaced, "a"), "store; release c0 @a; remove fence");
  EXPECT_FALSE(group().bundles().at(0).record.released);
  Done("release c0");
  EXPECT_TRUE(group().bundles().at(0).record.released);
}

TEST_F(SafeRemoval, UsesAnIdAgainOnlyAfterTheRemovedGroupHasHadItsLastTurn) {
  retry_ms_ = 400;
  EXPECT_EQ(Seen("c0", kParked), "store; read c0");
  EXPECT_EQ(Seen("c0", kParked), "remove c0");
  Done("remove c0");
  EXPECT_EQ(Seen("c0", kRemoved), "create fence");
  EXPECT_EQ(Look(), "");
  EXPECT_EQ(PassFence(), "store; remove fence");
  EXPECT_EQ(After(799), "");
  EXPECT_EQ(After(1), "create fence");
  EXPECT_EQ(Look(), "");
  PassFence();
  EXPECT_EQ(Look(), "create c0 @a");
}

TEST_F(SafeRemoval, NeverUsesASpoiledIdAgain) {
  Spoil("c0");
  EXPECT_EQ(Look(), "create c0' @a");
  EXPECT_EQ(Restart(), "recount; read anchor; read c0'");
  Seen("c0'", kPlaced, "a");
  EXPECT_EQ(Table(), "0:READY@a");
  EXPECT_EQ(Remove({0}), "store; reply removed 0; remove c0'");
}

TEST_F(SafeRemoval, LearnsAfterARestartThatAnIdIsSpoiledAndTellsWhoWantsToUseIt) {
  Restart();
  Look();
  EXPECT_EQ(Ask(UseBundle{kGroup, 0, version()}), "");
  Seen("c0", kRemoved, "a");
  PassFence();
  EXPECT_EQ(Done("release c0"), "store; create c0' @a");
  Obey();
  EXPECT_EQ(reply_.use_bundle.value().update->bundles.at(0).generation, 1u);
}

TEST_F(SafeRemoval, LetsNoWorkGoToACarrierThatRayMayBeAboutToRefuse) {
  EXPECT_EQ(Ask(UseBundle{kGroup, 0}), "");
  EXPECT_PRED2(Has, Seen("c0", kPlaced, "a"), "reply");
}

TEST_F(SafeRemoval, GivesRayLongerToPlaceACarrierThatWorkWaitsFor) {
  UseUndecided(0);
  EXPECT_EQ(Seen("c0", kParked), "store");
  EXPECT_EQ(After(1499), "");
  EXPECT_EQ(Done("await c0"), "read c0");
  Seen("c0", kPlaced, "a");
  EXPECT_EQ(Table(), "0:READY@a");
}

TEST_F(SafeRemoval, EndsOnlyTheActorsThatWaitForASpoiledId) {
  UseUndecided(0);
  Spoil("c0");
  Restart();
  EXPECT_EQ(Recount({{ActorId('1'), false, CarrierId(kGroup, 0, 0), {}},
                     {ActorId('2'), false, CarrierId(kGroup, 0, 1), {}}}),
            "store; kill 1");
}

TEST_F(SafeRemoval, RemovesABundleThatHasUsedUpItsIds) {
  for (std::string name = "c0"; name != "c0''''''''"; name += "'") {
    if (name != "c0") {
      // A node that keeps refusing is excluded for a while.
      After(60000);
      for (int looks = 0; !Has(Look(), "create " + name); ++looks) ASSERT_LT(looks, 10);
      Done("create " + name);
      After(15);
    }
    Spoil(name);
  }
  EXPECT_EQ(Table(), "");
  EXPECT_TRUE(group().bundles().at(0).record.released);
}

TEST_F(SafeRemoval, LooksAgainBeforeRepeatingARemoval) {
  Remove({0});
  Seen("c0", kParked);
  EXPECT_EQ(Failed("remove c0"), "");
  EXPECT_EQ(After(250), "read c0");
}

TEST_F(SafeRemoval, KeepsACarrierThatRayPlacesAfterAll) {
  Seen("c0", kParked);
  EXPECT_EQ(Seen("c0", kPlaced, "a"), "store");
  EXPECT_EQ(Table(), "0:READY@a");
}

TEST_F(SafeRemoval, DoesNotTrustAReadThatAnAwaitHasOvertaken) {
  EXPECT_EQ(Seen("c0", kParked), "store; read c0");
  EXPECT_EQ(Done("await c0"), "read c0");
}

TEST_F(SafeRemoval, HoldsWorkBackFromACarrierThatIsOnItsWayOut) {
  Seen("c0", kParked);
  EXPECT_EQ(Ask(UseBundle{kGroup, 0}), "");
  EXPECT_EQ(Seen("c0", kPlaced, "a"), "store; reply");
}

TEST_F(SafeRemoval, IsFinishedByTheNextService) {
  Remove({0});
  Seen("c0", kParked);
  EXPECT_EQ(Restart(), "store; recount; read anchor; read c0");
  EXPECT_EQ(Seen("c0", kRemoved, "a"), "");
  EXPECT_EQ(Look(), "create fence");  // Now it is known where the head is.
}

class FailedCreate : public Story {
 protected:
  void SetUp() override {
    Begin({{'a', 4}}, {});
    Add({Cpus(1)});
    Failed("create c0");
    ASSERT_EQ(After(250), "read c0");
  }
};

TEST_F(FailedCreate, IsRepeatedIfItNeverArrived) { EXPECT_EQ(Seen("c0", kAbsent), "create c0 @a"); }

TEST_F(FailedCreate, IsNotRepeatedForARemovedBundle) {
  Remove({0});
  EXPECT_EQ(Seen("c0", kAbsent), "");
  EXPECT_TRUE(group().bundles().at(0).record.released);
}

TEST_F(FailedCreate, IsNotRepeatedOnAnIdThatWasJustRemoved) {
  EXPECT_EQ(Seen("c0", kRemoved, "a"), "create fence");
}

}  // namespace
}  // namespace rpg
