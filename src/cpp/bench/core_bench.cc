// What the core and the view cost as a group and its cluster grow. Prints one JSON object.
//
//   bazel/run run //src/cpp/bench:core_bench
//
// Figures are the thread's own CPU time, the least of several rounds, so other work on the
// machine matters little.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <ctime>

#include "core/core.h"
#include "model/ids.h"
#include "model/text.h"
#include "view/view.h"

namespace rpg {
namespace {

constexpr char kJob[] = "01000000";
constexpr int kRounds = 7, kBundlesPerNode = 10;

double NowUs() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

template <typename Work>
double MicrosecondsEach(int times, Work work) {
  double least = 1e300;
  for (int round = 0; round < kRounds; ++round) {
    const double started = NowUs();
    for (int i = 0; i < times; ++i) work();
    least = std::min(least, (NowUs() - started) / times);
  }
  return least;
}

void Require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "The benchmark is broken: %s.\n", what);
  std::exit(1);
}

std::string NodeId(int number) {
  const std::string digits = std::to_string(number);
  return digits + std::string(56 - digits.size(), 'a');
}

std::string TeamId(int number) {
  return MakeGroupId(NodeId(number).substr(0, 11) + "e", kJob, false);
}

// "slot" never runs out, so that a resize that asks for it never waits for a reading.
ClusterReading EmptyCluster(int nodes) {
  ClusterReading reading;
  const Amounts total{{"CPU", kBundlesPerNode}, {"memory", 1e10}, {"slot", 1e9}};
  for (int n = 0; n < nodes; ++n) reading.nodes.push_back({NodeId(n), {}, total, total});
  return reading;
}

// A core with one nearly full group, beside a Ray that does everything at once.
class Rig {
 public:
  explicit Rig(int nodes, std::optional<Sharing> sharing = {}) : reading_(EmptyCluster(nodes)) {
    core_.Load(now_ms_, {});
    CreateGroup create{id_, {}, {}, {}, sharing};
    create.settings.job_id = kJob;
    create.bundles.assign(nodes * kBundlesPerNode - 1, {{{{{"CPU", 1}}, {}}}});
    reading_.reserved.push_back(id_);
    Run(Request{1, create});
    for (const auto& [index, bundle] : group().bundles()) {
      reading_.reserved.push_back(CarrierId(id_, index));
    }
    Require(group().Count(BundleState::kReady) == create.bundles.size(), "the group is not placed");
    LookAgain();
  }

  void AddAndRemove(const Labels& selector) {
    polls_ = false;  // Readings come with time, resizes or not, and are measured apart.
    const uint32_t index = group().record().next_index;
    const std::string name = std::to_string(index);
    Run(Request{1, AddBundles{id_, "+" + name, "", version(), {{{{{{"slot", 1}}, selector}}}}}});
    Require(group().bundles().at(index).record.state == BundleState::kReady, "an add waits");
    Run(Request{1, RemoveBundles{id_, "-" + name, "", version(), {index}, 0}});
    Require(group().bundles().at(index).record.released, "a removal waits");
    now_ms_ += 20;
  }

  // Each is a group of its own, of a higher priority. Half are too large for any node. The others
  // would fit if the first group were not at its min_bundles.
  void AddHopelessBatches(int count) {
    for (NodeInfo& node : reading_.nodes) node.available["CPU"] = 0;
    for (int i = 0; i < count; ++i) {
      const std::string id = MakeGroupId(NodeId(i).substr(0, 11) + "f", kJob, false);
      CreateGroup create{
          id, {}, {{{{{{"CPU", i % 2 ? 1000.0 : 2.0}}, {}}}}}, {}, Sharing{1 + i % 10}};
      create.settings.job_id = kJob;
      node_of_[id] = NodeId(0);
      reading_.reserved.push_back(id);
      Run(Request{1, create});
    }
    LookAgain();
    Require(group().Count(BundleState::kDraining) == 0, "a hopeless batch has a victim");
  }

  // Each has ten bundles. With `queues`, each is in one of its own, and so is the first group.
  void AddTeams(int count, bool queues) {
    SetQueues set;
    for (int i = 0; i <= count; ++i)
      set.queues.push_back(
          {std::to_string(i), {{"slot", 10}}, {{"slot", 100}}, 1.0 + i % 3, i % 2, 300});
    if (queues) Run(Request{1, set});
    const auto sharing = [&](int i) {
      return Sharing{{}, true, {},
                     {}, {},   queues ? std::optional(std::to_string(i)) : std::nullopt};
    };
    Run(Request{1, Configure{id_, "join", "", 0, sharing(count)}});
    for (int i = 0; i < count; ++i) {
      const std::string id = TeamId(i);
      CreateGroup create{id, {}, {10, {{{{{"slot", 1}}, {}}}}}, {}, sharing(i)};
      create.settings.job_id = kJob;
      node_of_[id] = NodeId(0);
      reading_.reserved.push_back(id);
      Run(Request{1, create});
      for (int n = 0; n < 10; ++n) reading_.reserved.push_back(CarrierId(id, n));
      Require(core_.groups().at(id).Count(BundleState::kReady) == 10, "a team waits");
    }
    LookAgain();
  }

  // Each team waits for one more, so each resize changes the shares.
  void AddWaitingBatches(int count) {
    polls_ = true;
    now_ms_ += kAnswerTimeoutMs;
    for (int i = 0; i < count; ++i)
      Run(Request{1,
                  AddBundles{TeamId(i), "wait", "", 0, {{{{{{"slot", 1}, {"CPU", 1000}}, {}}}}}}});
    LookAgain();
  }

  void LookAgain() {
    now_ms_ += 2000;
    Run(Tick{});
  }

 private:
  const Group& group() const { return core_.groups().at(id_); }
  uint64_t version() const { return group().record().version; }

  NativeInfo Read(const ReadNative& read) const {
    const auto node = node_of_.find(read.id);
    if (node == node_of_.end()) return {read.op, NativeState::kRemoved, {}, true, kJob, true};
    if (node->second.empty())
      return {read.op, NativeState::kParked, {}, false, kJob, false, 0, "", parts_.at(read.id)};
    return {read.op, NativeState::kPlaced, {node->second}, true, kJob, true};
  }

  void Run(Input first) {
    std::deque<Input> inputs;
    for (inputs.push_back(std::move(first)); !inputs.empty(); inputs.pop_front()) {
      for (const Effect& effect : core_.Step(now_ms_, inputs.front())) {
        if (auto* create = std::get_if<CreateNative>(&effect)) {
          node_of_[create->id] = create->spec.soft_target_node_id;
          if (node_of_[create->id].empty()) parts_[create->id] = create->spec.parts;
          if (KindOf(create->id) == IdKind::kFence) node_of_[create->id] = NodeId(0);
          inputs.push_back(Done{create->op});
        }
        if (auto* await = std::get_if<AwaitNative>(&effect);
            await && parts_.count(await->id) == 0) {
          inputs.push_back(Done{await->op});
        }
        if (auto* remove = std::get_if<RemoveNative>(&effect)) {
          node_of_.erase(remove->id);
          inputs.push_back(Done{remove->op});
        }
        if (auto* read = std::get_if<ReadNative>(&effect)) inputs.push_back(Read(*read));
        if (auto* poll = std::get_if<ReadCluster>(&effect); poll != nullptr && polls_) {
          reading_.op = poll->op;
          inputs.push_back(reading_);
        }
      }
    }
  }

  const std::string id_ = MakeGroupId("0123456789ab", kJob, false);
  std::unordered_map<std::string, std::string> node_of_{{id_, NodeId(0)}};
  std::unordered_map<std::string, std::vector<Part>> parts_;  // Of those that wait.
  Core core_{1};
  ClusterReading reading_;
  int64_t now_ms_ = 1700000000000;
  bool polls_ = true;
};

// Long enough to include its share of readings. A bundle that names its node needs no search.
double AddAndRemoveUs(int nodes) {
  Rig rig(nodes);
  const Labels selector{{kNodeIdLabel, NodeId(0)}};
  return MicrosecondsEach(8000, [&] { rig.AddAndRemove(selector); });
}

// An add and a removal, and a reading.
std::pair<double, double> BesideHopelessUs(int batches) {
  Rig rig(1000, Sharing{0, true, kMostBundles});
  rig.AddHopelessBatches(batches);
  const double reading_us = MicrosecondsEach(10, [&] { rig.LookAgain(); });
  const Labels selector{{kNodeIdLabel, NodeId(0)}};
  return {MicrosecondsEach(200, [&] { rig.AddAndRemove(selector); }), reading_us};
}

// An add and a removal among 10,000 bundles, and the same while all the other teams wait.
std::pair<double, double> AmongTeamsUs(bool queues) {
  Rig rig(10);
  rig.AddTeams(1000, queues);
  const Labels selector{{kNodeIdLabel, NodeId(0)}};
  const auto measure = [&] { return MicrosecondsEach(300, [&] { rig.AddAndRemove(selector); }); };
  const double quiet_us = measure();
  rig.AddWaitingBatches(1000);
  return {quiet_us, measure()};
}

// Ten preemptible groups of three priorities fill the nodes, but for one CPU on every tenth. A gang
// of two-CPU bundles wants an eighth of the cluster. Listing the holdings is part of the time.
double LeastHarmUs(int nodes) {
  Context context;
  ClusterCache cluster(context);
  ClusterReading reading = EmptyCluster(nodes);
  for (int n = 0; n < nodes; ++n) reading.nodes[n].available["CPU"] = n % 10 == 0;
  cluster.Replace(reading);
  std::deque<Group> groups;
  for (int g = 0; g <= kBundlesPerNode; ++g) {
    GroupRecord record;
    record.id = MakeGroupId(NodeId(g).substr(0, 12), kJob, false);
    record.sharing = g < kBundlesPerNode ? Sharing{g % 3, true} : Sharing{3};
    Group& group = groups.emplace_back(context, record);
    for (int n = 0; n < nodes && g < kBundlesPerNode; ++n) {
      if (n % 10 == 0 && g == 0) continue;
      Bundle& bundle = group.Append({{{{{"CPU", 1}}, {}}}}, 0);
      BundleRecord placed = bundle.record;
      placed.state = BundleState::kReady;
      placed.node_ids = {NodeId(n)};
      group.Publish(bundle, placed);
    }
  }
  Groups none;
  const Homes homes;
  const Batches batches(context);
  const Usage usage(context, none, homes, cluster);
  const Shape shape({{{{{"CPU", 2}}, {}}}});
  const BundlesByNode by_node;
  const size_t count = nodes * kBundlesPerNode / 16;
  const Demand demand{groups.back().settings(), by_node, {count, &shape}, {}};
  return MicrosecondsEach(std::max(1000 / nodes, 2), [&] {
    Holdings holdings(cluster);
    for (int g = 0; g < kBundlesPerNode; ++g)
      AddHoldings(holdings, groups[g], cluster, batches, usage, 0);
    size_t work = 0;
    const auto nomination = FindLeastHarm(cluster, holdings, {groups.back(), demand, {}}, work);
    Require(nomination && nomination->losses.size() >= count, "no victims");
  });
}

double PlanUs(int nodes, Strategy strategy) {
  Context context;
  ClusterCache cluster(context);
  cluster.Replace(EmptyCluster(nodes));
  GroupSettings settings;
  settings.strategy = strategy;
  // Half the nodes are the group's. A STRICT_PACK group searches only while it has none.
  BundlesByNode by_node;
  for (int n = 0; n < nodes && strategy != Strategy::kStrictPack; n += 2) by_node[NodeId(n)] = 1;
  const Shape shape({{{{{"CPU", 1}}, {}}}});
  const Demand demand{settings, by_node, {&shape}, {}};
  return MicrosecondsEach(100000 / nodes,
                          [&] { Require(MakePlan(cluster, demand).has_value(), "no plan"); });
}

// With as many tasks outstanding as the group has bundles, so that every choice moves the ranking.
double BindUs(uint32_t bundles) {
  Update update;
  update.group.version = 1;
  update.group.next_index = bundles;
  for (uint32_t index = 0; index < bundles; ++index) {
    BundleRecord& record = update.bundles.emplace_back();
    record.index = index;
    record.spec = std::make_shared<const BundleSpec>(BundleSpec{{{{{"CPU", 2}}, {}}}});
    record.state = BundleState::kReady;
    record.version = 1;
  }
  View view(12345);
  view.Apply(update);
  const Resources need = Resources::Requested({{"CPU", 1}});
  std::deque<uint32_t> running;
  return MicrosecondsEach(200000, [&] {
    const Binding binding = view.Bind(-1, need);
    Require(binding.outcome == Outcome::kBound, "a task was not bound");
    running.push_back(binding.index);
    if (running.size() <= bundles) return;
    view.Release(running.front(), need);
    running.pop_front();
  });
}

double ReadingUs(int nodes) {
  Rig rig(nodes);
  return MicrosecondsEach(10000 / nodes, [&] { rig.LookAgain(); });
}

void PrintPair(const char* name, const char* small_key, double small, const char* large_key,
               double large) {
  std::printf("  \"%s\": {\"%s\": %.3f, \"%s\": %.3f, \"ratio\": %.2f},\n", name, small_key, small,
              large_key, large, large / small);
}

}  // namespace
}  // namespace rpg

int main() {
  constexpr char kSmall[] = "100_bundles_10_nodes", kLarge[] = "10000_bundles_1000_nodes";
  std::printf("{\n");
  rpg::PrintPair("add_and_remove_us", kSmall, rpg::AddAndRemoveUs(10), kLarge,
                 rpg::AddAndRemoveUs(1000));
  rpg::PrintPair("reading_us", kSmall, rpg::ReadingUs(10), kLarge, rpg::ReadingUs(1000));
  rpg::PrintPair("bind_and_release_us", "10_bundles", rpg::BindUs(10), "1000_bundles",
                 rpg::BindUs(1000));
  rpg::PrintPair("least_harm_us", "1000_bundles_100_nodes", rpg::LeastHarmUs(100), kLarge,
                 rpg::LeastHarmUs(1000));
  const auto alone = rpg::BesideHopelessUs(0), crowded = rpg::BesideHopelessUs(1000);
  rpg::PrintPair("add_beside_hopeless_us", "none", alone.first, "1000", crowded.first);
  rpg::PrintPair("reading_beside_hopeless_us", "none", alone.second, "1000", crowded.second);
  const auto without = rpg::AmongTeamsUs(false), with = rpg::AmongTeamsUs(true);
  rpg::PrintPair("add_among_queues_us", "none", without.first, "1000", with.first);
  rpg::PrintPair("add_among_waiting_queues_us", "none", without.second, "1000", with.second);
  std::printf("  \"plan_us_by_nodes\": {\n");
  for (int i = 0; i < 4; ++i) {
    const auto strategy = static_cast<rpg::Strategy>(i);
    std::printf("    \"%s\": {\"10\": %.2f, \"100\": %.2f, \"1000\": %.2f}%s\n",
                rpg::Describe(strategy).c_str(), rpg::PlanUs(10, strategy),
                rpg::PlanUs(100, strategy), rpg::PlanUs(1000, strategy), i < 3 ? "," : "");
  }
  std::printf("  }\n}\n");
}
