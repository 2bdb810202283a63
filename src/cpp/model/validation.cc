#include "model/validation.h"

#include <algorithm>
#include <cmath>

#include "model/devices.h"
#include "model/ids.h"
#include "model/shapes.h"
#include "model/text.h"

namespace rpg {
namespace {

constexpr size_t kMostParts = 1024, kMostKeys = 64, kLongestName = 1024, kLongestCondition = 65536;
constexpr size_t kMostNameBytes = 2048;  // In one part.

bool IsStrategy(Strategy strategy) {
  return strategy >= Strategy::kPack && strategy <= Strategy::kStrictSpread;
}

// Ray reads a name like "CPU_group_0_<id>" as another placement group's reservation.
bool NamesReservation(const std::string& name) {
  return name.find("_group_") != std::string::npos && name.size() > 36 &&
         IsHex(name.substr(name.size() - 36), 36);
}

std::string CheckResource(const std::string& name, double amount) {
  if (name.empty()) return "a resource has an empty name";
  const auto refuse = [&](const std::string& why) { return "resource " + Quoted(name) + why; };
  if (name.size() > kLongestName) return refuse(" has a name longer than 1024 bytes");
  if (name == "bundle" || name.rfind("node:__internal_implicit_resource_", 0) == 0 ||
      NamesReservation(name)) {
    return refuse(" is reserved for Ray's own use");
  }
  const auto refuse_amount = [&](const char* why) { return refuse(" is " + Number(amount) + why); };
  if (!std::isfinite(amount)) return refuse_amount(", but must be a finite number");
  if (amount < 0) return refuse_amount(", but must not be negative");
  if (amount > kLargestAmount) return refuse_amount(", but must be at most 1e14");
  if (amount > 0 && amount < kSmallestAmount) {
    return refuse_amount(", which is below Ray's precision of 0.0001");
  }
  return "";
}

std::string CheckPart(const Part& part) {
  if (part.resources.size() > kMostKeys) return "it names more than 64 resources";
  if (part.label_selector.size() > kMostKeys) return "its label selector has more than 64 labels";
  bool reserves = false;
  for (const auto& [name, amount] : part.resources) {
    if (auto why = CheckResource(name, amount); !why.empty()) return why;
    reserves |= amount > 0;
  }
  if (!reserves) return "it is empty or all zero, but must reserve something, such as {'CPU': 1}";
  for (const auto& [key, text] : part.label_selector) {
    if (!IsLabelKey(key)) return "its label selector has the invalid label " + Quoted(key);
    if (text.size() > kLongestCondition || !ParseCondition(text)) {
      return "its label selector for " + Quoted(key) + " is " + Quoted(text) +
             ", but must look like 'a', '!a', 'in(a,b)' or '!in(a,b)'";
    }
  }
  return "";
}

std::string CheckQueueName(const std::string& name) {
  const auto is_control = [](unsigned char c) { return c < ' ' || c == 0x7F; };
  if (!name.empty() && name.size() <= 100 && name.front() != ' ' && name.back() != ' ' &&
      std::none_of(name.begin(), name.end(), is_control)) {
    return "";
  }
  return "Invalid queue " + Quoted(name) +
         ": a name has 1 to 100 bytes, with no control character and no space at either end.";
}

std::string CheckQuota(const std::string& name, double amount) {
  return name == "object_store_memory" ? "no bundle can reserve 'object_store_memory'"
                                       : CheckResource(name, amount);
}

std::string CheckQueue(const Queue& queue) {
  for (const auto& [key, amounts] :
       {std::pair("guarantee", &queue.guarantee), {"limit", &queue.limit}}) {
    for (const auto& [name, amount] : *amounts) {
      const std::string why = CheckQuota(name, amount);
      if (!why.empty()) return "in its " + std::string(key) + ", " + why;
    }
  }
  for (const auto& [name, most] : queue.limit) {
    if (const auto least = queue.guarantee.find(name);
        least != queue.guarantee.end() && least->second > most) {
      return "its guarantee of " + Quoted(name) + " is " + Number(least->second) +
             ", which is above its limit of " + Number(most);
    }
  }
  if (!(queue.weight >= 1e-6 && queue.weight <= 1e6))
    return "its weight is " + Number(queue.weight) + ", but must be 0.000001 to 1000000";
  if (queue.priority < -kMostPriority || queue.priority > kMostPriority) {
    return "its priority is " + std::to_string(queue.priority) +
           ", but must be -1000000 to 1000000";
  }
  if (!(queue.max_notice_s >= 0))
    return "its max_notice_s is " + Number(queue.max_notice_s) + ", but must be zero or more";
  return "";
}

}  // namespace

std::string CheckQueues(const std::vector<Queue>& queues) {
  if (queues.size() > kMostQueues) return "Too many queues: the limit is 5000.";
  std::set<std::string> names, resources;
  for (const Queue& queue : queues) {
    if (auto why = CheckQueueName(queue.name); !why.empty()) return why;
    const std::string why =
        names.insert(queue.name).second ? CheckQueue(queue) : "it is named twice";
    if (!why.empty()) return "Invalid queue " + Quoted(queue.name) + ": " + why + ".";
    for (const Amounts* amounts : {&queue.guarantee, &queue.limit}) {
      for (const auto& [name, amount] : *amounts) resources.insert(name);
    }
  }
  return resources.size() > kMostQueueResources
             ? "Too many resources: the queues may name at most 16 between them."
             : "";
}

std::string CheckSettings(const GroupSettings& settings) {
  if (!IsStrategy(settings.strategy)) {
    return "Invalid strategy: it must be PACK, SPREAD, STRICT_PACK or STRICT_SPREAD.";
  }
  if (settings.role < Role::kAlone || settings.role > Role::kResizable ||
      (settings.role != Role::kAlone && !settings.manager.empty())) {
    return "Invalid role: it is unknown, or the group has a manager.";
  }
  if (settings.name.size() > kLongestName) return "Invalid name: it is longer than 1024 bytes.";
  if (settings.manager.size() > kLongestName) return "Invalid manager: it is too long.";
  if (!settings.manager_actor_id.empty() && !IsHex(settings.manager_actor_id, 32)) {
    return "Invalid manager_actor_id: it must be an actor's id in hex.";
  }
  if (!settings.topology_label.empty() &&
      (!IsLabelKey(settings.topology_label) || settings.topology_label == kNodeIdLabel)) {
    return "Invalid topology label " + Quoted(settings.topology_label) + ".";
  }
  if (settings.most_per_node > kMostBundles ||
      (settings.most_per_node > 0 &&
       (settings.manager.empty() || IsStrict(settings.strategy) || MovesAsOne(settings)))) {
    return "Invalid most_per_node: it must be at most 10000, and is for a managed group under PACK "
           "or SPREAD.";
  }
  if (!settings.soft_target_node_id.empty()) {
    if (settings.strategy != Strategy::kStrictPack) {
      return "Invalid _soft_target_node_id: it works only with STRICT_PACK.";
    }
    if (!IsHex(settings.soft_target_node_id, 56)) {
      return "Invalid _soft_target_node_id " + Quoted(settings.soft_target_node_id) +
             ": it must be a node's id in hex.";
    }
  }
  return "";
}

std::string CheckSharing(const Sharing& sharing) {
  if (const int64_t priority = sharing.priority.value_or(0);
      priority < -kMostPriority || priority > kMostPriority) {
    return "Invalid priority " + std::to_string(priority) + ": it must be -1000000 to 1000000.";
  }
  if (const int64_t least = sharing.min_bundles.value_or(0);
      least < 0 || least > static_cast<int64_t>(kMostBundles)) {
    return "Invalid min_bundles " + std::to_string(least) + ": it must be 0 to 10000.";
  }
  if (!(sharing.notice_s.value_or(0) >= 0)) {
    return "Invalid notice_s " + Number(*sharing.notice_s) + ": it must be zero or more.";
  }
  if (const auto& offered = sharing.offered;
      offered && (offered->indexes.size() > kMostBundles ||
                  !std::is_sorted(offered->indexes.begin(), offered->indexes.end()))) {
    return "Invalid offered: it must have at most 10000 indexes, in rising order.";
  }
  if (const auto& limit = sharing.limit) {
    if (limit->resources.size() > kMostKeys)
      return "Invalid limit: it names more than 64 resources.";
    for (const auto& [name, amount] : limit->resources) {
      if (auto why = CheckQuota(name, amount); !why.empty()) return "Invalid limit: " + why + ".";
    }
  }
  return sharing.queue ? CheckQueueName(*sharing.queue) : "";
}

std::string CheckBundle(const BundleSpec& spec, const GroupSettings& settings) {
  if (spec.parts.empty()) return CheckPart(Part{});
  if (spec.parts.size() > kMostParts) return "it has more than 1024 parts";
  if (!IsStrategy(spec.strategy)) return "its parts have an unknown strategy";
  for (const auto& part : spec.parts) {
    if (auto why = CheckPart(part); !why.empty()) return why;
  }
  if (spec.parts.size() == 1) return "";
  if (settings.manager.empty() || !settings.topology_label.empty()) {
    return "it has several parts, which only a managed group without a topology label allows";
  }
  if (settings.most_per_node > 0) return "it has several parts, which most_per_node does not allow";
  if (IsStrict(settings.strategy) && spec.strategy != Strategy::kStrictPack) {
    return "its parts are placed by " + Describe(spec.strategy) + ", but a " +
           Describe(settings.strategy) + " group needs them on one node (STRICT_PACK)";
  }
  return "";
}

std::string CheckNewBundle(const BundleSpec& spec, const GroupSettings& settings) {
  if (const size_t bytes = SelectorBytes(spec); bytes > kMostBundleBytes) {
    return "its label selector has " + std::to_string(bytes) + " bytes, and the limit is 256 KiB";
  }
  if (auto why = CheckBundle(spec, settings); !why.empty()) return why;
  for (const Part& part : spec.parts) {
    size_t bytes = 0;
    for (const auto& [name, amount] : part.resources) {
      bytes += name.size();
      if (amount > 1 && amount != std::floor(amount) && ComesInDevices(name)) {
        return "resource " + Quoted(name) + " is " + Number(amount) +
               ", but must be a whole number when it is above 1";
      }
    }
    if (bytes > kMostNameBytes) return "its resources' names have more than 2 KiB in all";
  }
  return "";
}

std::string CheckBatchBytes(size_t selector_bytes) {
  if (selector_bytes <= kMostBatchBytes) return "";
  return "The batch is too large: its bundles' label selectors have more than 8 MiB in all. Add "
         "fewer at a time, or use resize(), which sends a selector once.";
}

std::string CheckBundles(const std::vector<BundleSpec>& specs, const GroupSettings& settings) {
  if (specs.size() > kMostBundles) {
    return "Too many bundles: " + std::to_string(specs.size()) + ". A group holds at most 10000.";
  }
  if (settings.most_per_node > 0 && specs.size() > 1) {
    return "Too many bundles: a group with most_per_node takes one at a time.";
  }
  size_t bytes = 0;
  for (const BundleSpec& spec : specs) bytes += SelectorBytes(spec);
  if (auto why = CheckBatchBytes(bytes); !why.empty()) return why;
  for (size_t i = 0; i < specs.size(); ++i) {
    auto why = CheckNewBundle(specs[i], settings);
    if (why.empty() && specs[i].parts.size() > 1 && specs.size() > 1) {
      why = "it has several parts, so it must be added by itself";
    }
    if (!why.empty()) return "Invalid bundle at position " + std::to_string(i) + ": " + why + ".";
  }
  return "";
}

BundleSpec Normalized(BundleSpec spec) {
  for (auto& part : spec.parts) {
    for (auto it = part.resources.begin(); it != part.resources.end();) {
      it = it->second == 0 ? part.resources.erase(it) : std::next(it);
    }
  }
  if (spec.parts.size() == 1) spec.strategy = Strategy::kPack;
  return spec;
}

}  // namespace rpg
