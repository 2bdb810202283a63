// What the queues and its job's limit mean for a batch that still waits once all is quiet.
#pragma once

#include "sim/queue_books.h"

namespace rpg::sim {

struct Quota {
  bool barred = false;         // Its queue may not have it, on top of what it holds.
  bool may_be_barred = false;  // Or not on top of that and what drains, arrives or is displaced.
  bool is_short = false;       // Or not on top of all that wait.
  bool may_be_outranked = false;
};

// `batch` is what its members ask for, and `first` the first of them.
Quota QuotaFor(const QueueBooks& books, const GroupRecord& group, const BundleRecord& first,
               const std::vector<const BundleSpec*>& batch);
// Whether the shares entitle the taker to that bundle of another queue.
bool MustReclaim(const QueueBooks& books, const GroupRecord& taker, const BundleSpec& need,
                 const GroupRecord& holder, const BundleSpec& held);

}  // namespace rpg::sim
