#include "model/selector.h"

#include <algorithm>
#include <string_view>

namespace rpg {
namespace {

bool IsAlphanumeric(char c) {
  return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

bool IsWord(std::string_view word, size_t longest) {
  return !word.empty() && word.size() <= longest && IsAlphanumeric(word.front()) &&
         IsAlphanumeric(word.back()) && std::all_of(word.begin(), word.end(), [](char c) {
           return IsAlphanumeric(c) || c == '_' || c == '.' || c == '-';
         });
}

bool Admits(const Condition& condition, const std::string& value) {
  return (condition.values.count(value) != 0) != condition.negated;
}

}  // namespace

bool IsLabelKey(const std::string& key) {
  const size_t slash = key.rfind('/');
  if (slash == std::string::npos) return IsWord(key, 63);
  return IsWord(key.substr(0, slash), 253) && IsWord(key.substr(slash + 1), 63);
}

std::optional<Condition> ParseCondition(const std::string& text) {
  if (text.empty()) return Condition{false, {""}};
  Condition condition;
  std::string_view rest = text;
  if (rest.front() == '!') {
    condition.negated = true;
    rest.remove_prefix(1);
  }
  const bool list = rest.substr(0, 3) == "in(" && rest.back() == ')';
  if (list) rest = rest.substr(3, rest.size() - 4);
  while (true) {
    const size_t comma = list ? rest.find(',') : std::string_view::npos;
    if (!IsWord(rest.substr(0, comma), 63)) return std::nullopt;
    condition.values.emplace(rest.substr(0, comma));
    if (comma == std::string_view::npos) return condition;
    rest.remove_prefix(comma + 1);
    if (!rest.empty() && rest.front() == ' ') rest.remove_prefix(1);
  }
}

Selector::Selector(const Labels& written) {
  for (const auto& [key, text] : written) {
    conditions_[key] = ParseCondition(text).value_or(Condition{});
  }
}

void Selector::Narrow(const std::string& key, const Condition& condition) {
  auto [it, added] = conditions_.emplace(key, condition);
  if (added) return;
  Condition& mine = it->second;
  if (mine.negated && condition.negated) {
    mine.values.insert(condition.values.begin(), condition.values.end());
    return;
  }
  Condition both;
  for (const auto& value : (mine.negated ? condition : mine).values) {
    if (Admits(mine, value) && Admits(condition, value)) both.values.insert(value);
  }
  mine = both;
}

void Selector::Narrow(const Selector& other) {
  for (const auto& [key, condition] : other.conditions_) Narrow(key, condition);
}

bool Selector::Matches(const Labels& labels) const {
  for (const auto& [key, condition] : conditions_) {
    auto it = labels.find(key);
    if (it == labels.end() ? !condition.negated : !Admits(condition, it->second)) return false;
  }
  return true;
}

bool Selector::Satisfiable() const {
  return std::all_of(conditions_.begin(), conditions_.end(), [](const auto& entry) {
    return entry.second.negated || !entry.second.values.empty();
  });
}

const std::set<std::string>* Selector::OnlyValues(const std::string& key) const {
  auto it = conditions_.find(key);
  return it == conditions_.end() || it->second.negated ? nullptr : &it->second.values;
}

Labels Selector::Written() const {
  Labels written;
  for (const auto& [key, condition] : conditions_) {
    std::string list;
    for (const auto& value : condition.values) list += (list.empty() ? "" : ",") + value;
    if (condition.values.size() > 1) list = "in(" + list + ")";
    if (!condition.values.empty()) written[key] = (condition.negated ? "!" : "") + list;
  }
  return written;
}

}  // namespace rpg
