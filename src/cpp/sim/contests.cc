#include "sim/contests.h"

#include <algorithm>

#include "model/ids.h"
#include "sim/scripts.h"

namespace rpg::sim {
namespace {

const BundleSpec kGpu{{{{{"GPU", 1}}, {}}}};

std::string Ask(Stage& stage, size_t count, Strategy strategy = Strategy::kPack,
                const char* topology = "") {
  GroupSettings settings;
  settings.strategy = strategy;
  settings.topology_label = topology;
  Create(stage, settings, std::vector<BundleSpec>(count, kGpu));
  Pause(stage);
  return stage.group_ids.back();
}

// Nodes on which `count` bundles just fit.
void AddNodesFor(Stage& stage, size_t count, Strategy strategy) {
  const bool apart = strategy == Strategy::kStrictSpread;
  for (size_t i = 0; i < (apart ? count : 1); ++i) {
    AddGpus(stage, apart ? 1 : count);
    stage.world.RunFor(stage.world.random.Between(40, 60));
  }
  Pause(stage);
}

// The sizes of the native groups that the autoscaler is shown.
std::multiset<size_t> Shown(const Stage& stage) {
  std::multiset<size_t> sizes;
  for (const auto& [id, native] : stage.gcs.natives()) {
    if (native.phase == Gcs::Phase::kWaiting) sizes.insert(native.spec.parts.size());
  }
  return sizes;
}

void Grow(Stage& stage, const std::string& group_id, int64_t count) {
  stage.PickClient().Call(
      Resize{group_id, "to " + std::to_string(count), "", 0, count, kGpu.parts[0]});
  Pause(stage);
}

std::set<std::string> NodesOf(const Stage& stage, const std::string& group_id) {
  std::set<std::string> nodes;
  for (const auto& row : stage.ledger.tables().at(group_id).rows)
    nodes.insert(row.record.node_ids.begin(), row.record.node_ids.end());
  return nodes;
}

void ForTheRightNodes(Stage& stage) {
  // The service may not know yet that this node has gone, and try it first.
  const std::string gone = AddGpus(stage, 8), id = Ask(stage, 0);
  stage.gcs.KillNode(gone);
  stage.world.RunFor(stage.world.random.Between(0, 1500));
  Grow(stage, id, 8);
  if (Shown(stage) != std::multiset<size_t>{8})
    return stage.world.Fail("the autoscaler is not shown a resize as one group");
  stage.world.RunFor(8000);
  if (Shown(stage).count(1) == 0) return stage.world.Fail("a cap could refuse all that is shown");
  AddGpus(stage, 8);
  for (int i = 0; i < 500 && !IsReady(stage, id); ++i) stage.world.RunFor(1);
  Expect(stage, id, "bundles that have no place in line were slow to take a new node");
  stage.world.RunFor(50);
  if (!Shown(stage).empty()) stage.world.Fail("the autoscaler is shown bundles that have room");
}

// Room for all comes free on each of two nodes at once.
void BesideItsSiblings(Stage& stage) {
  const bool spreads = stage.world.random.Chance(0.5);
  for (int i = 0; i < 2; ++i) AddGpus(stage, 3);
  const std::string id = Ask(stage, 1, spreads ? Strategy::kSpread : Strategy::kPack);
  const std::string holder = Ask(stage, 5);
  Grow(stage, id, 2);
  Remove(stage, holder);
  Expect(stage, id, "a bundle did not take free room");
  if (NodesOf(stage, id).size() != (spreads ? 2 : 1))
    stage.world.Fail("a bundle that had waited was placed with no regard to its sibling");
}

void LoseTheFirstOfTwoNodes(Stage& stage) {
  const std::string id = Ask(stage, 1, Strategy::kStrictSpread);
  StartActors(stage, id, {0}, /*restarts=*/true);
  const std::string first = AddGpus(stage, 2);
  Pause(stage);
  Grow(stage, id, 2);
  AddNodesFor(stage, 2, Strategy::kPack);
  stage.gcs.KillNode(first);
  Pause(stage);
  AddNodesFor(stage, 1, Strategy::kPack);
  Expect(stage, id, "a displaced bundle was not placed again");
}

void AfterWaitingForTheNodeThatDies(Stage& stage) {
  LoseTheFirstOfTwoNodes(stage);
  if (stage.world.notes.count("used carrier broke the strategy") != 0)
    stage.world.Fail("an actor was restarted beside a sibling, and so must restart again");
}

// It waits as its own carrier, which knows nothing of later siblings. So Ray may restart its actor
// beside one.
void AfterLandingBesideASibling(Stage& stage) {
  stage.gcs.QueueTasks(Resources::Requested({{"GPU", 64}}), kBacklogMs);
  LoseTheFirstOfTwoNodes(stage);
  if (stage.world.notes.count("restart cut off") != 0)
    stage.world.Fail("a carrier was removed while its actor waited there to restart");
  // It was provoked here, and so counts against no ceiling.
  stage.world.notes.erase("used carrier broke the strategy");
}

// The tasks, or a younger group's first bundle, come only after the bundles have begun to wait.
void AgainstLaterRivals(Stage& stage) {
  const std::string id = Ask(stage, 0);
  Grow(stage, id, 2);
  const bool tasks = stage.world.random.Chance(0.5);
  const std::string younger = tasks ? "" : CarrierId(Ask(stage, 1), 0);
  if (tasks) QueueTasks(stage);
  stage.world.RunFor(2000);
  for (const auto& row : stage.ledger.tables().at(id).rows) {
    const Gcs::Native* carrier = stage.gcs.Find(CarrierOf(id, row.record));
    if (carrier == nullptr || (!tasks && carrier->created_ms > stage.gcs.Find(younger)->created_ms))
      stage.world.Fail("a bundle has no place in line ahead of its rivals");
  }
  AddNodesFor(stage, 3, Strategy::kPack);
  Expect(stage, id, "bundles lost a new node to rivals that came later");
}

void AgainstTasks(Stage& stage) {
  Random& random = stage.world.random;
  const size_t count = random.Between(1, 3);
  const auto strategy = static_cast<Strategy>(random.Between(0, 3));
  const std::string id = Ask(stage, count, strategy, random.Chance(0.2) ? "zone" : "");
  QueueTasks(stage);
  // Under STRICT_SPREAD or a topology, a lone one stands in line once the GCS tells of the tasks.
  if (count == 1 && IsConstrained(stage.ledger.tables().at(id).group.settings) &&
      strategy != Strategy::kStrictPack)
    stage.world.RunFor(2000);
  AddNodesFor(stage, count, strategy);
  if (count == 1) return Expect(stage, id, "a lone bundle lost a new node to queued tasks");
  if (IsReady(stage, id)) return;
  stage.world.Note("hand-over lost");
  AddNodesFor(stage, count, strategy);
  Expect(stage, id, "a batch lost a second hand-over");
}

void AfterLosingANode(Stage& stage) {
  Random& random = stage.world.random;
  const size_t count = random.Between(1, 3);
  const std::string node_id = AddGpus(stage, count);
  const std::string id =
      Ask(stage, count, random.Pick<Strategy>({Strategy::kPack, Strategy::kSpread}));
  if (random.Chance(0.5)) Ask(stage, 1);
  const std::string rival = random.Hex(28) + kJob;
  stage.gcs.Create(rival, {"", kJob, Strategy::kPack, "", kGpu.parts});
  Pause(stage);
  // With a node that is large enough but busy, Ray keeps those that it must place again in front.
  QueueTasks(stage);
  stage.gcs.Occupy(AddGpus(stage, 1), Resources::Requested({{"GPU", 1}}), kBacklogMs);
  stage.gcs.KillNode(node_id);
  Pause(stage);
  AddNodesFor(stage, count, Strategy::kPack);
  Expect(stage, id, "displaced bundles did not go ahead of groups that were merely queued");
}

void AgainstAYoungerOne(Stage& stage) {
  AddGpus(stage, 2);
  const std::string holder = Ask(stage, 2);
  const std::string older = Ask(stage, 2);
  // It is added just as the room is given back.
  const std::string younger = Ask(stage, 0);
  Client& client = stage.PickClient();
  client.Call(RemoveBundles{holder, "shrink", "", 0, {0, 1}, 0}, [&client, younger](const Reply*) {
    client.Call(AddBundles{younger, "grow", "", 0, {kGpu}});
  });
  Pause(stage);
  Expect(stage, older, "a younger batch took room that an older one fits");
}

void TwoThatGather(Stage& stage) {
  const std::string first = Ask(stage, 2), second = Ask(stage, 2);
  QueueTasks(stage);
  for (int i = 0; i < 2; ++i) AddNodesFor(stage, 2, Strategy::kPack);
  for (int i = 0; i < 2; ++i) AddNodesFor(stage, 1, Strategy::kPack);
  if (!IsReady(stage, first) && !IsReady(stage, second))
    stage.world.Fail("two batches each hold a part");
}

// The node on which a gang lost its hand-over comes free, and Ray gives it to a younger one's
// probe.
void OnANodeThatWasPassedOver(Stage& stage) {
  const std::string older = Ask(stage, 2);
  Ask(stage, 2);
  stage.gcs.QueueTasks(Resources::Requested({{"GPU", 1}}), 10000);
  AddNodesFor(stage, 2, Strategy::kPack);
  stage.world.RunFor(20000);
  Expect(stage, older, "a younger gang took the room that came free for one that gathers");
}

// A batch that has lost a hand-over finds the line filled by bundles that can never be placed.
void BesideACrowd(Stage& stage) {
  const std::string id = Ask(stage, 3), crowd = Ask(stage, 0);
  stage.gcs.Create(stage.world.random.Hex(28) + kJob,
                   {"", kJob, Strategy::kPack, "", {{{{"TPU", 1}}, {}}}});
  stage.PickClient().Call(Resize{crowd, "crowd", "", 0, 120, Part{{{"TPU", 1}}, {}}});
  Pause(stage);
  QueueTasks(stage);
  AddNodesFor(stage, 3, Strategy::kPack);
  if (IsReady(stage, id)) return;
  for (const auto& row : stage.ledger.tables().at(id).rows) {
    if (!stage.gcs.Registered(CarrierOf(id, row.record)))
      stage.world.Fail("a crowd keeps a batch that gathers out of line");
  }
  AddNodesFor(stage, 3, Strategy::kPack);
  Expect(stage, id, "a crowd made a batch lose a second hand-over");
}

// The planner can miss this fit, and Ray then finds it for the probe.
void ForATightFit(Stage& stage) {
  for (double cpus : {3, 4}) stage.node_ids.push_back(stage.gcs.AddNode({{"CPU", cpus}}, {}));
  Pause(stage);
  const BundleSpec two{{{{{"CPU", 2}}, {}}}}, three{{{{{"CPU", 3}}, {}}}};
  Create(stage, {}, {three, two, two});
  Pause(stage);
  Expect(stage, stage.group_ids.back(), "a batch did not go where Ray put its probe");
}

void AfterARestart(Stage& stage) {
  AddGpus(stage, 2);
  const std::string holder = Ask(stage, 2), older = Ask(stage, 2);
  Ask(stage, 2);
  stage.host.Crash();
  Pause(stage);
  stage.PickClient().Call(RemoveBundles{holder, "shrink", "", 0, {0, 1}, 0});
  Pause(stage);
  Expect(stage, older, "a restart let a younger batch go first");
}

// The node comes free for a bundle that has work just as its group is given another one there.
void BesideATransfer(Stage& stage) {
  AddGpus(stage, 2);
  const std::string giver = Ask(stage, 2), taker = Ask(stage, 0, Strategy::kStrictSpread);
  Client& client = stage.PickClient();
  client.Call(AddBundles{taker, "grow", "", 0, {kGpu}});
  // Tasks that no node can hold, so that it waits as its own carrier.
  stage.gcs.QueueTasks(Resources::Requested({{"GPU", 64}}), kBacklogMs);
  Pause(stage);
  StartActors(stage, taker, {0});
  stage.world.weather.latency_ms = 300;
  client.Call(RemoveBundles{giver, "shrink", "", 0, {1}, 0});
  stage.world.RunFor(stage.world.random.Between(0, 1000));
  client.Call(TransferBundles{giver, "give", 0, {0}, taker, 0});
  Pause(stage);
  // These were provoked here, and so count against no ceiling.
  for (auto* race : {"used carrier lost the race", "work lost with a spoiled id"})
    stage.world.notes.erase(race);
}

}  // namespace

void Contest(Stage& stage) {
  stage.node_ids.push_back(stage.head_id = stage.gcs.AddNode({{kHeadMarker, 1}}, {}));
  stage.AddClient();
  stage.host.Start();
  Pause(stage);
  if (stage.queues) return QueueContest(stage);
  if (const int64_t kind = stage.world.random.Between(0, 2); kind > 0)
    return kind == 1 ? PriorityContest(stage) : VictimContest(stage);
  stage.world.random.Pick<void (*)(Stage&)>(
      {AgainstTasks, AgainstTasks, AfterLosingANode, AgainstAYoungerOne, TwoThatGather,
       BesideACrowd, AfterARestart, ForATightFit, BesideATransfer, ForTheRightNodes,
       BesideItsSiblings, AfterWaitingForTheNodeThatDies, AgainstLaterRivals,
       OnANodeThatWasPassedOver, AfterLandingBesideASibling})(stage);
  if (stage.world.notes["probe"] > 10) stage.world.Fail("probes came and went without need");
}

}  // namespace rpg::sim
