// Knows what lives in each bundle: actors, and which processes have tasks outstanding. From that
// it binds any-bundle actors, says when a draining bundle is idle, and ends the actors of removed
// bundles and spoiled carriers, which Ray would otherwise try to start for ever.
//
// Only who the submitters are is stored. They tell a new service what they are doing, and the
// GCS tells it about the actors. A submitter's word that it created an actor is a hint to look:
// no actor is killed unless the GCS itself places it there.
#pragma once

#include <utility>

#include "core/group.h"
#include "core/inputs.h"

namespace rpg {

class Occupancy {
 public:
  Occupancy(Context& context, Groups& groups) : context_(context), groups_(groups) {}

  void Join(Group& group, const Process& process);
  void Recover(Group& group);
  // Answers the call, at once or after waiting a moment for a dying actor to make room.
  void Claim(uint64_t call, const ClaimBundle& request);
  void OnRemoved(const Bundle& bundle);

  void On(const Report& report);
  void On(const Presence& presence);
  void On(const ActorsSeen& seen);
  void On(const ProcessDied& died);
  void On(const Failed& failed);
  void Advance();
  int64_t NextWake() const;

  // A new service knows of no work until it has counted the actors and heard from the submitters.
  // It waits for them only so long.
  bool Informed(const Group& group) const;
  // As far as the latest reports go.
  static bool HasWork(const Bundle& bundle);
  // Also false while a submitter has not returned, because it may have work anywhere.
  bool LooksIdle(Group& group, const Bundle& bundle) const;
  // The draining bundles that no work is in or can still reach.
  std::vector<uint32_t> Drained(Group& group) const;
  // Groups in which something may have become idle.
  std::set<std::string> TakeStirred() { return std::exchange(stirred_, {}); }

 private:
  enum class Proof { kPromised, kReported, kSeen };
  // An actor's share of a bundle. Its key is a request id while promised, then the actor's id.
  struct Share {
    std::string group_id;
    uint32_t index = 0;
    Resources resources;
    std::string worker_id;
    Proof proof = Proof::kPromised;
    uint32_t generation = 0;  // Of its carrier, once seen.
    int64_t since_ms = 0;
    uint64_t since_op = 0;
  };
  struct Claimant {
    uint64_t call;
    ClaimBundle request;
    int64_t deadline_ms;
  };

  bool TryClaim(const Claimant& claimant);
  void Hold(const std::string& key, Share share);
  void Drop(const std::string& key);
  Bundle* LiveBundleOf(const Share& share);
  // Whether a seen actor's carrier will never exist again.
  bool Stranded(const Share& share);
  void Doubt(const std::string& group_id);
  void DoChores();

  Context& context_;
  Groups& groups_;
  std::map<std::string, Share> shares_;
  std::vector<Claimant> claimants_;
  std::map<std::string, int> streams_;  // Open ones, by worker id.
  std::set<std::string> stirred_;
  // Groups that may have actors nobody reported, each with the op that a census must follow.
  std::map<std::string, uint64_t> doubted_;
  std::set<std::string> died_during_census_;
  bool census_wanted_ = false, counted_ = true;
  uint64_t census_op_ = 0;
  int64_t census_ms_ = 0, chores_ms_ = 0, recovered_ms_ = 0;
};

}  // namespace rpg
