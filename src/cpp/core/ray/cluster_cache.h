// The latest reading of the nodes, corrected by what the core has done since.
//
// The GCS learns that room was given back up to 100 ms late, and refuses groups meanwhile. So
// each node has two figures: plans count on the room that it will have soon, and a carrier is
// created only when the GCS can see the room now. The GCS counts room as taken at once, but lists
// the group that took it only as late.
#pragma once

#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "core/step/context.h"
#include "core/step/inputs.h"

namespace rpg {

struct Node {
  std::string id;
  Labels labels;
  bool draining = false;  // It takes no new bundles: it is leaving, or is cordoned.
  Resources total, room_now, room_soon;
  Resources planned{};   // What `room_soon` leaves out for groups that Ray has yet to place.
  bool leaving = false;  // Ray was told that it will go.
  int64_t deadline_ms = 0;
};

// What a native group takes, by node id.
using Footprint = std::map<std::string, Resources>;

inline void AddTo(Footprint& sum, const Footprint& more) {
  for (const auto& [node_id, resources] : more) sum[node_id].Add(resources);
}

class ClusterCache {
 public:
  explicit ClusterCache(Context& context) : context_(context) {}

  void Replace(const ClusterReading& reading);
  // Ray knows nothing of these, so each native group's selector must leave them out.
  const std::set<std::string>& cordoned() const { return cordoned_; }
  void SetCordoned(std::set<std::string> node_ids);
  // Whether the reading was asked for after `op`.
  bool NewerThan(uint64_t op) const { return reading_op_ > op; }
  int64_t age_ms() const { return context_.now_ms - read_ms_; }
  const std::vector<Node>& nodes() const { return nodes_; }
  // Changes whenever the nodes do, other than in how much of them is free. It is never zero.
  uint64_t layout() const { return layout_; }
  const Node* Find(const std::string& node_id) const;
  const std::unordered_set<std::string>& reserved() const { return reserved_; }
  // Whether others had work queued for any of those resources, when that was last read.
  bool HasBacklogFor(const Resources& need) const;
  bool HasRoom(const Footprint& footprint, Resources Node::* room) const;
  // Whether a footprint that is already planned has lost its room, or a node.
  bool Overbooked(const Footprint& footprint) const;
  // Room that the nodes may have beyond what they seem to. Ray was placing these groups as the
  // reading was taken, so it may have counted them already. A later one will tell.
  const Footprint& in_doubt() const { return in_doubt_; }
  // The nodes that may have less room than they seem to. A raylet's report overwrites the GCS's
  // count, and so undoes the part of it for groups that were placed while the report was on its
  // way.
  const std::set<std::string>& unreported() const { return unreported_; }
  bool AwaitsRelease() const { return !releases_.empty(); }

  // A native group's life, in order. Cancel ends it where it turned out to hold nothing.
  void Plan(const std::string& id, Footprint footprint);
  void Create(const std::string& id);
  void Placed(const std::string& id);
  void Cancel(const std::string& id);
  void Release(const std::string& id, Footprint footprint);
  void Gone(const std::string& id);
  // Cancels a plan, unless the group has been created or placed since.
  void Unplan(const std::string& id);
  // Ray has placed it where no plan said.
  void Landed(const std::string& id, Footprint footprint);
  // For trying a plan on room that is not free. The caller takes it back with the other sign.
  void Suppose(const Footprint& footprint, int sign) { Shift(footprint, &Node::room_soon, sign); }
  // The nodes on which room has been given back, since this was last asked or they were last read.
  std::set<std::string> TakeReleased() { return std::exchange(released_on_, {}); }
  bool HasReleased() const { return !released_on_.empty(); }
  // No node will soon have more room than the first, nor all together more than the second.
  const std::pair<Resources, Resources>& MostRoom() const;

 private:
  struct Correction {
    Footprint footprint;
    bool created = false;
    // Whether the reading counts its room as taken, and whether one has listed its id.
    bool in_reading = false, listed = false;
    uint64_t placed_op = 0;  // A release had been placed by then.
    // When Ray finished placing or removing it.
    int64_t done_ms = kNever;
    uint64_t done_op = 0;
  };

  bool Counts(const std::string& id, Correction& release) const;
  void NoteIfUnreported(const Correction& correction);
  void ApplyTaking(const Correction& taking, int sign);
  void ApplyRelease(const Correction& release, int sign);
  void Shift(const Footprint& footprint, Resources Node::* room, int sign);

  Context& context_;
  uint64_t reading_op_ = 0, layout_ = 1;
  int64_t read_ms_ = 0;
  std::set<std::string> released_on_, cordoned_, unreported_;
  mutable std::optional<std::pair<Resources, Resources>> most_room_;
  std::vector<Node> nodes_;
  std::unordered_map<std::string, size_t> positions_;
  std::unordered_set<std::string> reserved_, backlog_;
  std::map<std::string, Correction> takings_, releases_;
  Footprint in_doubt_;
};

}  // namespace rpg
