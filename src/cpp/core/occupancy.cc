#include "core/occupancy.h"

#include <algorithm>

#include "model/ids.h"
#include "model/text.h"

namespace rpg {
namespace {

// ray.kill() returns before the GCS knows that the actor is dead.
constexpr int64_t kClaimPatienceMs = 500;
constexpr int64_t kChoresEveryMs = 1000;
// A census lists every actor in the cluster, so it is rare unless something is in doubt.
constexpr int64_t kCensusAtMostEveryMs = 250, kCensusAtLeastEveryMs = 60000;
// For an actor that was promised or reported, and never shows up in the GCS.
constexpr int64_t kLongestUnseenMs = 60000;
// After a restart. A submitter that runs is back within half a second.
constexpr int64_t kSubmitterPatienceMs = 2000, kCensusPatienceMs = 20000;

}  // namespace

void Occupancy::Join(Group& group, const Process& process) {
  if (!process.worker_id.empty() && !group.removed()) group.Join(process);
}

void Occupancy::Recover(Group& group) {
  counted_ = false;
  recovered_ms_ = context_.now_ms;
  Doubt(group.id());
}

void Occupancy::Doubt(const std::string& group_id) {
  doubted_[group_id] = context_.last_op;
  census_wanted_ = true;
}

Bundle* Occupancy::LiveBundleOf(const Share& share) {
  Group* group = FindGroup(groups_, share.group_id);
  return group == nullptr ? nullptr : group->FindLive(share.index);
}

bool Occupancy::Stranded(const Share& share) {
  const Bundle* bundle = LiveBundleOf(share);
  return bundle == nullptr || share.generation < bundle->record.generation;
}

void Occupancy::Hold(const std::string& key, Share share) {
  Drop(key);
  share.since_ms = context_.now_ms;
  share.since_op = context_.last_op;
  if (Bundle* bundle = LiveBundleOf(share)) {
    bundle->claims.insert(key);
    bundle->actor_load.Add(share.resources);
    groups_.at(share.group_id).PublishLoad(*bundle);
  }
  shares_[key] = std::move(share);
}

void Occupancy::Drop(const std::string& key) {
  auto entry = shares_.extract(key);
  if (!entry) return;
  const Share& share = entry.mapped();
  Bundle* bundle = LiveBundleOf(share);
  if (bundle == nullptr || bundle->claims.erase(entry.key()) == 0) return;
  bundle->actor_load.Add(share.resources, -1);
  groups_.at(share.group_id).PublishLoad(*bundle);
  stirred_.insert(share.group_id);
}

void Occupancy::Claim(uint64_t call, const ClaimBundle& request) {
  claimants_.push_back({call, request, context_.now_ms + kClaimPatienceMs});
}

bool Occupancy::TryClaim(const Claimant& claimant) {
  const ClaimBundle& request = claimant.request;
  Group* group = FindGroup(groups_, request.group_id);
  if (group == nullptr || group->removed()) {
    context_.Refuse(claimant.call, Refusal::kGroupRemoved, "The placement group was removed.");
    return true;
  }
  const std::string key = "claim:" + request.request_id;
  Drop(key);  // Its answer was lost, so nothing was created on the strength of it.
  const auto choice = group->chooser.Choose(Resources::Requested(request.to_start));
  if (!choice) {
    context_.Refuse(
        claimant.call, Refusal::kInvalidArgument,
        "No bundle of the group is large enough for " + Describe(request.to_start) + ".");
    return true;
  }
  if (choice->room == Room::kFull && context_.now_ms < claimant.deadline_ms) return false;
  Hold(key, {group->id(), choice->index, Resources::Requested(request.resources),
             request.report.worker_id, Proof::kPromised});
  Answer answer;
  answer.update = group->UpdateSince(request.since);
  answer.index = choice->index;
  answer.full = choice->room == Room::kFull;
  context_.Answer(claimant.call, std::move(answer));
  return true;
}

void Occupancy::OnRemoved(const Bundle& bundle) {
  for (const auto& key : bundle.claims) {
    if (shares_.at(key).proof == Proof::kSeen) context_.effects.push_back(KillActor{key});
  }
}

void Occupancy::On(const Report& report) {
  if (KindOf(report.group_id) != IdKind::kAnchor) return;
  Group* group = FindGroup(groups_, report.group_id);
  const bool known = group != nullptr && group->submitters().count(report.worker_id) != 0;
  const uint64_t heard = known ? group->submitters().at(report.worker_id).sequence : 0;
  std::vector<std::string> unseen;
  for (const Birth& birth : report.births) {
    // The stream got here first, and the actor may have died since.
    if (birth.sequence != 0 && birth.sequence < report.sequence && birth.sequence <= heard)
      continue;
    Drop("claim:" + birth.claim_id);
    if (!IsHex(birth.actor_id, 32) || shares_.count(birth.actor_id) != 0) continue;
    Hold(birth.actor_id, {report.group_id, birth.index, Resources::Requested(birth.resources),
                          report.worker_id, Proof::kReported});
    unseen.push_back(birth.actor_id);
  }
  if (!unseen.empty()) context_.effects.push_back(ReadActors{context_.NextOp(), std::move(unseen)});

  if (!known || report.sequence <= heard) return;
  Submitter& submitter = group->submitters().at(report.worker_id);
  // Reports travel in requests as well as on the stream. One that was overtaken, or lost, may
  // tell of an actor in a bundle that this one calls idle.
  const bool gap = std::exchange(submitter.sequence, report.sequence) + 1 != report.sequence;
  if (gap) Doubt(group->id());
  // The submitter counts its own actors until it learns that they have been heard of.
  if (gap || !report.births.empty()) context_.unpublished.insert(group->id());
  submitter.version = std::min(report.version, group->record().version);
  group->SetBusy(submitter, {report.busy.begin(), report.busy.end()});
  stirred_.insert(group->id());
}

void Occupancy::On(const Presence& presence) {
  if ((streams_[presence.worker_id] += presence.connected ? 1 : -1) <= 0) {
    streams_.erase(presence.worker_id);
  }
  if (!presence.resumed) return;
  for (auto& [id, group] : groups_) {
    if (group.submitters().count(presence.worker_id) != 0) Doubt(id);
  }
}

void Occupancy::On(const ProcessDied& died) {
  for (auto& [id, group] : groups_) {
    auto it = group.submitters().find(died.worker_id);
    if (it == group.submitters().end()) continue;
    group.SetBusy(it->second, {});
    group.Leave(died.worker_id);
    Doubt(id);  // It may have created a detached actor with its last breath.
  }
  std::vector<std::string> broken;
  for (const auto& [key, share] : shares_) {
    if (share.proof != Proof::kSeen && share.worker_id == died.worker_id) broken.push_back(key);
  }
  for (const auto& key : broken) Drop(key);
}

void Occupancy::On(const ActorsSeen& seen) {
  std::set<std::string> listed;
  for (const ActorSeen& actor : seen.actors) {
    const std::string& carrier = actor.placement_group_id;
    if (actor.dead || KindOf(carrier) != IdKind::kCarrier) {
      Drop(actor.actor_id);
      if (actor.dead && census_op_ != 0) died_during_census_.insert(actor.actor_id);
      continue;
    }
    const bool is_census = seen.op == census_op_;
    auto known = shares_.find(actor.actor_id);
    // Otherwise this is an old answer, and the actor has died since.
    if (known == shares_.end() && (!is_census || died_during_census_.count(actor.actor_id)))
      continue;
    listed.insert(actor.actor_id);
    Share share{GroupOf(carrier), NumberOf(carrier),    Resources::Reported(actor.resources), "",
                Proof::kSeen,     GenerationOf(carrier)};
    if (Stranded(share)) {
      const Group* group = FindGroup(groups_, share.group_id);
      if (group != nullptr && share.index >= group->record().next_index) continue;
      context_.must_store = true;
      context_.effects.push_back(KillActor{actor.actor_id});
    }
    if (known == shares_.end() || known->second.proof != Proof::kSeen) {
      Hold(actor.actor_id, std::move(share));
    }
  }
  if (census_op_ == 0 || seen.op != census_op_) return;

  std::vector<std::string> dead;
  for (const auto& [key, share] : shares_) {
    if (share.proof == Proof::kSeen && share.since_op < seen.op && listed.count(key) == 0) {
      dead.push_back(key);
    }
  }
  for (const auto& key : dead) Drop(key);
  for (auto it = doubted_.begin(); it != doubted_.end();) {
    stirred_.insert(it->first);
    it = it->second < seen.op ? doubted_.erase(it) : std::next(it);
  }
  census_op_ = 0;
  counted_ = true;
  died_during_census_.clear();
}

void Occupancy::On(const Failed& failed) {
  if (census_op_ == 0 || failed.op != census_op_) return;
  census_op_ = 0;
  census_wanted_ = true;
}

void Occupancy::DoChores() {
  chores_ms_ = context_.now_ms;
  std::map<std::string, Process> suspects;
  for (auto& [id, group] : groups_) {
    for (const auto& [worker_id, submitter] : group.submitters()) {
      // A stream from a machine that lost power stays open for minutes.
      if (streams_.count(worker_id) == 0 || !group.draining().empty()) {
        suspects[worker_id] = submitter.process;
      }
    }
  }
  for (const auto& [worker_id, process] : suspects)
    context_.effects.push_back(CheckProcess{process});
  std::vector<std::string> unsure, expired;
  for (const auto& [key, share] : shares_) {
    if (share.proof != Proof::kSeen && context_.now_ms - share.since_ms > kLongestUnseenMs) {
      expired.push_back(key);
    } else if (share.proof == Proof::kReported ||
               (share.proof == Proof::kSeen && Stranded(share))) {
      unsure.push_back(key);
    }
  }
  for (const auto& key : expired) {
    // Perhaps it was only the GCS that could not be reached.
    if (shares_.at(key).proof == Proof::kReported) Doubt(shares_.at(key).group_id);
    Drop(key);
  }
  if (!unsure.empty()) context_.effects.push_back(ReadActors{context_.NextOp(), std::move(unsure)});
  census_wanted_ |= !shares_.empty() && context_.now_ms - census_ms_ > kCensusAtLeastEveryMs;
  if (census_op_ != 0 && context_.now_ms - census_ms_ > kAnswerTimeoutMs) On(Failed{census_op_});
}

void Occupancy::Advance() {
  // Chores need no timer of their own: pictures arrive at least this often.
  if (context_.now_ms - chores_ms_ >= kChoresEveryMs) DoChores();
  if (census_wanted_ && census_op_ == 0 && context_.now_ms - census_ms_ >= kCensusAtMostEveryMs) {
    census_wanted_ = false;
    census_ms_ = context_.now_ms;
    context_.effects.push_back(ReadActors{census_op_ = context_.NextOp(), {}});
  }
  for (auto& claimant : std::exchange(claimants_, {})) {
    if (!TryClaim(claimant)) claimants_.push_back(std::move(claimant));
  }
}

int64_t Occupancy::NextWake() const {
  const int64_t census =
      census_wanted_ && census_op_ == 0 ? census_ms_ + kCensusAtMostEveryMs : kNever;
  return claimants_.empty() ? census : std::min(census, claimants_.front().deadline_ms);
}

bool Occupancy::Informed(const Group& group) const {
  const int64_t waited_ms = context_.now_ms - recovered_ms_;
  return (counted_ || waited_ms >= kCensusPatienceMs) &&
         (group.silent_submitters() == 0 || waited_ms >= kSubmitterPatienceMs);
}

bool Occupancy::HasWork(const Bundle& bundle) {
  return !bundle.claims.empty() || bundle.busy_submitters != 0;
}

bool Occupancy::LooksIdle(Group& group, const Bundle& bundle) const {
  return !HasWork(bundle) && group.silent_submitters() == 0;
}

std::vector<uint32_t> Occupancy::Drained(Group& group) const {
  std::vector<uint32_t> drained;
  if (group.draining().empty() || doubted_.count(group.id()) != 0) return drained;
  uint64_t seen_by_all = group.record().version;
  for (const auto& [worker_id, submitter] : group.submitters()) {
    seen_by_all = std::min(seen_by_all, submitter.version);
  }
  for (uint32_t index : group.draining()) {
    const Bundle& bundle = *group.Find(index);
    if (bundle.record.version <= seen_by_all && LooksIdle(group, bundle)) drained.push_back(index);
  }
  return drained;
}

}  // namespace rpg
