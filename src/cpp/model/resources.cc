#include "model/resources.h"

#include <algorithm>
#include <cmath>

namespace rpg {
namespace {

constexpr double kUnitsPerOne = Resources::kOne;

// Any double is safe here: NaN and negative amounts count as nothing.
double ToUnits(double amount) { return amount > 0 ? std::min(amount, 1e20) * kUnitsPerOne : 0; }

}  // namespace

Resources Resources::Requested(const Amounts& amounts) {
  Resources result;
  for (const auto& [name, amount] : amounts) {
    if (name == "object_store_memory") continue;
    if (auto units = static_cast<Units>(ToUnits(amount))) result.units_[name] = units;
  }
  return result;
}

Resources Resources::Reported(const Amounts& amounts) {
  Resources result;
  for (const auto& [name, amount] : amounts) {
    if (const Units units = UnitsIn(amount)) result.units_[name] = units;
  }
  return result;
}

Resources::Units Resources::UnitsIn(double reported) {
  return static_cast<Units>(std::round(ToUnits(reported)));
}

Resources Resources::Of(const std::string& name, Units units) {
  Resources result;
  if (units != 0) result.units_[name] = units;
  return result;
}

Amounts Resources::ToAmounts() const {
  Amounts amounts;
  for (const auto& [name, units] : units_) {
    amounts[name] = static_cast<double>(units) / kUnitsPerOne;
  }
  return amounts;
}

Resources::Units Resources::Get(const std::string& name) const {
  auto it = units_.find(name);
  return it == units_.end() ? 0 : it->second;
}

Resources Resources::Beyond(const Resources& other) const {
  Resources excess;
  for (const auto& [name, units] : units_) {
    if (const Units more = units - other.Get(name); more > 0) excess.units_[name] = more;
  }
  return excess;
}

bool Resources::Overlaps(const Resources& other) const {
  return std::any_of(units_.begin(), units_.end(),
                     [&](const auto& each) { return other.Get(each.first) > 0; });
}

void Resources::Add(const Resources& other, int64_t times) {
  for (const auto& [name, units] : other.units_) {
    if ((units_[name] += units * times) == 0) units_.erase(name);
  }
}

size_t Resources::TimesCovered(const Resources& need, size_t most) const {
  for (const auto& [name, units] : need.units_) {
    const Units have = Get(name);
    if (have < units) return 0;
    if (units > 0 && have < units * static_cast<Units>(most)) {
      most = static_cast<size_t>(have / units);
    }
  }
  return most;
}

}  // namespace rpg
