#include "core/core.h"

#include <algorithm>

#include "core/replay.h"
#include "model/ids.h"

namespace rpg {
namespace {

// A caller gives up on a request after 30 s.
constexpr int64_t kReceiptKeptMs = 60000;
constexpr size_t kRemovedGroupsKept = 100;
constexpr int64_t kLongestUnstoredMs = 1000;
constexpr size_t kSmallestJournal = 2000;

size_t SizeOf(const Entry& entry) {
  size_t size = 1 + entry.receipts.size();
  for (const Change& change : entry.changes) {
    size += 1 + change.bundles.size() + change.joined.size();
  }
  return size;
}

}  // namespace

std::string Core::Load(int64_t now_ms, const std::vector<Entry>& journal) {
  context_.now_ms = now_ms;
  for (const Entry& entry : journal) {
    if (auto why = Replay(entry, context_, groups_); !why.empty()) return why;
    for (const Receipt& receipt : entry.receipts) Remember(receipt);
    journal_size_ = entry.snapshot ? 0 : journal_size_ + SizeOf(entry);
    if (entry.snapshot) snapshot_size_ = SizeOf(entry);
  }
  for (auto& [id, group] : groups_) {
    if (group.removed()) {
      removed_groups_.push_back(id);
      natives_.Retire(id);
    } else {
      Anchor(group);
    }
    for (uint32_t index : group.draining()) {
      drain_deadlines_.emplace(group.Find(index)->record.drain_deadline_ms, id, index);
    }
    placer_.Recover(group);
    occupancy_.Recover(group);
  }
  return "";
}

std::vector<Effect> Core::Step(int64_t now_ms, const Input& input) {
  context_.now_ms = std::max(context_.now_ms, now_ms);
  std::visit([this](const auto& each) { On(each); }, input);
  Settle();

  std::vector<Effect> effects;
  const bool overdue = !context_.unstored.empty() && now_ms - stored_ms_ >= kLongestUnstoredMs;
  if (std::exchange(context_.must_store, false) || overdue) effects.push_back(Store{TakeEntry()});
  for (auto& effect : std::exchange(context_.effects, {})) effects.push_back(std::move(effect));
  for (const auto& id : std::exchange(context_.unpublished, {})) effects.push_back(Publish{id});
  return effects;
}

int64_t Core::NextWake() const {
  const int64_t drain = drain_deadlines_.empty() ? kNever : std::get<0>(*drain_deadlines_.begin());
  const auto waits = [this](const Request& request) { return MustWait(request); };
  const int64_t early =
      std::all_of(early_.begin(), early_.end(), waits) ? kNever : context_.now_ms + 1;
  return std::min({drain, early, natives_.NextWake(), occupancy_.NextWake(), surveyor_.NextWake(),
                   strangers_.NextWake()});
}

bool Core::MustWait(const Request& request) const {
  const std::string* id = nullptr;
  if (auto* resize = std::get_if<Resize>(&request.body)) id = &resize->group_id;
  if (auto* claim = std::get_if<ClaimBundle>(&request.body)) id = &claim->group_id;
  if (auto* read = std::get_if<GetGroup>(&request.body)) {
    if (read->with_idle || read->with_loads) id = &read->group_id;
  }
  const auto it = id == nullptr ? groups_.end() : groups_.find(*id);
  return it != groups_.end() && !it->second.removed() && !occupancy_.Informed(it->second);
}

void Core::On(const Tick&) {
  // As ever, a step makes at most one resize, so that each is an entry of its own.
  bool resized = false;
  for (Request& request : std::exchange(early_, {})) {
    const bool resizes = std::holds_alternative<Resize>(request.body);
    if (MustWait(request) || (resizes && std::exchange(resized, true))) {
      early_.push_back(std::move(request));
    } else {
      On(request);
    }
  }
}

void Core::On(const Request& request) {
  if (MustWait(request)) return early_.push_back(request);
  std::visit([&](const auto& body) { Handle(request.call, body); }, request.body);
}

void Core::On(const Abandon& abandon) {
  const auto drop_from = [&](auto& calls) {
    const auto abandoned = [&](const auto& each) { return each.call == abandon.call; };
    calls.erase(std::remove_if(calls.begin(), calls.end(), abandoned), calls.end());
  };
  strangers_.On(abandon);
  drop_from(early_);
  auto it = held_.find(abandon.group_id);
  if (it == held_.end()) return;
  drop_from(it->second);
  if (it->second.empty()) held_.erase(it);
}

void Core::On(const Failed& failed) {
  natives_.On(failed);
  surveyor_.On(failed);
  occupancy_.On(failed);
  strangers_.On(failed);
}

void Core::On(const NativeSeen& seen) {
  natives_.On(seen);
  strangers_.On(seen);
}

void Core::On(const ActorsSeen& seen) {
  occupancy_.On(seen);
  for (const ActorSeen& actor : seen.actors) {
    while (actor.dead && managed_.count(actor.actor_id) != 0) {
      Dissolve(groups_.at(managed_.find(actor.actor_id)->second));
    }
  }
}

void Core::Anchor(const Group& group) {
  natives_.Adopt(group.id());
  const std::string& manager = group.settings().manager_actor_id;
  if (!manager.empty()) managed_.emplace(manager, group.id());
}

void Core::On(const Picture& picture) {
  if (!surveyor_.On(picture)) return;
  if (picture.waiting && !managed_.empty()) {
    // News of a death can be lost.
    ReadActors read{context_.NextOp(), {}};
    for (auto it = managed_.begin(); it != managed_.end(); it = managed_.upper_bound(it->first)) {
      read.actor_ids.push_back(it->first);
    }
    context_.effects.push_back(std::move(read));
  }
  for (const auto& [id, held] : held_) touched_.insert(id);
  ForgetOldGroups();
}

void Core::Settle() {
  // Events come first, so that no id is created between its going and the news that it is spoiled.
  do {
    for (const NativeEvent& event : natives_.TakeEvents()) {
      touched_.insert(GroupOf(event.id));
      Group* anchored = FindGroup(groups_, event.id);
      if (anchored != nullptr && event.kind == NativeEvent::kGone) Dissolve(*anchored);
      if (KindOf(event.id) != IdKind::kAnchor) placer_.On(event);
    }
    for (const auto& [id, index] : placer_.TakeForsaken()) {
      Group& group = groups_.at(id);
      if (Bundle* bundle = group.FindLive(index)) RemoveNow(group, *bundle);
      if (group.record().state == GroupState::kPending && group.LiveCount() == 0) {
        group.SetState(GroupState::kCreated);
      }
    }
    occupancy_.Advance();
    EndDrains();
    placer_.Advance();
    natives_.Advance();
  } while (natives_.HasEvents());
  touched_.insert(context_.unpublished.begin(), context_.unpublished.end());
  for (const auto& id : std::exchange(touched_, {})) ServeHeld(id);
  surveyor_.Advance();
  strangers_.Advance();
}

void Core::EndDrains() {
  while (!drain_deadlines_.empty() && std::get<0>(*drain_deadlines_.begin()) <= context_.now_ms) {
    const auto [deadline, id, index] = *drain_deadlines_.begin();
    Group& group = groups_.at(id);
    RemoveNow(group, *group.Find(index));
  }
  auto stirred = occupancy_.TakeStirred();
  stirred.insert(context_.unpublished.begin(), context_.unpublished.end());
  for (const auto& id : stirred) {
    Group* group = FindGroup(groups_, id);
    if (group == nullptr) continue;
    for (uint32_t index : occupancy_.Drained(*group)) RemoveNow(*group, *group->Find(index));
  }
}

void Core::ForgetOldGroups() {
  while (removed_groups_.size() > kRemovedGroupsKept) {
    const std::string& id = removed_groups_.front();
    if (!groups_.at(id).Finished() || natives_.Tracks(id) || context_.unstored.count(id) != 0 ||
        held_.count(id) != 0) {
      return;
    }
    groups_.erase(id);
    forgotten_.insert(id);
    removed_groups_.pop_front();
  }
}

void Core::Remember(Receipt receipt) {
  while (!receipt_order_.empty() &&
         receipts_.at(receipt_order_.front()).at_ms < context_.now_ms - kReceiptKeptMs) {
    receipts_.erase(receipt_order_.front());
    receipt_order_.pop_front();
  }
  const std::string key = receipt.group_id + receipt.request_id;
  if (receipts_.emplace(key, std::move(receipt)).second) receipt_order_.push_back(key);
}

Entry Core::TakeEntry() {
  stored_ms_ = context_.now_ms;
  Entry entry;
  for (const auto& id : std::exchange(context_.unstored, {})) {
    entry.changes.push_back(groups_.at(id).TakeChange());
  }
  entry.receipts = std::exchange(unstored_receipts_, {});
  // A snapshot replaces a journal of at least its own size, so its cost per change is constant.
  const bool due = journal_size_ >= std::max(kSmallestJournal, 2 * snapshot_size_);
  journal_size_ += SizeOf(entry);
  if (!due) return entry;

  Entry snapshot{true, {}, {}};
  for (const auto& [id, group] : groups_) snapshot.changes.push_back(group.Snapshot());
  for (const auto& key : receipt_order_) snapshot.receipts.push_back(receipts_.at(key));
  snapshot_size_ = SizeOf(snapshot);
  journal_size_ = 0;
  forgotten_.clear();
  return snapshot;
}

}  // namespace rpg
