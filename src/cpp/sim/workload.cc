#include "sim/workload.h"

#include <cmath>

#include "model/ids.h"

namespace rpg::sim {
namespace {

constexpr char kManager[] = "serve";

Strategy AnyStrategy(Random& random) { return static_cast<Strategy>(random.Between(0, 3)); }

Part AnyPart(Stage& stage) {
  Random& random = stage.world.random;
  Part part;
  part.resources["CPU"] = random.Pick<double>({1, 1, 1, 1, 1, 2, 2, 3, 0.5});
  if (random.Chance(0.1)) part.resources["GPU"] = 1;
  if (random.Chance(0.02)) part.resources["CPU"] = 1000;
  if (random.Chance(0.12)) {
    part.label_selector["zone"] = random.Pick<const char*>({"a", "!a", "in(a,b)", "!in(b,c)"});
  } else if (random.Chance(0.03)) {
    part.label_selector[kNodeIdLabel] = "!" + random.Pick(stage.node_ids);
  } else if (random.Chance(0.05)) {
    // Large enough to be shared, and true of every node.
    for (char key : {'v', 'w', 'x', 'y', 'z'})
      part.label_selector[{key}] = "!" + std::string(60, key);
  }
  return part;
}

std::vector<BundleSpec> AnyBatch(Stage& stage, const GroupSettings& settings) {
  Random& random = stage.world.random;
  if (settings.most_per_node > 0) return {{{AnyPart(stage)}}};
  if (!settings.manager.empty() && settings.topology_label.empty() && random.Chance(0.5)) {
    BundleSpec spec{{}, IsStrict(settings.strategy) ? Strategy::kStrictPack : AnyStrategy(random)};
    for (auto i = random.Between(2, 3); i > 0; --i) spec.parts.push_back(AnyPart(stage));
    return {spec};
  }
  std::vector<BundleSpec> batch(random.Pick<size_t>({1, 1, 2, 2, 3, 4}));
  for (BundleSpec& spec : batch) spec.parts = {AnyPart(stage)};
  return batch;
}

Sharing AnySharing(Stage& stage) {
  Random& random = stage.world.random;
  Sharing sharing;
  if (random.Chance(0.7)) sharing.priority = random.Between(-1, 2);
  if (random.Chance(0.8)) sharing.preemptible = random.Chance(0.85);
  if (random.Chance(0.3)) sharing.min_bundles = random.Between(0, 3);
  if (random.Chance(0.9)) sharing.notice_s = random.Pick<double>({0, 0.25, 3, 10});
  if (stage.queues && random.Chance(0.8))
    sharing.queue = random.Pick<const char*>({"a", "a", "b", "b", "c", kDefaultQueue});
  return sharing;
}

JobLimit AnyLimit(Random& random) {
  JobLimit limit;
  if (random.Chance(0.9)) limit.resources["CPU"] = random.Between(0, 16) / 2.0;
  if (random.Chance(0.2)) limit.resources["GPU"] = random.Between(0, 1);
  return limit;
}

void CreateJob(Stage& stage) {
  GroupSettings settings;
  settings.role = Role::kWork;
  Sharing sharing = AnySharing(stage);
  sharing.limit = AnyLimit(stage.world.random);
  sharing.queue.reset();
  const size_t before = stage.group_ids.size();
  Create(stage, settings, {}, sharing);
  if (stage.group_ids.size() > before) stage.work_group_id = stage.group_ids.back();
}

// As the job's own processes do, it asks only once it has seen that the job is there.
bool HasAJob(Stage& stage) {
  const auto it = stage.ledger.tables().find(stage.work_group_id);
  return it != stage.ledger.tables().end() && it->second.group.state == GroupState::kCreated;
}

void CreateAnyGroup(Stage& stage) {
  Random& random = stage.world.random;
  GroupSettings settings;
  settings.strategy = AnyStrategy(random);
  if (random.Chance(0.25)) settings.topology_label = "zone";
  if (random.Chance(0.25)) settings.manager = kManager;
  if (!settings.manager.empty() && !IsConstrained(settings) && random.Chance(0.4))
    settings.most_per_node = random.Between(1, 2);
  if (settings.strategy == Strategy::kStrictPack && random.Chance(0.3)) {
    settings.soft_target_node_id = random.Pick(stage.node_ids);
  }
  if (stage.jobs && HasAJob(stage) && settings.manager.empty() && random.Chance(0.8))
    settings.role = random.Pick<Role>({Role::kFixed, Role::kResizable});
  auto bundles = random.Chance(0.5) ? AnyBatch(stage, settings) : std::vector<BundleSpec>{};
  if (!stage.shares) return Create(stage, settings, std::move(bundles));
  // Room is short sooner if some groups are large.
  if (!IsStrict(settings.strategy) && settings.most_per_node == 0 && random.Chance(0.4))
    bundles.assign(random.Between(2, 6), {{{{{"CPU", 1}}, {}}}});
  Create(stage, settings, std::move(bundles), AnySharing(stage));
}

// Mostly one of the latest, and now and then one that is removed or does not exist.
int64_t AnyIndex(Random& random, const View& view) {
  const std::vector<uint32_t> live = view.Indexes(true);
  if (live.empty() || random.Chance(0.05)) return random.Between(0, view.group().next_index);
  return random.Chance(0.3) ? live.back() : random.Pick(live);
}

void Maintain(Stage& stage, Client& client) {
  Random& random = stage.world.random;
  DrainNode drain{random.Pick(stage.node_ids), std::nullopt, random.Chance(0.1)};
  if (random.Chance(0.4)) return client.Call(ResumeNode{drain.node_id});
  if (random.Chance(0.6)) drain.drain_timeout_s = random.Pick<double>({0, 0.25, 3, INFINITY});
  client.Call(drain);
}

void ActOn(Stage& stage, Client& client, const View& view) {
  Random& random = stage.world.random;
  const std::string id = view.group().id, request_id = random.Hex(12);
  const std::string manager = view.group().settings.manager;
  const uint64_t since = view.group().version;
  const double drain_s = random.Pick<double>({0, 0, 0, 0.25, 3, 10, INFINITY, INFINITY});
  const int64_t index = AnyIndex(random, view);
  const int64_t target = random.Chance(0.5) ? -1 : index;
  const Amounts need{{"CPU", random.Pick<double>({0.5, 1})}};

  const int64_t dice = random.Between(stage.shares ? -26 : -12, 99);
  if (dice < -24) {
    client.Call(Preview{
        id, AddBundles{id, "", "", 0, AnyBatch(stage, view.group().settings)}, {}, manager});
    client.Call(Survey{});
    if (stage.jobs) client.Call(GetJob{stage.work_group_id, true});
  } else if (dice < -17) {
    Sharing sharing = AnySharing(stage);
    if (sharing.queue && random.Chance(0.7)) sharing.queue.reset();
    if (!manager.empty() && random.Chance(0.8)) {
      sharing.offered.emplace();
      for (uint32_t each : view.Indexes(true)) {
        if (random.Chance(0.5)) sharing.offered->indexes.push_back(each);
      }
    }
    if (id == stage.work_group_id && random.Chance(0.5)) sharing.limit = AnyLimit(random);
    client.Call(Configure{id, request_id, manager, since, sharing});
  } else if (dice < -12) {
    std::vector<int64_t> indexes{index};
    if (random.Chance(0.2)) indexes.push_back(AnyIndex(random, view));
    MoveBundles move{id, request_id, since, indexes, std::nullopt, manager};
    if (random.Chance(0.5)) move.drain_timeout_s = drain_s;
    while (random.Chance(0.3)) move.to_node_ids.push_back(random.Pick(stage.node_ids));
    client.Call(move);
  } else if (dice < 0) {
    const auto ready = view.LargeEnough({}, BundleState::kReady);
    std::vector<int64_t> indexes{ready.empty() || random.Chance(0.1) ? index : random.Pick(ready)};
    if (random.Chance(0.2)) indexes.push_back(AnyIndex(random, view));
    std::string to = random.Pick(stage.group_ids);
    for (int i = 0; i < 3 && (to == id || IsManaged(to)); ++i) to = random.Pick(stage.group_ids);
    client.Call(TransferBundles{id, request_id, since, indexes, to, drain_s});
  } else if (dice < 24) {
    AddBundles add{id, request_id, manager, since, AnyBatch(stage, view.group().settings)};
    while (id == stage.work_group_id && add.first_choices.size() < add.bundles.size())
      add.first_choices.push_back(random.Chance(0.5) ? "" : random.Pick(stage.node_ids));
    client.Call(add);
  } else if (dice < 44) {
    std::vector<int64_t> indexes{index};
    if (random.Chance(0.3)) indexes.push_back(AnyIndex(random, view));
    client.Call(RemoveBundles{id, request_id, manager, since, indexes, drain_s});
  } else if (dice < 54) {
    const Part shape = random.Chance(0.3) ? Part{} : Part{{{"CPU", 1}}, {}};
    const int64_t size = view.Indexes(false).size();
    const int64_t count =
        size > 500 ? std::max<int64_t>(0, size + random.Between(-200, 200)) : random.Between(0, 5);
    client.Call(
        Resize{id, request_id, manager, since, count, shape, drain_s, client.TakeReport(id)});
  } else if (dice < 74) {
    client.SubmitTask(id, target, need);
  } else if (dice < 90) {
    client.CreateActor(id, target, need);
  } else if (dice < 96) {
    client.Call(WaitReady{id, since, random.Chance(0.5), {index}, random.Chance(0.3), 1, false});
  } else if (dice < 98) {
    client.Call(Explain{id});
  } else if (dice < 99) {
    stage.host.AbandonWait();
  } else if (!stage.large) {
    client.Call(RemoveGroup{id, manager});
  }
}

}  // namespace

void Create(Stage& stage, const GroupSettings& settings, std::vector<BundleSpec> bundles,
            std::optional<Sharing> sharing) {
  if (!stage.gcs.up()) return;
  const std::string id = MakeGroupId(stage.world.random.Hex(12), kJob, !settings.manager.empty());
  stage.gcs.Create(id, {"", kJob, Strategy::kPack, "", {{{{kHeadMarker, kSmallestAmount}}, {}}}});
  stage.group_ids.push_back(id);
  Client& client = stage.PickClient();
  client.Join(id, CreateGroup{id, settings, std::move(bundles), client.process(), sharing});
}

void CreateGroups(Stage& stage) {
  if (stage.jobs) {
    CreateJob(stage);
    stage.world.RunFor(stage.world.random.Between(0, 1000));
  }
  for (auto i = stage.world.random.Between(1, 3) + stage.shares; i > 0; --i) CreateAnyGroup(stage);
  if (!stage.large) return;
  GroupSettings settings;
  const BundleSpec spec{{{{{"CPU", 1}}, {}}}};
  settings.strategy = stage.world.random.Pick<Strategy>({Strategy::kPack, Strategy::kSpread});
  Create(stage, settings, std::vector<BundleSpec>(9200, spec),
         stage.shares ? std::optional(AnySharing(stage)) : std::nullopt);
  settings.strategy = Strategy::kStrictSpread;
  Create(stage, settings, std::vector<BundleSpec>(800, spec));
}

void SetAnyQueues(Stage& stage) {
  Random& random = stage.world.random;
  const double scale = stage.large ? 1000 : 1;
  const auto resources =
      random.Pick<std::vector<const char*>>({{"CPU"}, {"CPU"}, {"CPU"}, {"CPU", "GPU"}, {"GPU"}});
  SetQueues request{{}, random.Chance(0.1)};
  for (const char* name : {"a", "b", "c", kDefaultQueue}) {
    if (random.Chance(name == kDefaultQueue ? 0.7 : 0.05)) continue;
    Queue& queue = request.queues.emplace_back(Queue{name,
                                                     {},
                                                     {},
                                                     random.Pick<double>({1, 1, 2, 3}),
                                                     random.Chance(0.2),
                                                     random.Pick<double>({0, 1, 5, 20})});
    for (const char* resource : resources) {
      const double guarantee = scale * random.Between(0, 5);
      if (random.Chance(0.8)) queue.guarantee[resource] = guarantee;
      if (random.Chance(0.3)) queue.limit[resource] = guarantee + scale * random.Between(0, 4);
    }
  }
  stage.PickClient().Call(request);
}

void Act(Stage& stage) {
  Random& random = stage.world.random;
  if (stage.queues && random.Chance(0.03))
    return random.Chance(0.7) ? SetAnyQueues(stage) : stage.PickClient().Call(ListQueues{});
  if (random.Chance(0.03)) return CreateAnyGroup(stage);
  Client& client = stage.PickClient();
  if (stage.cordons && random.Chance(0.1)) return Maintain(stage, client);
  const std::string id = random.Pick(stage.group_ids);
  if (const View* view = client.FindView(id)) return ActOn(stage, client, *view);
  // A look-up by name finds the anchor, perhaps before the service has heard of the group.
  GetGroup request;
  request.group_id = id;
  request.process = client.process();
  client.Join(id, request);
}

}  // namespace rpg::sim
