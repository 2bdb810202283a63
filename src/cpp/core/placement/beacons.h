// Shows the cluster autoscaler the bundles that have no place in Ray's queue.
//
// A beacon is a probe that Ray can never place, because it asks for a topology domain that no node
// is in. The autoscaler ignores that. So it takes no room from those in line.
//
// The autoscaler chooses nodes for each group by itself, and takes it whole or not at all. So the
// bundles of one shape, whichever groups they are in, are first shown by one beacon, for which it
// buys the nodes that suit them all. Then they are shown by beacons of doubling size. Those fit the
// nodes that are on their way, and if a cap refused the whole, the cluster still grows to it.
#pragma once

#include "core/placement/probes.h"

namespace rpg {

inline constexpr char kNowhereLabel[] = "ray-pg-resize/nowhere";

class Beacons : SchedulerPart {
 public:
  Beacons(const SchedulerPart& shared, ProbeBudget& budget)
      : SchedulerPart(shared), budget_(budget) {}

  // Brings them in line with the batches: after a reading, or at once if they show too much,
  // because the autoscaler would buy a node for that.
  void EndPass(bool over_all_batches);
  void MarkStale() { stale_ = true; }
  // Whether one would tell the autoscaler all that the bundle's own carrier would.
  bool CanShow(const Demand& demand) const;
  bool empty() const { return beacons_.empty(); }
  // Ignores an id that is not a beacon's.
  void On(const NativeEvent& event);

 private:
  // One bundle as Ray is asked for it, with its group's id if that has a strict strategy.
  using Kind = std::pair<std::vector<Part>, std::string>;
  struct Need {
    Kind kind;
    Group* group;  // The first that has any.
    size_t count, bytes_each;
    size_t together = 0;     // So many of them have only just begun to wait.
    size_t piece = 1;        // The size of the next beacon for the others.
    bool one_alone = false;  // One of them is shown apart, whatever the strategy.
  };
  struct Beacon {
    Kind kind;
    size_t count;
    bool leaving = false;
    bool placed = false;
  };

  void Update();
  std::vector<Need> Needs() const;
  size_t MostOnANode(const Shape& shape, size_t enough) const;
  bool HasWaitingCarrier(const Group& group, const Shape& shape) const;
  void Spread(Need& need, const Shape& shape) const;
  void Start(const Need& need, size_t count);

  ProbeBudget& budget_;
  std::map<std::string, Beacon> beacons_;
  // The GCS keeps a record for each id, so those of the latest to go are used again. The
  // autoscaler's verdict on an id can outlast its beacon, so each is again for one bundle, or again
  // for many.
  std::deque<std::pair<std::string, bool>> spare_ids_;
  int64_t updated_ms_ = 0;
  bool stale_ = false;
};

}  // namespace rpg
