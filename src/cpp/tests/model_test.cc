#include <cmath>

#include "model/text.h"
#include "model/validation.h"
#include "tests/story.h"

namespace rpg {
namespace {

Resources Cpu(double amount) { return Resources::Requested({{"CPU", amount}}); }

bool Matches(const std::string& condition, const Labels& labels) {
  return Selector(Labels{{"zone", condition}}).Matches(labels);
}

TEST(Ids, LeadFromAGroupToItsCarriersAndBack) {
  const std::string carrier = CarrierId(kGroup, 0xABC);
  EXPECT_EQ(carrier, "0123456789ab00000abc5e512e0201000000");
  EXPECT_EQ(KindOf(carrier), IdKind::kCarrier);
  EXPECT_EQ(KindOf(ProbeId(kGroup, 1)), IdKind::kProbe);
  EXPECT_EQ(GroupOf(carrier), kGroup);
  EXPECT_EQ(NumberOf(carrier), 0xABCu);
}

TEST(Ids, OfEveryGenerationDifferAndLeadToTheSameBundle) {
  for (bool managed : {false, true}) {
    const std::string group = MakeGroupId("0123456789ab", kJob, managed);
    for (uint32_t generation = 0; generation <= kLastGeneration; ++generation) {
      const std::string carrier = CarrierId(group, 5, generation);
      EXPECT_EQ(KindOf(carrier), IdKind::kCarrier);
      EXPECT_EQ(GenerationOf(carrier), generation);
      EXPECT_EQ(IsManaged(carrier), managed);
      EXPECT_EQ(GroupOf(carrier), group);
      EXPECT_EQ(NumberOf(carrier), 5u);
    }
  }
  EXPECT_EQ(CarrierId(kGroup, 0xABC, 7), "0123456789ab00000abc5e512ee201000000");
}

TEST(Ids, OfOthersAreForeign) {
  for (const std::string& id : {std::string(), std::string(36, 'a'), kGroup + "0",
                                std::string("0123456789ab000000005e512e2101000000"),
                                std::string("0123456789ab000000015e512e0101000000")}) {
    EXPECT_EQ(KindOf(id), IdKind::kForeign) << id;
  }
}

TEST(Amounts, AddUpExactly) {
  Resources room = Cpu(1);
  room.Add(Cpu(0.1), -9);
  EXPECT_TRUE(room.Covers(Cpu(0.1)));
  EXPECT_FALSE(room.Covers(Cpu(0.11)));
  EXPECT_EQ(Cpu(7).TimesCovered(Cpu(2), 100), 3u);
}

TEST(Selectors, FollowRaysSyntax) {
  EXPECT_TRUE(Matches("a", {{"zone", "a"}}));
  EXPECT_FALSE(Matches("a", {}));
  EXPECT_TRUE(Matches("!a", {}));
  EXPECT_TRUE(Matches("in(a, b)", {{"zone", "b"}}));
  EXPECT_FALSE(Matches("!in(a,b)", {{"zone", "b"}}));
  for (const char* text : {"!", "in()", "in(a,)", "in(a", "a,b", "a b", "-a"}) {
    EXPECT_FALSE(ParseCondition(text)) << text;
  }
}

TEST(Selectors, NarrowToWhatBothAllow) {
  Selector selector(Labels{{"zone", "in(a,b,c)"}, {"rack", "!x"}});
  selector.Narrow(Selector(Labels{{"zone", "!b"}, {"rack", "!y"}}));
  EXPECT_EQ(selector.Written(), (Labels{{"zone", "in(a,c)"}, {"rack", "!in(x,y)"}}));
  selector.Narrow("zone", {false, {"b"}});
  EXPECT_FALSE(selector.Satisfiable());
}

TEST(Validation, RefusesBundlesThatCrashOrHangRay) {
  const std::vector<std::pair<Amounts, std::string>> cases{
      {{}, "empty"},
      {{{"CPU", 0}}, "all zero"},
      {{{"CPU", -1}}, "negative"},
      {{{"CPU", NAN}}, "finite"},
      {{{"CPU", INFINITY}}, "finite"},
      {{{"CPU", 0.00001}}, "precision"},
      {{{"memory", 1e15}}, "at most"},
      {{{"GPU", 1.5}}, "whole number"},
      {{{"", 1}}, "empty name"},
      {{{"bundle", 1}}, "reserved"},
      {{{"node:__internal_implicit_resource_x", 1}}, "reserved"},
      {{{"CPU_group_" + kGroup, 1}}, "reserved"},
  };
  for (const auto& [amounts, why] : cases) {
    EXPECT_PRED2(Has, CheckNewBundle({{{amounts, {}}}}, {}), why);
  }
  // A release that did not know this device may have stored it.
  EXPECT_PRED2(Has, CheckNewBundle({{{{{"MLU", 1.5}}, {}}}}, {}), "whole number");
  EXPECT_EQ(CheckBundle({{{{{"MLU", 1.5}}, {}}}}, {}), "");
  EXPECT_EQ(CheckNewBundle({{{{{"CPU", 1.5}, {"GPU", 0.5}, {"disk", 0}}, {}}}}, {}), "");
}

TEST(Validation, NamesThePositionOfABadBundle) {
  EXPECT_PRED2(Has, CheckBundles({Cpus(1), Cpus(1, {{"zone", "in("}})}, {}), "position 1");
}

TEST(Validation, AllowsSeveralPartsOnlyWhereTheStrategyCanHold) {
  const BundleSpec pair{{Cpus(1).parts[0], Cpus(1).parts[0]}, Strategy::kSpread};
  GroupSettings settings;
  EXPECT_PRED2(Has, CheckBundle(pair, settings), "managed");
  settings.manager = "serve";
  EXPECT_EQ(CheckBundle(pair, settings), "");
  EXPECT_PRED2(Has, CheckBundles({pair, Cpus(1)}, settings), "by itself");
  settings.strategy = Strategy::kStrictSpread;
  EXPECT_PRED2(Has, CheckBundle(pair, settings), "one node");
}

TEST(Validation, AllowsASoftTargetOnlyWithStrictPack) {
  GroupSettings settings;
  settings.soft_target_node_id = NodeId('a');
  EXPECT_PRED2(Has, CheckSettings(settings), "STRICT_PACK");
  settings.strategy = Strategy::kStrictPack;
  EXPECT_EQ(CheckSettings(settings), "");
}

TEST(Messages, StayShortHoweverLongTheirSubject) {
  std::vector<uint32_t> odd;
  for (uint32_t i = 1; i < 20000; i += 2) odd.push_back(i);
  EXPECT_LT(Ranges(odd).size(), 400u);
  EXPECT_LT(Quoted(std::string(9999, 'x')).size(), 100u);
}

TEST(Choosing, PrefersFreeThenBusyThenUnplacedThenFullBundles) {
  Chooser chooser;
  for (uint32_t index = 0; index < 4; ++index) chooser.Set(index, Cpu(1), index != 1);
  chooser.SetActors(0, Cpu(1), 1);
  chooser.AddTasks(2, Cpu(1), 1);
  uint32_t index = 4;
  for (Room room : {Room::kFree, Room::kAfterTasks, Room::kUnplaced, Room::kFull}) {
    const Choice choice = chooser.Choose(Cpu(1)).value();
    EXPECT_EQ(choice.index, --index);
    EXPECT_EQ(choice.room, room);
    chooser.Erase(choice.index);
  }
  EXPECT_FALSE(chooser.Choose(Cpu(1)));
}

TEST(Choosing, LeavesAGpuBundleAloneWhileItCan) {
  Chooser chooser;
  chooser.Set(0, Resources::Requested({{"CPU", 1}, {"GPU", 1}}), true);
  chooser.Set(1, Cpu(1), true);
  EXPECT_EQ(chooser.Choose(Cpu(1)).value().index, 1u);
}

TEST(Choosing, NeverPicksABundleThatIsTooSmallHoweverManyShapesAreAskedFor) {
  Chooser chooser;
  for (uint32_t cpus = 1; cpus <= 40; ++cpus) chooser.Set(cpus, Cpu(cpus), true);
  for (uint32_t i = 0; i < 80; ++i) {
    EXPECT_EQ(chooser.Choose(Cpu(i % 40 + 1)).value().index, i % 40 + 1);
  }
  EXPECT_FALSE(chooser.Choose(Cpu(41)));
}

}  // namespace
}  // namespace rpg
