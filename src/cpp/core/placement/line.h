// Shares out the places in Ray's queue. The GCS shows the cluster autoscaler only 1,000 waiting
// groups, everyone's together, so resizable groups take a small part of that.
//
// Any batch may take one of the first places. Half as many again are for the first of each group
// and shape, so that a crowd shuts nobody out. Displaced bundles have places of their own, and so
// has the batch that gathers.
#pragma once

#include "core/placement/batches.h"
#include "core/placement/probe_budget.h"

namespace rpg {

class Line {
 public:
  struct Place {
    uint64_t serial;
    const Shape* shape;  // Each group has its own. It is only compared.
    size_t bytes;        // Of the native group's selectors.
    bool gathers = false;
  };

  explicit Line(const Context& context) : context_(context) {}

  bool Admits(const std::string& group_id, const Place& place) const;
  void Enter(const std::string& id, const Place& place);
  // Takes any id.
  void Leave(const std::string& id);
  void Rerank(uint64_t serial, uint64_t renamed);
  const std::map<std::string, Place>& places() const { return places_; }
  bool Has(const std::string& id) const { return places_.count(id) != 0; }
  // Those with a place, in order. Some may have ended.
  std::vector<uint64_t> BatchesAfter(uint64_t serial) const;
  ProbeBudget& budget() { return budget_; }

 private:
  enum Quota { kOrdinary, kDisplaced, kGathering };
  static Quota QuotaOf(const Place& place);

  const Context& context_;
  ProbeBudget budget_;
  std::map<std::string, Place> places_;
  std::multiset<uint64_t> batches_;
  std::multiset<const Shape*> shapes_;
  std::array<size_t, 3> taken_{};  // By quota.
};

}  // namespace rpg
