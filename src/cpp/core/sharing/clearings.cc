#include "core/sharing/clearings.h"

#include <algorithm>

namespace rpg {
namespace {

// For rivals to leave Ray's queue, and for room that is short to come back.
constexpr int64_t kPatienceMs = 3000;
// For all that must happen before the victims drain.
constexpr int64_t kLongestStartMs = 10000, kMoreForEachVictimMs = 20;
// A group rests twice as long after each setback. They are forgotten after the longest rest.
constexpr int64_t kFirstRestMs = 30000, kLongestRestMs = 3600000;

bool IsHeir(const Bundle& bundle) { return IsAt(bundle.record, TransferStage::kArriving); }

bool LacksRoom(Carrier carrier) {
  return carrier == Carrier::kNone || carrier == Carrier::kWaiting || carrier == Carrier::kLeaving;
}

void NoteAim(Group& group, Bundle& bundle, std::vector<std::string> node_ids) {
  if (bundle.record.aimed_at == node_ids) return;
  BundleRecord record = bundle.record;
  record.aimed_at = std::move(node_ids);
  group.Note(bundle, std::move(record));
}

bool MayYieldTo(const Group& group, const Group& victims, const Bundle& victim) {
  const DrainReason reason = victim.record.yields->reason;
  if (reason == DrainReason::kPreempted) {
    return MayBePreempted(victims.record(), victim.record.index) &&
           victims.priority() < group.priority();
  }
  const bool agrees =
      reason == DrainReason::kMoved ? IsPreemptible(victims.record()) : GivesWay(victims.record());
  return agrees && victims.priority() <= group.priority();
}

}  // namespace

std::vector<Bundle*> Clearings::MembersOf(const Batch& batch, Group& group) const {
  std::vector<Bundle*> members;
  for (uint32_t index : batch.members) members.push_back(group.Find(index));
  return members;
}

std::vector<Clearings::Victim> Clearings::VictimsOf(Batch& batch) {
  std::vector<Victim> victims;
  std::vector<Home>& homes = batch.clearing->victims;
  const auto gone = [&](const Home& home) {
    Group* group = FindGroup(groups_, home.group_id);
    Bundle* bundle = group == nullptr ? nullptr : group->FindLive(home.index);
    if (bundle == nullptr || !bundle->record.yields ||
        bundle->record.yields->group_id != batch.group_id) {
      // Its room is lost to the plan, unless it has gone as planned.
      batch.clearing->broken |= bundle != nullptr || !batch.clearing->begun;
      return true;
    }
    victims.push_back({group, bundle});
    return false;
  };
  homes.erase(std::remove_if(homes.begin(), homes.end(), gone), homes.end());
  return victims;
}

// Zero if the member that it names is in no clearing.
uint64_t Clearings::SerialFor(const Bundle& victim) {
  Group* group = FindGroup(groups_, victim.record.yields->group_id);
  const Bundle* member = group == nullptr ? nullptr : group->FindLive(victim.record.yields->index);
  const uint64_t serial = member == nullptr ? 0 : batches_.Of(*group, *member).batch;
  return serial != 0 && batches_.all().at(serial).clearing ? serial : 0;
}

void Clearings::Recover() {
  for (auto& [serial, batch] : batches_.all()) {
    const auto members = MembersOf(batch, groups_.at(batch.group_id));
    const auto aimed = [](const Bundle* member) { return !member->record.aimed_at.empty(); };
    if (std::none_of(members.begin(), members.end(), aimed)) continue;
    batch.clearing = {{}, members.size(), /*begun=*/true};
    batch.weighed = true;
  }
  for (auto& [id, group] : groups_) {
    prospects_.Notice(group);
    for (auto& [index, bundle] : group.bundles()) {
      const BundleRecord& record = bundle.record;
      if (record.state == BundleState::kRemoved) continue;
      if (record.yields || IsMove(record)) context_.stirred.emplace(id, index);
      const uint64_t serial = record.yields ? SerialFor(bundle) : 0;
      if (serial == 0) continue;
      Clearing& clearing = *batches_.all().at(serial).clearing;
      clearing.victims.push_back({id, index});
      clearing.broken |= TakesWork(record.state);
    }
  }
  for (auto& [serial, batch] : batches_.all()) {
    if (batch.clearing) Book(batch, groups_.at(batch.group_id));
  }
}

void Clearings::Advance() {
  std::set<uint64_t> touched;
  while (!context_.stirred.empty()) {
    const auto [id, index] = context_.stirred.extract(context_.stirred.begin()).value();
    Group* group = FindGroup(groups_, id);
    Bundle* bundle = group == nullptr ? nullptr : group->Find(index);
    if (bundle == nullptr) continue;
    Bundle* moved = yields_.FollowMove(*group, *bundle);
    for (Bundle* victim : {moved, bundle == moved ? nullptr : bundle}) {
      if (victim == nullptr || !victim->record.yields || victim->record.yields->group_id.empty())
        continue;
      if (const uint64_t serial = SerialFor(*victim)) {
        touched.insert(serial);
      } else if (victim->record.state != BundleState::kRemoved) {
        yields_.Spare(*group, *victim);
      }
    }
  }
  // What a victim has let go of is set aside before any other batch sees it.
  for (uint64_t serial : touched) {
    Batch& batch = batches_.all().at(serial);
    Book(batch, groups_.at(batch.group_id));
    batches_.dirty.insert(serial);
  }
}

bool Clearings::MayYetInherit(const Group& group, const Bundle& bundle) const {
  const Assignment& assignment = batches_.Of(group, bundle);
  if (assignment.batch == 0) return false;
  const Batch& batch = batches_.all().at(assignment.batch);
  if (batch.clearing)
    return !batch.clearing->begun && context_.now_ms - batch.started_ms < kLongestStartMs;
  return !batch.weighed && assignment.carrier == Carrier::kNone &&
         context_.now_ms - batch.started_ms < kPatienceMs && prospects_.AnyFor(group.priority());
}

// Planning.

bool Clearings::MayLook(uint64_t serial, const Batch& batch) {
  if (!prospects_.Informed() || (batch.weighed && serial < resume_from_)) return false;
  if (prospects_.work < context_.tuning.looks_in_a_pass) return true;
  if (stopped_at_ == 0) stopped_at_ = serial;
  return false;
}

bool Clearings::Weigh(uint64_t serial, Batch& batch, Group& group, const Demand& demand) {
  const std::vector<Bundle*> bundles = batches_.Unplaced(batch, group);
  const BundleRecord& first = bundles[0]->record;
  // A move is to cost nobody else anything.
  if (IsMove(first) && !first.replaces->drain_timeout_s) return true;
  if (demand.IsPlain() && no_remedy_.count(demand.bundles) != 0) return true;
  if (!prospects_.AnyFor(group.priority()) || !prospects_.MightDo(group, demand)) return true;
  if (!MayLook(serial, batch)) return false;
  if (!Start(serial, batch, group, bundles, demand) && demand.IsPlain() &&
      !prospects_.Rests(group)) {
    no_remedy_.insert(demand.bundles);
  }
  return true;
}

void Clearings::EndPass(bool over_all_batches) {
  if (over_all_batches) resume_from_ = stopped_at_;
  stopped_at_ = prospects_.work = 0;
  prospects_.Forget();
  no_remedy_.clear();
  none_free_.clear();
}

bool Clearings::Start(uint64_t serial, Batch& batch, Group& group,
                      const std::vector<Bundle*>& bundles, const Demand& demand) {
  const bool may_inherit =
      group.CanInherit() &&
      std::none_of(bundles.begin(), bundles.end(), [](auto* each) { return each->record.used; });
  auto remedy = prospects_.Find(group, demand, placer_.openings().Surplus(), may_inherit);
  if (!remedy) return false;
  Clearing& clearing = batch.clearing ? *batch.clearing : batch.clearing.emplace();
  clearing.members = batch.members.size();
  clearing.begun = false;
  clearing.harmless = remedy->losses.empty();
  clearing.planned_ms = context_.now_ms;
  for (size_t i = 0; i < bundles.size(); ++i)
    NoteAim(group, *bundles[i], std::move(remedy->plan.node_ids[i]));
  const Home member{group.id(), bundles[0]->record.index};
  Holdings& holdings = prospects_.holdings();
  for (const Loss& loss : remedy->losses) {
    Bundle& victim = *holdings.all[loss.holding].bundle;
    Group& victims = *holdings.holders[holdings.all[loss.holding].holder].group;
    const bool moved = loss.level.fate == Level::kMoved;
    moved ? yields_.MarkToMove(victims, victim, member, cluster_.nodes()[loss.to].id)
          : yields_.Mark(victims, victim, member);
    holdings.Take(loss.holding, moved);
    clearing.victims.push_back({victims.id(), victim.record.index});
  }
  placer_.waiting().Leave(batch, group);
  placer_.waiting().Forget(serial, batch);
  batch.handing_over = batch.lost_hand_over = false;
  Book(batch, group);
  batches_.dirty.insert(serial);
  return true;
}

// Heirs keep their victims. The other victims count as going anyway, and are spared if not needed.
void Clearings::PlanAgain(uint64_t serial, Batch& batch, Group& group) {
  Unbook(batch);
  std::vector<Victim> loose;
  for (const Victim& victim : VictimsOf(batch)) {
    const BundleRecord& record = victim.bundle->record;
    if (yields_.HeirOf(*victim.group, *victim.bundle) != nullptr) continue;
    const bool moves = record.yields->reason == DrainReason::kMoved &&
                       record.state == BundleState::kReady &&
                       !yields_.LostReplacement(*victim.group, *victim.bundle);
    if ((TakesWork(record.state) && !moves) || IsLeaving(record)) {
      yields_.Spare(*victim.group, *victim.bundle);
    } else {
      yields_.Mark(*victim.group, *victim.bundle, {});
      loose.push_back(victim);
    }
  }
  VictimsOf(batch);
  Unaim(batch, group);
  batch.clearing = {std::move(batch.clearing->victims), batch.members.size(), /*begun=*/true};
  std::vector<Bundle*> bundles = MembersOf(batch, group);
  const auto provided = [&](const Bundle* each) {
    return !LacksRoom(batches_.Of(group, *each).carrier);
  };
  bundles.erase(std::remove_if(bundles.begin(), bundles.end(), provided), bundles.end());
  prospects_.Forget();
  Demand demand = batches_.DemandOf(group, bundles);
  demand.excluded = batch.back_offs.Excluded(cluster_, context_.now_ms);
  const bool planned = bundles.empty() || (!batches_.YieldsToMove(group, serial) &&
                                           prospects_.MightDo(group, demand) &&
                                           Start(serial, batch, group, bundles, demand));
  for (const Victim& victim : loose) {
    if (victim.bundle->record.yields->group_id.empty())
      yields_.Spare(*victim.group, *victim.bundle);
  }
  prospects_.Forget();
  if (!planned) CallOff(batch, group);
}

void Clearings::Unaim(Batch& batch, Group& group) {
  for (Bundle* member : MembersOf(batch, group)) {
    if (IsHeir(*member)) continue;
    NoteAim(group, *member, {});
    if (batches_.Of(group, *member).carrier == Carrier::kAwaited)
      batches_.SetCarrier(group, *member, Carrier::kNone);
  }
}

void Clearings::CallOff(Batch& batch, Group& group) {
  Footprint coming;
  for (const auto& [of, victim] : VictimsOf(batch)) {
    AddTo(coming, FootprintOf(*victim->shape, victim->record.node_ids));
    yields_.Spare(*of, *victim);
  }
  Unbook(batch);
  Unaim(batch, group);
  batch.clearing.reset();
  // Others may have counted on what its victims would have left over.
  if (cluster_.Overbooked(coming)) {
    for (auto& [serial, other] : batches_.all()) {
      if (other.clearing && cluster_.Overbooked(other.clearing->wanted))
        other.clearing->broken = true;
    }
  }
  prospects_.Forget();
}

void Clearings::SetBack(Group& group) {
  if (prospects_.Rests(group)) return;
  Rest rest = group.record().rest.value_or(Rest{});
  if (context_.now_ms - rest.until_ms > kLongestRestMs) rest.setbacks = 0;
  rest.until_ms =
      context_.now_ms + std::min(kFirstRestMs << std::min(rest.setbacks++, 10u), kLongestRestMs);
  group.SetRest(rest);
}

// Tending.

void Clearings::Tend(uint64_t serial, Batch& batch, Group& group) {
  if (!cluster_.NewerThan(0)) return;
  const bool has_news = cluster_.NewerThan(batch.clearing->checked_op);
  if (has_news) batch.clearing->checked_op = context_.last_op;
  // A large gang has an event for each bundle, and most of those change nothing here.
  const bool on_course = batch.clearing->begun && batch.clearing->members == batch.members.size() &&
                         batch.Count(Carrier::kNone) + batch.Count(Carrier::kWaiting) +
                                 batch.Count(Carrier::kLeaving) ==
                             0;
  if (on_course && !has_news && batch.clearing->wanted.empty()) return;
  if (Clearing& clearing = *batch.clearing; !clearing.broken && (has_news || !on_course)) {
    Trouble trouble = CheckVictims(batch, group);
    if (trouble == Trouble::kNone) trouble = CheckMembers(batch, group);
    if (trouble == Trouble::kSetback && !clearing.harmless) SetBack(group);
    clearing.broken |= trouble != Trouble::kNone;
    if (clearing.broken) batch.changed_op = context_.last_op;
  }
  if (batch.clearing->broken && cluster_.NewerThan(batch.changed_op) && MayLook(serial, batch)) {
    PlanAgain(serial, batch, group);
    if (!batch.clearing) return;
  }
  Clearing& clearing = *batch.clearing;
  if (!clearing.broken && Aim(serial, batch, group)) {
    Unbook(batch);
    if (has_news && FitsElsewhere(batch, group)) {
      batch.left_a_clearing = true;
      return CallOff(batch, group);
    }
    if (!clearing.begun) {
      Book(batch, group);
      Begin(batch, group);
      Unbook(batch);
    }
    if (clearing.begun) TakeRoom(batch, group);
  }

  Book(batch, group);
}

Clearings::Trouble Clearings::CheckVictims(Batch& batch, const Group& group) {
  Clearing& clearing = *batch.clearing;
  const std::vector<Victim> victims = VictimsOf(batch);
  Trouble trouble = Trouble::kNone;
  std::map<const Group*, int64_t> spare;
  for (const auto& [of, victim] : victims) {
    const BundleRecord& record = victim->record;
    const bool marked = TakesWork(record.state);
    bool sound =
        MayYieldTo(group, *of, *victim) && (!marked || record.state == BundleState::kReady);
    if (record.yields->reason == DrainReason::kPreempted) {
      if (marked && spare.count(of) == 0) spare[of] = SpareOf(*of);
      sound &=
          marked ? spare[of] >= 0 : of->Count(BundleState::kReady) >= MinBundlesOf(of->record());
    }
    sound &= !yields_.ReplacementIsDisplaced(*of, *victim);
    if (marked && yields_.LostReplacement(*of, *victim)) return Trouble::kSetback;
    const Bundle* heir = yields_.HeirOf(*of, *victim);
    const bool in_vain = (IsAt(record, TransferStage::kLeaving) && heir == nullptr) ||
                         record.node_draining || yields_.Outlasts(*of, *victim);
    if (!in_vain && (sound || (!marked && !yields_.CanBeSpared(*of, *victim)))) continue;
    yields_.Spare(*of, *victim);
    prospects_.Forget();
    trouble = Trouble::kChanged;
  }
  const int64_t longest_ms =
      kLongestStartMs + kMoreForEachVictimMs * static_cast<int64_t>(victims.size());
  if (clearing.begun || context_.now_ms - clearing.planned_ms <= longest_ms) return trouble;
  for (const auto& [of, victim] : VictimsOf(batch)) {
    if (yields_.AwaitsReplacement(*of, *victim)) yields_.Spare(*of, *victim);
  }
  prospects_.Forget();
  return Trouble::kSetback;
}

Clearings::Trouble Clearings::CheckMembers(Batch& batch, Group& group) {
  Clearing& clearing = *batch.clearing;
  if (clearing.members != batch.members.size()) return Trouble::kChanged;
  bool is_short = cluster_.Overbooked(clearing.wanted), lost = false;
  for (const Bundle* member : MembersOf(batch, group)) {
    const Carrier carrier = batches_.Of(group, *member).carrier;
    const auto& aimed_at = member->record.aimed_at;
    if (!LacksRoom(carrier) && carrier != Carrier::kAwaited) {
      // Ray has found it room just as it left the queue.
      if (!clearing.begun && !aimed_at.empty()) return Trouble::kChanged;
      continue;
    }
    const auto usable = [&](const std::string& node_id) {
      const Node* node = cluster_.Find(node_id);
      return node != nullptr && !node->draining;
    };
    // An heir is told by its victim.
    if (IsHeir(*member)) continue;
    if (aimed_at.empty() || !std::all_of(aimed_at.begin(), aimed_at.end(), usable))
      return Trouble::kChanged;
    is_short |= carrier == Carrier::kWaiting;
    lost |= carrier != Carrier::kWaiting && clearing.tried.count(member->record.index) != 0;
  }
  clearing.short_since_ms = is_short ? std::min(clearing.short_since_ms, context_.now_ms) : kNever;
  return lost || clearing.short_since_ms <= context_.now_ms - kPatienceMs ? Trouble::kSetback
                                                                          : Trouble::kNone;
}

// Has the members count as being on their nodes. Returns whether all do, or have gone for them.
bool Clearings::Aim(uint64_t serial, Batch& batch, Group& group) {
  if (batch.Count(Carrier::kLeaving) > 0) return false;
  if (batch.Count(Carrier::kNone) == 0) return true;
  if (!placer_.waiting().ClearGroup(serial, group, /*has_room=*/true)) return false;
  const auto open = OpenNodes(cluster_, group.settings(), batches_.Of(group).by_node);
  const std::vector<Bundle*> members = batches_.Members(batch, group, Carrier::kNone);
  const auto allowed = [&](const Bundle* member) {
    return open && open->Matches(cluster_.Find(member->record.aimed_at[0])->labels);
  };
  if (batches_.YieldsToMove(group, serial) ||
      !std::all_of(members.begin(), members.end(), allowed)) {
    batch.clearing->broken = true;
    batch.changed_op = context_.last_op;
    return false;
  }
  for (Bundle* member : members) placer_.carriers().Await(group, *member, member->record.aimed_at);
  return true;
}

void Clearings::Begin(Batch& batch, Group& group) {
  Clearing& clearing = *batch.clearing;
  std::vector<Victim> victims, givers;
  std::vector<const Bundle*> given;
  std::map<const Group*, bool> can_give{{&group, false}};
  for (const Victim& victim : VictimsOf(batch)) {
    if (yields_.AwaitsReplacement(*victim.group, *victim.bundle)) return;
    if (IsLeaving(victim.bundle->record)) continue;
    if (can_give.count(victim.group) == 0) can_give[victim.group] = victim.group->CanInherit();
    (can_give[victim.group] ? givers : victims).push_back(victim);
    if (can_give[victim.group]) given.push_back(victim.bundle);
  }
  // Work that waits for a member has been sent to its own carrier.
  std::vector<Bundle*> members;
  std::vector<std::pair<const Shape*, const std::vector<std::string>*>> heirs;
  const bool can_inherit = group.CanInherit();
  for (Bundle* member : batches_.Members(batch, group, Carrier::kAwaited)) {
    if (!can_inherit || member->record.used || IsHeir(*member)) continue;
    members.push_back(member);
    heirs.emplace_back(member->shape.get(), &member->record.aimed_at);
  }
  const std::vector<int64_t> matches = MatchHeirs(heirs, given);
  const size_t handed_over = matches.size() - std::count(matches.begin(), matches.end(), -1);
  if (handed_over < victims.size() + givers.size() && !placer_.waiting().ClearOpenings() &&
      context_.now_ms - clearing.planned_ms < kPatienceMs) {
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
  clearing.begun = true;
}

// Room has come free, so the victims need not go. A batch believes that only once, because room
// that tasks keep taking and giving back would restart the notice for ever.
bool Clearings::FitsElsewhere(Batch& batch, Group& group) {
  const size_t awaited = batch.Count(Carrier::kAwaited);
  if (batch.left_a_clearing || awaited == 0 || batch.Count(Carrier::kWaiting) > 0 ||
      !cluster_.NewerThan(batch.changed_op)) {
    return false;
  }
  const std::vector<Bundle*> members = batches_.Members(batch, group, Carrier::kAwaited);
  const Demand plain = batches_.DemandOf(group, members);
  if (none_free_.count(plain.bundles) != 0) return false;
  const std::vector<Victim> victims = VictimsOf(batch);
  // Otherwise the room that was made is as good as there.
  const auto has_time = [](const Victim& each) {
    return !IsAt(each.bundle->record, TransferStage::kEvicted);
  };
  if (!batch.clearing->harmless && std::none_of(victims.begin(), victims.end(), has_time))
    return false;
  BundlesByNode by_node = plain.by_node;
  for (const Bundle* member : members) {
    for (const auto& node_id : member->record.aimed_at) {
      if (--by_node[node_id] == 0) by_node.erase(node_id);
    }
  }
  const Demand demand{plain.settings, by_node, plain.bundles,
                      batch.back_offs.Excluded(cluster_, context_.now_ms), plain.off};
  if (MakePlan(cluster_, demand)) return true;
  if (demand.IsPlain() && !IsConstrained(group.settings())) none_free_.insert(demand.bundles);
  return false;
}

void Clearings::TakeRoom(Batch& batch, Group& group) {
  std::set<std::string> draining;
  for (const Victim& victim : VictimsOf(batch)) {
    const auto& node_ids = victim.bundle->record.node_ids;
    if (yields_.HeirOf(*victim.group, *victim.bundle) == nullptr)
      draining.insert(node_ids.begin(), node_ids.end());
  }
  const auto is_clear = [&](const std::string& node_id) { return draining.count(node_id) == 0; };
  for (Bundle* member : batches_.Members(batch, group, Carrier::kAwaited)) {
    const auto& aimed_at = member->record.aimed_at;
    if (IsHeir(*member) || !std::all_of(aimed_at.begin(), aimed_at.end(), is_clear) ||
        !cluster_.HasRoom(FootprintOf(*member->shape, aimed_at), &Node::room_soon)) {
      continue;
    }
    batch.clearing->tried.insert(member->record.index);
    batch.room_deadline_ms = kNever;
    placer_.carriers().Plan(group, *member, aimed_at);
  }
}

void Clearings::Unbook(Batch& batch) {
  Clearing& clearing = *batch.clearing;
  placer_.openings().Shift(std::exchange(clearing.wanted, {}), std::exchange(clearing.coming, {}),
                           -1);
}

void Clearings::Book(Batch& batch, Group& group) {
  Unbook(batch);
  Clearing& clearing = *batch.clearing;
  for (const Bundle* member : MembersOf(batch, group)) {
    const Carrier carrier = batches_.Of(group, *member).carrier;
    const bool may_lack = carrier == Carrier::kUnknown && !HasInherited(member->record);
    if (!IsHeir(*member) && (LacksRoom(carrier) || carrier == Carrier::kAwaited || may_lack)) {
      AddTo(clearing.wanted, FootprintOf(*member->shape, member->record.aimed_at));
    }
  }
  for (const auto& [of, victim] : VictimsOf(batch)) {
    if (yields_.HeirOf(*of, *victim) == nullptr)
      AddTo(clearing.coming, FootprintOf(*victim->shape, victim->record.node_ids));
  }
  placer_.openings().Shift(clearing.wanted, clearing.coming, 1);
}

}  // namespace rpg
