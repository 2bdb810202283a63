// Generated from protos/ray_pg_resize/protos/core.proto, which documents it. Do not edit.
// clang-format off
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>
#include "protos/records.h"
#include "protos/service.h"

namespace rpg {

struct Tick {
  static constexpr const char* kMessage = "Tick";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
  }
};

struct Abandon {
  uint64_t call{};
  std::string group_id{};
  static constexpr const char* kMessage = "Abandon";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("call", self.call);
    visit("group_id", self.group_id);
  }
};

struct StreamChanged {
  std::string worker_id{};
  bool connected{};
  bool resumed{};
  bool knows_transfers{};
  static constexpr const char* kMessage = "StreamChanged";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("worker_id", self.worker_id);
    visit("connected", self.connected);
    visit("resumed", self.resumed);
    visit("knows_transfers", self.knows_transfers);
  }
};

struct Failed {
  uint64_t op{};
  static constexpr const char* kMessage = "Failed";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("op", self.op);
  }
};

struct Done {
  uint64_t op{};
  static constexpr const char* kMessage = "Done";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("op", self.op);
  }
};

enum class NativeState {
  kAbsent = 0,
  kPlacing = 1,
  kParked = 2,
  kPlaced = 3,
  kRemoved = 4,
  kQueued = 5,
};

struct NativeInfo {
  uint64_t op{};
  NativeState state{};
  std::vector<std::string> node_ids{};
  bool settled{};
  std::string job_id{};
  bool was_placed{};
  int64_t retry_ms{};
  std::string ray_namespace{};
  std::vector<Part> parts{};
  static constexpr const char* kMessage = "NativeInfo";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("op", self.op);
    visit("state", self.state);
    visit("node_ids", self.node_ids);
    visit("settled", self.settled);
    visit("job_id", self.job_id);
    visit("was_placed", self.was_placed);
    visit("retry_ms", self.retry_ms);
    visit("ray_namespace", self.ray_namespace);
    visit("parts", self.parts);
  }
};

struct NodeInfo {
  std::string id{};
  std::map<std::string, std::string> labels{};
  std::map<std::string, double> total{};
  std::map<std::string, double> available{};
  bool draining{};
  int64_t deadline_ms{};
  static constexpr const char* kMessage = "NodeInfo";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("id", self.id);
    visit("labels", self.labels);
    visit("total", self.total);
    visit("available", self.available);
    visit("draining", self.draining);
    visit("deadline_ms", self.deadline_ms);
  }
};

struct ClusterSnapshot {
  uint64_t op{};
  std::vector<NodeInfo> nodes{};
  std::vector<std::string> reserved{};
  bool full{};
  std::vector<std::string> waiting{};
  static constexpr const char* kMessage = "ClusterSnapshot";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("op", self.op);
    visit("nodes", self.nodes);
    visit("reserved", self.reserved);
    visit("full", self.full);
    visit("waiting", self.waiting);
  }
};

struct ActorInfo {
  std::string actor_id{};
  bool dead{};
  std::string placement_group_id{};
  std::map<std::string, double> resources{};
  bool may_restart{};
  static constexpr const char* kMessage = "ActorInfo";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("actor_id", self.actor_id);
    visit("dead", self.dead);
    visit("placement_group_id", self.placement_group_id);
    visit("resources", self.resources);
    visit("may_restart", self.may_restart);
  }
};

struct ActorList {
  uint64_t op{};
  std::vector<ActorInfo> actors{};
  static constexpr const char* kMessage = "ActorList";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("op", self.op);
    visit("actors", self.actors);
  }
};

struct ProcessDied {
  std::string worker_id{};
  static constexpr const char* kMessage = "ProcessDied";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("worker_id", self.worker_id);
  }
};

struct DeathsMissed {
  static constexpr const char* kMessage = "DeathsMissed";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
  }
};

struct Store {
  Entry entry{};
  static constexpr const char* kMessage = "Store";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("entry", self.entry);
  }
};

enum class Refusal {
  kNone = 0,
  kInvalidArgument = 1,
  kLimit = 2,
  kGroupScheduling = 3,
  kInvalidIndex = 4,
  kGroupRemoved = 5,
  kManaged = 6,
};

struct Reply {
  uint64_t call{};
  Refusal refusal{};
  std::string message{};
  Answer answer{};
  static constexpr const char* kMessage = "Reply";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("call", self.call);
    visit("refusal", self.refusal);
    visit("message", self.message);
    visit("answer", self.answer);
  }
};

struct Publish {
  std::string group_id{};
  uint64_t version{};
  static constexpr const char* kMessage = "Publish";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group_id", self.group_id);
    visit("version", self.version);
  }
};

struct NativeSpec {
  std::string name{};
  std::string job_id{};
  Strategy strategy{};
  std::string topology_label{};
  std::vector<Part> parts{};
  std::string soft_target_node_id{};
  static constexpr const char* kMessage = "NativeSpec";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("name", self.name);
    visit("job_id", self.job_id);
    visit("strategy", self.strategy);
    visit("topology_label", self.topology_label);
    visit("parts", self.parts);
    visit("soft_target_node_id", self.soft_target_node_id);
  }
};

struct CreateNative {
  uint64_t op{};
  std::string id{};
  NativeSpec spec{};
  static constexpr const char* kMessage = "CreateNative";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("op", self.op);
    visit("id", self.id);
    visit("spec", self.spec);
  }
};

struct AwaitNative {
  uint64_t op{};
  std::string id{};
  static constexpr const char* kMessage = "AwaitNative";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("op", self.op);
    visit("id", self.id);
  }
};

struct ReadNative {
  uint64_t op{};
  std::string id{};
  static constexpr const char* kMessage = "ReadNative";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("op", self.op);
    visit("id", self.id);
  }
};

struct RemoveNative {
  uint64_t op{};
  std::string id{};
  static constexpr const char* kMessage = "RemoveNative";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("op", self.op);
    visit("id", self.id);
  }
};

struct ReleaseLeak {
  uint64_t op{};
  std::string id{};
  std::vector<std::string> node_ids{};
  static constexpr const char* kMessage = "ReleaseLeak";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("op", self.op);
    visit("id", self.id);
    visit("node_ids", self.node_ids);
  }
};

struct ReadCluster {
  uint64_t op{};
  bool full{};
  static constexpr const char* kMessage = "ReadCluster";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("op", self.op);
    visit("full", self.full);
  }
};

struct ReadActors {
  uint64_t op{};
  std::vector<std::string> actor_ids{};
  static constexpr const char* kMessage = "ReadActors";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("op", self.op);
    visit("actor_ids", self.actor_ids);
  }
};

struct KillActor {
  std::string actor_id{};
  static constexpr const char* kMessage = "KillActor";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("actor_id", self.actor_id);
  }
};

struct CheckProcesses {
  std::vector<Process> disconnected{};
  std::vector<Process> connected{};
  static constexpr const char* kMessage = "CheckProcesses";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("disconnected", self.disconnected);
    visit("connected", self.connected);
  }
};

enum class Metric {
  kResizes = 0,
  kSecondsToReady = 1,
  kBundlesRecovered = 2,
  kPreemptions = 3,
  kMoves = 4,
};

struct Measure {
  Metric metric{};
  double value{};
  int64_t priority{};
  static constexpr const char* kMessage = "Measure";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("metric", self.metric);
    visit("value", self.value);
    visit("priority", self.priority);
  }
};

}  // namespace rpg
