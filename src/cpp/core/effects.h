// Everything that the core can ask its host to do.
#pragma once

#include <optional>
#include <variant>

#include "model/records.h"

namespace rpg {

enum class Refusal {
  kNone,
  kInvalidArgument,
  kLimit,
  kGroupScheduling,
  kInvalidIndex,
  kGroupRemoved,
  kManaged,
};

// These three mirror the messages of the same names in service.proto.

struct GroupSummary {
  GroupRecord group;
  std::vector<uint32_t> bundles_by_state;
};

enum class Obstacle { kPlacing, kTooLarge, kSelector, kStrategy, kDraining, kBusy, kBatch };

struct Explanation {
  std::vector<uint32_t> indexes;
  BundleSpec spec;
  Obstacle obstacle = Obstacle::kPlacing;
  std::string text;
};

struct Answer {
  std::optional<Update> update;
  std::vector<uint32_t> added;
  std::vector<uint32_t> removed;
  std::vector<uint32_t> idle;
  bool ready = false;
  uint32_t index = 0;
  bool full = false;
  std::vector<GroupSummary> groups;
  std::vector<Explanation> explanations;
};

// Append the entry to the journal. No later effect, of this step or another, may be carried out
// until it is durable.
struct Store {
  Entry entry;
};

struct Reply {
  uint64_t call = 0;
  Refusal refusal = Refusal::kNone;
  std::string message;
  Answer answer;
};

// The group has news. Subscribers fetch it with GetGroup, each at its own pace.
struct Publish {
  std::string group_id;
};

// A detached native placement group.
struct NativeSpec {
  std::string name;
  std::string job_id;
  Strategy strategy = Strategy::kPack;
  std::string topology_label;
  std::vector<Part> parts;
};

struct CreateNative {
  uint64_t op = 0;
  std::string id;
  NativeSpec spec;
};

struct AwaitNative {
  uint64_t op = 0;
  std::string id;
};

struct ReadNative {
  uint64_t op = 0;
  std::string id;
};

struct RemoveNative {
  uint64_t op = 0;
  std::string id;
};

// Tell these nodes' raylets, where alive, to drop what they hold of a removed group.
struct MendNative {
  uint64_t op = 0;
  std::string id;
  std::vector<std::string> node_ids;
};

struct Survey {
  uint64_t op = 0;
  bool thorough = false;
};

// With no ids, every actor that is not dead and has a placement group.
struct ReadActors {
  uint64_t op = 0;
  std::vector<std::string> actor_ids;
};

struct KillActor {
  std::string actor_id;
};

struct CheckProcess {
  Process process;
};

enum class Metric { kResizes, kSecondsToReady, kBundlesRecovered };

struct Measure {
  Metric metric = Metric::kResizes;
  double value = 0;
};

using Effect =
    std::variant<Store, Reply, Publish, CreateNative, AwaitNative, ReadNative, RemoveNative,
                 MendNative, Survey, ReadActors, KillActor, CheckProcess, Measure>;

}  // namespace rpg
