// Moves bundles off the nodes that drain: those that Ray was told will go, and those that someone
// has cordoned. Each move is one that the bundle's owner could have asked for.
#pragma once

#include "core/sharing/yields.h"

namespace rpg {

class NodeDrains : SchedulerPart {
 public:
  NodeDrains(const SchedulerPart& shared, Cordons& cordons, Journal& journal, const Usage& usage,
             Lifecycle& lifecycle, Yields& yields)
      : SchedulerPart(shared),
        cordons_(cordons),
        journal_(journal),
        usage_(usage),
        lifecycle_(lifecycle),
        yields_(yields) {}

  // Takes up the cordons that were loaded from the store.
  void Recover() { ShowCordons(); }
  // Whether it is known what is on a node, and what is busy there.
  bool CanJudge() const;
  void Handle(uint64_t call, const DrainNode& request);
  void Handle(uint64_t call, const ResumeNode& request);
  void OnReading();

 private:
  template <typename Visit>
  void EachBundleOn(const std::string& node_id, Visit visit);
  void ShowCordons();
  void ForgetDeadNodes();
  void OnLeaving(const Node& node);
  void Empty(const Cordon& cordon);
  void StartMove(Group& group, Bundle& bundle, std::vector<std::string> off, double drain_s);

  Cordons& cordons_;
  Journal& journal_;
  const Usage& usage_;
  Lifecycle& lifecycle_;
  Yields& yields_;
  std::map<std::string, int64_t> missing_since_ms_;  // Of the cordoned nodes that no reading has.
};

}  // namespace rpg
