// The bundles that could give up their room, node by node, as of one moment.
#pragma once

#include "core/placement/batches.h"
#include "core/placement/specs.h"
#include "core/usage/usage.h"

namespace rpg {

// A group that gives way.
struct Holder {
  Group* group = nullptr;
  const BundlesByNode* by_node = nullptr;
  int64_t priority = 0;
  // How many more of its bundles may be preempted, and how many it has given up and not yet got
  // back.
  int64_t spare = 0, owed = 0;
  bool movable = false;
};

struct Holding {
  size_t holder = 0;
  Bundle* bundle = nullptr;
  bool busy = false;
  bool going = false;  // It drains or moves already, and is soon gone.
  bool kept = false;   // It may only be moved.
  bool taken = false;
  bool keeps_id = false;  // Its carrier cannot be handed over.
  int64_t wait_ms = 0;
  // Of the queue whose share it counts against, if it counts against any.
  const Account* account = nullptr;
  // Its owner drains it for longer than a notice, which only another queue may cut short.
  bool overstays = false;
  bool has_a_jobs_actors = false;  // Its tasks would run again, and so go first.
};

// What a queue has that is not on its way out, and how much of that is protected by min_bundles or
// by not being preemptible.
struct Stock {
  Resources allotted, guarded;
};

struct Holdings {
  explicit Holdings(const ClusterCache& cluster) : by_node(cluster.nodes().size()) {}

  // It belongs to the last holder. One that is on a node which the reading lacks is left out.
  void Add(const ClusterCache& cluster, Holding holding);
  const Holder& HolderOf(size_t holding) const { return holders[all[holding].holder]; }
  void Take(size_t holding, bool moved, bool below_minimum);
  Stock& StockOf(const Account& account) {
    return stocks.try_emplace(&account, Stock{account.allotted, account.fixed}).first->second;
  }

  const SharedDevices* devices = nullptr;
  std::vector<Holder> holders;
  std::vector<Holding> all;
  std::vector<std::vector<size_t>> by_node;  // In the order of the reading's nodes.
  std::map<const Account*, Stock> stocks;
};

void AddHoldings(Holdings& holdings, Group& group, const ClusterCache& cluster,
                 const Batches& batches, const Usage& usage, int64_t now_ms);
// Whether the service can add bundles to it.
inline bool CanReplace(const Group& group) {
  return !group.removed() && !group.record().closing &&
         group.record().next_index < kMostIndexes - kMostBundles;
}
bool IsMovable(const Group& group, const Batches& batches);
// Whether its owner has asked to move it, and it has yet to drain.
bool MovesByHand(const Group& group, const Bundle& bundle);
// The same, if it was the drain of its node that asked.
bool LeavesItsNode(const Group& group, const Bundle& bundle);

}  // namespace rpg
