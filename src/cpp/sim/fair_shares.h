// The queues' shares as the manual states them, by bisection. It shares no code with the core.
#pragma once

#include <cmath>

#include "model/records.h"

namespace rpg::sim {

// Far above the bisection's error, and below any amount in a simulation.
constexpr double kSlip = 0.001;

struct FairShare {
  double guarantee = 0, entitled = 0, share = 0;

  // What it keeps of that from a batch that is beyond its own guarantee.
  double Kept() const { return std::max(entitled, std::floor(share + kSlip)); }
};

// Of one resource, by queue, the default one included. `demands` is by queue too.
std::map<std::string, FairShare> FairShares(std::vector<Queue> queues, const std::string& resource,
                                            double capacity, Amounts demands);

}  // namespace rpg::sim
