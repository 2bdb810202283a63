// Keeps the probe of each batch that waits as one.
//
// A hand-over withdraws the younger probes that could take its room, and the GCS keeps a record of
// each. So of the batches that ask for the same, only the oldest few have one.
#pragma once

#include "core/placement/line.h"
#include "core/ray/native_groups.h"

namespace rpg {

// Stores and names a new probe of the group, and returns its id.
std::string StartProbe(Group& group, const NativeGroups& natives, const std::string& role,
                       NativeSpec& spec);

class Probes {
 public:
  Probes(Context& context, ClusterCache& cluster, NativeGroups& natives, Batches& batches,
         Line& line)
      : context_(context), cluster_(cluster), natives_(natives), batches_(batches), line_(line) {}

  // The line must admit it. Returns false if no node, present or future, could do, or if enough
  // older batches wait for the same.
  bool Start(const Line::Place& place, Batch& batch, Group& group, const Demand& demand);
  void DropIfStale(Batch& batch, const Demand& demand);
  void Drop(Batch& batch);
  void Rerank(const Batch& batch, uint64_t renamed) {
    if (!batch.probe_id.empty()) serials_.at(batch.probe_id) = renamed;
  }
  // The batch is about to end.
  void Forget(Batch& batch);
  // The serial of the batch that it stands for, or zero.
  uint64_t BatchOf(const std::string& probe_id) const;
  // Ignores a probe that no batch has.
  void On(const NativeEvent& event);
  // The nodes on which Ray placed the probe, if they have room. It offers them only once.
  std::optional<Plan> Follow(Batch& batch, const Demand& demand);

 private:
  Context& context_;
  ClusterCache& cluster_;
  NativeGroups& natives_;
  Batches& batches_;
  Line& line_;
  std::map<std::string, uint64_t> serials_;
};

}  // namespace rpg
