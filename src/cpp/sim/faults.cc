#include "sim/faults.h"

#include "model/ids.h"

namespace rpg::sim {
namespace {

void KillNode(Stage& stage) {
  const std::string node_id = stage.world.random.Pick(stage.node_ids);
  if (node_id == stage.head_id) return;
  stage.world.Note("node killed", node_id);
  stage.gcs.KillNode(node_id);
  if (stage.world.random.Chance(0.6)) AddNode(stage);
}

void GiveSpotNotice(Stage& stage) {
  const std::string node_id = stage.world.random.Pick(stage.node_ids);
  if (node_id == stage.head_id || stage.world.random.Chance(0.5)) return;
  stage.world.Note("node drained", node_id);
  stage.gcs.DrainNode(node_id);
}

void RestartGcs(Stage& stage) {
  if (!stage.gcs.up()) return;
  stage.world.Note("GCS restarted");
  stage.gcs.Restart(stage.world.random.Between(1, 2000));
}

void CrashService(Stage& stage) { stage.host.Crash(); }

// A burst of short tasks is what makes Ray retry a carrier just as the service gives up on it.
void TakeRoom(Stage& stage) {
  Random& random = stage.world.random;
  for (int i = 0; i < 10; ++i) {
    stage.world.After(random.Between(0, 1000), [&stage, &random] {
      const std::string node_id = random.Pick(stage.node_ids);
      const Resources need = Resources::Requested({{"CPU", random.Pick<double>({1, 2, 4})}});
      const int64_t longest = random.Pick<int64_t>({20, 100, 100, 400, 400, 3000});
      stage.gcs.Occupy(node_id, need, random.Between(1, longest));
    });
  }
}

void FloodWithTasks(Stage& stage) {
  Random& random = stage.world.random;
  stage.world.Note("tasks queued");
  stage.gcs.QueueTasks(Resources::Requested({{"CPU", random.Pick<double>({1, 2})}}),
                       random.Between(500, 10000));
}

// It must go in the end: after losing its node, it could hold up all others for ever.
void RemoveForeignGroup(Stage& stage, const std::string& id) {
  stage.world.After(stage.world.random.Between(1, 5000), [&stage, id] {
    if (!stage.gcs.up() || !stage.gcs.Find(id)->was_placed || stage.gcs.Placing(id)) {
      return RemoveForeignGroup(stage, id);
    }
    stage.gcs.RemoveByHand(id);
  });
}

void CreateForeignGroup(Stage& stage) {
  if (!stage.gcs.up()) return;
  Random& random = stage.world.random;
  const std::string id = random.Hex(28) + kJob;
  stage.gcs.Create(id, {"", kJob, Strategy::kPack, "", {{{{"CPU", 2}}, {}}}});
  const std::string actor_id = random.Hex(32);
  stage.work.actors[actor_id] = {actor_id, false, id, {{"CPU", 1}}};
  RemoveForeignGroup(stage, id);
}

void RemoveByHand(Stage& stage) {
  if (!stage.gcs.up()) return;
  Random& random = stage.world.random;
  const IdKind kind = random.Chance(0.1) && !stage.large ? IdKind::kAnchor
                      : random.Chance(0.2)               ? IdKind::kProbe
                                                         : IdKind::kCarrier;
  std::vector<std::string> ids;
  for (const auto& [id, native] : stage.gcs.natives()) {
    if (KindOf(id) != kind || native.phase == Gcs::Phase::kRemoved) continue;
    // The service cannot release what someone else leaks of a group that it has never heard of.
    const bool known = native.spec.name != kStrayName && stage.ledger.tables().count(GroupOf(id));
    if (known || native.phase == Gcs::Phase::kCreated) ids.push_back(id);
  }
  if (ids.empty()) return;
  const std::string id = random.Pick(ids);
  stage.world.Note("removed by hand", id);
  stage.ledger.OnRemovedByHand(id);
  stage.gcs.RemoveByHand(id);
}

// What a replaced service might leave: a released bundle's carrier, or parts of an unknown group.
void CreateStray(Stage& stage) {
  if (!stage.gcs.up()) return;
  Random& random = stage.world.random;
  const std::string unknown = MakeGroupId(random.Hex(12), kJob, false);
  std::vector<std::string> ids{CarrierId(unknown, 3), ProbeId(unknown, 1)};
  for (const auto& [group_id, table] : stage.ledger.tables()) {
    if (table.rows.empty()) continue;
    const BundleRecord& record = table.rows[random.Next() % table.rows.size()].record;
    const std::string id = CarrierOf(group_id, record);
    const Gcs::Native* old = stage.gcs.Find(id);
    const bool fresh = old == nullptr || old->spec.name != kStrayName;
    // A successor owns that id, or is about to.
    const auto replaced = table.replaced.find(record.index);
    const bool passes_on =
        replaced != table.replaced.end() && table.successors.count(replaced->second.first) != 0;
    // The service counts on no other having heard of the ids that it reuses.
    const bool may_be_reused =
        stage.host.tuning.ids_before_reuse != SIZE_MAX &&
        (record.added_ms >= stage.host.started_ms ||
         std::any_of(table.rows.begin(), table.rows.end(),
                     [&](const auto& row) { return row.record.reused_carrier == id; }));
    if (record.released && !record.transfer && !passes_on && !may_be_reused && fresh &&
        stage.gcs.SafeToCreate(id))
      ids.push_back(id);
  }
  const std::string id = random.Pick(ids);
  Part part{{{"CPU", random.Pick<double>({1, 1, 4, 1000})}}, {}};
  if (KindOf(id) == IdKind::kCarrier) {
    part.label_selector[kNodeIdLabel] = random.Pick(stage.node_ids);
  }
  stage.world.Note("stray created", id);
  stage.gcs.Create(id, {kStrayName, kJob, Strategy::kPack, "", {part}});
}

void KillClient(Stage& stage) {
  Client& client = stage.PickClient();
  stage.world.Note("client killed", client.process().worker_id);
  stage.AddClient();
  client.Die();
}

void BreakStream(Stage& stage) {
  stage.world.random.Chance(0.8) ? stage.PickClient().BreakStream()
                                 : stage.host.Step(DeathsMissed{});
}

}  // namespace

void AddNode(Stage& stage) {
  Random& random = stage.world.random;
  Amounts total{{"CPU", random.Pick<double>({2, 3, 4, 4, 8}) + (stage.large ? 8 : 0)}};
  if (random.Chance(0.3)) total["GPU"] = 2;
  if (stage.node_ids.empty()) total[kHeadMarker] = 1;
  Labels labels;
  if (random.Chance(0.9)) labels["zone"] = random.Pick<const char*>({"a", "a", "b", "c"});
  stage.node_ids.push_back(stage.gcs.AddNode(total, labels));
  stage.head_id = stage.node_ids.front();
}

Weather AnyWeather(Random& random, bool large) {
  Weather weather;
  weather.crash = random.Pick<double>({0, 0, 0.002, 0.01, 0.03}) / (large ? 100 : 1);
  weather.loss = random.Pick<double>({0, 0, 0.01, 0.1}) / (large ? 10 : 1);
  weather.repeat = random.Pick<double>({0, 0.02, 0.2});
  weather.lateness = random.Pick<double>({0, 0.02, 0.1}) / (large ? 10 : 1);
  weather.latency_ms = large ? 3 : random.Pick<int64_t>({1, 3, 3, 20, 60});
  weather.phase_ms = large ? 2 : random.Pick<int64_t>({1, 3, 30, 150});
  return weather;
}

std::vector<Fault> AnyFaults(Random& random) {
  std::vector<Fault> faults{TakeRoom};
  for (Fault fault :
       {KillNode, GiveSpotNotice, AddNode, RestartGcs, CrashService, TakeRoom, FloodWithTasks,
        CreateForeignGroup, RemoveByHand, CreateStray, KillClient, BreakStream}) {
    if (random.Chance(0.5)) faults.push_back(fault);
  }
  return faults;
}

}  // namespace rpg::sim
