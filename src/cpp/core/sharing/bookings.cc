#include "core/sharing/bookings.h"

#include <algorithm>

namespace rpg {

std::vector<Bundle*> MembersOf(const Batch& batch, Group& group) {
  std::vector<Bundle*> members;
  for (uint32_t index : batch.members) members.push_back(group.Find(index));
  return members;
}

void NoteAim(Group& group, Bundle& bundle, std::vector<std::string> node_ids) {
  if (bundle.record.aimed_at == node_ids) return;
  BundleRecord record = bundle.record;
  record.aimed_at = std::move(node_ids);
  group.Note(bundle, std::move(record));
}

std::vector<Victim> Bookings::VictimsOf(Batch& batch) {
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

void Bookings::Unbook(Batch& batch) {
  Clearing& clearing = *batch.clearing;
  openings_.Shift(std::exchange(clearing.wanted, {}), std::exchange(clearing.coming, {}), -1);
}

void Bookings::Book(Batch& batch, Group& group) {
  Unbook(batch);
  Clearing& clearing = *batch.clearing;
  for (const Bundle* member : MembersOf(batch, group)) {
    const Carrier carrier = batches_.Of(group, *member).carrier;
    const bool may_lack = carrier == Carrier::kUnknown && !HasInherited(member->record);
    if (!IsArriving(member->record) &&
        (LacksRoom(carrier) || carrier == Carrier::kAwaited || may_lack)) {
      AddTo(clearing.wanted, FootprintOf(*member->shape, member->record.aimed_at));
    }
  }
  for (const auto& [of, victim] : VictimsOf(batch)) {
    if (yields_.HeirOf(*of, *victim) == nullptr)
      AddTo(clearing.coming, FootprintOf(*victim->shape, victim->record.node_ids));
  }
  openings_.Shift(clearing.wanted, clearing.coming, 1);
}

void Bookings::Unaim(Batch& batch, Group& group) {
  for (Bundle* member : MembersOf(batch, group)) {
    if (IsArriving(member->record)) continue;
    NoteAim(group, *member, {});
    if (batches_.Of(group, *member).carrier == Carrier::kAwaited)
      batches_.SetCarrier(group, *member, Carrier::kNone);
  }
}

void Bookings::CallOff(Batch& batch, Group& group) {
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

}  // namespace rpg
