// What is stored and what is published. Each struct mirrors the message of the same name in
// protos/ray_pg_resize/protos/records.proto, which documents the fields.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "model/resources.h"
#include "model/selector.h"

namespace rpg {

enum class Strategy { kPack, kSpread, kStrictPack, kStrictSpread };
enum class BundleState { kPending, kReady, kRescheduling, kDraining, kRemoved };
enum class GroupState { kPending, kCreated, kRemoved };

inline bool TakesWork(BundleState state) { return state < BundleState::kDraining; }
inline bool IsStrict(Strategy strategy) { return strategy >= Strategy::kStrictPack; }

struct Part {
  Amounts resources;
  Labels label_selector;

  auto Key() const { return std::tie(resources, label_selector); }
  bool operator<(const Part& other) const { return Key() < other.Key(); }
  bool operator==(const Part& other) const { return Key() == other.Key(); }
};

struct BundleSpec {
  std::vector<Part> parts;
  Strategy strategy = Strategy::kPack;

  auto Key() const { return std::tie(parts, strategy); }
  bool operator<(const BundleSpec& other) const { return Key() < other.Key(); }
  bool operator==(const BundleSpec& other) const { return Key() == other.Key(); }
};

// The `batch` of a bundle that has been displaced.
constexpr uint32_t kMovedBatch = 0xFFFFFFFF;

struct BundleRecord {
  uint32_t index = 0;
  std::shared_ptr<const BundleSpec> spec;
  BundleState state = BundleState::kPending;
  std::vector<std::string> node_ids;
  bool node_draining = false;
  uint64_t version = 0;
  uint32_t batch = 0;
  bool used = false;
  int64_t drain_deadline_ms = 0;
  bool released = false;
  uint32_t generation = 0;
};

struct GroupSettings {
  std::string name;
  std::string ray_namespace;
  std::string job_id;
  Strategy strategy = Strategy::kPack;
  std::string topology_label;
  std::string soft_target_node_id;
  std::string manager;
  std::string manager_actor_id;
};

struct GroupRecord {
  std::string id;
  GroupSettings settings;
  GroupState state = GroupState::kPending;
  uint64_t version = 0;
  uint32_t next_index = 0;
  uint32_t next_probe = 0;
  BundleSpec last_spec;
};

struct Process {
  std::string worker_id;
  std::string node_id;
  bool knows_generations = false;
};

struct Change {
  GroupRecord group;
  std::vector<BundleRecord> bundles;
  std::vector<Process> joined;
  std::vector<std::string> left;
  std::vector<uint32_t> probes_started;
  std::vector<uint32_t> probes_ended;
};

struct Receipt {
  std::string request_id;
  std::string group_id;
  int64_t at_ms = 0;
  uint32_t first_added = 0;
  uint32_t added_count = 0;
  std::vector<uint32_t> removed;
};

struct Entry {
  bool snapshot = false;
  std::vector<Change> changes;
  std::vector<Receipt> receipts;
};

struct ActorLoad {
  uint32_t index = 0;
  uint32_t actors = 0;
  Amounts resources;
};

struct Update {
  GroupRecord group;
  bool snapshot = false;
  std::vector<BundleRecord> bundles;
  std::vector<ActorLoad> loads;
  uint64_t load_version = 0;
  bool all_loads = false;
  uint64_t heard = 0;
};

}  // namespace rpg
