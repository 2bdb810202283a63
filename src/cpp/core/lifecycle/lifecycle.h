// Starts and ends groups, and adds their bundles, whether a request or a death in Ray is the cause,
// and keeps placement and usage in step with that. It checks nothing: its callers have.
#pragma once

#include <functional>

#include "core/lifecycle/drains.h"
#include "core/state/journal.h"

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

  Drains& drains() { return drains_; }
  const Drains& drains() const { return drains_; }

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
  void Configure(Group& group, const Sharing& changes);
  // Adds a bundle that stands in for another, as a batch of its own.
  Bundle& AddReplacement(Group& group, const BundleSpec& spec, Replacing replaces);
  // Removes the bundles that will get no other carrier, and keeps the ids of those that have gone.
  void FollowCarriers();
  // Ends the drains that are over, and removes the closing groups that this leaves empty.
  void EndDrains();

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

  Context& context_;
  Groups& groups_;
  Queues& queues_;
  Journal& journal_;
  NativeGroups& natives_;
  Placer& placer_;
  Usage& usage_;
  Drains drains_{context_, groups_, placer_, usage_};
  std::multimap<std::string, std::string> managed_;   // Live groups, by their manager's actor.
  std::map<std::string, std::shared_ptr<Job>> jobs_;  // By Ray's id.
  std::set<std::string> closing_;
  std::deque<std::string> removed_groups_;
};

}  // namespace rpg
