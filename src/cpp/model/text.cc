#include "model/text.h"

#include <cstdio>

namespace rpg {
namespace {

// Messages travel in gRPC trailers, which hold 8 kB by default.
constexpr size_t kLongestQuote = 80, kLongestList = 300;

std::string Printable(const std::string& text) {
  size_t end = std::min(text.size(), kLongestQuote);
  while (end < text.size() && end > 0 && (text[end] & 0xC0) == 0x80) --end;  // Whole characters.
  std::string shown = text.substr(0, end);
  for (char& c : shown) {
    if (static_cast<unsigned char>(c) < ' ' || c == 0x7F) c = '?';
  }
  return end < text.size() ? shown + "..." : shown;
}

template <typename Map, typename Show>
std::string Braced(const Map& map, Show show) {
  std::string text;
  for (const auto& [key, value] : map) {
    if (text.size() > kLongestList) return "{" + text + ", ...}";
    text += (text.empty() ? "" : ", ") + Printable(key) + ": " + show(value);
  }
  return "{" + text + "}";
}

}  // namespace

std::string Quoted(const std::string& text) { return "'" + Printable(text) + "'"; }

std::string Number(double value) {
  char text[32];
  std::snprintf(text, sizeof text, "%.14g", value);
  return text;
}

std::string Describe(const Amounts& amounts) { return Braced(amounts, Number); }

std::string Describe(const Labels& labels) { return Braced(labels, Printable); }

std::string Describe(Strategy strategy) {
  constexpr const char* kNames[] = {"PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"};
  return kNames[static_cast<int>(strategy)];
}

std::string Ranges(const std::vector<uint32_t>& indexes) {
  std::string text;
  for (size_t first = 0, last = 0; first < indexes.size(); first = ++last) {
    if (text.size() > kLongestList) return text + ", ...";
    while (last + 1 < indexes.size() && indexes[last + 1] == indexes[last] + 1) ++last;
    text += (text.empty() ? "" : ", ") + std::to_string(indexes[first]);
    if (last > first) text += "-" + std::to_string(indexes[last]);
  }
  return text;
}

std::string InvalidIndex(int64_t index, uint32_t next_index, bool draining,
                         const std::vector<uint32_t>& valid) {
  const bool known = index >= 0 && index < next_index;
  const char* why = !known     ? "the group never had it"
                    : draining ? "it is draining"
                               : "it was removed";
  return "Invalid bundle index " + std::to_string(index) + ": " + why + ". " +
         (valid.empty() ? "The group has no bundles."
                        : "The group's bundles are " + Ranges(valid) + ".");
}

}  // namespace rpg
