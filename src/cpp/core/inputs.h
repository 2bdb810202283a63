// Everything that the core can be told.
#pragma once

#include <optional>
#include <variant>

#include "model/records.h"

namespace rpg {

// Requests. Each mirrors the message of the same name, plus "Request", in service.proto, which
// documents the fields.

struct Birth {
  std::string actor_id;
  uint32_t index = 0;
  Amounts resources;
  std::string claim_id;
  uint64_t sequence = 0;
};

struct Report {
  std::string group_id;
  std::string worker_id;
  uint64_t sequence = 0;
  uint64_t version = 0;
  std::vector<uint32_t> busy;
  std::vector<Birth> births;
};

struct CreateGroup {
  std::string group_id;
  GroupSettings settings;
  std::vector<BundleSpec> bundles;
  Process process;
};

struct AddBundles {
  std::string group_id;
  std::string request_id;
  std::string manager;
  uint64_t since = 0;
  std::vector<BundleSpec> bundles;
};

struct RemoveBundles {
  std::string group_id;
  std::string request_id;
  std::string manager;
  uint64_t since = 0;
  std::vector<int64_t> indexes;
  double drain_timeout_s = 0;
};

struct Resize {
  std::string group_id;
  std::string request_id;
  std::string manager;
  uint64_t since = 0;
  int64_t count = 0;
  Part bundle;
  double drain_timeout_s = 0;
  Report report;
};

struct RemoveGroup {
  std::string group_id;
  std::string manager;
};

struct GetGroup {
  std::string group_id;
  uint64_t since = 0;
  bool with_loads = false;
  uint64_t loads_since = 0;
  bool with_removed = false;
  bool with_idle = false;
  bool wait_for_change = false;
  Process process;
  Report report;
};

struct ListGroups {};

struct WaitReady {
  std::string group_id;
  uint64_t since = 0;
  bool named = false;
  std::vector<int64_t> indexes;
  bool counted = false;
  int64_t min_ready = 0;
  bool at_once = false;
};

struct UseBundle {
  std::string group_id;
  uint32_t index = 0;
  uint64_t since = 0;
};

struct ClaimBundle {
  std::string group_id;
  std::string request_id;
  uint64_t since = 0;
  Amounts to_start;
  Amounts resources;
  Report report;
};

struct Explain {
  std::string group_id;
};

// Answered by one Reply effect with the same `call`, now or in a later step.
struct Request {
  uint64_t call = 0;
  std::variant<CreateGroup, AddBundles, RemoveBundles, Resize, RemoveGroup, GetGroup, ListGroups,
               WaitReady, UseBundle, ClaimBundle, Explain>
      body;
};

// The caller of an unanswered request has gone away.
struct Abandon {
  uint64_t call = 0;
  std::string group_id;
};

// A process's event stream opened or closed.
struct Presence {
  std::string worker_id;
  bool connected = false;
  // It had a stream before, so reports may have been lost with it.
  bool resumed = false;
};

// Things observed in Ray. One that answers an effect carries the effect's `op`. Answers may be
// lost, repeated, late or out of order.

// The effect's RPC failed, and may or may not have been applied.
struct Failed {
  uint64_t op = 0;
};

// Answers CreateNative, RemoveNative and MendNative, and AwaitNative once the group is placed.
struct Done {
  uint64_t op = 0;
};

enum class NativeState {
  kAbsent,   // Never created.
  kPlacing,  // Queued, or being placed.
  kParked,   // Ray found no room, and will try again later.
  kPlaced,
  kRemoved,
};

// Answers ReadNative.
struct NativeSeen {
  uint64_t op = 0;
  NativeState state = NativeState::kAbsent;
  // By part. Empty until Ray has reserved room, and kept after removal.
  std::vector<std::string> node_ids;
  uint64_t attempts = 0;
  std::string job_id;
  // Whether it has ever been placed, and the GCS's latest pause between two attempts.
  bool was_placed = false;
  int64_t retry_ms = 0;
};

struct NodeSeen {
  std::string id;
  Labels labels;
  Amounts total;
  Amounts available;
  bool draining = false;
};

// Answers Survey. It is a hint, never proof: after a restart the GCS's own picture is incomplete.
struct Picture {
  uint64_t op = 0;
  std::vector<NodeSeen> nodes;
  // The native groups that hold something on a node.
  std::vector<std::string> reserved;
  // After a thorough survey, those that wait.
  std::optional<std::vector<std::string>> waiting;
};

struct ActorSeen {
  std::string actor_id;
  bool dead = false;
  std::string placement_group_id;
  Amounts resources;
};

// Answers ReadActors, leaving out those that the GCS does not know. With an `op` of zero, it is
// news that nobody asked for.
struct ActorsSeen {
  uint64_t op = 0;
  std::vector<ActorSeen> actors;
};

// Answers CheckProcess. A live process needs no answer.
struct ProcessDied {
  std::string worker_id;
};

// Nothing happened but time.
struct Tick {};

using Input = std::variant<Tick, Request, Abandon, Report, Presence, Failed, Done, NativeSeen,
                           Picture, ActorsSeen, ProcessDied>;

}  // namespace rpg
