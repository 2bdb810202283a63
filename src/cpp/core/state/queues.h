// The queues, and what each one's bundles add up to.
#pragma once

#include <set>

#include "model/records.h"

namespace rpg {

// How far a bundle that is not placed has got. It is not stored.
enum class Footing {
  kNone,
  kInLine,  // Ray may place its carrier at any moment.
  kRoom,
};

// Which of its queue's sums a bundle is part of.
struct Charge {
  bool demand = false, allotted = false, charged = false, fixed = false;
  bool in_line = false, yielding = false;
};
Charge ChargeOf(const GroupRecord& group, const BundleRecord& record, Footing footing);

class Queues;

struct Account {
  Queues& queues;
  Queue settings;
  size_t number = 0;  // From 1, by priority and then name.
  Resources guarantee{};
  // What it holds and waits for. The two ends of a move or a transfer count as one, and so do a
  // victim and its replacement.
  Resources demand{};
  // Compared with its share: the part of that which has room or is being given it, and keeps it.
  Resources allotted{};
  // Compared with its limit: all the room that it has, or could get with no further decision.
  Resources charged{};
  // The parts of `charged` that are in groups which are not preemptible, in Ray's queue, and in
  // victims. The first is compared with its guarantee.
  Resources fixed{}, in_line{}, yielding{};
  uint64_t version = 0;  // The queues', when its demand last changed.
  // ShareOut sets these. The first is the part of the share that the guarantee gives.
  Resources entitled{}, share{};

  void Shift(const Resources& resources, const Charge& before, const Charge& after);
  std::optional<Resources::Units> LimitOf(const std::string& resource) const;
  // Whether its guarantee of that is whatever no other queue has.
  bool HasTheRestOf(const std::string& resource) const {
    return settings.name == kDefaultQueue && settings.guarantee.count(resource) == 0;
  }
};

class Queues {
 public:
  // Takes valid ones. Every group must then open its account anew.
  void Replace(std::vector<Queue> settings);
  const std::vector<Queue>& settings() const { return settings_; }
  bool empty() const { return settings_.empty(); }
  bool Has(const std::string& name) const {
    return name == kDefaultQueue || accounts_.count(name) != 0;
  }
  // Null if no queues are set, or if the group is removed and its queue has gone since.
  Account* AccountOf(const GroupRecord& group);
  // With the default queue's, unless there are none.
  std::map<std::string, Account>& accounts() { return accounts_; }

  // The resources that some queue names. The others are shared as if there were no queues.
  const std::set<std::string>& named() const { return named_; }
  bool NameAnyOf(const Resources& resources) const;
  Resources NamedPartOf(const Resources& resources) const;
  const Resources& capacity() const { return capacity_; }
  void SetCapacity(Resources capacity);

  // The first grows with each change to what shares depend on. The second is what it was when they
  // were last worked out.
  uint64_t version = 1, shared_version = 0;

 private:
  std::vector<Queue> settings_;
  std::map<std::string, Account> accounts_;
  std::set<std::string> named_;
  Resources capacity_, guaranteed_to_others_;
};

}  // namespace rpg
