// The ids of the native placement groups behind a resizable group.
//
// Ray lets the caller choose the first 14 of an id's 18 bytes. In hex, ours read
//
//   random (12) | number (8) | mark (6) | flags (1) | kind (1) | job (8)
//
// so any process can go from a carrier to its group and index, and with the bundle's record back.
// Only a carrier that was transferred, or whose id was reused, names a bundle that no longer has
// it. The lowest flag marks a managed group. The other three are a carrier's generation. Kind 5 is
// a snapshot's, which Ray never hears of. This layout is part of the stored format.
#pragma once

#include <cstdint>
#include <string>

#include "protos/records.h"

namespace rpg {

enum class IdKind { kForeign, kAnchor, kCarrier, kProbe, kFence };

// A bundle's carrier takes the next generation when Ray can no longer create its id.
constexpr uint32_t kLastGeneration = 7;

// The worker id under which every run of the broker submits.
constexpr const char* kBrokerId = "b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0";

// kForeign for anything that is not a well-formed id of ours.
IdKind KindOf(const std::string& id);

// A group's id, which is also its anchor's. `random` has 12 hex digits and `job` 8.
std::string MakeGroupId(const std::string& random, const std::string& job, bool managed);
std::string MakeFenceId(uint64_t random, const std::string& job);

// These take an id of ours, of any kind.
std::string GroupOf(const std::string& id);
std::string CarrierId(const std::string& group_id, uint32_t index, uint32_t generation = 0);
// The one that the bundle has unless it inherits another.
std::string OwnCarrierOf(const std::string& group_id, const BundleRecord& record);
std::string CarrierOf(const std::string& group_id, const BundleRecord& record);
std::string ProbeId(const std::string& group_id, uint32_t serial);
uint32_t NumberOf(const std::string& id);
uint32_t GenerationOf(const std::string& id);
// Whether the group belongs to a controller, such as Serve's, that alone may use it.
bool IsManaged(const std::string& id);

bool IsHex(const std::string& text, size_t digits);

}  // namespace rpg
