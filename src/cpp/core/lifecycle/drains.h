// Takes a bundle from its notice to its end, at which its carrier is released or passes to an heir.
// It checks nothing: its callers have.
#pragma once

#include "core/placement/placer.h"
#include "core/usage/usage.h"

namespace rpg {

class Drains {
 public:
  Drains(Context& context, Groups& groups, Placer& placer, Usage& usage)
      : context_(context), groups_(groups), placer_(placer), usage_(usage) {}

  // For a group that was loaded from the store. The second needs every group to be recovered.
  void Recover(const Group& group);
  void RecoverTransfers(Group& group);

  // Removes the bundles, or drains them for up to `drain_s`. Returns those that this changed.
  std::vector<uint32_t> Shrink(Group& group, const std::vector<uint32_t>& indexes, double drain_s);
  // Drains a READY bundle, and adds a bundle to `to` that then inherits its carrier.
  void Transfer(Group& group, Bundle& bundle, Group& to, double drain_s);
  // Leaves a draining bundle no more than that long.
  void Hasten(Group& group, Bundle& bundle, double drain_s, const Group* for_group = nullptr);
  // The same for each of the group's victims, whose notice may have become shorter.
  void HastenVictims(Group& group);
  // Drains the bundle for that reason, unless it drains already. An `heir` then gets its carrier.
  void Oust(Group& group, Bundle& bundle, Yield yields, double drain_s, const Home* heir);
  // The bundle's room is for nobody any more. With `stays`, its drain is called off too.
  void Excuse(Group& group, Bundle& bundle, bool stays);
  // The other end of the bundle's transfer, unless that is over.
  std::pair<Group*, Bundle*> PeerOf(const Group& group, const Bundle& bundle);
  int64_t DeadlineIn(double drain_s) const;

  // Leaves none of the group's bundles any more time.
  void ExpireAll(Group& group);
  // At once. An heir that it had is placed anew.
  void Remove(Group& group, Bundle& bundle, TransferStage for_heir = TransferStage::kLost);
  // Removes the draining bundles that are idle, or whose time is up.
  void End();
  int64_t NextWake() const;

 private:
  void Drain(Group& group, Bundle& bundle, BundleRecord record, int64_t deadline_ms);
  void MarkRequested(Group& group, Bundle& bundle);
  // Starts a transfer of a bundle that is about to go, if a preempted one waits for such room.
  void HandBack(Group& group, Bundle& bundle);
  // The bundle's time is up. Its work ends with its carrier, unless another bundle is to have that.
  void Expire(Group& group, Bundle& bundle);
  // Expires the bundles whose deadlines have passed, once none of a victim's actors is starting.
  void ExpireOverdue();
  void Evict(Group& group, Bundle& bundle);
  void OnDrained(Group& group, Bundle& bundle);

  Context& context_;
  Groups& groups_;
  Placer& placer_;
  Usage& usage_;
  std::set<std::tuple<int64_t, std::string, uint32_t>> deadlines_;
  // The ones that have passed and wait for actors, each with the last op before it passed.
  std::map<std::tuple<int64_t, std::string, uint32_t>, uint64_t> overdue_;
};

}  // namespace rpg
