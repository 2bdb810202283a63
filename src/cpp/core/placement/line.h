// Shares out the places in Ray's queue. The GCS shows the cluster autoscaler only 1,000 waiting
// groups, everyone's together, so resizable groups take a small part of that.
//
// Any batch may take one of the first places. Half as many again are for the first of each group
// and shape, so that a crowd shuts nobody out. Displaced bundles have places of their own.
#pragma once

#include "core/placement/batches.h"
#include "core/placement/probe_budget.h"

namespace rpg {

class Line {
 public:
  explicit Line(const Context& context) : context_(context) {}

  // `bytes` are those of the native group's selectors.
  bool Admits(uint64_t serial, const Shape* shape, const std::string& group_id, size_t bytes) const;
  void Enter(const std::string& id, uint64_t serial, const Shape* shape, size_t bytes);
  // Takes any id.
  void Leave(const std::string& id);
  bool Has(const std::string& id) const { return places_.count(id) != 0; }
  // Those with a place, in order. Some may have ended.
  std::vector<uint64_t> BatchesAfter(uint64_t serial) const;
  ProbeBudget& budget() { return budget_; }

 private:
  struct Place {
    uint64_t serial;
    const Shape* shape;  // Each group has its own. It is only compared.
  };

  const Context& context_;
  ProbeBudget budget_;
  std::map<std::string, Place> places_;
  std::multiset<uint64_t> batches_;
  std::multiset<const Shape*> shapes_;
  size_t ahead_ = 0;
};

}  // namespace rpg
