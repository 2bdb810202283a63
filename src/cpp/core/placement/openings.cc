#include "core/placement/openings.h"

namespace rpg {

void Openings::Shift(const Footprint& wanted, const Footprint& coming, int sign) {
  for (const auto& [node_id, amounts] : wanted) by_node_[node_id].wanted.Add(amounts, sign);
  for (const auto& [node_id, amounts] : coming) by_node_[node_id].coming.Add(amounts, sign);
  for (const Footprint* changed : {&wanted, &coming}) {
    for (const auto& [node_id, amounts] : *changed) {
      ++version_;
      const Opening& opening = by_node_[node_id];
      const Resources aside = opening.wanted.Beyond(opening.coming);
      const std::string id = "opening " + node_id;
      aside.empty() ? cluster_.Cancel(id) : cluster_.Plan(id, {{node_id, aside}});
      if (opening.wanted.empty() && opening.coming.empty()) by_node_.erase(node_id);
    }
  }
}

Footprint Openings::Surplus() const {
  Footprint surplus;
  for (const auto& [node_id, opening] : by_node_) {
    Resources more = opening.coming.Beyond(opening.wanted);
    if (!more.empty()) surplus.emplace_hint(surplus.end(), node_id, std::move(more));
  }
  return surplus;
}

}  // namespace rpg
