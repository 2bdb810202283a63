// Knows which actors live in each bundle, and ends those of removed bundles and spoiled carriers,
// which Ray would otherwise try to start for ever.
//
// Nothing here is stored: the GCS tells a new service. A submitter's word that it created an actor
// is a hint to look, and no actor is killed unless the GCS itself places it there.
#pragma once

#include "core/state/homes.h"
#include "core/step/inputs.h"
#include "core/usage/loads.h"

namespace rpg {

class Actors {
 public:
  Actors(Context& context, Groups& groups, const Homes& homes, Loads& loads)
      : context_(context), groups_(groups), homes_(homes), loads_(loads) {}

  // Keeps room for an actor that is about to be created, until a report names the claim.
  void Claim(const ClaimBundle& request, uint32_t index);
  void DropClaim(const std::string& claim_id) { Drop("claim:" + claim_id); }
  // `heard` is the sequence of the last report from the same submitter.
  void OnCreated(const Report& report, uint64_t heard);
  // Drops what only that process's word vouches for.
  void OnSubmitterDied(const std::string& worker_id);
  // Takes a bundle that is evicted.
  void End(const Group& group, const Bundle& bundle);
  // Takes one whose carrier is being removed. Ray's errors say so, where a kill's would not, so
  // only actors that Ray would restart are killed at once, or pass to the bundle's successor. The
  // others get a while.
  void LeaveToRay(const Group& group, const Bundle& bundle);

  bool AnyMayRestart(const Group& group, const Bundle& bundle) const;
  // Ray ends an actor for good if its carrier is removed while it waits there for its worker. That
  // matters to one that may restart, and to any of a job's, whose error must say that it was
  // preempted. This has the GCS asked about those that it has not shown with a worker since `op`.
  // False if none is left.
  bool AwaitWorkers(const Group& group, const Bundle& bundle, uint64_t op);
  // Asks now, and not at the next check.
  void ReadAwaited(const Group& group, const Bundle& bundle);

  // Ray revives a restartable actor that has ended, if one of its results is lost. It does so in
  // the old carrier. A job has given that up by then, so the actor needs a bundle with that id
  // again.
  struct Revived {
    Group& group;
    Succession succeeds;
    BundleSpec spec;
  };
  std::optional<Revived> NeedsABundle(const ActorInfo& info, uint64_t op) const;
  bool MayReviveIn(const std::string& group_id, const std::string& carrier_id) const;
  void Forget(const std::string& group_id) { revivable_.erase(group_id); }

  // The group may have actors that nobody reported, so all actors are listed again.
  void Recount(const std::string& group_id);
  // Some of the known ones may have died unnoticed.
  void RecountKnown() { recount_wanted_ |= KnowsAny() || recount_op_ != 0; }
  // For a count that nothing else waits for.
  void RecountSoon() { recount_wanted_ = true; }
  bool CountedSince(uint64_t op) const { return counted_op_ > op; }
  // Those of the group that any actor may be in. One that is not confirmed counts as being in the
  // carrier that its index names.
  std::set<std::string> CarriersInUse(const Group& group) const;
  // Adds to this step's decisions the actors that they end.
  void NameEnded();
  bool AwaitsRecount(const std::string& group_id) const { return unsure_.count(group_id) != 0; }
  // Whether they have been listed since the service started.
  bool counted() const { return CountedSince(0); }

  void On(const ActorList& list);
  void On(const Failed& failed);
  // Asks the GCS about the actors that it has yet to confirm, or that should be dead.
  void CheckUnconfirmed();
  void Advance();
  int64_t NextWake() const;

 private:
  enum class Proof { kClaimed, kReported, kConfirmed };
  // Its key is a claim's while it is only claimed, and then the actor's id.
  struct Actor {
    std::string group_id;
    uint32_t index = 0;
    Resources resources;
    std::string worker_id;
    Proof proof = Proof::kClaimed;
    std::string carrier_id{};  // Once it is confirmed.
    bool may_restart = false;
    int64_t since_ms = 0;
    uint64_t since_op = 0;
    int64_t left_until_ms = 0;
    uint64_t running_op = 0;  // The latest read that showed it with a worker.
    bool awaited = false;
    bool named = false;  // The history has it.
  };

  // In place of the entry `was`, which may be the same actor's claim.
  void Hold(const std::string& key, Actor actor, const std::string& was);
  void Drop(const std::string& key);
  bool KnowsAny() const { return !actors_.empty() || !revivable_.empty(); }
  // Whether an answer to `op` can say that an actor which is not known is alive.
  bool Discovers(const std::string& actor_id, uint64_t op) const {
    return op != 0 && op == recount_op_ && died_during_recount_.count(actor_id) == 0;
  }
  void NoteCasualty(const std::string& key);
  void NoteEnded(const std::string& key, Actor& actor);
  Bundle* LiveBundleOf(const Actor& actor);
  // Whether a confirmed actor's carrier will never again be its bundle's.
  bool Stranded(const Actor& actor);
  void FinishRecount(const std::set<std::string>& listed);

  Context& context_;
  Groups& groups_;
  const Homes& homes_;
  Loads& loads_;
  std::map<std::string, Actor> actors_;
  // For each job's WORK group, the carriers that have had a restartable actor, and their bundles.
  std::map<std::string, std::map<std::string, std::shared_ptr<const BundleSpec>>> revivable_;
  // Groups that wait for a recount, each with the op that it must follow.
  std::map<std::string, uint64_t> unsure_;
  std::set<std::string> died_during_recount_;
  // By group id and index: those that this step ends, and those that have died with a carrier whose
  // loss has yet to be noticed.
  std::map<std::pair<std::string, uint32_t>, std::vector<std::string>> ended_, casualties_;
  bool recount_wanted_ = false;
  uint64_t recount_op_ = 0, counted_op_ = 0;
  int64_t recount_ms_ = 0, recount_took_ms_ = 0;
};

}  // namespace rpg
