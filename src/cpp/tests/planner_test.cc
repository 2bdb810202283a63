#include "core/placement/specs.h"
#include "tests/story.h"

namespace rpg {
namespace {

class Planner : public testing::Test {
 protected:
  void AddNode(char letter, double cpus, Labels labels = {}) {
    reading_.nodes.push_back({NodeId(letter), labels, {{"CPU", cpus}}, {{"CPU", cpus}}});
  }
  Demand Want(Strategy strategy, const std::vector<BundleSpec>& specs) {
    cluster_.Replace(reading_);
    settings_.strategy = strategy;
    Demand demand{settings_, by_node_, {}, {}};
    for (const auto& spec : specs) demand.bundles.push_back(&shapes_.emplace_back(spec));
    return demand;
  }
  // One letter for each part, or "none".
  std::string Place(Strategy strategy, const std::vector<BundleSpec>& specs) {
    const auto plan = MakePlan(cluster_, Want(strategy, specs));
    if (!plan) return "none";
    std::string letters;
    for (const auto& parts : plan->node_ids) {
      for (const auto& node_id : parts) letters += node_id[0];
    }
    return letters;
  }

  Context context_;
  ClusterCache cluster_{context_};
  ClusterReading reading_;
  GroupSettings settings_;
  BundlesByNode by_node_;
  std::deque<Shape> shapes_;
};

TEST_F(Planner, PackPrefersTheGroupsNodeAndThenOverflows) {
  AddNode('a', 1);
  AddNode('b', 8);
  by_node_[NodeId('a')] = 1;
  EXPECT_EQ(Place(Strategy::kPack, {Cpus(1)}), "a");
  EXPECT_EQ(Place(Strategy::kPack, {Cpus(1), Cpus(1)}), "ab");
}

TEST_F(Planner, SpreadPrefersTheNodeWithFewestThatHasRoom) {
  AddNode('a', 8);
  AddNode('b', 2);
  AddNode('c', 0);
  by_node_ = {{NodeId('a'), 2}, {NodeId('b'), 1}};
  EXPECT_EQ(Place(Strategy::kSpread, {Cpus(1)}), "b");
}

TEST_F(Planner, StrictPackWaitsRatherThanLeaveItsNode) {
  AddNode('a', 1);
  AddNode('b', 8);
  EXPECT_EQ(Place(Strategy::kStrictPack, {Cpus(1), Cpus(1)}), "bb");
  by_node_[NodeId('a')] = 1;
  EXPECT_EQ(Place(Strategy::kStrictPack, {Cpus(1)}), "a");
  EXPECT_EQ(Place(Strategy::kStrictPack, {Cpus(2)}), "none");
}

TEST_F(Planner, TakesTheTightestFitAndLeavesGpuNodesToWorkThatNeedsThem) {
  AddNode('a', 8);
  AddNode('b', 3);
  AddNode('c', 2);
  AddNode('d', 8);
  reading_.nodes[2].total["GPU"] = reading_.nodes[3].total["GPU"] = 4;
  reading_.nodes[2].available["GPU"] = 4;
  reading_.nodes[3].available["GPU"] = 3;
  for (Strategy strategy : {Strategy::kPack, Strategy::kSpread, Strategy::kStrictSpread}) {
    EXPECT_EQ(Place(strategy, {Cpus(1)}), "b");
    EXPECT_EQ(Place(strategy, {{{{{{"CPU", 1}, {"GPU", 1}}, {}}}}}), "d");
  }
  EXPECT_EQ(Place(Strategy::kStrictPack, {Cpus(1)}), "a");
}

TEST_F(Planner, TheSoftTargetIsOnlyAPreference) {
  AddNode('a', 1);
  AddNode('b', 8);
  settings_.soft_target_node_id = NodeId('a');
  EXPECT_EQ(Place(Strategy::kStrictPack, {Cpus(1)}), "a");
  EXPECT_EQ(Place(Strategy::kStrictPack, {Cpus(2)}), "b");
}

TEST_F(Planner, StrictSpreadMovesASmallBundleAsideForALargeOne) {
  AddNode('a', 4);
  AddNode('b', 1);
  EXPECT_EQ(Place(Strategy::kStrictSpread, {Cpus(1), Cpus(4)}), "ba");
  by_node_[NodeId('b')] = 1;
  EXPECT_EQ(Place(Strategy::kStrictSpread, {Cpus(1), Cpus(1)}), "none");
}

TEST_F(Planner, KeepsToSelectorsAndAvoidsDrainingNodes) {
  AddNode('a', 8, {{"zone", "x"}});
  AddNode('b', 1, {{"zone", "y"}});
  EXPECT_EQ(Place(Strategy::kPack, {Cpus(1, {{"zone", "!x"}})}), "b");
  EXPECT_EQ(Place(Strategy::kPack, {Cpus(1, {{kNodeIdLabel, NodeId('b')}})}), "b");
  EXPECT_EQ(Place(Strategy::kPack, {Cpus(1, {{kNodeIdLabel, NodeId('c')}})}), "none");
  reading_.nodes[0].draining = true;
  EXPECT_EQ(Place(Strategy::kPack, {Cpus(1)}), "b");
}

TEST_F(Planner, StaysInOneDomain) {
  AddNode('a', 1, {{"rack", "x"}});
  AddNode('b', 2, {{"rack", "y"}});
  AddNode('c', 8);
  settings_.topology_label = "rack";
  EXPECT_EQ(Place(Strategy::kSpread, {Cpus(1), Cpus(1)}), "bb");
  by_node_[NodeId('a')] = 1;
  EXPECT_EQ(Place(Strategy::kSpread, {Cpus(2)}), "none");
}

TEST_F(Planner, ABundlesPartsFollowItsOwnStrategy) {
  AddNode('a', 4);
  AddNode('b', 1);
  const std::vector<Part> parts{Cpus(1).parts[0], Cpus(2).parts[0]};
  EXPECT_EQ(Place(Strategy::kPack, {{parts, Strategy::kStrictSpread}}), "ba");
  EXPECT_EQ(Place(Strategy::kSpread, {{parts, Strategy::kStrictPack}}), "aa");
}

TEST_F(Planner, AProbeAsksOnlyForWhereTheBatchMayGo) {
  AddNode('a', 1);
  by_node_[NodeId('a')] = 1;
  const auto probe = MakeWaiting(cluster_, Want(Strategy::kStrictSpread, {Cpus(1)}));
  EXPECT_EQ(probe.value().parts, Cpus(1, {{kNodeIdLabel, "!" + NodeId('a')}}).parts);
  const BundleSpec impossible = Cpus(1, {{kNodeIdLabel, NodeId('a')}});
  EXPECT_FALSE(MakeWaiting(cluster_, Want(Strategy::kStrictSpread, {impossible})));
}

TEST_F(Planner, CountsOnReleasedRoomBeforeTheGcsSeesIt) {
  AddNode('a', 0);
  reading_.reserved = {"old"};
  cluster_.Replace(reading_);
  const Footprint footprint{{NodeId('a'), Resources::Requested({{"CPU", 1}})}};
  cluster_.Release("old", footprint);
  EXPECT_EQ(Place(Strategy::kPack, {Cpus(1)}), "a");
  EXPECT_FALSE(cluster_.HasRoom(footprint, &Node::room_now));
  cluster_.Plan("new", footprint);
  EXPECT_EQ(Place(Strategy::kPack, {Cpus(1)}), "none");
}

}  // namespace
}  // namespace rpg
