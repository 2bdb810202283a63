#include "model/shapes.h"

#include <algorithm>
#include <utility>

namespace rpg {
namespace {

size_t ValuesIn(const Part& part) {
  size_t values = 0;
  for (const auto& [key, text] : part.label_selector) {
    values += 1 + std::count(text.begin(), text.end(), ',');
  }
  return values;
}

size_t Portions(size_t amount, size_t portion) { return (amount + portion - 1) / portion; }

}  // namespace

size_t SelectorBytes(const BundleSpec& spec) {
  size_t bytes = 0;
  for (const Part& part : spec.parts) {
    for (const auto& [key, text] : part.label_selector) bytes += key.size() + text.size();
  }
  return bytes;
}

size_t LargeSelectorBytes(const BundleSpec& spec) {
  const size_t bytes = SelectorBytes(spec);
  return bytes > kSmallSelectorBytes ? bytes : 0;
}

size_t SharedWeight(const BundleSpec& spec) {
  constexpr size_t kLeastBytesForAValue = 56;
  const size_t bytes = LargeSelectorBytes(spec);
  if (bytes == 0) return 0;
  size_t values = 0;
  for (const Part& part : spec.parts) values += ValuesIn(part);
  return std::max(bytes, kLeastBytesForAValue * values);
}

size_t OwnWeight(const BundleSpec& spec) {
  const bool shares_selectors = LargeSelectorBytes(spec) > 0;
  size_t weight = 0;
  for (const Part& part : spec.parts) {
    size_t name_bytes = 0;
    for (const auto& [name, amount] : part.resources) name_bytes += name.size();
    const size_t entries = part.resources.size() + (shares_selectors ? 0 : ValuesIn(part));
    weight += std::max(Portions(entries, 4), Portions(name_bytes, 128));
  }
  return weight;
}

BundleSpec WithoutSelectors(const BundleSpec& spec) {
  BundleSpec brief{{}, spec.strategy};
  for (const Part& part : spec.parts) brief.parts.push_back({part.resources, {}});
  return brief;
}

void ShareShapes(std::vector<BundleRecord>& records, std::vector<BundleSpec>& shapes) {
  struct Shared {
    std::shared_ptr<const BundleSpec> whole, brief;
    uint32_t position = 0;
  };
  std::map<const BundleSpec*, Shared, BySpec> shared;
  for (BundleRecord& record : records) {
    if (record.spec == nullptr || LargeSelectorBytes(*record.spec) == 0) continue;
    Shared& each = shared[record.spec.get()];
    if (each.position == 0) {
      shapes.push_back(*record.spec);
      each = {record.spec, std::make_shared<const BundleSpec>(WithoutSelectors(*record.spec)),
              static_cast<uint32_t>(shapes.size())};
    }
    record.spec = each.brief;
    record.shape = each.position;
  }
}

bool RestoreShapes(std::vector<BundleRecord>& records, std::vector<BundleSpec>& shapes) {
  std::vector<std::shared_ptr<const BundleSpec>> whole;
  for (auto& spec : std::exchange(shapes, {})) {
    whole.push_back(std::make_shared<const BundleSpec>(std::move(spec)));
  }
  for (BundleRecord& record : records) {
    if (record.shape > whole.size()) return false;
    if (record.shape != 0) record.spec = whole[std::exchange(record.shape, 0) - 1];
  }
  return true;
}

}  // namespace rpg
