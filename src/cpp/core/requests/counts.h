// What it takes to reach a number of bundles of one shape.
#pragma once

#include "core/placement/batches.h"
#include "core/usage/usage.h"

namespace rpg {

struct Difference {
  BundleSpec spec;
  size_t missing = 0;
  std::vector<uint32_t> surplus;
};

// Returns why the request is invalid, if it is.
std::string FindDifference(Difference& difference, const Group& group, const Resize& request,
                           const Batches& batches, const Usage& usage);

}  // namespace rpg
