#include <algorithm>
#include <cmath>

#include "sim/fair_shares.h"
#include "sim/scripts.h"

namespace rpg::sim {
namespace {

constexpr double kMaxNoticeS = 10;

Queue Team(const char* name, double guarantee, double limit = INFINITY, double weight = 1,
           int64_t priority = 0) {
  Queue queue{name, {{"GPU", guarantee}}, {}, weight, priority, kMaxNoticeS};
  if (std::isfinite(limit)) queue.limit["GPU"] = limit;
  return queue;
}

void Set(Stage& stage, std::vector<Queue> queues) {
  stage.PickClient().Call(SetQueues{std::move(queues)});
  Pause(stage);
}

std::string Join(Stage& stage, const std::string& queue, Sharing sharing = Yielding()) {
  sharing.queue = queue;
  return Ask(stage, 0, 1, sharing);
}

void Want(Stage& stage, const std::string& group_id, int64_t count) {
  stage.PickClient().Call(
      Resize{group_id, stage.world.random.Hex(8), "", 0, count, Gpus(1).parts[0]});
  Pause(stage);
}

int64_t Count(const Stage& stage, const std::string& group_id, char state = 'R') {
  const std::string states = StatesOf(stage, group_id);
  return std::count(states.begin(), states.end(), state);
}

void KeepBusy(Stage& stage, const std::string& group_id) {
  std::vector<int64_t> indexes;
  for (const auto& row : stage.ledger.tables().at(group_id).rows) {
    if (row.record.state == BundleState::kReady) indexes.push_back(row.record.index);
  }
  StartActors(stage, group_id, indexes);
}

// Such as "4/2/2", for the groups' READY bundles.
void ExpectSplit(Stage& stage, const std::vector<std::string>& group_ids, const std::string& split,
                 const char* what) {
  OutlastTheNotice(stage);
  stage.world.Note("contest won");
  std::string got;
  for (const auto& id : group_ids)
    got += (got.empty() ? "" : "/") + std::to_string(Count(stage, id));
  if (got != split) stage.world.Fail(what + (": " + got));
}

bool Refuses(Stage& stage, Body body) {
  auto refused = std::make_shared<bool>();
  stage.host.Serve(std::move(body),
                   [refused](const Reply* reply) { *refused = reply->refusal == Refusal::kLimit; });
  Pause(stage);
  return *refused;
}

void ThroughADay(Stage& stage) {
  for (int i = 0; i < 3; ++i) AddGpus(stage, 4);
  Set(stage, {Team("s", 4), Team("t", 4), Team("b", 4)});
  const std::vector teams{Join(stage, "s"), Join(stage, "t"),
                          Join(stage, "b", Yielding(1000000, 12, INFINITY))};
  Want(stage, teams[2], 12);
  KeepBusy(stage, teams[2]);
  Want(stage, teams[1], 12);
  ExpectSplit(stage, teams, "0/6/6", "a group's own settings kept what its queue had borrowed");
  Want(stage, teams[0], 6);
  ExpectSplit(stage, teams, "4/4/4", "a queue did not get its guarantee");
  Want(stage, teams[0], 0);
  Set(stage, {Team("s", 4), Team("t", 4, INFINITY, 3), Team("b", 4)});
  ExpectSplit(stage, teams, "0/7/5", "the weights did not count");
  Set(stage, {Team("s", 2, INFINITY, 1, 1), Team("t", 4), Team("b", 2)});
  Want(stage, teams[0], 6);
  ExpectSplit(stage, teams, "6/4/2", "a queue's priority did not count");
  Want(stage, teams[0], 2);
  ExpectSplit(stage, teams, "2/6/4", "room that was given back was not shared");
  Set(stage, {Team("s", 6), Team("t", 3), Team("b", 3)});
  Want(stage, teams[0], 12);
  ExpectSplit(stage, teams, "6/3/3", "new guarantees did not count");
  stage.gcs.KillNode(stage.node_ids[stage.world.random.Between(1, 3)]);
  Pause(stage);
  ExpectSplit(stage, teams, "4/2/2", "a loss was not borne in proportion to the guarantees");
}

// Whatever they ask for, each queue ends with the whole GPUs of its share.
void ForAnyShares(Stage& stage) {
  Random& random = stage.world.random;
  double capacity = 0;
  for (auto i = random.Between(1, 4); i > 0; --i) {
    const double gpus = random.Between(1, 4);
    AddGpus(stage, gpus);
    capacity += gpus;
  }
  std::vector<Queue> queues;
  for (const char* name : {"a", "b", "c"}) {
    const double guarantee = random.Between(0, 4);
    queues.push_back(Team(name, guarantee,
                          random.Chance(0.3) ? guarantee + random.Between(0, 4) : INFINITY,
                          random.Between(1, 3), random.Chance(0.2)));
  }
  Set(stage, queues);
  std::map<std::string, std::string> teams;
  for (const char* name : {"a", "b", "c", kDefaultQueue})
    teams[name] = Join(stage, name, Yielding(random.Between(-1, 1), random.Between(0, 6)));
  Amounts demands;
  for (int round = 0; round < 6; ++round) {
    const auto& [name, id] = *std::next(teams.begin(), random.Between(0, 3));
    Want(stage, id, demands[name] = random.Between(0, 10));
    OutlastTheNotice(stage);
    if (random.Chance(0.5)) KeepBusy(stage, id);
    const uint64_t preempted = stage.world.notes["bundle preempted"];
    Pause(stage);
    if (stage.world.notes["bundle preempted"] != preempted) stage.world.Fail("queues take turns");
    double held = 0, shared = 0;
    for (const auto& [queue, fair] : FairShares(queues, "GPU", capacity, demands)) {
      const double has = Count(stage, teams.at(queue));
      if (has < std::floor(fair.share + kSlip)) stage.world.Fail("a queue lacks its share");
      held += has;
      shared += fair.share;
    }

    if (held < shared - kSlip) stage.world.Fail("room is idle that a queue could use");
  }
}

void BesideAnotherTenant(Stage& stage) {
  stage.gcs.Occupy(AddGpus(stage, 4), Resources::Requested({{"GPU", 4}}), kBacklogMs);
  AddGpus(stage, 8);
  Set(stage, {Team("a", 6), Team("b", 6)});
  const std::vector teams{Join(stage, "a"), Join(stage, "b")};
  for (const auto& id : teams) Want(stage, id, 12);
  ExpectSplit(stage, teams, "4/4", "what a task holds was shared out");
}

void ForAnOddGpu(Stage& stage) {
  for (int i = 0; i < 2; ++i) AddGpus(stage, 5);
  Set(stage, {Team("a", 0), Team("b", 0), Team("c", 0)});
  const std::vector teams{Join(stage, "a"), Join(stage, "b"), Join(stage, "c")};
  for (const auto& id : teams) Want(stage, id, 12);
  const uint64_t preempted = stage.world.notes["bundle preempted"];
  ExpectSplit(stage, teams, "4/3/3", "an odd GPU did not stay where it was");
  if (stage.world.notes["bundle preempted"] != preempted) stage.world.Fail("queues take turns");
}

// Nobody may be preempted, so the order alone decides.
void ForFreeRoom(Stage& stage) {
  Set(stage, {Team("a", 0, INFINITY, 3), Team("b", 0), Team("c", 2)});
  const std::vector teams{Join(stage, "a"), Join(stage, "b", Yielding(100)),
                          Join(stage, "c", At(-5))};
  for (int i : {1, 0, 2}) Want(stage, teams[i], 8);
  if (stage.world.random.Chance(0.5)) stage.host.Crash();
  Pause(stage);
  for (int i = 0; i < 2; ++i) {
    AddGpus(stage, 1);
    Pause(stage);
  }
  ExpectSplit(stage, teams, "0/0/2", "free room did not go first to a guarantee");
  Want(stage, teams[2], 2);
  AddGpus(stage, 4);
  ExpectSplit(stage, teams, "3/1/2", "free room did not go by the shares");
  if (stage.world.notes["bundle preempted"] > 0)
    stage.world.Fail("free room went to the wrong queue first");
}

void FromTheQueueFurthestAbove(Stage& stage) {
  for (int i = stage.world.random.Pick<int>({1, 8}), n = i; i > 0; --i) AddGpus(stage, 8.0 / n);
  Set(stage, {Team("a", 1), Team("b", 1), Team("c", 2)});
  const std::vector teams{Join(stage, "a", Yielding(5)), Join(stage, "b", Yielding(-5)),
                          Join(stage, "c")};
  Want(stage, teams[0], 6);
  Want(stage, teams[1], 2);
  KeepBusy(stage, teams[0]);
  Want(stage, teams[2], 2);
  ExpectSplit(stage, teams, "4/2/2", "the victims were not of the queue furthest above its share");
  if (Count(stage, teams[1], 'x') > 0)
    stage.world.Fail("a queue within its share lost a bundle for a while");
}

// The group with min_bundles has the lowest priority, and a node to itself.
void BesideAMinimum(Stage& stage) {
  AddGpus(stage, 2);
  Set(stage, {Team("a", 2), Team("b", 2)});
  const std::vector teams{Join(stage, "a", Yielding(-1, 2)), Join(stage, "a"), Join(stage, "b")};
  Want(stage, teams[0], 2);
  for (int i = 0; i < 2; ++i) AddGpus(stage, 1);
  Want(stage, teams[1], 2);
  stage.PickClient().Call(AddBundles{teams[2], "large", "", 0, {Gpus(2)}});
  OutlastTheNotice(stage);
  if (Count(stage, teams[0]) != 2 || stage.world.notes["bundle preempted"] > 0)
    stage.world.Fail("min_bundles did not hold within the guarantee");
  stage.PickClient().Call(RemoveBundles{teams[2], "small", "", 0, {0}, 0});
  Want(stage, teams[2], 2);
  ExpectSplit(stage, teams, "2/0/2",
              "a group went below min_bundles while another had bundles to spare");
}

void AgainstAVictimThatOptsOut(Stage& stage) {
  AddGpus(stage, 4);
  Set(stage, {Team("a", 2), Team("b", 2), Team("c", 4)});
  const std::vector teams{Join(stage, "a"), Join(stage, "b")};
  Want(stage, teams[0], 4);
  KeepBusy(stage, teams[0]);
  Want(stage, teams[1], 2);
  const bool by_the_operator = stage.world.random.Chance(0.3);
  const Sharing way =
      stage.world.random.Pick<Sharing>({At(9), {{}, false}, {{}, {}, 4}, {{}, {}, {}, INFINITY}});
  by_the_operator ? stage.PickClient().Call(SetQueues{{Team("a", 4), Team("b", 0)}})
                  : stage.PickClient().Call(Configure{teams[0], "out", "", 0, way});
  stage.world.RunFor(1000);
  ExpectSplit(stage, teams, by_the_operator ? "4/0" : "2/2",
              "a victim opted out, or a new guarantee came too late");
  if (by_the_operator ? StatesOf(stage, teams[0]) != "RRRRxx"
                      : Count(stage, teams[0], 'x') != 2 || stage.world.notes["victim spared"] > 0)
    stage.world.Fail("the wrong bundles went: " + StatesOf(stage, teams[0]));
}

void AgainstADrainWithoutEnd(Stage& stage) {
  AddGpus(stage, 4);
  Set(stage, {Team("a", 2), Team("b", 2)});
  const std::vector teams{Join(stage, "a"), Join(stage, "b")};
  const std::string friendly = Join(stage, "a");
  Want(stage, teams[0], 4);
  KeepBusy(stage, teams[0]);
  stage.world.random.Chance(0.5)
      ? stage.PickClient().Call(RemoveBundles{teams[0], "linger", "", 0, {0, 1, 2, 3}, INFINITY})
      : stage.PickClient().Call(
            TransferBundles{teams[0], "linger", 0, {0, 1, 2, 3}, friendly, INFINITY});
  Pause(stage);
  if (stage.world.random.Chance(0.5)) Remove(stage, friendly);
  Want(stage, teams[1], 4);
  ExpectSplit(stage, teams, "0/2", "an endless drain kept what its queue had borrowed");
  if (Count(stage, teams[0], 'D') != 2)
    stage.world.Fail("a drain within the guarantee was cut short");
}

void AtALimit(Stage& stage) {
  Random& random = stage.world.random;
  for (int i = 0; i < 2; ++i) AddGpus(stage, 6);
  Set(stage, {Team("a", 2, 4), Team("b", 8)});
  const std::vector teams{Join(stage, "a"), Join(stage, "a", Yielding(1)), Join(stage, "b")};
  Want(stage, teams[0], 3);
  if (random.Chance(0.5)) KeepBusy(stage, teams[0]);
  const bool alike = random.Chance(0.5);
  stage.PickClient().Call(AddBundles{teams[1], "urgent", "", 0,
                                     alike ? std::vector(3, Gpus(1)) : std::vector{Gpus(3)}});
  Pause(stage);
  ExpectSplit(stage, teams, alike ? "1/3/0" : "1/1/0",
              "priority did not count within a queue at its limit");
  if (Count(stage, teams[0], 'x') != 2)
    stage.world.Fail("more were preempted than the limit needs");
  for (const auto& [id, native] : stage.gcs.natives()) {
    if (native.phase == Gcs::Phase::kWaiting)
      stage.world.Fail("the autoscaler is shown what is beyond a limit");
  }
  Want(stage, teams[2], 3);
  if (!Refuses(stage, TransferBundles{teams[2], "round", 0, {0}, teams[0], 0}) ||
      !Refuses(stage, Configure{teams[2], "in", "", 0, {{}, {}, {}, {}, {}, "a"}}) ||
      !Refuses(stage, Configure{teams[1], "keep", "", 0, {{}, false}})) {
    stage.world.Fail("there is a way round a limit or a guarantee");
  }
}

void BehindAGangThatCannotFit(Stage& stage) {
  for (int i = 0; i < 3; ++i) AddGpus(stage, 4);
  Set(stage, {Team("a", 4, 8), Team("b", 8)});
  const std::vector teams{Join(stage, "a", Yielding(1)), Join(stage, "a"), Join(stage, "b")};
  Want(stage, teams[2], stage.world.random.Pick<int64_t>({8, 12}));
  stage.PickClient().Call(AddBundles{teams[0], "gang", "", 0, std::vector(8, Gpus(1))});
  Pause(stage);
  Want(stage, teams[1], 4);
  ExpectSplit(stage, teams, "0/4/8", "a gang that cannot fit kept its queue from its guarantee");
}

void ForAGangThatNeedsBothKindsOfVictims(Stage& stage) {
  for (int i = 0; i < 3; ++i) AddGpus(stage, 4);
  Set(stage, {Team("a", 4), Team("b", 8)});
  const std::vector teams{Join(stage, "a", Yielding(1)), Join(stage, "a"), Join(stage, "b")};
  Want(stage, teams[1], 2);
  Want(stage, teams[2], 12);
  stage.PickClient().Call(AddBundles{teams[0], "gang", "", 0, std::vector(4, Gpus(1))});
  ExpectSplit(stage, teams, "4/0/8", "a gang did not get its queue's guarantee");
  if (stage.world.notes["bundle preempted"] != 4) stage.world.Fail("a gang had too many victims");
}

// The victims' part of the limit is not for a third group, since they may be spared.
void WhenAVictimAtTheLimitIsSpared(Stage& stage) {
  AddGpus(stage, 12);
  Queue patient = Team("a", 0, 4);
  patient.max_notice_s = 100;
  Set(stage, {patient});
  const std::vector teams{Join(stage, "a", Yielding(0, 0, 100)), Join(stage, "a")};
  const std::string urgent = Join(stage, "a", Yielding(1));
  Want(stage, teams[0], 4);
  KeepBusy(stage, teams[0]);
  Want(stage, teams[1], 4);
  Want(stage, urgent, 4);
  Want(stage, urgent, 0);
  ExpectSplit(stage, teams, "4/0", "sparing victims took a queue above its limit");
}

void ForMovesAtALimit(Stage& stage) {
  AddGpus(stage, 4);
  Set(stage, {Team("a", 0, 4)});
  const std::string id = Join(stage, "a");
  Want(stage, id, 4);
  KeepBusy(stage, id);
  AddGpus(stage, 8);
  const bool ends = stage.world.random.Chance(0.5);
  stage.PickClient().Call(MoveBundles{id, "all", 0, {0, 1, 2, 3}, ends ? kMaxNoticeS : INFINITY});
  Pause(stage);
  ExpectStates(stage, id, ends ? "DRRRRPPP" : "RRRRPPPP", "moves went round a limit");
  stage.world.RunFor(45000);
  if (ends) ExpectStates(stage, id, "xxxxRRRR", "a limit held up moves that end in time");
}

// Groups that are not preemptible come and go within the guarantee, and the next always waits.
void ForAGuaranteeInUse(Stage& stage) {
  AddGpus(stage, 8);
  Set(stage, {Team("a", 4)});
  const std::vector teams{Join(stage, "a", At(0)), Join(stage, "a", At(1))};
  Want(stage, teams[0], 9);
  ExpectSplit(stage, teams, "4/0", "a group that is not preemptible borrowed");
  stage.PickClient().Call(AddBundles{teams[1], "gang", "", 0, {Gpus(1), Gpus(1), Gpus(1)}});
  for (int64_t index = 0; index < 3; ++index) {
    Pause(stage);
    stage.PickClient().Call(RemoveBundles{teams[0], std::to_string(index), "", 0, {index}, 0});
  }
  Pause(stage);
  ExpectSplit(stage, teams, "1/3",
              "a stream of lower priorities kept a gang from its queue's guarantee");
}

}  // namespace

void QueueContest(Stage& stage) {
  stage.world.random.Pick<void (*)(Stage&)>(
      {ThroughADay, ForAnyShares, ForAnyShares, BesideAnotherTenant, ForAnOddGpu, ForFreeRoom,
       FromTheQueueFurthestAbove, BesideAMinimum, AgainstAVictimThatOptsOut,
       AgainstADrainWithoutEnd, AtALimit, ForAGuaranteeInUse, BehindAGangThatCannotFit,
       ForAGangThatNeedsBothKindsOfVictims, WhenAVictimAtTheLimitIsSpared,
       ForMovesAtALimit})(stage);
}

}  // namespace rpg::sim
