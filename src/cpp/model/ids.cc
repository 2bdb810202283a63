#include "model/ids.h"

#include "model/records.h"

namespace rpg {
namespace {

constexpr char kMark[] = "5e512e";
constexpr size_t kNumberAt = 12, kMarkAt = 20, kFlagsAt = 26, kKindAt = 27, kDigits = 36;

std::string Hex(uint64_t value, size_t digits) {
  std::string text(digits, '0');
  for (size_t i = digits; i-- > 0; value >>= 4) text[i] = "0123456789abcdef"[value & 15];
  return text;
}

uint32_t FlagsOf(const std::string& id) {
  const char digit = id[kFlagsAt];
  return digit <= '9' ? digit - '0' : digit - 'a' + 10;
}

std::string Derive(std::string id, IdKind kind, uint32_t number, uint32_t generation = 0) {
  id.replace(kFlagsAt, 1, Hex(generation << 1 | IsManaged(id), 1));
  id.replace(kNumberAt, 8, Hex(number, 8));
  id[kKindAt] = static_cast<char>('0' + static_cast<int>(kind));
  return id;
}

}  // namespace

bool IsHex(const std::string& text, size_t digits) {
  if (text.size() != digits) return false;
  for (char c : text) {
    if ((c < '0' || c > '9') && (c < 'a' || c > 'f')) return false;
  }
  return true;
}

IdKind KindOf(const std::string& id) {
  if (!IsHex(id, kDigits) || id.compare(kMarkAt, 6, kMark) != 0) return IdKind::kForeign;
  if (id[kKindAt] < '1' || id[kKindAt] > '4') return IdKind::kForeign;
  const auto kind = static_cast<IdKind>(id[kKindAt] - '0');
  if (kind != IdKind::kCarrier && GenerationOf(id) != 0) return IdKind::kForeign;
  return kind == IdKind::kAnchor && NumberOf(id) != 0 ? IdKind::kForeign : kind;
}

std::string MakeGroupId(const std::string& random, const std::string& job, bool managed) {
  return random + "00000000" + kMark + (managed ? "11" : "01") + job;
}

std::string MakeFenceId(uint64_t random, const std::string& job) {
  return Derive(MakeGroupId(Hex(random, 12), job, false), IdKind::kFence, random >> 48);
}

std::string GroupOf(const std::string& id) { return Derive(id, IdKind::kAnchor, 0); }

std::string CarrierId(const std::string& group_id, uint32_t index, uint32_t generation) {
  return Derive(group_id, IdKind::kCarrier, index, generation);
}

std::string OwnCarrierOf(const std::string& group_id, const BundleRecord& record) {
  return record.reused_carrier.empty() ? CarrierId(group_id, record.index, record.generation)
                                       : record.reused_carrier;
}

std::string CarrierOf(const std::string& group_id, const BundleRecord& record) {
  return HasInherited(record) ? record.transfer->carrier : OwnCarrierOf(group_id, record);
}

std::string ProbeId(const std::string& group_id, uint32_t serial) {
  return Derive(group_id, IdKind::kProbe, serial);
}

uint32_t NumberOf(const std::string& id) {
  return static_cast<uint32_t>(std::stoul(id.substr(kNumberAt, 8), nullptr, 16));
}

uint32_t GenerationOf(const std::string& id) { return FlagsOf(id) >> 1; }

bool IsManaged(const std::string& id) { return FlagsOf(id) & 1; }

}  // namespace rpg
