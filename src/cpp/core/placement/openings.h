// The room that is being made on each node, other than by handing carriers over.
//
// What the batches want there beyond what their victims still hold is set aside in the cluster
// snapshot. So no plan takes it, and a plan may take whatever else is free.
#pragma once

#include "core/ray/cluster_cache.h"

namespace rpg {

class Openings {
 public:
  struct Opening {
    Resources wanted, coming;
  };

  explicit Openings(ClusterCache& cluster) : cluster_(cluster) {}

  // Adds one batch's part, or takes it back.
  void Shift(const Footprint& wanted, const Footprint& coming, int sign);
  const std::map<std::string, Opening>& by_node() const { return by_node_; }
  // What will be left over once the victims have gone and the batches are placed.
  Footprint Surplus() const;
  uint64_t version() const { return version_; }

 private:
  ClusterCache& cluster_;
  std::map<std::string, Opening> by_node_;
  uint64_t version_ = 0;
};

}  // namespace rpg
