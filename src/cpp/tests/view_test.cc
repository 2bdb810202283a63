#include "view/view.h"

#include "tests/story.h"

namespace rpg {
namespace {

using Indexes = std::vector<uint32_t>;

// A view of two ready one-CPU bundles.
class Viewing : public testing::Test {
 protected:
  void SetUp() override {
    view_.Apply(Event(0, BundleState::kReady));
    view_.Apply(Event(1, BundleState::kReady));
  }
  Update Event(uint32_t index, BundleState state) {
    BundleRecord record;
    record.index = index;
    record.spec = std::make_shared<const BundleSpec>(Cpus(1));
    record.state = state;
    record.version = ++group_.version;
    if (state == BundleState::kReady || state == BundleState::kDraining) {
      record.node_ids = {NodeId('a')};
    }
    group_.next_index = std::max(group_.next_index, index + 1);
    return {group_, false, {record}, {}, 0};
  }
  Update Loads(std::vector<ActorLoad> loads, uint64_t heard = 0, bool all = false) {
    return {group_, false, {}, std::move(loads), 1, all, heard};
  }
  Binding Bind(int64_t index) { return view_.Bind(index, one_); }
  Indexes Free() { return view_.Free(one_, 10); }

  const Resources one_ = Resources::Requested({{"CPU", 1}});
  GroupRecord group_;
  View view_{0};
};

TEST_F(Viewing, SpreadsTasksAndReusesWhatIsReleased) {
  EXPECT_EQ(Bind(-1).index, 0u);
  EXPECT_EQ(Bind(-1).index, 1u);
  EXPECT_EQ(Free(), Indexes{});
  view_.Release(1, one_);
  EXPECT_EQ(view_.Busy(), Indexes{0});
  EXPECT_EQ(Free(), Indexes{1});
  EXPECT_TRUE(view_.HasRoom(1, one_));
  EXPECT_FALSE(view_.HasRoom(0, one_));
}

TEST_F(Viewing, CountsQueuedWorkInADrainingBundleButFindsNoRoomThere) {
  view_.Apply(Event(0, BundleState::kDraining));
  EXPECT_EQ(Free(), Indexes{1});
  view_.Apply(Event(1, BundleState::kRemoved));
  EXPECT_FALSE(view_.CouldHold(one_));
  EXPECT_EQ(view_.LargeEnough(one_, BundleState::kDraining), Indexes{0});
  EXPECT_TRUE(view_.Take(0, one_));
  EXPECT_FALSE(view_.Take(1, one_));
  EXPECT_EQ(view_.Busy(), Indexes{0});
}

TEST_F(Viewing, CountsAWaitingBundleAsLostWhenItsCarrierTakesAnotherId) {
  view_.Apply(Event(2, BundleState::kPending));
  Update renewed = Event(2, BundleState::kPending);
  renewed.bundles[0].generation = 1;
  EXPECT_EQ(view_.Apply(renewed), Indexes{2});
  EXPECT_EQ(view_.Find(2)->generation, 1u);
}

TEST_F(Viewing, SaysWhyItCannotBind) {
  view_.Apply(Event(0, BundleState::kRemoved));
  EXPECT_EQ(Bind(0).outcome, Outcome::kInvalidIndex);
  EXPECT_EQ(view_.WhyInvalid(0),
            "Invalid bundle index 0: it was removed. The group's bundles are 1.");
  EXPECT_EQ(Bind(-2).outcome, Outcome::kInvalidIndex);
  EXPECT_EQ(Bind(2).outcome, Outcome::kUnknownIndex);
  EXPECT_EQ(view_.Bind(1, Resources::Requested({{"GPU", 1}})).outcome, Outcome::kTooLarge);
  EXPECT_EQ(view_.Busy(), Indexes{});
  group_.state = GroupState::kRemoved;
  view_.Apply(Event(1, BundleState::kRemoved));
  EXPECT_EQ(Bind(-1).outcome, Outcome::kGroupRemoved);
}

TEST_F(Viewing, SendsNothingNewToADrainingBundleButStillCountsWhatIsThere) {
  Bind(0);
  Bind(1);
  EXPECT_EQ(view_.Apply(Event(0, BundleState::kDraining)), Indexes{});
  EXPECT_TRUE(view_.HasDraining());
  EXPECT_EQ(Bind(0).outcome, Outcome::kInvalidIndex);
  EXPECT_EQ(Bind(-1).index, 1u);
  EXPECT_EQ(view_.Busy(), (Indexes{0, 1}));
}

TEST_F(Viewing, TellsTheServiceOfAPendingBundleOnlyOnce) {
  view_.Apply(Event(2, BundleState::kPending));
  EXPECT_EQ(Bind(2).outcome, Outcome::kBoundUnplaced);
  view_.MarkUsed(2);
  EXPECT_EQ(Bind(2).outcome, Outcome::kBound);
}

TEST_F(Viewing, StillCountsTheWorkOfABundleThatIsSpared) {
  view_.ApplyLoads(Loads({{0, 1, {{"CPU", 1}}}}));
  Bind(1);
  for (BundleState state : {BundleState::kDraining, BundleState::kReady}) {
    for (uint32_t index : {0, 1}) view_.Apply(Event(index, state));
    EXPECT_EQ(Free(), Indexes{});
  }
  view_.Release(1, one_);
  EXPECT_EQ(Free(), Indexes{1});
  Bind(1);
  EXPECT_EQ(Free(), Indexes{});
}

TEST_F(Viewing, IgnoresAnUpdateThatComesLate) {
  const Update added = Event(2, BundleState::kPending);
  view_.Apply(added);
  view_.Apply(Event(2, BundleState::kRemoved));
  view_.Apply(added);
  EXPECT_EQ(view_.Indexes(true), (Indexes{0, 1}));
}

TEST_F(Viewing, ReportsBundlesThatLostTheirNodeOrAreMissingFromAWholeTable) {
  Update whole = Event(1, BundleState::kRescheduling);
  whole.whole = true;
  EXPECT_EQ(view_.Apply(whole), (Indexes{0, 1}));
  EXPECT_EQ(view_.Indexes(true), Indexes{1});
}

TEST_F(Viewing, AvoidsBundlesThatActorsOrTheSubmitterItselfFill) {
  view_.ApplyLoads(Loads({{0, 1, {{"CPU", 1}}}}));
  view_.SetOwnShare(1, one_);
  EXPECT_EQ(Free(), Indexes{});
  view_.ApplyLoads(Loads({}, 0, /*all=*/true));
  EXPECT_EQ(Free(), Indexes{0});
}

TEST_F(Viewing, CountsItsOwnActorsOnceWhicheverWayTheNewsTravels) {
  view_.AddActor(0, one_, 1);
  view_.AddActor(0, one_, 2);
  view_.ApplyLoads(Loads({{0, 1, {{"CPU", 1}}}}, 1));
  EXPECT_EQ(view_.ActorsIn(0), 2u);
  view_.ApplyLoads(Loads({{0, 2, {{"CPU", 2}}}, {1, 1, {{"CPU", 1}}}}, 3));
  view_.AddActor(1, one_, 3);
  EXPECT_EQ(view_.ActorsIn(0), 2u);
  EXPECT_EQ(view_.ActorsIn(1), 1u);
}

}  // namespace
}  // namespace rpg
