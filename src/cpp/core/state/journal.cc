#include "core/state/journal.h"

#include <algorithm>

#include "core/state/decisions.h"
#include "core/state/replay.h"

namespace rpg {
namespace {

constexpr int64_t kLongestUnstoredMs = 1000;
constexpr size_t kSmallestJournal = 2000, kBytesInARecord = 100;

size_t SizeOf(const Entry& entry) {
  size_t size = 1 + entry.receipts.size() + (entry.cordons ? entry.cordons->cordons.size() : 0);
  if (entry.queues) size += entry.queues->queues.size();
  for (const Change& change : entry.changes) {
    size += 1 + change.bundles.size() + change.joined.size();
    size_t bytes = LargeSelectorBytes(change.group.last_spec);
    for (const BundleSpec& spec : change.shapes) bytes += SelectorBytes(spec);
    size += bytes / kBytesInARecord;
  }
  return size;
}

CordonList ListOf(const Cordons& cordons) {
  CordonList list;
  for (const auto& [node_id, cordon] : cordons) list.cordons.push_back(cordon);
  return list;
}

// An earlier release may have stored such a shape in every record.
bool HasLargeShapes(const Entry& entry) {
  for (const Change& change : entry.changes) {
    if (!change.shapes.empty()) return true;
    for (const BundleRecord& record : change.bundles) {
      if (LargeSelectorBytes(*record.spec) > 0) return true;
    }
  }
  return false;
}

}  // namespace

std::string Journal::Load(const std::vector<Entry>& entries) {
  for (const Entry& entry : entries) {
    if (auto why = Replay(entry, context_, groups_, cordons_, queues_); !why.empty()) return why;
    for (const Receipt& receipt : entry.receipts) receipts_.Remember(receipt);
    entries_size_ = entry.compaction ? 0 : entries_size_ + SizeOf(entry);
    if (entry.compaction) compaction_size_ = SizeOf(entry);
    compaction_wanted_ |= HasLargeShapes(entry);
  }
  for (auto& [id, group] : groups_) {
    if (!group.removed() && !queues_.Has(QueueOf(group.record())))
      return "the queue of group " + id + " is unknown";
    group.OpenAccount(queues_);
  }
  context_.must_store = compaction_wanted_;
  return "";
}

std::optional<Entry> Journal::TakeEntry() {
  const bool overdue =
      !context_.unstored.empty() && context_.now_ms - stored_ms_ >= kLongestUnstoredMs;
  if (!std::exchange(context_.must_store, false) && !overdue) return std::nullopt;
  stored_ms_ = context_.now_ms;
  Entry entry;
  for (const auto& id : std::exchange(context_.unstored, {})) {
    entry.changes.push_back(groups_.at(id).TakeChange());
  }
  entry.receipts = receipts_.TakeUnstored();
  if (std::exchange(cordons_changed_, false)) entry.cordons = ListOf(cordons_);
  if (std::exchange(queues_changed_, false)) entry.queues = {queues_.settings()};
  entry.decisions = Merged(std::exchange(context_.decisions, {}));
  // A compaction replaces a journal of at least its own size, so its cost per change is constant.
  const bool due = std::exchange(compaction_wanted_, false) ||
                   entries_size_ >= std::max(kSmallestJournal, 2 * compaction_size_);
  entries_size_ += SizeOf(entry);
  if (!due) return entry;

  Entry compaction{true, {}, receipts_.All(), ListOf(cordons_), std::move(entry.decisions)};
  compaction.queues = {queues_.settings()};
  for (const auto& [id, group] : groups_) compaction.changes.push_back(group.Whole());
  compaction_size_ = SizeOf(compaction);
  entries_size_ = 0;
  forgotten_.clear();
  return compaction;
}

void Journal::Forget(const std::string& group_id) {
  forgotten_.insert(group_id);
  groups_.erase(group_id);
}

}  // namespace rpg
