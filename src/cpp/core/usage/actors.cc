#include "core/usage/actors.h"

#include <algorithm>

#include "core/state/decisions.h"
#include "model/ids.h"

namespace rpg {
namespace {

// A recount lists every actor in the cluster, so it is rare unless something asks for it.
constexpr int64_t kRecountAtMostEveryMs = 250, kRecountAtLeastEveryMs = 60000;
// However many processes come and go, recounts take only about a tenth of the GCS's time.
constexpr int64_t kRestForEachMs = 10, kLongestRestMs = 5000;
// For an actor that was claimed or reported, and never shows up in the GCS.
constexpr int64_t kLongestUnconfirmedMs = 60000;
constexpr int64_t kLeftToRayMs = 1500;

}  // namespace

void Actors::Recount(const std::string& group_id) {
  unsure_[group_id] = context_.last_op;
  recount_wanted_ = true;
}

Bundle* Actors::LiveBundleOf(const Actor& actor) {
  Group* group = FindGroup(groups_, actor.group_id);
  return group == nullptr ? nullptr : group->FindLive(actor.index);
}

bool Actors::Stranded(const Actor& actor) {
  const Bundle* bundle = LiveBundleOf(actor);
  if (bundle == nullptr || IsAt(bundle->record, TransferStage::kEvicted)) return true;
  const auto& succeeds = bundle->record.succeeds;
  return actor.carrier_id !=
         (succeeds ? succeeds->carrier : CarrierOf(actor.group_id, bundle->record));
}

void Actors::Hold(const std::string& key, Actor actor, const std::string& was) {
  actor.since_ms = context_.now_ms;
  actor.since_op = context_.last_op;
  const auto old = actors_.find(was);
  const Bundle* bundle = LiveBundleOf(actor);
  const bool live = bundle != nullptr;
  if (live && actor.may_restart && groups_.at(actor.group_id).settings().role == Role::kWork) {
    revivable_[actor.group_id].emplace(
        actor.carrier_id.empty() ? CarrierOf(actor.group_id, bundle->record) : actor.carrier_id,
        bundle->record.spec);
  }
  if (live && old != actors_.end() && old->second.group_id == actor.group_id &&
      old->second.index == actor.index && old->second.resources == actor.resources) {
    // It keeps its place on the devices.
    loads_.RenameActor(groups_.at(actor.group_id), actor.index, was, key);
    actors_.erase(old);
  } else {
    Drop(was);
    if (live) loads_.AddActor(groups_.at(actor.group_id), actor.index, key, actor.resources);
  }
  actors_[key] = std::move(actor);
}

void Actors::Drop(const std::string& key) {
  auto entry = actors_.extract(key);
  if (!entry || LiveBundleOf(entry.mapped()) == nullptr) return;
  const Actor& actor = entry.mapped();
  loads_.RemoveActor(groups_.at(actor.group_id), actor.index, entry.key(), actor.resources);
}

void Actors::Claim(const ClaimBundle& request, uint32_t index) {
  const std::string key = "claim:" + request.request_id;
  Hold(key,
       {request.group_id, index, Resources::Requested(request.resources), request.report.worker_id,
        Proof::kClaimed, "", request.may_restart},
       key);
}

void Actors::OnCreated(const Report& report, uint64_t heard) {
  std::vector<std::string> unconfirmed;
  for (const ActorCreated& created : report.created_actors) {
    // The stream got here first, and the actor may have died since.
    if (created.sequence != 0 && created.sequence < report.sequence && created.sequence <= heard) {
      continue;
    }
    if (!IsHex(created.actor_id, 32) || actors_.count(created.actor_id) != 0) {
      DropClaim(created.claim_id);
      continue;
    }
    Hold(created.actor_id,
         {report.group_id, created.index, Resources::Requested(created.resources), report.worker_id,
          Proof::kReported, "", created.may_restart},
         "claim:" + created.claim_id);
    unconfirmed.push_back(created.actor_id);
    Actor& actor = actors_.at(created.actor_id);
    const Bundle* bundle = LiveBundleOf(actor);
    const bool is_news = created.sequence == 0 || created.sequence == report.sequence;
    if (is_news && (bundle == nullptr || HasEnded(bundle->record)))
      NoteEnded(created.actor_id, actor);
  }
  if (unconfirmed.empty()) return;
  context_.effects.push_back(ReadActors{context_.NextOp(), std::move(unconfirmed)});
}

void Actors::OnSubmitterDied(const std::string& worker_id) {
  std::vector<std::string> keys;
  for (const auto& [key, actor] : actors_) {
    if (actor.proof != Proof::kConfirmed && actor.worker_id == worker_id) keys.push_back(key);
  }
  for (const auto& key : keys) Drop(key);
}

void Actors::NoteEnded(const std::string& key, Actor& actor) {
  if (actor.proof == Proof::kClaimed) return;
  actor.named = true;
  ended_[{actor.group_id, actor.index}].push_back(key);
}

// It is named once its bundle is found to be lost.
void Actors::NoteCasualty(const std::string& key) {
  const auto it = actors_.find(key);
  const Bundle* bundle = it == actors_.end() ? nullptr : LiveBundleOf(it->second);
  if (bundle == nullptr) return;
  const Actor& actor = it->second;
  const bool has_restarted = actor.may_restart && !bundle->record.node_ids.empty();
  if (!actor.named || has_restarted) casualties_[{actor.group_id, actor.index}].push_back(key);
}

void Actors::NameEnded() {
  for (Decision& decision : context_.decisions) {
    if (!EndsWork(decision.event)) continue;
    const std::pair where(decision.group.group_id, decision.indexes[0]);
    auto casualties = casualties_.extract(where);
    if (decision.event == Event::kLost) {
      for (const auto& key : loads_.Of(groups_.at(where.first), where.second).actors)
        NoteEnded(key, actors_.at(key));
      if (casualties) decision.actor_ids = std::move(casualties.mapped());
    }
    if (const auto ended = ended_.extract(where)) {
      decision.actor_ids.insert(decision.actor_ids.end(), ended.mapped().begin(),
                                ended.mapped().end());
    }
  }
  // These were heard of only after their bundle's end.
  for (auto& [where, actor_ids] : std::exchange(ended_, {})) {
    Group* group = FindGroup(groups_, where.first);
    const Bundle* bundle = group == nullptr ? nullptr : group->Find(where.second);
    BundleRecord forgotten{where.second, nullptr, BundleState::kRemoved};
    DecideOnEnd(context_, group ? group->record() : GroupRecord{where.first},
                bundle ? bundle->record : forgotten)
        .actor_ids = std::move(actor_ids);
  }
}

std::set<std::string> Actors::CarriersInUse(const Group& group) const {
  std::set<std::string> carriers;
  for (const auto& [key, actor] : actors_) {
    if (actor.group_id != group.id()) continue;
    carriers.insert(actor.carrier_id.empty() ? CarrierId(group.id(), actor.index)
                                             : actor.carrier_id);
  }
  return carriers;
}

void Actors::End(const Group& group, const Bundle& bundle) {
  for (const auto& key : loads_.Of(group, bundle.record.index).actors) {
    Actor& actor = actors_.at(key);
    NoteEnded(key, actor);
    if (actor.proof == Proof::kConfirmed) context_.effects.push_back(KillActor{key});
  }
}

void Actors::LeaveToRay(const Group& group, const Bundle& bundle) {
  const auto successor = group.SuccessorOf(bundle.record.index);
  for (const auto& key : loads_.Of(group, bundle.record.index).actors) {
    Actor& actor = actors_.at(key);
    if (!HasEnded(bundle.record)) NoteEnded(key, actor);
    // One that has yet to start would do so in the successor, which gets the carrier's id.
    actor.left_until_ms = context_.now_ms + (successor ? 0 : kLeftToRayMs);
    if (actor.may_restart && successor) {
      loads_.AddActor(group, actor.index = *successor, key, actor.resources);
    } else if (actor.proof == Proof::kConfirmed && (actor.may_restart || successor)) {
      context_.effects.push_back(KillActor{key});
    }
  }
}

bool Actors::AnyMayRestart(const Group& group, const Bundle& bundle) const {
  const auto& keys = loads_.Of(group, bundle.record.index).actors;
  return std::any_of(keys.begin(), keys.end(),
                     [&](auto& key) { return actors_.at(key).may_restart; });
}

bool Actors::AwaitWorkers(const Group& group, const Bundle& bundle, uint64_t op) {
  bool any = AwaitsRecount(group.id());
  for (const auto& key : loads_.Of(group, bundle.record.index).actors) {
    Actor& actor = actors_.at(key);
    const bool waits = (actor.may_restart || group.job()) && actor.running_op <= op;
    actor.awaited = waits && actor.proof != Proof::kClaimed;  // A claim has no id to ask about.
    any |= waits;
  }
  return any;
}

void Actors::ReadAwaited(const Group& group, const Bundle& bundle) {
  std::vector<std::string> awaited;
  for (const auto& key : loads_.Of(group, bundle.record.index).actors) {
    if (actors_.at(key).awaited) awaited.push_back(key);
  }
  if (!awaited.empty()) context_.effects.push_back(ReadActors{context_.NextOp(), awaited});
}

bool Actors::MayReviveIn(const std::string& group_id, const std::string& carrier_id) const {
  const auto it = revivable_.find(group_id);
  return it != revivable_.end() && it->second.count(carrier_id) != 0;
}

std::optional<Actors::Revived> Actors::NeedsABundle(const ActorInfo& info, uint64_t op) const {
  const std::string& carrier = info.placement_group_id;
  if (!info.revived || info.dead || KindOf(carrier) != IdKind::kCarrier ||
      actors_.count(info.actor_id) != 0 || !Discovers(info.actor_id, op)) {
    return {};
  }
  const Home home = homes_.Of(carrier);
  Group* group = FindGroup(groups_, home.group_id);
  if (group == nullptr || group->settings().role != Role::kWork || group->removed() ||
      group->record().closing || home.index >= group->record().next_index ||
      group->FindLive(home.index) != nullptr || group->SuccessorOf(home.index)) {
    return {};
  }
  // A service that has started since knows only what the actor holds.
  BundleSpec spec{{{Resources::Reported(info.resources).ToAmounts(), {}}}};
  if (MayReviveIn(group->id(), carrier)) spec = *revivable_.at(group->id()).at(carrier);
  if (spec.parts[0].resources.empty()) return {};
  return Revived{*group, {home.index, carrier}, std::move(spec)};
}

void Actors::On(const ActorList& list) {
  std::set<std::string> listed;
  for (const ActorInfo& info : list.actors) {
    const std::string& carrier = info.placement_group_id;
    // It waited for room when this was read, and may have been put in a carrier since.
    if (!info.dead && KindOf(carrier) == IdKind::kAnchor) continue;
    if (info.dead || KindOf(carrier) != IdKind::kCarrier) {
      if (info.lost_its_room) NoteCasualty(info.actor_id);
      Drop(info.actor_id);
      if (info.dead && recount_op_ != 0) died_during_recount_.insert(info.actor_id);
      continue;
    }
    auto known = actors_.find(info.actor_id);
    // Only a recount can tell an old answer from an actor that is alive again.
    if (known == actors_.end() && !Discovers(info.actor_id, list.op)) {
      recount_wanted_ |= info.revived;
      continue;
    }
    listed.insert(info.actor_id);
    Home home = homes_.Of(carrier);
    Group* group = FindGroup(groups_, home.group_id);
    if (group != nullptr && info.may_restart && group->FindLive(home.index) == nullptr)
      home.index = group->SuccessorOf(home.index).value_or(home.index);
    Actor actor{
        home.group_id, home.index,      Resources::Reported(info.resources), "", Proof::kConfirmed,
        carrier,       info.may_restart};
    if (known != actors_.end()) {
      actor.left_until_ms = known->second.left_until_ms;
      actor.named = known->second.named;
    }
    if (Stranded(actor) && (actor.may_restart || context_.now_ms >= actor.left_until_ms)) {
      if (group != nullptr && actor.index >= group->record().next_index) continue;
      if (!actor.named) NoteEnded(info.actor_id, actor);
      if (known != actors_.end()) known->second.named = true;
      context_.must_store = true;
      context_.effects.push_back(KillActor{info.actor_id});
    }
    if (known == actors_.end() || known->second.proof != Proof::kConfirmed ||
        (known->second.index != home.index && Stranded(known->second))) {
      Hold(info.actor_id, std::move(actor), info.actor_id);
    }
    Actor& held = actors_.at(info.actor_id);
    if (!info.starting) held.running_op = std::max(held.running_op, list.op);
    held.awaited = false;
  }
  if (recount_op_ != 0 && list.op == recount_op_) FinishRecount(listed);
}

void Actors::FinishRecount(const std::set<std::string>& listed) {
  const uint64_t op = std::exchange(recount_op_, 0);
  recount_took_ms_ = context_.now_ms - recount_ms_;
  std::vector<std::string> dead;
  for (const auto& [key, actor] : actors_) {
    if (actor.proof == Proof::kConfirmed && actor.since_op < op && listed.count(key) == 0) {
      dead.push_back(key);
    }
  }
  for (const auto& key : dead) Drop(key);
  for (auto it = unsure_.begin(); it != unsure_.end();) {
    loads_.dirty.insert(it->first);
    it = it->second < op ? unsure_.erase(it) : std::next(it);
  }
  counted_op_ = op;
  died_during_recount_.clear();
}

void Actors::On(const Failed& failed) {
  if (recount_op_ == 0 || failed.op != recount_op_) return;
  recount_op_ = 0;
  recount_wanted_ = true;
}

void Actors::CheckUnconfirmed() {
  std::vector<std::string> to_read, expired;
  for (const auto& [key, actor] : actors_) {
    const bool confirmed = actor.proof == Proof::kConfirmed;
    if (!confirmed && context_.now_ms - actor.since_ms > kLongestUnconfirmedMs) {
      expired.push_back(key);
    } else if (actor.proof == Proof::kReported || actor.awaited || (confirmed && Stranded(actor))) {
      to_read.push_back(key);
    }
  }
  for (const auto& key : expired) {
    // Perhaps it was only the GCS that could not be reached.
    if (actors_.at(key).proof == Proof::kReported) Recount(actors_.at(key).group_id);
    Drop(key);
  }
  if (!to_read.empty()) context_.effects.push_back(ReadActors{context_.NextOp(), to_read});
  const int64_t since_recount_ms = context_.now_ms - recount_ms_;
  recount_wanted_ |= KnowsAny() && since_recount_ms > kRecountAtLeastEveryMs;
  if (recount_op_ != 0 && since_recount_ms > kAnswerTimeoutMs) On(Failed{recount_op_});
}

void Actors::Advance() {
  if (NextWake() > context_.now_ms) return;
  recount_wanted_ = false;
  recount_ms_ = context_.now_ms;
  context_.effects.push_back(ReadActors{recount_op_ = context_.NextOp(), {}});
}

int64_t Actors::NextWake() const {
  if (!recount_wanted_ || recount_op_ != 0) return kNever;
  return recount_ms_ +
         std::clamp(kRestForEachMs * recount_took_ms_, kRecountAtMostEveryMs, kLongestRestMs);
}

}  // namespace rpg
