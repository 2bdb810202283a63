// Ray's label selectors: "a", "!a", "in(a,b)" and "!in(a,b)", by label.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

namespace rpg {

using Labels = std::map<std::string, std::string>;

// The label that every node has, with its id as the value.
inline constexpr char kNodeIdLabel[] = "ray.io/node-id";

struct Condition {
  bool negated = false;
  std::set<std::string> values;
};

bool IsLabelKey(const std::string& key);
// Nothing if the text is not in Ray's syntax.
std::optional<Condition> ParseCondition(const std::string& text);

class Selector {
 public:
  Selector() = default;
  // Takes a selector that has passed validation.
  explicit Selector(const Labels& written);

  // Also requires `condition` of the label `key`.
  void Narrow(const std::string& key, const Condition& condition);
  void Narrow(const Selector& other);

  bool empty() const { return conditions_.empty(); }
  bool Matches(const Labels& labels) const;
  // False if it contradicts itself, so that no node could ever match.
  bool Satisfiable() const;
  Labels Written() const;
  // The only values that the label may have, or null if it may have any number of others.
  const std::set<std::string>* OnlyValues(const std::string& key) const;

 private:
  std::map<std::string, Condition> conditions_;
};

}  // namespace rpg
