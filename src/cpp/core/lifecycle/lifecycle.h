// Starts and ends groups and bundles, whether a request, a deadline or a death in Ray is the cause,
// and keeps placement and usage in step with that. It checks nothing: its callers have.
#pragma once

#include <functional>

#include "core/placement/placer.h"
#include "core/state/journal.h"
#include "core/usage/usage.h"

namespace rpg {

class Lifecycle {
 public:
  Lifecycle(Context& context, Groups& groups, Queues& queues, Journal& journal,
            NativeGroups& natives, Placer& placer, Usage& usage)
      : context_(context),
        groups_(groups),
        queues_(queues),
        journal_(journal),
        natives_(natives),
        placer_(placer),
        usage_(usage) {}

  // Null unless the job has a WORK group that is not removed.
  const Job* FindJob(const std::string& job_id) const;
  // Those that a change to the group applies to: all the job's for a WORK group, or else itself.
  std::vector<Group*> GroupsUnder(Group& group);

  // A job's group has the job's settings, where the request gives none.
  Group& Create(const CreateGroup& request);
  // Takes up the groups that were loaded from the store.
  void Recover();
  // A group that is transferring bundles ends their work at once, and goes when they have left.
  void Remove(Group& group);

  void OnOwnerGone(Group& group) {
    context_.Because({Origin::kOwnerGone}, [&] { Remove(group); });
  }
  void AddBatch(Group& group, const std::vector<BundleSpec>& specs);
  // A batch of one, which goes on that node if it names one that has room.
  void AddAlone(Group& group, const BundleSpec& spec, const std::string& first_choice);
  // Removes the bundles, or drains them for up to `drain_s`. Returns those that this changed.
  std::vector<uint32_t> Shrink(Group& group, const std::vector<uint32_t>& indexes, double drain_s);
  // Drains a READY bundle, and adds a bundle to `to` that then inherits its carrier.
  void Transfer(Group& group, Bundle& bundle, Group& to, double drain_s);
  void Configure(Group& group, const Sharing& changes);
  // Leaves a draining bundle no more than that long.
  void Hasten(Group& group, Bundle& bundle, double drain_s, const Group* for_group = nullptr);
  // The same for each of the group's victims, whose notice may have become shorter.
  void HastenVictims(Group& group);
  // Adds a bundle that stands in for another, as a batch of its own.
  Bundle& AddReplacement(Group& group, const BundleSpec& spec, Replacing replaces);
  // Drains the bundle for that reason, unless it drains already. An `heir` then gets its carrier.
  void Oust(Group& group, Bundle& bundle, Yield yields, double drain_s, const Home* heir);
  // The bundle's room is for nobody any more. With `stays`, its drain is called off too.
  void Excuse(Group& group, Bundle& bundle, bool stays);
  // The other end of the bundle's transfer, unless that is over.
  std::pair<Group*, Bundle*> PeerOf(const Group& group, const Bundle& bundle);
  int64_t DeadlineIn(double drain_s) const;
  // Removes the bundles that will get no other carrier, and keeps the ids of those that have gone.
  void FollowCarriers();
  // Removes the draining bundles that are idle, or whose time is up.
  void EndDrains();
  int64_t NextWake() const;

  // Adds a successor for each of a job's actors that Ray has revived after its bundle went.
  void AddForTheRevived(const ActorList& list);
  // Removes the groups whose managers are among the dead.
  void On(const ActorList& list);
  // Asks the GCS about the managers, because news of a death can be lost.
  void CheckManagers();
  // Drops the oldest removed groups, once nothing is left of them and no request is `held` on them.
  void ForgetOldGroups(const std::function<bool(const std::string&)>& held);

 private:
  void Watch(const Group& group);
  void JoinJob(Group& group);
  void Recover(Group& group);
  void RecoverTransfers(Group& group);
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
  void Remove(Group& group, Bundle& bundle, TransferStage for_heir = TransferStage::kLost);

  Context& context_;
  Groups& groups_;
  Queues& queues_;
  Journal& journal_;
  NativeGroups& natives_;
  Placer& placer_;
  Usage& usage_;
  std::set<std::tuple<int64_t, std::string, uint32_t>> drain_deadlines_;
  // The ones that have passed and wait for actors, each with the last op before it passed.
  std::map<std::tuple<int64_t, std::string, uint32_t>, uint64_t> overdue_;
  std::multimap<std::string, std::string> managed_;   // Live groups, by their manager's actor.
  std::map<std::string, std::shared_ptr<Job>> jobs_;  // By Ray's id.
  std::set<std::string> closing_;
  std::deque<std::string> removed_groups_;
};

}  // namespace rpg
