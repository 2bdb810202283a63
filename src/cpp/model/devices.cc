#include "model/devices.h"

#include <algorithm>

namespace rpg {
namespace {

constexpr Resources::Units kOne = Resources::kOne;

}  // namespace

bool ComesInDevices(const std::string& name) {
  for (const char* device :
       {"GPU", "neuron_cores", "TPU", "NPU", "HPU", "RBLN", "FURIOSA", "TTNPU", "MBLT", "MLU"}) {
    if (name == device) return true;
  }
  return false;
}

size_t Devices::Fullest(const Kind& kind, Resources::Units need) {
  size_t fullest = kind.shared.size();
  Resources::Units most = 0;
  for (size_t i = 0; i < kind.shared.size(); ++i) {
    Resources::Units used = 0;
    for (const auto& [holder, share] : kind.shared[i]) used += share;
    if (used + need > kOne || used <= most) continue;
    fullest = i;
    most = used;
  }
  return fullest;
}

void Devices::Add(const std::string& holder, const Resources& held) {
  for (const auto& [name, units] : held.units()) {
    if (!ComesInDevices(name)) continue;
    Kind& kind = kinds_[name];
    if (units >= kOne) {
      kind.whole += units / kOne;
      continue;
    }
    const size_t device = Fullest(kind, units);
    if (device == kind.shared.size()) kind.shared.emplace_back();
    kind.shared[device][holder] = units;
  }
}

void Devices::Rename(const std::string& holder, const std::string& successor) {
  for (auto& [name, kind] : kinds_) {
    for (Shares& device : kind.shared) {
      if (auto share = device.extract(holder)) device[successor] = share.mapped();
    }
  }
}

void Devices::Remove(const std::string& holder, const Resources& held) {
  for (auto& [name, kind] : kinds_) {
    kind.whole -= held.Get(name) / kOne;
    for (Shares& device : kind.shared) device.erase(holder);
    kind.shared.erase(std::remove(kind.shared.begin(), kind.shared.end(), Shares{}),
                      kind.shared.end());
  }
}

bool Devices::HaveRoom(const Resources& capacity, const Resources& need) const {
  for (const auto& [name, kind] : kinds_) {
    const Resources::Units units = need.Get(name);
    if (units == 0 || Fullest(kind, units) < kind.shared.size()) continue;
    const Resources::Units in_use = kind.whole + kind.shared.size();
    if (in_use * kOne + units > capacity.Get(name)) return false;
  }
  return true;
}

}  // namespace rpg
