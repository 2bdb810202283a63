// Turns changes to the tables into journal entries, and entries back into tables.
#pragma once

#include "core/state/group.h"
#include "core/state/receipts.h"

namespace rpg {

class Journal {
 public:
  Journal(Context& context, Groups& groups, Receipts& receipts, Cordons& cordons, Queues& queues)
      : context_(context),
        groups_(groups),
        receipts_(receipts),
        cordons_(cordons),
        queues_(queues) {}

  // Takes the entries, oldest first. Returns what is wrong with them, if anything is.
  std::string Load(const std::vector<Entry>& entries);
  // What this step must store, if anything: the changes since the last entry, or a compaction.
  std::optional<Entry> TakeEntry();

  void StoreCordons() { context_.must_store = cordons_changed_ = true; }
  void StoreQueues() { context_.must_store = queues_changed_ = true; }
  // Drops a removed group's table. The journal has the group until the next compaction, and one
  // that was created again before then would make it unreadable.
  void Forget(const std::string& group_id);
  bool HasForgotten(const std::string& group_id) const { return forgotten_.count(group_id) != 0; }

 private:
  Context& context_;
  Groups& groups_;
  Receipts& receipts_;
  Cordons& cordons_;
  Queues& queues_;
  std::set<std::string> forgotten_;
  // In bundles' records, or their worth of bytes: the size of the last compaction, and of the
  // entries since.
  size_t compaction_size_ = 0, entries_size_ = 0;
  bool compaction_wanted_ = false, cordons_changed_ = false, queues_changed_ = false;
  int64_t stored_ms_ = 0;
};

}  // namespace rpg
