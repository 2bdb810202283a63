// The nodes on which Ray has refused a batch room that the reading shows.
//
// Once is a stale reading. More may be something that no reading shows, such as a GPU's worth of
// room that is split over two devices. Each try leaves records in the GCS, so a node that keeps
// refusing is left out for ever longer, and at last until its room changes.
#pragma once

#include "core/ray/cluster_cache.h"
#include "core/state/shape.h"

namespace rpg {

class BackOffs {
 public:
  // A carrier of that shape was created for the node, and parked.
  void Refused(const Node& node, const Shape& shape, int64_t now_ms);
  // A waiting one has had turns, and not gone there. It lasts long enough to create another.
  void PassedOver(const Node& node, const Shape& shape, int64_t now_ms);
  std::set<std::string> Excluded(const ClusterCache& cluster, int64_t now_ms);

 private:
  struct BackOff {
    int refusals = 0;
    int64_t until_ms = 0;
    // What the node showed of the shape's resources, if that has not changed since.
    std::map<std::string, Resources::Units> room;
  };

  static void Pause(BackOff& back_off, const Node& node, const Shape& shape, int64_t now_ms);

  std::map<std::string, BackOff> by_node_;
};

}  // namespace rpg
