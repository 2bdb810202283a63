// Which devices a bundle's actors hold. Ray gives each a whole number of devices or a part of one,
// so two GPUs with 0.4 free on each have no room for 0.6.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "model/resources.h"

namespace rpg {

// Whether Ray hands the resource out device by device.
bool ComesInDevices(const std::string& name);

// It follows Ray's choice: a fraction goes to the fullest device that has room for it.
class Devices {
 public:
  void Add(const std::string& holder, const Resources& held);
  // The successor takes over what the holder has, on the same devices.
  void Rename(const std::string& holder, const std::string& successor);
  void Remove(const std::string& holder, const Resources& held);
  bool HaveRoom(const Resources& capacity, const Resources& need) const;

 private:
  using Shares = std::map<std::string, Resources::Units>;  // Of one device, by holder.
  struct Kind {
    Resources::Units whole = 0;
    std::vector<Shares> shared;
  };

  // The position in `shared`, or its size if none has room.
  static size_t Fullest(const Kind& kind, Resources::Units need);

  std::map<std::string, Kind> kinds_;
};

}  // namespace rpg
