#include "view/view.h"

#include <algorithm>
#include <set>
#include <utility>

#include "model/text.h"

namespace rpg {

void View::Put(const BundleRecord& record, std::vector<uint32_t>& lost) {
  const bool removed = record.state == BundleState::kRemoved;
  const bool evicted = !removed && IsAt(record, TransferStage::kEvicted);
  evicted ? void(evicted_.insert(record.index)) : void(evicted_.erase(record.index));
  // A drain that makes room can be called off.
  if (!removed) {
    given_away_.erase(record.index);
    ousted_.erase(record.index);
  }
  if (IsLeaving(record)) given_away_.insert(record.index);
  if (IsOusted(record)) ousted_.insert(record.index);
  auto it = slots_.find(record.index);
  if (it != slots_.end()) {
    const BundleRecord& before = it->second.record;
    draining_ -= before.state == BundleState::kDraining;
    const bool moved = (!before.node_ids.empty() && before.node_ids != record.node_ids) ||
                       before.generation != record.generation;
    if (moved || removed || evicted) lost.push_back(record.index);
  }
  if (!TakesWork(record.state))
    removed || evicted ? chooser_.Erase(record.index) : chooser_.Suspend(record.index);
  if (removed || evicted) return void(slots_.erase(record.index));
  Slot& slot = slots_[record.index];
  const bool used = slot.record.used;
  slot.record = record;
  slot.record.used |= used;
  slot.capacity = Resources::Requested(record.spec->parts.at(0).resources);
  draining_ += record.state == BundleState::kDraining;
  if (TakesWork(record.state)) {
    chooser_.Set(record.index, slot.capacity, StartsWork(record));
  }
}

void View::KeepOnly(const std::vector<BundleRecord>& records, std::vector<uint32_t>& lost) {
  std::set<uint32_t> listed;
  for (const auto& record : records) listed.insert(record.index);
  std::vector<uint32_t> known = Indexes(true);
  known.insert(known.end(), evicted_.begin(), evicted_.end());
  BundleRecord gone;
  gone.state = BundleState::kRemoved;
  for (uint32_t index : known) {
    if (listed.count(gone.index = index) != 0) continue;
    // A whole table does not say why it went, and its tasks had better run again than fail.
    const BundleRecord* last = Find(index);
    if (last != nullptr && TakesWork(last->state) && IsPreemptible(group_)) ousted_.insert(index);
    Put(gone, lost);
  }
}

std::vector<uint32_t> View::Apply(const Update& update) {
  std::vector<uint32_t> lost;
  if (update.group.version > group_.version) {
    if (update.whole) KeepOnly(update.bundles, lost);
    for (const auto& record : update.bundles) {
      if (record.version > group_.version) Put(record, lost);
    }
    group_ = update.group;
  }
  return lost;
}

void View::ApplyLoads(const Update& update) {
  if (update.all_loads) {
    for (auto& [index, slot] : slots_) {
      slot.actor_load = {};
      slot.actors = 0;
      SetActors(index, slot);
    }
  }
  for (const ActorLoad& load : update.loads) {
    auto it = slots_.find(load.index);
    if (it == slots_.end()) continue;
    it->second.actor_load = Resources::Reported(load.resources);
    it->second.actors = load.actors;
    SetActors(it->first, it->second);
  }
  heard_ = std::max(heard_, update.heard);
  while (!unheard_.empty() && unheard_.begin()->first <= heard_) {
    const auto [index, held] = unheard_.extract(unheard_.begin()).mapped();
    CountUnheard(index, held, -1);
  }
}

void View::SetActors(uint32_t index, Slot& slot) {
  Resources held = slot.actor_load;
  held.Add(slot.unheard_load);
  if (index == own_index_) held.Add(own_share_);
  chooser_.SetActors(index, held, ActorsIn(index));
}

void View::CountUnheard(uint32_t index, const Resources& held, int sign) {
  auto it = slots_.find(index);
  if (it == slots_.end()) return;
  it->second.unheard_load.Add(held, sign);
  it->second.unheard_actors += sign;
  SetActors(index, it->second);
}

void View::AddActor(uint32_t index, const Resources& held, uint64_t sequence) {
  if (sequence <= heard_ || Find(index) == nullptr) return;
  unheard_.emplace(sequence, std::pair(index, held));
  CountUnheard(index, held, 1);
}

uint32_t View::ActorsIn(uint32_t index) const {
  auto it = slots_.find(index);
  return it == slots_.end() ? 0 : it->second.actors + it->second.unheard_actors;
}

void View::SetOwnShare(int64_t index, const Resources& held) {
  own_share_ = held;
  for (int64_t changed : {std::exchange(own_index_, index), index}) {
    if (Find(changed) != nullptr) SetActors(changed, slots_.at(changed));
  }
}

Binding View::Bind(int64_t index, const Resources& need) {
  if (group_.state == GroupState::kRemoved) return {Outcome::kGroupRemoved};
  if (index == -1) {
    const auto choice = chooser_.Choose(need);
    if (!choice) return {Outcome::kTooLarge};
    index = choice->index;
  }
  if (index >= group_.next_index) return {Outcome::kUnknownIndex};
  const BundleRecord* record = Find(index);
  if (record == nullptr || !TakesWork(record->state)) return {Outcome::kInvalidIndex};
  if (!slots_.at(record->index).capacity.Covers(need)) return {Outcome::kTooLarge};
  Take(record->index, need);
  const bool untold = record->state == BundleState::kPending && !record->used;
  return {untold ? Outcome::kBoundUnplaced : Outcome::kBound, record->index};
}

bool View::Take(uint32_t index, const Resources& need) {
  if (Find(index) == nullptr) return false;
  ++work_[index];
  chooser_.AddTasks(index, need, 1);
  return true;
}

std::vector<uint32_t> View::Free(const Resources& need, size_t most) {
  std::vector<uint32_t> indexes;
  for (const Choice& choice : chooser_.Best(need, most, true)) indexes.push_back(choice.index);
  return indexes;
}

bool View::HasRoom(uint32_t index, const Resources& need) const {
  const auto choices = chooser_.Among(need, {index});
  return !choices.empty() && choices[0].room == Room::kFree;
}

uint32_t View::BestAmong(const Resources& need, const std::vector<uint32_t>& indexes) const {
  const auto choices = chooser_.Among(need, indexes);
  return choices.empty() ? indexes.at(0) : choices[0].index;
}

std::vector<uint32_t> View::LargeEnough(const Resources& need, BundleState state) const {
  std::vector<uint32_t> indexes;
  for (const auto& [index, slot] : slots_) {
    if (slot.record.state == state && slot.capacity.Covers(need)) indexes.push_back(index);
  }
  std::sort(indexes.begin(), indexes.end());
  return indexes;
}

bool View::Release(uint32_t index, const Resources& need) {
  auto it = work_.find(index);
  if (it == work_.end()) return false;
  chooser_.AddTasks(index, need, -1);
  if (--it->second != 0) return false;
  work_.erase(it);
  return true;
}

void View::MarkUsed(uint32_t index) {
  if (Find(index) != nullptr) slots_.at(index).record.used = true;
}

const BundleRecord* View::Find(int64_t index) const {
  if (index < 0 || index >= group_.next_index) return nullptr;
  auto it = slots_.find(static_cast<uint32_t>(index));
  return it == slots_.end() ? nullptr : &it->second.record;
}

std::vector<uint32_t> View::Indexes(bool with_draining) const {
  std::vector<uint32_t> indexes;
  for (const auto& [index, slot] : slots_) {
    if (with_draining || TakesWork(slot.record.state)) indexes.push_back(index);
  }
  std::sort(indexes.begin(), indexes.end());
  return indexes;
}

std::vector<uint32_t> View::AnsweringTo(const std::vector<uint32_t>& indexes) const {
  const std::set<uint32_t> named(indexes.begin(), indexes.end());
  std::set<uint32_t> found;
  for (uint32_t index : named) {
    if (slots_.count(index) != 0) found.insert(index);
  }
  if (group_.settings.role == Role::kFixed) {
    for (const auto& [index, slot] : slots_) {
      if (named.count(OriginOf(slot.record)) != 0) found.insert(index);
    }
  }
  return {found.begin(), found.end()};
}

std::vector<uint32_t> View::Busy() const {
  std::vector<uint32_t> busy;
  for (const auto& [index, count] : work_) {
    if (slots_.count(index) != 0 || evicted_.count(index) != 0) busy.push_back(index);
  }
  std::sort(busy.begin(), busy.end());
  return busy;
}

uint64_t View::ClearVersion() const {
  const auto is_live = [this](const auto& work) { return slots_.count(work.first) != 0; };
  return std::all_of(work_.begin(), work_.end(), is_live) ? group_.version : 0;
}

std::string View::WhyInvalid(int64_t index) const {
  return InvalidIndex(index, group_.next_index, Find(index) != nullptr, Indexes(false));
}

}  // namespace rpg
