// A bundle's spec, parsed once and shared by the bundles that have it.
#pragma once

#include "model/shapes.h"

namespace rpg {

// Something that goes on one node.
struct Piece {
  Resources resources;
  Selector selector;
};

struct Shape {
  explicit Shape(BundleSpec from) : spec(std::move(from)), shared_weight(SharedWeight(spec)) {
    for (const auto& part : spec.parts) {
      parts.push_back({Resources::Requested(part.resources), Selector(part.label_selector)});
      if (spec.parts.size() == 1) break;
      together_.resources.Add(parts.back().resources);
      together_.selector.Narrow(parts.back().selector);
    }
    if (shared_weight > 0) brief = std::make_shared<const Shape>(WithoutSelectors(spec));
  }

  // All its parts on one node.
  const Piece& whole() const { return parts.size() == 1 ? parts[0] : together_; }

  bool AllowsOtherNodes(const std::set<std::string>& node_ids) const {
    return std::all_of(parts.begin(), parts.end(), [&](const Piece& part) {
      Selector selector = part.selector;
      selector.Narrow(kNodeIdLabel, {true, node_ids});
      return selector.Satisfiable();
    });
  }

  BundleSpec spec;
  size_t shared_weight;
  std::vector<Piece> parts;
  // Only if its selectors are large: what is kept of it where a bundle is only remembered.
  std::shared_ptr<const Shape> brief;

 private:
  Piece together_;
};

}  // namespace rpg
