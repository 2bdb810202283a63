#include <cmath>

#include "model/ids.h"
#include "sim/scripts.h"

namespace rpg::sim {
namespace {

const BundleRecord& RecordOf(const Stage& stage, const std::string& group_id, uint32_t index) {
  return stage.ledger.tables().at(group_id).rows.at(index).record;
}

// The group's only actor.
void ExpectActorIn(Stage& stage, const std::string& group_id, uint32_t index, const char* what) {
  const std::string id = CarrierOf(group_id, RecordOf(stage, group_id, index));
  if (!stage.work.Restarts(id) || !stage.gcs.Placed(id) || stage.world.notes["restart cut off"] > 0)
    stage.world.Fail(what);
}

void AMoveByHand(Stage& stage) {
  AddGpus(stage, 4);
  const std::string other = Ask(stage, 4, 1, Yielding(stage.world.random.Between(-1, 0)));
  AddGpus(stage, 4);
  const std::string moved = Ask(stage, 1, 1, {});
  stage.PickClient().Call(MoveBundles{moved, "move", 0, {0}});
  OutlastTheNotice(stage);
  ExpectStates(stage, other, "RRRR", "a move by hand harmed another group");
}

void ForTheQuickerVictim(Stage& stage) {
  AddGpus(stage, 2);
  const bool endless = stage.world.random.Chance(0.5);
  const std::string quick = Ask(stage, 1, 1, Yielding(endless));
  const std::string slow = Ask(stage, 1, 1, Yielding(0, 0, endless ? INFINITY : 600));
  for (const auto& id : {quick, slow}) StartActors(stage, id, {0});
  const std::string urgent = Ask(stage, 1, 1, At(10));
  ExpectStates(stage, quick, "DP", "the slower victim was chosen");
  OutlastTheNotice(stage);
  Expect(stage, urgent, "the quicker victim was not chosen");
  Remove(stage, urgent);
}

void WhenAQuickerVictimAppears(Stage& stage) {
  Random& random = stage.world.random;
  AddGpus(stage, 2);
  const std::string slow = Ask(stage, 1, 1, Yielding(0, 0, random.Pick<double>({600, INFINITY})));
  const std::string other = Ask(stage, 1, 1, {});
  StartActors(stage, slow, {0});
  const std::string urgent = Ask(stage, 1, 1, At(10));
  ExpectStates(stage, slow, "DP", "the only victim is not draining");
  const bool shortens = random.Chance(0.5);
  stage.PickClient().Call(Configure{shortens ? slow : other, "sooner", "", 0, Yielding()});
  OutlastTheNotice(stage);
  Expect(stage, urgent, "a batch went on waiting for a slow victim");
  ExpectStates(stage, slow, shortens ? "xP" : "Rx", "the wrong victim went");
}

void ForAWholeDevice(Stage& stage) {
  AddGpus(stage, 2);
  const std::string first = Ask(stage, 1, 0.5, Yielding()), second = Ask(stage, 1, 0.5, Yielding());
  for (const auto& id : {first, second}) {
    stage.PickClient().Call(AddBundles{id, "more", "", 0, {Gpus(0.5)}});
    Pause(stage);
  }
  // By their sum, the two that are idle would do.
  stage.PickClient().MakeActorsLast(false);
  stage.PickClient().CreateActor(first, 1, {{"GPU", 0.5}});
  stage.PickClient().CreateActor(second, 0, {{"GPU", 0.5}});
  OutlastTheNotice(stage);
  const std::string urgent = Ask(stage, 1, 1, At(1));
  OutlastTheNotice(stage);
  Expect(stage, urgent, "no device was freed");
  if (StatesOf(stage, first) != StatesOf(stage, second))
    stage.world.Fail("the victims were on two devices");
}

void AnActorThatRestarts(Stage& stage) {
  AddGpus(stage, 1);
  const std::string id = Ask(stage, 1, 1, Yielding());
  const bool late = stage.world.random.Chance(0.3);
  if (!late) StartActors(stage, id, {0}, /*restarts=*/true);
  if (late || stage.world.random.Chance(0.5)) {
    stage.PickClient().Call(MoveBundles{id, "move", 0, {0}});
    Pause(stage);
    if (late) StartActors(stage, id, {0}, /*restarts=*/true);
    AddGpus(stage, 1);
    Pause(stage);
    OutlastTheNotice(stage);
  } else {
    const std::string urgent = Ask(stage, 1, 1, At(1));
    OutlastTheNotice(stage);
    Expect(stage, urgent, "a restartable actor kept its room");
    Remove(stage, urgent);
  }
  ExpectStates(stage, id, "xR", "the bundle was not replaced");
  ExpectActorIn(stage, id, 1, "an actor did not restart in the replacement");
}

void AnActorThatIsOnItsWay(Stage& stage) {
  Random& random = stage.world.random;
  AddGpus(stage, 1);
  const bool claims = random.Chance(0.5);
  // Without a claim, the service hears of the actor only during the notice.
  const double notice_s = random.Pick<double>({claims ? 0. : 3., 20});
  const std::string id = Ask(stage, 1, 1, Yielding(0, 0, notice_s));
  const size_t actors_before = stage.work.actors.size();
  Client& client = stage.PickClient();
  client.MakeActorsLast(true);
  stage.world.After(random.Between(0, 60), [&client, id, claims] {
    client.CreateActor(id, claims ? -1 : 0, {{"GPU", 1}});
  });
  stage.world.RunFor(random.Between(0, 20));
  const std::string urgent = Ask(stage, 1, 1, At(1));
  stage.world.RunFor(60000);
  Expect(stage, urgent, "an actor that was on its way kept its room");
  Remove(stage, urgent);
  if (stage.work.actors.size() == actors_before) return;  // It came too late, and was refused.
  const uint32_t last = stage.ledger.tables().at(id).rows.size() - 1;
  ExpectActorIn(stage, id, last, "an actor that was on its way did not restart");
}

void AnActorThatRayMovesBesideASibling(Stage& stage) {
  const std::string id = Ask(stage, 1, 1, {}, Strategy::kStrictSpread);
  const std::string node_id = AddGpus(stage, 1);
  Pause(stage);
  StartActors(stage, id, {0}, /*restarts=*/true);
  AddGpus(stage, 2);
  stage.PickClient().Call(AddBundles{id, "more", "", 0, {Gpus(1)}});
  Pause(stage);
  stage.gcs.KillNode(node_id);
  Pause(stage);
  AddGpus(stage, 1);
  Pause(stage);
  Expect(stage, id, "a misplaced bundle was not placed again");
  ExpectActorIn(stage, id, 0, "a carrier was removed while an actor restarted in it");
  // It was provoked here, and so counts against no ceiling.
  stage.world.notes.erase("used carrier broke the strategy");
}

void AgainstRestartableActorsAndABacklog(Stage& stage) {
  AddGpus(stage, 2);
  const std::string victim = Ask(stage, 2, 1, Yielding(0, 0, 1));
  StartActors(stage, victim, {0, 1}, /*restarts=*/true);
  QueueTasks(stage);
  const std::string urgent = Ask(stage, 1, 1, At(1));
  Pause(stage);
  Expect(stage, urgent, "restartable actors and a backlog kept a higher priority out");
}

void AfterASpike(Stage& stage) {
  Random& random = stage.world.random;
  AddGpus(stage, 2);
  const std::string victim = Ask(stage, 2, 1, Yielding());
  QueueTasks(stage);
  const std::string urgent = Ask(stage, 2, 1, At(1));
  if (random.Chance(0.5)) StartActors(stage, urgent, {0});
  if (random.Chance(0.5)) {
    stage.PickClient().Call(RemoveGroup{urgent});
  } else {
    stage.PickClient().Call(
        RemoveBundles{urgent, "shrink", "", 0, {0, 1}, random.Pick<double>({0, 3})});
  }
  Pause(stage);
  ExpectStates(stage, victim, "xxRR", "queued tasks took the room of a spike that was over");
}

void ASpikeThatReturnsAtOnce(Stage& stage) {
  AddGpus(stage, 2);
  const std::string victim = Ask(stage, 2, 1, Yielding(0, 0, 0));
  StartActors(stage, victim, {0});
  const std::string urgent = Ask(stage, 1, 1, At(1));
  Client& client = stage.PickClient();
  client.Call(RemoveBundles{urgent, "shrink", "", 0, {0}, 0}, [&client, urgent](const Reply*) {
    client.Call(AddBundles{urgent, "grow", "", 0, {Gpus(1)}});
  });
  Pause(stage);
  ExpectStates(stage, victim, "RxxP", "work was ended while an idle bundle was getting room");
}

void ANoticeForTheNode(Stage& stage) {
  const std::string node_id = AddGpus(stage, 2);
  const std::string spot = Ask(stage, 1, 1, Yielding()), firm = Ask(stage, 1, 1, {});
  stage.gcs.DrainNode(node_id);
  Pause(stage);
  ExpectStates(stage, spot, "RP", "no replacement was asked for");
  ExpectStates(stage, firm, "R", "a group that did not opt in was moved");
  if (stage.world.random.Chance(0.3)) {
    stage.PickClient().Call(RemoveBundles{spot, "mine", "", 0, {0}, 0});
    Pause(stage);
    return ExpectStates(stage, spot, "xx", "a replacement outlived the owner's removal");
  }
  const bool in_time = stage.world.random.Chance(0.5);
  if (!in_time) stage.gcs.KillNode(node_id);
  Pause(stage);
  AddGpus(stage, 2);
  Pause(stage);
  ExpectStates(stage, spot, in_time ? "xR" : "Rx", "the group did not end with one bundle");
}

}  // namespace

void VictimContest(Stage& stage) {
  stage.world.random.Pick<void (*)(Stage&)>(
      {AMoveByHand, ForTheQuickerVictim, WhenAQuickerVictimAppears, ForAWholeDevice,
       AnActorThatRestarts, AnActorThatIsOnItsWay, AnActorThatRayMovesBesideASibling,
       AgainstRestartableActorsAndABacklog, AfterASpike, ASpikeThatReturnsAtOnce,
       ANoticeForTheNode})(stage);
}

}  // namespace rpg::sim
