// Keeps the probe of each batch that waits as one.
//
// A hand-over withdraws the younger probes that could take its room, and the GCS keeps a record of
// each. So of the batches that ask for the same, only the oldest few have one.
#pragma once

#include "core/placement/line.h"

namespace rpg {

// Stores and names a new probe of the group, and returns its id.
std::string StartProbe(Group& group, const NativeGroups& natives, const std::string& role,
                       NativeSpec& spec, std::optional<uint32_t> again = {});

class Probes : SchedulerPart {
 public:
  Probes(const SchedulerPart& shared, Line& line) : SchedulerPart(shared), line_(line) {}

  // The line must admit it. Returns false if no node, present or future, could do, or if enough
  // older batches wait for the same.
  bool Start(const Line::Place& place, Batch& batch, const Demand& demand);
  void DropIfStale(Batch& batch, const Demand& demand);
  void Drop(Batch& batch);
  // The batch is about to end.
  void Forget(Batch& batch);
  // The batch that it stands for, if any.
  Batch* BatchOf(const std::string& probe_id) const;
  // Ignores a probe that no batch has.
  void On(const NativeEvent& event);
  // The nodes on which Ray placed the probe, if they have room. It gives them only once.
  std::optional<Plan> Follow(Batch& batch, const Demand& demand);

 private:
  Line& line_;
  std::map<std::string, Batch*> batch_of_;
};

}  // namespace rpg
