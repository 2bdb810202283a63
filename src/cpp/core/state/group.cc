#include "core/state/group.h"

#include <algorithm>
#include <utility>

#include "core/state/decisions.h"
#include "model/validation.h"

namespace rpg {
namespace {

constexpr size_t kRemovedKept = 1000, kEventsKept = 1000;

}  // namespace

GroupRecord Group::PublicRecord() const {
  GroupRecord record = record_;
  if (last_spec_weight_ > 0) record.last_spec = {};
  return record;
}

Bundle* Group::Find(int64_t index) {
  if (index < 0 || index > kMostIndexes) return nullptr;
  auto it = bundles_.find(static_cast<uint32_t>(index));
  return it == bundles_.end() ? nullptr : &it->second;
}

Bundle* Group::FindLive(int64_t index) {
  Bundle* bundle = Find(index);
  return bundle != nullptr && bundle->record.state != BundleState::kRemoved ? bundle : nullptr;
}

std::vector<uint32_t> Group::WorkingIndexes() const {
  std::vector<uint32_t> indexes;
  for (const auto& [index, bundle] : bundles_) {
    if (TakesWork(bundle.record.state)) indexes.push_back(index);
  }
  return indexes;
}

std::optional<uint32_t> Group::SuccessorOf(uint32_t index) const {
  const auto it = successors_.find(index);
  return it == successors_.end() ? std::nullopt : std::optional(it->second);
}

Resources Group::Sum(bool placed) const {
  Resources sum;
  for (const auto& [spec, alike] : shapes_) {
    if (const size_t count = placed ? alike.placed : alike.live - alike.placed)
      sum.Add(alike.shape->whole().resources, count);
  }
  return sum;
}

bool Group::Finished() const {
  return removed() && probes_.empty() && released_.size() == bundles_.size();
}

void Group::Touch(bool urgent) {
  context_.unstored.insert(id());
  context_.must_store |= urgent;
}

void Group::Tally(const Bundle& bundle, int sign) {
  const BundleRecord& record = bundle.record;
  counts_[static_cast<int>(record.state)] += sign;
  if (record.state == BundleState::kRemoved) return;
  if (const auto& succeeds = record.succeeds)
    sign > 0 ? void(successors_[succeeds->index] = record.index)
             : void(successors_.erase(succeeds->index));
  const size_t weight = sign * OwnWeight(*record.spec);
  own_weight_ += weight;
  auto [shape, is_new] = shapes_.try_emplace(record.spec.get(), Alike{bundle.shape});
  record.node_ids.empty() ? waiting_weight_ += weight : shape->second.placed += sign;
  const bool is_last = (shape->second.live += sign) == 0;
  if (is_new || is_last) shapes_weight_ += sign * bundle.shape->shared_weight;
  if (is_last) shapes_.erase(shape);
  if (record.state == BundleState::kDraining) {
    sign > 0 ? void(draining_.insert(record.index)) : void(draining_.erase(record.index));
  } else {
    if (IsMove(record))
      sign > 0 ? void(moves_.insert(record.index)) : void(moves_.erase(record.index));
    auto it = by_spec_.try_emplace(*record.spec).first;
    sign > 0 ? void(it->second.insert(record.index)) : void(it->second.erase(record.index));
    if (it->second.empty()) by_spec_.erase(it);
  }
}

std::shared_ptr<const Shape> Group::ShapeOf(const BundleRecord& record,
                                            const Bundle& before) const {
  const bool removed = record.state == BundleState::kRemoved;
  if (before.shape) return removed && before.shape->brief ? before.shape->brief : before.shape;
  if (removed && LargeSelectorBytes(*record.spec) > 0) {
    return std::make_shared<const Shape>(WithoutSelectors(*record.spec));
  }
  auto alike = shapes_.find(record.spec.get());
  return alike != shapes_.end() ? alike->second.shape : std::make_shared<const Shape>(*record.spec);
}

void Group::Recharge(const Bundle& bundle, const Charge& before) {
  const Resources& resources = bundle.shape->whole().resources;
  const Charge after = ChargeFor(bundle);
  if (account_ != nullptr) account_->Shift(resources, before, after);
  if (job_ != nullptr) job_->Shift(resources, before, after);
}

Bundle& Group::Put(BundleRecord record) {
  auto [it, added] = bundles_.try_emplace(record.index);
  Bundle& bundle = it->second;
  if (!added) Tally(bundle, -1);
  const Charge before = added || !IsCounted() ? Charge{} : ChargeFor(bundle);
  bundle.shape = ShapeOf(record, bundle);
  const bool just_released = record.released && !bundle.record.released;
  record.spec = {bundle.shape, &bundle.shape->spec};
  bundle.record = std::move(record);
  Tally(bundle, 1);
  if (IsCounted()) Recharge(bundle, before);
  if (just_released) released_.push_back(it->first);
  if (released_.size() > kRemovedKept) {
    Tally(bundles_.at(released_.front()), -1);
    bundles_.erase(released_.front());
    released_.pop_front();
  }
  return bundle;
}

void Group::Log(const Bundle& bundle) {
  // However large a change is, the log holds all of it until the next one.
  while (log_.size() >= kEventsKept + change_.bundles.size()) {
    log_since_ = log_.front().version;
    log_.pop_front();
  }
  log_.push_back(bundle.record);
  if (const auto& brief = bundle.shape->brief) log_.back().spec = {brief, &brief->spec};
}

Bundle& Group::Append(const BundleSpec& spec, uint32_t batch, std::optional<Transfer> transfer,
                      std::optional<Replacing> replaces, std::string reused_carrier) {
  BundleRecord record;
  record.index = record_.next_index++;
  record.spec = std::make_shared<const BundleSpec>(Normalized(spec));
  record.batch = batch;
  record.added_ms = context_.now_ms;
  record.transfer = std::move(transfer);
  if (replaces && settings().role == Role::kFixed)
    record.origin = OriginOf(At(replaces->index).record);
  record.replaces = std::move(replaces);
  record.reused_carrier = std::move(reused_carrier);
  Bundle& bundle = Put(std::move(record));
  Publish(bundle, bundle.record);
  return bundle;
}

// A drain can end long after the request that began it.
void Group::NoteCause(BundleRecord& record) const {
  if (TakesWork(record.state) && !record.yields) return record.cause.reset();
  if (!context_.cause) return;
  // An owner that lets go of a victim early is not why it went.
  const Origin origin = context_.cause->origin;
  if (record.cause && IsOusted(record) && origin != Origin::kLoss && origin != Origin::kNodeDrain)
    return;
  record.cause = {context_.cause->origin, context_.cause->job_id,
                  record.cause ? record.cause->for_group : std::nullopt};
}

void Group::Publish(Bundle& bundle, BundleRecord record) {
  record.version = ++record_.version;
  NoteCause(record);
  DecideOnChange(context_, record_, bundle.record, record);
  Put(std::move(record));
  change_.bundles.push_back(bundle.record);
  Log(bundle);
  Touch(true);
  context_.unpublished.insert(id());
  if (bundle.record.yields || IsMove(bundle.record)) {
    context_.changed_victims.emplace(id(), bundle.record.index);
  }
}

void Group::Note(Bundle& bundle, BundleRecord record) {
  NoteCause(record);
  Put(std::move(record));
  change_.bundles.push_back(bundle.record);
  Touch(true);
}

Sharing Changed(Sharing sharing, const Sharing& changes) {
  if (changes.priority) sharing.priority = changes.priority;
  if (changes.preemptible) sharing.preemptible = changes.preemptible;
  if (changes.min_bundles) sharing.min_bundles = changes.min_bundles;
  if (changes.notice_s) sharing.notice_s = changes.notice_s;
  if (changes.offered) sharing.offered = changes.offered;
  if (changes.queue) sharing.queue = changes.queue;
  if (changes.limit) sharing.limit = changes.limit;
  return sharing;
}

void Group::Configure(const Sharing& changes) {
  const Sharing sharing = Changed(SharingOf(record_), changes);
  const bool has_new_limit = changes.limit && changes.limit->resources != job_->limit;
  if (has_new_limit) job_->limit = changes.limit->resources;
  const auto settings = [this] {
    return Sharing{priority(), IsPreemptible(record_),   MinBundlesOf(record_),   NoticeOf(record_),
                   {},         SharingOf(record_).queue, SharingOf(record_).limit};
  };
  const Sharing before = settings();
  const bool recount =
      account_ != nullptr &&
      (sharing.queue != before.queue || sharing.preemptible.value_or(false) != before.preemptible);
  for (auto it = bundles_.begin(); recount && it != bundles_.end(); ++it)
    account_->Shift(it->second.shape->whole().resources, ChargeFor(it->second), {});
  record_.sharing = sharing;
  if (recount) OpenAccount(account_->queues);
  if (const Sharing now = settings();
      has_new_limit ||
      std::tie(now.priority, now.preemptible, now.min_bundles, now.notice_s, now.queue) !=
          std::tie(before.priority, before.preemptible, before.min_bundles, before.notice_s,
                   before.queue)) {
    context_.Decide(Event::kSettingsChanged, PartyOf(record_)).sharing = now;
  }
  SetState(record_.state);
}

void Group::OpenAccount(Queues& queues) {
  account_ = queues.AccountOf(record_);
  if (account_ == nullptr) return;
  for (const auto& [index, bundle] : bundles_)
    account_->Shift(bundle.shape->whole().resources, {}, ChargeFor(bundle));
}

void Group::JoinJob(std::shared_ptr<Job> job) {
  job_ = std::move(job);
  job_->group_ids.insert(id());
  for (const auto& [index, bundle] : bundles_)
    job_->Shift(bundle.shape->whole().resources, {}, ChargeFor(bundle));
}

void Group::SetFooting(uint32_t index, Footing footing) {
  Bundle& bundle = bundles_.at(index);
  const Footing before = std::exchange(bundle.footing, footing);
  if (IsCounted() && before != footing) Recharge(bundle, ChargeOf(record_, bundle.record, before));
}

void Group::SetRest(Rest rest) {
  record_.rest = rest;
  Touch(true);
}

void Group::SetState(GroupState state) {
  record_.state = state;
  ++record_.version;
  Touch(true);
  context_.unpublished.insert(id());
}

void Group::MarkClosing() {
  if (!std::exchange(record_.closing, true)) SetState(record_.state);
}

void Group::MarkUsed(Bundle& bundle) {
  if (!std::exchange(bundle.record.used, true)) Note(bundle, bundle.record);
}

void Group::MarkReleased(Bundle& bundle) {
  if (bundle.record.released) return;
  BundleRecord record = bundle.record;
  record.released = true;
  change_.bundles.push_back(record);
  Put(std::move(record));
  Touch(false);
}

void Group::RememberSpec() {
  if (by_spec_.empty()) return;
  BundleSpec spec = by_spec_.size() == 1 ? by_spec_.begin()->first : BundleSpec{};
  if (spec == record_.last_spec) return;
  last_spec_weight_ = SharedWeight(spec);
  last_spec_stored_ = false;
  record_.last_spec = std::move(spec);
}

uint32_t Group::StartProbe(std::optional<uint32_t> again) {
  const uint32_t serial = again ? *again : record_.next_probe++;
  auto& ended = change_.probes_ended;
  ended.erase(std::remove(ended.begin(), ended.end(), serial), ended.end());
  probes_.insert(serial);
  change_.probes_started.push_back(serial);
  Touch(true);
  return serial;
}

void Group::EndProbe(uint32_t serial) {
  if (probes_.erase(serial) == 0) return;
  change_.probes_ended.push_back(serial);
  Touch(false);
}

void Group::Join(const Process& process) {
  submitters_[process.worker_id] = process;
  auto& left = change_.left;
  left.erase(std::remove(left.begin(), left.end(), process.worker_id), left.end());
  change_.joined.push_back(process);
  Touch(true);
}

void Group::Leave(const std::string& worker_id) {
  if (submitters_.erase(worker_id) == 0) return;
  change_.left.push_back(worker_id);
  Touch(false);
}

Update Group::UpdateSince(uint64_t since, bool with_removed) const {
  Update update;
  update.group = PublicRecord();
  update.whole = since == 0 || since < log_since_ || since > record_.version;
  if (update.whole) {
    for (const auto& [index, bundle] : bundles_) {
      if (with_removed || bundle.record.state != BundleState::kRemoved) {
        update.bundles.push_back(bundle.record);
      }
    }
  } else {
    auto first = log_.end();
    while (first != log_.begin() && std::prev(first)->version > since) --first;
    update.bundles.assign(first, log_.end());
    for (BundleRecord& record : update.bundles) {
      if (auto it = bundles_.find(record.index); it != bundles_.end()) {
        record.spec = it->second.record.spec;
      }
    }
  }
  ShareShapes(update.bundles, update.shapes);
  return update;
}

Change Group::TakeChange() {
  change_.same_last_spec = std::exchange(last_spec_stored_, true) && last_spec_weight_ > 0;
  change_.group = change_.same_last_spec ? PublicRecord() : record_;
  ShareShapes(change_.bundles, change_.shapes);
  return std::exchange(change_, {});
}

Change Group::Whole() const {
  Change change;
  change.group = record_;
  for (uint32_t index : released_) change.bundles.push_back(bundles_.at(index).record);
  for (const auto& [index, bundle] : bundles_) {
    if (!bundle.record.released) change.bundles.push_back(bundle.record);
  }
  for (const auto& [worker_id, process] : submitters_) change.joined.push_back(process);
  change.probes_started.assign(probes_.begin(), probes_.end());
  ShareShapes(change.bundles, change.shapes);
  return change;
}

void Group::Replay(const Change& change, bool compaction) {
  GroupRecord before = std::exchange(record_, change.group);
  uint64_t logged = before.version;
  if (change.same_last_spec) {
    record_.last_spec = std::move(before.last_spec);
  } else {
    last_spec_weight_ = SharedWeight(record_.last_spec);
  }
  last_spec_stored_ = true;
  if (compaction) log_since_ = record_.version;
  for (const auto& record : change.bundles) {
    const Bundle& bundle = Put(record);
    if (compaction || record.version <= logged) continue;
    logged = record.version;
    Log(bundle);
  }
  for (const auto& process : change.joined) submitters_[process.worker_id] = process;
  for (const auto& worker_id : change.left) submitters_.erase(worker_id);
  probes_.insert(change.probes_started.begin(), change.probes_started.end());
  for (uint32_t serial : change.probes_ended) probes_.erase(serial);
}

}  // namespace rpg
