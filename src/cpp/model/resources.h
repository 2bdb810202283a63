// Exact arithmetic on resource amounts, in Ray's unit of 1/10,000.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace rpg {

// Amounts as users and Ray's RPCs write them.
using Amounts = std::map<std::string, double>;

constexpr double kSmallestAmount = 0.0001;
// Ray counts units in 64 bits, which overflow a little above 9e14.
constexpr double kLargestAmount = 1e14;

class Resources {
 public:
  // Wide enough to add up every bundle of a cluster at the largest amount.
  using Units = __int128;
  static constexpr Units kOne = 10000;

  // What Ray makes of a request: it cuts off the digits below its unit. Object store memory cannot
  // be reserved, and is left out.
  static Resources Requested(const Amounts& amounts);
  // What Ray meant by a figure that it reported.
  static Resources Reported(const Amounts& amounts);
  static Units UnitsIn(double reported);

  static Resources Of(const std::string& name, Units units);

  Amounts ToAmounts() const;
  Units Get(const std::string& name) const;
  const std::map<std::string, Units>& units() const { return units_; }
  bool empty() const { return units_.empty(); }

  // By how much this exceeds the other, in the resources where it does.
  Resources Beyond(const Resources& other) const;
  // Whether both have some of one resource.
  bool Overlaps(const Resources& other) const;
  void Add(const Resources& other, int64_t times = 1);
  bool Covers(const Resources& need) const { return TimesCovered(need, 1) == 1; }
  // How often `need` fits, counted no further than `most`.
  size_t TimesCovered(const Resources& need, size_t most) const;

  bool operator==(const Resources& other) const { return units_ == other.units_; }
  bool operator<(const Resources& other) const { return units_ < other.units_; }

 private:
  std::map<std::string, Units> units_;  // No entry is zero.
};

}  // namespace rpg
