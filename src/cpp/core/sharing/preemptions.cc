#include "core/sharing/preemptions.h"

#include <algorithm>

namespace rpg {

// Null if the batch of the member that it names does not preempt.
Batch* Preemptions::PreemptorOf(const Bundle& victim) {
  Group* group = FindGroup(groups_, victim.record.yields->group_id);
  const Bundle* member = group == nullptr ? nullptr : group->FindLive(victim.record.yields->index);
  Batch* batch = member == nullptr ? nullptr : batches_.Of(*group, *member).batch;
  return batch != nullptr && batch->Preempts() ? batch : nullptr;
}

void Preemptions::Recover() {
  for (auto& [rank, batch] : batches_.all()) {
    const auto members = batches_.Members(batch);
    const auto has_nodes = [](const Bundle* each) { return !each->record.nominated_nodes.empty(); };
    if (std::any_of(members.begin(), members.end(), has_nodes))
      batch.phase = phase::Preempting{{}, members.size(), /*begun=*/true};
  }
  for (auto& [id, group] : groups_) {
    candidates_.Notice(group);
    for (auto& [index, bundle] : group.bundles()) {
      const BundleRecord& record = bundle.record;
      if (record.state == BundleState::kRemoved) continue;
      if (record.yields || IsMove(record)) context_.changed_victims.emplace(id, index);
      Batch* batch = record.yields ? PreemptorOf(bundle) : nullptr;
      if (batch == nullptr) continue;
      batch->preemption().victims.push_back({id, index});
      batch->preemption().broken |= TakesWork(record.state);
    }
  }
  for (auto& [rank, batch] : batches_.all()) {
    if (batch.Preempts()) bookings_.Book(batch);
  }
}

void Preemptions::FollowVictims() {
  std::set<Rank> touched;
  while (!context_.changed_victims.empty()) {
    const auto [id, index] =
        context_.changed_victims.extract(context_.changed_victims.begin()).value();
    Group* group = FindGroup(groups_, id);
    Bundle* bundle = group == nullptr ? nullptr : group->Find(index);
    if (bundle == nullptr) continue;
    Bundle* moved = yields_.FollowMove(*group, *bundle);
    for (Bundle* victim : {moved, bundle == moved ? nullptr : bundle}) {
      if (victim == nullptr || !victim->record.yields || victim->record.yields->group_id.empty())
        continue;
      if (const Batch* batch = PreemptorOf(*victim)) {
        touched.insert(batch->rank);
      } else if (victim->record.state != BundleState::kRemoved) {
        yields_.Spare(*group, *victim);
      }
    }
  }
  // What a victim has let go of is set aside before any other batch sees it.
  for (const Rank& rank : touched) {
    bookings_.Book(batches_.all().at(rank));
    batches_.dirty.insert(rank);
  }
}

bool Preemptions::IsUndecided(const Group& group, const Bundle& bundle) const {
  const Assignment& assignment = batches_.Of(group, bundle);
  if (assignment.batch == nullptr) return false;
  Batch& batch = *assignment.batch;
  if (batch.Preempts())
    return !batch.preemption().begun && context_.now_ms - batch.started_ms < kLongestStartMs;
  return batch.Is<phase::New>() && context_.now_ms - batch.started_ms < kPreemptionPatienceMs;
}

void Preemptions::EndPass(bool over_all_batches) {
  planner_.EndPass(over_all_batches);
  none_free_.clear();
}

void Preemptions::Advance(Batch& batch) {
  MoveForward(batch);
  if (!batch.Preempts()) return;
  const phase::Preempting& preemption = batch.preemption();
  batches_.awaits_room |=
      !preemption.begun || preemption.broken || preemption.short_since_ms != kNever;
}

void Preemptions::MoveForward(Batch& batch) {
  if (!cluster_.NewerThan(0)) return;
  const bool has_news = cluster_.NewerThan(batch.preemption().checked_op);
  if (has_news) batch.preemption().checked_op = context_.last_op;
  // A large gang has an event for each bundle, and most of those change nothing here.
  const bool on_course = batch.preemption().begun &&
                         batch.preemption().members == batch.members.size() &&
                         batch.CountUnplaced() + batch.Count(Carrier::kLeaving) == 0;
  if (on_course && !has_news && batch.reservation.wanted.empty()) return;
  if (phase::Preempting& preemption = batch.preemption();
      !preemption.broken && (has_news || !on_course)) {
    if (checks_.FindTrouble(batch)) preemption.broken = true;
    if (preemption.broken) batch.changed_op = context_.last_op;
  }
  if (batch.preemption().broken && planner_.MayPlanAgain(batch)) {
    planner_.PlanAgain(batch);
    if (!batch.Preempts()) return;
  }
  phase::Preempting& preemption = batch.preemption();
  if (!preemption.broken && AwaitRoom(batch)) {
    bookings_.Unbook(batch);
    if (has_news && SparesVictims(batch)) return;
    if (!preemption.begun) {
      bookings_.Book(batch);
      Begin(batch);
      bookings_.Unbook(batch);
    }
    if (preemption.begun) TakeRoom(batch);
  }

  bookings_.Book(batch);
}

// Has the members count as being on their nodes. Returns whether all do, or have gone for them.
bool Preemptions::AwaitRoom(Batch& batch) {
  Group& group = batch.group;
  if (batch.Count(Carrier::kLeaving) > 0) return false;
  if (batch.Count(Carrier::kNone) == 0) return true;
  if (!placer_.queue().ClearGroup(batch, /*has_room=*/true)) return false;
  const auto open = OpenNodes(cluster_, group.settings(), batches_.Of(group).by_node);
  const std::vector<Bundle*> members = batches_.Members(batch, Carrier::kNone);
  const auto allowed = [&](const Bundle* member) {
    return open && open->Matches(cluster_.Find(member->record.nominated_nodes[0])->labels);
  };
  if (batches_.YieldsToMove(batch) || !std::all_of(members.begin(), members.end(), allowed)) {
    batch.preemption().broken = true;
    batch.changed_op = context_.last_op;
    return false;
  }
  for (Bundle* member : members)
    placer_.carriers().Await(group, *member, member->record.nominated_nodes);
  return true;
}

void Preemptions::Begin(Batch& batch) {
  Group& group = batch.group;
  phase::Preempting& preemption = batch.preemption();
  std::vector<Victim> victims, givers;
  std::vector<const Bundle*> given;
  for (const Victim& victim : bookings_.VictimsOf(batch)) {
    if (yields_.AwaitsReplacement(*victim.group, *victim.bundle)) return;
    if (IsLeaving(victim.bundle->record)) continue;
    // After a setback the room is safe only if it is handed over, whatever that costs the victim.
    const bool gives =
        victim.group != &group &&
        (yields_.CanHandOver(*victim.group, *victim.bundle) || candidates_.Rests(group));
    (gives ? givers : victims).push_back(victim);
    if (gives) given.push_back(victim.bundle);
  }
  // Work that waits for a member has been sent to its own carrier.
  std::vector<Bundle*> members;
  std::vector<std::pair<const Shape*, const std::vector<std::string>*>> heirs;
  for (Bundle* member : batches_.Members(batch, Carrier::kAwaited)) {
    if (member->record.used || IsArriving(member->record)) continue;
    members.push_back(member);
    heirs.emplace_back(member->shape.get(), &member->record.nominated_nodes);
  }
  std::vector<int64_t> matches = MatchHeirs(heirs, given);
  // An heir would arrive without waiting for the victims that make way below its queue's limit.
  if (VictimsFillItsQueue(batch)) {
    const auto is_own = [&](const Victim& each) {
      return each.group->account() == group.account();
    };
    auto unmatched = std::count_if(victims.begin(), victims.end(), is_own) +
                     std::count_if(givers.begin(), givers.end(), is_own);
    for (int64_t match : matches) unmatched -= match >= 0 && is_own(givers[match]);
    if (unmatched > 0) matches.assign(matches.size(), -1);
  }
  const size_t handed_over = matches.size() - std::count(matches.begin(), matches.end(), -1);
  if (handed_over < victims.size() + givers.size() && !placer_.queue().ClearNominatedNodes() &&
      context_.now_ms - preemption.planned_ms < kPreemptionPatienceMs) {
    return;
  }
  for (size_t i = 0; i < matches.size(); ++i) {
    if (matches[i] < 0) continue;
    const Home heir{group.id(), members[i]->record.index};
    const Victim victim = std::exchange(givers[matches[i]], {});
    yields_.Mark(*victim.group, *victim.bundle, heir);
    yields_.Oust(*victim.group, *victim.bundle, &heir);
  }
  victims.insert(victims.end(), givers.begin(), givers.end());
  for (const Victim& victim : victims) {
    if (victim.bundle != nullptr) yields_.Oust(*victim.group, *victim.bundle, nullptr);
  }
  preemption.begun = true;
}

// Whether room has come free, or quicker victims have turned up, so that its own need not go.
// Unless they may never go, a batch believes that only once: room that tasks keep taking and giving
// back would restart the notice for ever.
bool Preemptions::SparesVictims(Batch& batch) {
  Group& group = batch.group;
  if (batch.Count(Carrier::kAwaited) == 0 || batch.Count(Carrier::kWaiting) > 0 ||
      !cluster_.NewerThan(batch.changed_op)) {
    return false;
  }
  const std::vector<Bundle*> members = batches_.Members(batch, Carrier::kAwaited);
  const Demand plain = batches_.DemandOf(group, members);
  const Level worst = planner_.WorstLeft(batch);
  if (batch.changed_plans && worst.wait_ms != kNever) return false;
  const std::vector<Victim> victims = bookings_.VictimsOf(batch);
  // Otherwise the room that was made is as good as there.
  const auto has_time = [](const Victim& each) {
    return !IsAt(each.bundle->record, TransferStage::kEvicted);
  };
  if (!batch.preemption().harmless && std::none_of(victims.begin(), victims.end(), has_time))
    return false;
  BundlesByNode by_node = plain.by_node;
  for (const Bundle* member : members) {
    for (const auto& node_id : member->record.nominated_nodes) {
      if (--by_node[node_id] == 0) by_node.erase(node_id);
    }
  }
  const Demand demand{plain.settings, by_node, plain.bundles,
                      batch.back_offs.Excluded(cluster_, context_.now_ms), plain.off};
  if (VictimsFillItsQueue(batch)) return false;
  const bool is_free = none_free_.count(demand.bundles) == 0 && MakePlan(cluster_, demand);
  if (!is_free && demand.IsPlain() && !IsConstrained(group.settings()))
    none_free_.insert(demand.bundles);
  if (!is_free && !planner_.HasQuickerVictims(batch, members, demand, worst)) return false;
  batch.changed_plans = true;
  if (is_free) {
    bookings_.CallOff(batch);
  } else {
    for (const Victim& victim : victims) yields_.Spare(*victim.group, *victim.bundle);
    planner_.PlanAgain(batch);
    if (batch.Preempts()) bookings_.Book(batch);
  }
  return true;
}

// Whether its queue would be above its limit if it had room while they still have theirs.
bool Preemptions::VictimsFillItsQueue(Batch& batch) {
  const Account* account = batch.group.account();
  if (account == nullptr) return false;
  Resources own;
  for (const auto& [of, victim] : bookings_.VictimsOf(batch)) {
    if (of->account() == account) own.Add(victim->shape->whole().resources);
  }
  Resources without = account->charged;
  without.Add(own, -1);
  return static_cast<bool>(BarFor(*account, own, without, nullptr));
}

void Preemptions::TakeRoom(Batch& batch) {
  if (VictimsFillItsQueue(batch)) return;
  Group& group = batch.group;
  std::set<std::string> draining;
  for (const Victim& victim : bookings_.VictimsOf(batch)) {
    const auto& node_ids = victim.bundle->record.node_ids;
    if (yields_.HeirOf(*victim.group, *victim.bundle) == nullptr)
      draining.insert(node_ids.begin(), node_ids.end());
  }
  const auto is_clear = [&](const std::string& node_id) { return draining.count(node_id) == 0; };
  for (Bundle* member : batches_.Members(batch, Carrier::kAwaited)) {
    const auto& nominated_nodes = member->record.nominated_nodes;
    if (IsArriving(member->record) ||
        !std::all_of(nominated_nodes.begin(), nominated_nodes.end(), is_clear) ||
        !cluster_.HasRoom(FootprintOf(*member->shape, nominated_nodes), &Node::room_soon)) {
      continue;
    }
    batch.preemption().tried.insert(member->record.index);
    batch.room_deadline_ms = kNever;
    placer_.carriers().Plan(group, *member, nominated_nodes);
  }
}

}  // namespace rpg
