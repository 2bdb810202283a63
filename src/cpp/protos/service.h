// Generated from protos/ray_pg_resize/protos/service.proto, which documents it. Do not edit.
// clang-format off
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>
#include "protos/records.h"

namespace rpg {

struct Endpoint {
  std::string address{};
  uint32_t protocol{};
  std::string package_version{};
  uint32_t pid{};
  std::string run_id{};
  std::vector<std::string> features{};
  std::string worker_id{};
  std::string last_exit{};
  bool autoscaler_only_watches{};
  static constexpr const char* kMessage = "Endpoint";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("address", self.address);
    visit("protocol", self.protocol);
    visit("package_version", self.package_version);
    visit("pid", self.pid);
    visit("run_id", self.run_id);
    visit("features", self.features);
    visit("worker_id", self.worker_id);
    visit("last_exit", self.last_exit);
    visit("autoscaler_only_watches", self.autoscaler_only_watches);
  }
};

struct ActorCreated {
  std::string actor_id{};
  uint32_t index{};
  std::map<std::string, double> resources{};
  std::string claim_id{};
  uint64_t sequence{};
  static constexpr const char* kMessage = "Birth";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("actor_id", self.actor_id);
    visit("index", self.index);
    visit("resources", self.resources);
    visit("claim_id", self.claim_id);
    visit("sequence", self.sequence);
  }
};

struct Report {
  std::string group_id{};
  std::string worker_id{};
  uint64_t sequence{};
  uint64_t version{};
  std::vector<uint32_t> busy{};
  std::vector<ActorCreated> created_actors{};
  uint32_t waiting_tasks{};
  uint32_t waiting_actors{};
  static constexpr const char* kMessage = "Report";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group_id", self.group_id);
    visit("worker_id", self.worker_id);
    visit("sequence", self.sequence);
    visit("version", self.version);
    visit("busy", self.busy);
    visit("births", self.created_actors);
    visit("waiting_tasks", self.waiting_tasks);
    visit("waiting_actors", self.waiting_actors);
  }
};

struct CreateGroup {
  std::string group_id{};
  GroupSettings settings{};
  std::vector<BundleSpec> bundles{};
  Process process{};
  std::optional<Sharing> sharing{};
  static constexpr const char* kMessage = "CreateGroupRequest";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group_id", self.group_id);
    visit("settings", self.settings);
    visit("bundles", self.bundles);
    visit("process", self.process);
    visit("sharing", self.sharing);
  }
};

struct AddBundles {
  std::string group_id{};
  std::string request_id{};
  std::string manager{};
  uint64_t since{};
  std::vector<BundleSpec> bundles{};
  static constexpr const char* kMessage = "AddBundlesRequest";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group_id", self.group_id);
    visit("request_id", self.request_id);
    visit("manager", self.manager);
    visit("since", self.since);
    visit("bundles", self.bundles);
  }
};

struct RemoveBundles {
  std::string group_id{};
  std::string request_id{};
  std::string manager{};
  uint64_t since{};
  std::vector<int64_t> indexes{};
  double drain_timeout_s{};
  static constexpr const char* kMessage = "RemoveBundlesRequest";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group_id", self.group_id);
    visit("request_id", self.request_id);
    visit("manager", self.manager);
    visit("since", self.since);
    visit("indexes", self.indexes);
    visit("drain_timeout_s", self.drain_timeout_s);
  }
};

struct Resize {
  std::string group_id{};
  std::string request_id{};
  std::string manager{};
  uint64_t since{};
  int64_t count{};
  Part bundle{};
  double drain_timeout_s{};
  Report report{};
  static constexpr const char* kMessage = "ResizeRequest";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group_id", self.group_id);
    visit("request_id", self.request_id);
    visit("manager", self.manager);
    visit("since", self.since);
    visit("count", self.count);
    visit("bundle", self.bundle);
    visit("drain_timeout_s", self.drain_timeout_s);
    visit("report", self.report);
  }
};

struct TransferBundles {
  std::string group_id{};
  std::string request_id{};
  uint64_t since{};
  std::vector<int64_t> indexes{};
  std::string to_group_id{};
  double drain_timeout_s{};
  static constexpr const char* kMessage = "TransferBundlesRequest";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group_id", self.group_id);
    visit("request_id", self.request_id);
    visit("since", self.since);
    visit("indexes", self.indexes);
    visit("to_group_id", self.to_group_id);
    visit("drain_timeout_s", self.drain_timeout_s);
  }
};

struct MoveBundles {
  std::string group_id{};
  std::string request_id{};
  uint64_t since{};
  std::vector<int64_t> indexes{};
  std::optional<double> drain_timeout_s{};
  std::string manager{};
  std::vector<std::string> to_node_ids{};
  static constexpr const char* kMessage = "MoveBundlesRequest";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group_id", self.group_id);
    visit("request_id", self.request_id);
    visit("since", self.since);
    visit("indexes", self.indexes);
    visit("drain_timeout_s", self.drain_timeout_s);
    visit("manager", self.manager);
    visit("to_node_ids", self.to_node_ids);
  }
};

struct Configure {
  std::string group_id{};
  std::string request_id{};
  std::string manager{};
  uint64_t since{};
  Sharing sharing{};
  static constexpr const char* kMessage = "ConfigureRequest";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group_id", self.group_id);
    visit("request_id", self.request_id);
    visit("manager", self.manager);
    visit("since", self.since);
    visit("sharing", self.sharing);
  }
};

struct Preview {
  std::string group_id{};
  std::optional<AddBundles> add{};
  std::optional<Resize> resize{};
  std::string manager{};
  static constexpr const char* kMessage = "PreviewRequest";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group_id", self.group_id);
    visit("add", self.add);
    visit("resize", self.resize);
    visit("manager", self.manager);
  }
};

struct Survey {
  static constexpr const char* kMessage = "SurveyRequest";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
  }
};

struct RemoveGroup {
  std::string group_id{};
  std::string manager{};
  static constexpr const char* kMessage = "RemoveGroupRequest";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group_id", self.group_id);
    visit("manager", self.manager);
  }
};

struct GetGroup {
  std::string group_id{};
  uint64_t since{};
  bool with_loads{};
  uint64_t loads_since{};
  bool with_removed{};
  bool with_idle{};
  bool wait_for_change{};
  Process process{};
  Report report{};
  static constexpr const char* kMessage = "GetGroupRequest";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group_id", self.group_id);
    visit("since", self.since);
    visit("with_loads", self.with_loads);
    visit("loads_since", self.loads_since);
    visit("with_removed", self.with_removed);
    visit("with_idle", self.with_idle);
    visit("wait_for_change", self.wait_for_change);
    visit("process", self.process);
    visit("report", self.report);
  }
};

struct ListGroups {
  static constexpr const char* kMessage = "ListGroupsRequest";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
  }
};

struct WaitReady {
  std::string group_id{};
  uint64_t since{};
  bool named{};
  std::vector<int64_t> indexes{};
  bool counted{};
  int64_t min_ready{};
  bool at_once{};
  std::string worker_id{};
  std::string wait_id{};
  std::vector<std::string> abandoned{};
  static constexpr const char* kMessage = "WaitReadyRequest";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group_id", self.group_id);
    visit("since", self.since);
    visit("named", self.named);
    visit("indexes", self.indexes);
    visit("counted", self.counted);
    visit("min_ready", self.min_ready);
    visit("at_once", self.at_once);
    visit("worker_id", self.worker_id);
    visit("wait_id", self.wait_id);
    visit("abandoned", self.abandoned);
  }
};

struct Explain {
  std::string group_id{};
  static constexpr const char* kMessage = "ExplainRequest";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group_id", self.group_id);
  }
};

struct FindBundle {
  std::string carrier_id{};
  static constexpr const char* kMessage = "FindBundleRequest";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("carrier_id", self.carrier_id);
  }
};

struct UseBundle {
  std::string group_id{};
  uint32_t index{};
  uint64_t since{};
  bool unless_arriving{};
  static constexpr const char* kMessage = "UseBundleRequest";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group_id", self.group_id);
    visit("index", self.index);
    visit("since", self.since);
    visit("unless_arriving", self.unless_arriving);
  }
};

struct ClaimBundle {
  std::string group_id{};
  std::string request_id{};
  uint64_t since{};
  std::map<std::string, double> to_start{};
  std::map<std::string, double> resources{};
  Report report{};
  std::vector<uint32_t> among{};
  bool only_free{};
  bool seen_free{};
  static constexpr const char* kMessage = "ClaimBundleRequest";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group_id", self.group_id);
    visit("request_id", self.request_id);
    visit("since", self.since);
    visit("to_start", self.to_start);
    visit("resources", self.resources);
    visit("report", self.report);
    visit("among", self.among);
    visit("only_free", self.only_free);
    visit("seen_free", self.seen_free);
  }
};

struct Subscribe {
  std::string worker_id{};
  bool resumed{};
  std::map<std::string, uint64_t> groups{};
  std::vector<Report> reports{};
  std::vector<std::string> only_read{};
  static constexpr const char* kMessage = "SubscribeRequest";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("worker_id", self.worker_id);
    visit("resumed", self.resumed);
    visit("groups", self.groups);
    visit("reports", self.reports);
    visit("only_read", self.only_read);
  }
};

struct WaitingWork {
  uint64_t tasks{};
  uint64_t actors{};
  static constexpr const char* kMessage = "WaitingWork";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("tasks", self.tasks);
    visit("actors", self.actors);
  }
};

struct GroupSummary {
  GroupRecord group{};
  std::vector<uint32_t> bundles_by_state{};
  WaitingWork waiting{};
  static constexpr const char* kMessage = "GroupSummary";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group", self.group);
    visit("bundles_by_state", self.bundles_by_state);
    visit("waiting", self.waiting);
  }
};

enum class Ground {
  kNotPreemptible = 0,
  kPriority = 1,
  kMinBundles = 2,
  kNotEnough = 3,
  kNotResizable = 4,
  kOwn = 5,
  kLeaving = 6,
};

struct RoomHolder {
  std::string group_id{};
  std::string name{};
  int64_t priority{};
  std::map<std::string, double> resources{};
  Ground ground{};
  static constexpr const char* kMessage = "RoomHolder";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group_id", self.group_id);
    visit("name", self.name);
    visit("priority", self.priority);
    visit("resources", self.resources);
    visit("ground", self.ground);
  }
};

struct Victims {
  std::string group_id{};
  std::string name{};
  int64_t priority{};
  std::vector<uint32_t> indexes{};
  DrainReason reason{};
  int64_t deadline_ms{};
  static constexpr const char* kMessage = "Victims";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group_id", self.group_id);
    visit("name", self.name);
    visit("priority", self.priority);
    visit("indexes", self.indexes);
    visit("reason", self.reason);
    visit("deadline_ms", self.deadline_ms);
  }
};

enum class Obstacle {
  kPlacing = 0,
  kTooLarge = 1,
  kSelector = 2,
  kStrategy = 3,
  kDraining = 4,
  kBusy = 5,
  kBatch = 6,
  kTransfer = 7,
  kClearing = 8,
};

struct Explanation {
  std::vector<uint32_t> indexes{};
  BundleSpec spec{};
  Obstacle obstacle{};
  std::string text{};
  std::vector<RoomHolder> holders{};
  std::vector<Victims> victims{};
  static constexpr const char* kMessage = "Explanation";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("indexes", self.indexes);
    visit("spec", self.spec);
    visit("obstacle", self.obstacle);
    visit("text", self.text);
    visit("holders", self.holders);
    visit("victims", self.victims);
  }
};

struct Share {
  std::string group_id{};
  std::map<std::string, double> resources{};
  std::map<std::string, double> draining{};
  static constexpr const char* kMessage = "Share";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group_id", self.group_id);
    visit("resources", self.resources);
    visit("draining", self.draining);
  }
};

struct NodeUse {
  std::string id{};
  std::map<std::string, double> total{};
  std::map<std::string, double> free{};
  bool draining{};
  std::vector<Share> shares{};
  static constexpr const char* kMessage = "NodeUse";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("id", self.id);
    visit("total", self.total);
    visit("free", self.free);
    visit("draining", self.draining);
    visit("shares", self.shares);
  }
};

struct Queued {
  std::string group_id{};
  std::vector<uint32_t> indexes{};
  std::map<std::string, double> resources{};
  double waited_s{};
  bool displaced{};
  bool clearing{};
  static constexpr const char* kMessage = "Queued";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group_id", self.group_id);
    visit("indexes", self.indexes);
    visit("resources", self.resources);
    visit("waited_s", self.waited_s);
    visit("displaced", self.displaced);
    visit("clearing", self.clearing);
  }
};

enum class HolderKind {
  kTasks = 0,
  kSilence = 1,
  kActor = 2,
};

struct DrainHolder {
  HolderKind kind{};
  std::string id{};
  std::vector<uint32_t> indexes{};
  static constexpr const char* kMessage = "DrainHolder";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("kind", self.kind);
    visit("id", self.id);
    visit("indexes", self.indexes);
  }
};

struct Answer {
  std::optional<Update> update{};
  std::vector<uint32_t> added{};
  std::vector<uint32_t> removed{};
  std::vector<uint32_t> idle{};
  bool ready{};
  uint32_t index{};
  bool full{};
  std::vector<GroupSummary> groups{};
  std::vector<Explanation> explanations{};
  std::vector<DrainHolder> drain_holders{};
  uint32_t more_drain_holders{};
  WaitingWork waiting{};
  std::string group_id{};
  std::vector<Victims> victims{};
  uint32_t would_wait{};
  uint32_t unexamined{};
  std::vector<NodeUse> nodes{};
  std::vector<Queued> queue{};
  int64_t rests_until_ms{};
  static constexpr const char* kMessage = "Answer";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("update", self.update);
    visit("added", self.added);
    visit("removed", self.removed);
    visit("idle", self.idle);
    visit("ready", self.ready);
    visit("index", self.index);
    visit("full", self.full);
    visit("groups", self.groups);
    visit("explanations", self.explanations);
    visit("drain_holders", self.drain_holders);
    visit("more_drain_holders", self.more_drain_holders);
    visit("waiting", self.waiting);
    visit("group_id", self.group_id);
    visit("victims", self.victims);
    visit("would_wait", self.would_wait);
    visit("unexamined", self.unexamined);
    visit("nodes", self.nodes);
    visit("queue", self.queue);
    visit("rests_until_ms", self.rests_until_ms);
  }
};

}  // namespace rpg
