// Says what is in use: puts the actors and the submitters' reports together, to tell which bundles
// are idle and which drains can end.
#pragma once

#include "core/usage/claims.h"
#include "core/usage/id_pool.h"
#include "core/usage/submitters.h"

namespace rpg {

class Usage {
 public:
  Usage(Context& context, Groups& groups, const Homes& homes, const ClusterCache& cluster)
      : context_(context), groups_(groups), homes_(homes), liveness_(context, cluster) {}

  Actors& actors() { return actors_; }
  Submitters& submitters() { return submitters_; }
  Claims& claims() { return claims_; }
  IdPool& ids() { return ids_; }

  // Takes up a group that was loaded from the store.
  void Recover(const Group& group);
  void OnRemoved(const Group& group, const Bundle& bundle);
  void Forget(const std::string& group_id);
  void On(const DeathsMissed& missed);
  void Advance();
  int64_t NextWake() const { return std::min(actors_.NextWake(), claims_.NextWake()); }

  // A new service knows of no work until it has counted the actors and heard from the submitters.
  // It waits for them only so long.
  bool Informed(const Group& group) const;
  // As far as the latest reports go.
  bool HasWork(const Group& group, const Bundle& bundle) const;
  // Their ids, or other keys for those that are only about to be created.
  const std::set<std::string>& ActorsIn(const Group& group, const Bundle& bundle) const {
    return loads_.Of(group, bundle.record.index).actors;
  }
  // Also false while a submitter has not returned, because it may have work anywhere, and for
  // a bundle that is arriving, whose work waits unreported at the broker or in a call.
  bool LooksIdle(const Group& group, const Bundle& bundle) const;
  // Whether it has actors that should restart in its replacement.
  bool KeepsActors(const Group& group, const Bundle& bundle) const;
  // The draining bundles that no work is in or can still reach.
  std::vector<uint32_t> Drained(const Group& group) const;
  // What the other draining bundles wait for.
  std::vector<DrainHolder> DrainHolders(const Group& group) const;
  // Groups in which something may have become idle.
  std::set<std::string> TakeDirty() { return std::exchange(loads_.dirty, {}); }
  // What actors hold, as the request asks.
  void AddLoads(Update& update, const Group& group, const GetGroup& request) const;

 private:
  Context& context_;
  Groups& groups_;
  const Homes& homes_;
  Liveness liveness_;
  Loads loads_{context_};
  Actors actors_{context_, groups_, homes_, loads_};
  Submitters submitters_{context_, groups_, loads_, actors_, liveness_};
  Claims claims_{context_, groups_, loads_, actors_};
  IdPool ids_{context_, groups_, submitters_, actors_};
  int64_t checked_ms_ = 0, recovered_ms_ = 0;
};

}  // namespace rpg
