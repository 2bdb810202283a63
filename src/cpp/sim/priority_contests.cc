#include <algorithm>

#include "sim/contests.h"
#include "sim/workload.h"

namespace rpg::sim {
namespace {

BundleSpec Gpus(double count) { return {{{{{"GPU", count}}, {}}}}; }
Sharing At(int64_t priority) { return {priority}; }
Sharing Yielding(int64_t priority = 0, int64_t least = 0, double notice_s = 20) {
  return {priority, true, least, notice_s};
}

std::string Ask(Stage& stage, size_t count, double gpus, Sharing sharing,
                Strategy strategy = Strategy::kPack) {
  GroupSettings settings;
  settings.strategy = strategy;
  Create(stage, settings, std::vector<BundleSpec>(count, Gpus(gpus)), sharing);
  Pause(stage);
  return stage.group_ids.back();
}

void Work(Stage& stage, const std::string& group_id, const std::vector<int64_t>& indexes) {
  stage.PickClient().MakeActorsLast();
  for (int64_t index : indexes) stage.PickClient().CreateActor(group_id, index, {{"GPU", 1}});
  Pause(stage);
}

void Remove(Stage& stage, const std::string& group_id) {
  stage.PickClient().Call(RemoveGroup{group_id});
  Pause(stage);
}

void OutlastTheNotice(Stage& stage) {
  if (stage.world.random.Chance(0.5)) stage.host.Crash();
  stage.world.RunFor(30000);
}

// Such as "RxRP": each index as READY, gone, DRAINING or PENDING.
std::string StatesOf(const Stage& stage, const std::string& group_id) {
  std::string states;
  for (const auto& row : stage.ledger.tables().at(group_id).rows)
    states += "PRPDx"[static_cast<int>(row.record.state)];
  return states;
}

void ExpectStates(Stage& stage, const std::string& group_id, const std::string& states,
                  const char* what) {
  stage.world.Note("contest won");
  if (StatesOf(stage, group_id) != states)
    stage.world.Fail(what + (": " + StatesOf(stage, group_id)));
}

void ByPriorityThenAge(Stage& stage) {
  Random& random = stage.world.random;
  const bool on_a_new_node = random.Chance(0.5), raised = random.Chance(0.3);
  if (!on_a_new_node) AddGpus(stage, 2);
  const std::string holder = Ask(stage, on_a_new_node ? 0 : 2, 1, {});
  Ask(stage, random.Between(1, 2), 1, At(1));
  const size_t count = random.Between(1, 2);
  const std::string high = Ask(stage, count, 2.0 / count, At(raised ? 0 : 2));
  if (raised) stage.PickClient().Call(Configure{high, "raise", "", 0, At(2)});
  Pause(stage);
  on_a_new_node ? void(AddGpus(stage, 2)) : Remove(stage, holder);
  Pause(stage);
  Expect(stage, high, "a lower priority got the room first");
}

void AgainstADisplacedOne(Stage& stage) {
  const std::string node_id = AddGpus(stage, 1);
  Ask(stage, 1, 1, {});
  const std::string high = Ask(stage, 1, 1, At(1));
  stage.gcs.KillNode(node_id);
  Pause(stage);
  AddGpus(stage, 1);
  Pause(stage);
  Expect(stage, high, "a displaced bundle went ahead of a higher priority");
}

void BesideAHopelessOne(Stage& stage) {
  Ask(stage, 1, 1000, At(9));
  const std::string low = Ask(stage, 1, 1, {});
  QueueTasks(stage);
  AddGpus(stage, 1);
  Pause(stage);
  Expect(stage, low, "a batch that can never fit held up a lower one");
}

void ForAGang(Stage& stage) {
  for (int i = 0; i < 2; ++i) AddGpus(stage, 4);
  const std::string lowest = Ask(stage, 2, 1, Yielding(-1, 1));
  const std::string first = Ask(stage, 3, 1, Yielding()), second = Ask(stage, 3, 1, Yielding());
  Work(stage, lowest, {0, 1});
  Work(stage, first, {2});
  Work(stage, second, {0});
  QueueTasks(stage);
  const std::string hopeless = Ask(stage, 8, 1, At(2));
  ExpectStates(stage, first, "RRR", "bundles were taken for a batch that they cannot make fit");
  Remove(stage, hopeless);
  const std::string gang = Ask(stage, 3, 1, At(1));
  ExpectStates(stage, gang, "PPP", "a gang did not wait for the notice");
  OutlastTheNotice(stage);
  Expect(stage, gang, "a backlog took the room of bundles that could have been handed over");
  for (const auto& id : {lowest, first, second}) {
    const std::string states = StatesOf(stage, id);
    if (std::count(states.begin(), states.end(), 'x') != 1)
      stage.world.Fail("the victims are uneven");
  }
  if (StatesOf(stage, first)[2] != 'R' || StatesOf(stage, second)[0] != 'R') {
    stage.world.Fail("a busy bundle was preempted before an idle one");
  }
}

void ForAWholeNode(Stage& stage) {
  for (int i = 0; i < 2; ++i) AddGpus(stage, 2);
  const std::string spread = Ask(stage, 2, 1, Yielding(), Strategy::kSpread);
  Work(stage, spread, {0, 1});
  const std::string large = Ask(stage, 1, 2, At(stage.world.random.Between(0, 1)));
  OutlastTheNotice(stage);
  Expect(stage, large, "no move cured the fragmentation");
  const std::string states = StatesOf(stage, spread);
  if (states != "RxR" && states != "xRR")
    stage.world.Fail("a move did not keep the size: " + states);
}

void WhenTheNeedGoes(Stage& stage) {
  Random& random = stage.world.random;
  AddGpus(stage, 2);
  const std::string victim = Ask(stage, 2, 1, Yielding(0, 0, 40));
  Work(stage, victim, {0, 1});
  const size_t count = random.Between(1, 2);
  const std::string urgent = Ask(stage, count, 2.0 / count, At(1));
  ExpectStates(stage, victim, "DDPP", "the victims are not draining");
  if (random.Chance(0.5)) stage.host.Crash();
  Pause(stage);
  const int64_t way = random.Between(0, 2);
  if (way == 0) Remove(stage, urgent);
  if (way == 1) AddGpus(stage, 2);
  if (way == 2) stage.PickClient().Call(Configure{victim, "raise", "", 0, At(1)});
  stage.world.RunFor(40000);
  ExpectStates(stage, victim, "RRxx", "victims went although the need had gone");
}

// One GPU is free, one is freed at once, and one at the end of the notice.
void ForRoomThatWasMade(Stage& stage) {
  AddGpus(stage, 3);
  const std::string victim = Ask(stage, 2, 1, Yielding());
  Work(stage, victim, {0});
  const std::string urgent = Ask(stage, 1, 3, At(1));
  Ask(stage, 1, 1, At(stage.world.random.Between(-1, 2)));
  OutlastTheNotice(stage);
  Expect(stage, urgent, "a resizable group took room that was made for another");
}

void AgainstABacklog(Stage& stage) {
  for (int i = 0; i < 6; ++i) AddGpus(stage, 2);
  const std::string victim = Ask(stage, 12, 1, Yielding(0, 0, 0));
  QueueTasks(stage);
  Ask(stage, 1, 2, At(1));
  OutlastTheNotice(stage);
  stage.world.Note("contest won");
  if (stage.world.notes["bundle preempted"] > 4) stage.world.Fail("it preempted again and again");
}

}  // namespace

void PriorityContest(Stage& stage) {
  stage.world.random.Pick<void (*)(Stage&)>(
      {ByPriorityThenAge, AgainstADisplacedOne, BesideAHopelessOne, ForAGang, ForAWholeNode,
       WhenTheNeedGoes, ForRoomThatWasMade, AgainstABacklog})(stage);
}

}  // namespace rpg::sim
