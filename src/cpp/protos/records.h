// Generated from protos/ray_pg_resize/protos/records.proto, which documents it. Do not edit.
// clang-format off
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace rpg {

enum class Strategy {
  kPack = 0,
  kSpread = 1,
  kStrictPack = 2,
  kStrictSpread = 3,
};

enum class DrainReason {
  kRequested = 0,
  kPreempted = 1,
  kMoved = 2,
  kTransferred = 3,
};

struct Part {
  std::map<std::string, double> resources{};
  std::map<std::string, std::string> label_selector{};
  static constexpr const char* kMessage = "Part";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("resources", self.resources);
    visit("label_selector", self.label_selector);
  }
};

struct BundleSpec {
  std::vector<Part> parts{};
  Strategy strategy{};
  static constexpr const char* kMessage = "BundleSpec";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("parts", self.parts);
    visit("strategy", self.strategy);
  }
};

enum class TransferStage {
  kArrived = 0,
  kArriving = 1,
  kLeaving = 2,
  kEvicted = 3,
  kLost = 4,
  kGivenUp = 5,
};

struct Transfer {
  TransferStage stage{};
  std::string group_id{};
  uint32_t index{};
  std::string carrier{};
  int64_t evicted_ms{};
  static constexpr const char* kMessage = "Transfer";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("stage", self.stage);
    visit("group_id", self.group_id);
    visit("index", self.index);
    visit("carrier", self.carrier);
    visit("evicted_ms", self.evicted_ms);
  }
};

struct Yield {
  DrainReason reason{};
  std::string group_id{};
  uint32_t index{};
  std::optional<uint32_t> replacement{};
  static constexpr const char* kMessage = "Yield";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("reason", self.reason);
    visit("group_id", self.group_id);
    visit("index", self.index);
    visit("replacement", self.replacement);
  }
};

struct Replacing {
  uint32_t index{};
  std::vector<std::string> off_node_ids{};
  std::optional<double> drain_timeout_s{};
  static constexpr const char* kMessage = "Replacing";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("index", self.index);
    visit("off_node_ids", self.off_node_ids);
    visit("drain_timeout_s", self.drain_timeout_s);
  }
};

enum class BundleState {
  kPending = 0,
  kReady = 1,
  kRescheduling = 2,
  kDraining = 3,
  kRemoved = 4,
};

struct BundleRecord {
  uint32_t index{};
  std::shared_ptr<const BundleSpec> spec{};
  BundleState state{};
  std::vector<std::string> node_ids{};
  bool node_draining{};
  uint64_t version{};
  uint32_t batch{};
  bool used{};
  int64_t drain_deadline_ms{};
  bool released{};
  uint32_t generation{};
  uint32_t shape{};
  std::optional<Transfer> transfer{};
  int64_t added_ms{};
  std::optional<Yield> yields{};
  std::optional<Replacing> replaces{};
  std::vector<std::string> aimed_at{};
  int64_t node_deadline_ms{};
  static constexpr const char* kMessage = "BundleRecord";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("index", self.index);
    visit("spec", self.spec);
    visit("state", self.state);
    visit("node_ids", self.node_ids);
    visit("node_draining", self.node_draining);
    visit("version", self.version);
    visit("batch", self.batch);
    visit("used", self.used);
    visit("drain_deadline_ms", self.drain_deadline_ms);
    visit("released", self.released);
    visit("generation", self.generation);
    visit("shape", self.shape);
    visit("transfer", self.transfer);
    visit("added_ms", self.added_ms);
    visit("yields", self.yields);
    visit("replaces", self.replaces);
    visit("aimed_at", self.aimed_at);
    visit("node_deadline_ms", self.node_deadline_ms);
  }
};

struct Offered {
  std::vector<uint32_t> indexes{};
  static constexpr const char* kMessage = "Offered";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("indexes", self.indexes);
  }
};

struct Sharing {
  std::optional<int64_t> priority{};
  std::optional<bool> preemptible{};
  std::optional<int64_t> min_bundles{};
  std::optional<double> notice_s{};
  std::optional<Offered> offered{};
  static constexpr const char* kMessage = "Sharing";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("priority", self.priority);
    visit("preemptible", self.preemptible);
    visit("min_bundles", self.min_bundles);
    visit("notice_s", self.notice_s);
    visit("offered", self.offered);
  }
};

struct Rest {
  uint32_t setbacks{};
  int64_t until_ms{};
  static constexpr const char* kMessage = "Rest";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("setbacks", self.setbacks);
    visit("until_ms", self.until_ms);
  }
};

struct GroupSettings {
  std::string name{};
  std::string ray_namespace{};
  std::string job_id{};
  Strategy strategy{};
  std::string topology_label{};
  std::string soft_target_node_id{};
  std::string manager{};
  std::string manager_actor_id{};
  uint32_t most_per_node{};
  static constexpr const char* kMessage = "GroupSettings";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("name", self.name);
    visit("ray_namespace", self.ray_namespace);
    visit("job_id", self.job_id);
    visit("strategy", self.strategy);
    visit("topology_label", self.topology_label);
    visit("soft_target_node_id", self.soft_target_node_id);
    visit("manager", self.manager);
    visit("manager_actor_id", self.manager_actor_id);
    visit("most_per_node", self.most_per_node);
  }
};

enum class GroupState {
  kPending = 0,
  kCreated = 1,
  kRemoved = 2,
};

struct GroupRecord {
  std::string id{};
  GroupSettings settings{};
  GroupState state{};
  uint64_t version{};
  uint32_t next_index{};
  uint32_t next_probe{};
  BundleSpec last_spec{};
  bool closing{};
  std::optional<Sharing> sharing{};
  std::optional<Rest> rest{};
  static constexpr const char* kMessage = "GroupRecord";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("id", self.id);
    visit("settings", self.settings);
    visit("state", self.state);
    visit("version", self.version);
    visit("next_index", self.next_index);
    visit("next_probe", self.next_probe);
    visit("last_spec", self.last_spec);
    visit("closing", self.closing);
    visit("sharing", self.sharing);
    visit("rest", self.rest);
  }
};

struct Process {
  std::string worker_id{};
  std::string node_id{};
  bool knows_generations{};
  bool knows_transfers{};
  static constexpr const char* kMessage = "Process";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("worker_id", self.worker_id);
    visit("node_id", self.node_id);
    visit("knows_generations", self.knows_generations);
    visit("knows_transfers", self.knows_transfers);
  }
};

struct Change {
  GroupRecord group{};
  std::vector<BundleRecord> bundles{};
  std::vector<Process> joined{};
  std::vector<std::string> left{};
  std::vector<uint32_t> probes_started{};
  std::vector<uint32_t> probes_ended{};
  std::vector<BundleSpec> shapes{};
  bool same_last_spec{};
  static constexpr const char* kMessage = "Change";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group", self.group);
    visit("bundles", self.bundles);
    visit("joined", self.joined);
    visit("left", self.left);
    visit("probes_started", self.probes_started);
    visit("probes_ended", self.probes_ended);
    visit("shapes", self.shapes);
    visit("same_last_spec", self.same_last_spec);
  }
};

struct Receipt {
  std::string request_id{};
  std::string group_id{};
  int64_t at_ms{};
  uint32_t first_added{};
  uint32_t added_count{};
  std::vector<uint32_t> removed{};
  static constexpr const char* kMessage = "Receipt";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("request_id", self.request_id);
    visit("group_id", self.group_id);
    visit("at_ms", self.at_ms);
    visit("first_added", self.first_added);
    visit("added_count", self.added_count);
    visit("removed", self.removed);
  }
};

struct Entry {
  bool snapshot{};
  std::vector<Change> changes{};
  std::vector<Receipt> receipts{};
  static constexpr const char* kMessage = "Entry";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("snapshot", self.snapshot);
    visit("changes", self.changes);
    visit("receipts", self.receipts);
  }
};

struct Entries {
  std::vector<Entry> entries{};
  static constexpr const char* kMessage = "Entries";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("entries", self.entries);
  }
};

struct StoredRecord {
  uint32_t format_version{};
  std::string writer{};
  std::string payload{};
  uint32_t checksum{};
  bool seal{};
  uint32_t pieces{};
  bool bounded{};
  static constexpr const char* kMessage = "StoredRecord";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("format_version", self.format_version);
    visit("writer", self.writer);
    visit("payload", self.payload);
    visit("checksum", self.checksum);
    visit("seal", self.seal);
    visit("pieces", self.pieces);
    visit("bounded", self.bounded);
  }
};

struct ActorLoad {
  uint32_t index{};
  uint32_t actors{};
  std::map<std::string, double> resources{};
  static constexpr const char* kMessage = "ActorLoad";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("index", self.index);
    visit("actors", self.actors);
    visit("resources", self.resources);
  }
};

struct Update {
  GroupRecord group{};
  bool snapshot{};
  std::vector<BundleRecord> bundles{};
  std::vector<ActorLoad> loads{};
  uint64_t load_version{};
  bool all_loads{};
  uint64_t heard{};
  std::vector<BundleSpec> shapes{};
  static constexpr const char* kMessage = "Update";
  template <typename Self, typename Visit>
  static void EachField([[maybe_unused]] Self& self, [[maybe_unused]] Visit visit) {
    visit("group", self.group);
    visit("snapshot", self.snapshot);
    visit("bundles", self.bundles);
    visit("loads", self.loads);
    visit("load_version", self.load_version);
    visit("all_loads", self.all_loads);
    visit("heard", self.heard);
    visit("shapes", self.shapes);
  }
};

}  // namespace rpg
