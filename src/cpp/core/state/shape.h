// A bundle's spec, parsed once and shared by the bundles that have it.
#pragma once

#include "model/records.h"

namespace rpg {

// Something that goes on one node.
struct Piece {
  Resources resources;
  Selector selector;
};

struct Shape {
  explicit Shape(BundleSpec from) : spec(std::move(from)) {
    for (const auto& part : spec.parts) {
      parts.push_back({Resources::Requested(part.resources), Selector(part.label_selector)});
      whole.resources.Add(parts.back().resources);
      whole.selector.Narrow(parts.back().selector);
    }
  }

  BundleSpec spec;
  std::vector<Piece> parts;
  Piece whole;
};

}  // namespace rpg
