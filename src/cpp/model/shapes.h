// How large a bundle's spec is, and how records share a large one.
//
// A label selector can name a thousand nodes, and thousands of bundles can have it. So a list of
// records that is stored or sent has each large spec once, beside it. A record then has only its
// resources, and the position of the whole spec.
#pragma once

#include "model/records.h"

namespace rpg {

// Selectors of up to this many bytes stay in each record, and count against no shared limit.
constexpr size_t kSmallSelectorBytes = 256;

size_t SelectorBytes(const BundleSpec& spec);
// The same, or zero if they are small.
size_t LargeSelectorBytes(const BundleSpec& spec);
// What a spec counts for against the limits, which follow the memory that it takes. Large selectors
// are shared, and count in bytes. All else is in each record, and counts in ordinary bundles.
size_t SharedWeight(const BundleSpec& spec);
size_t OwnWeight(const BundleSpec& spec);
BundleSpec WithoutSelectors(const BundleSpec& spec);

// Orders pointers by the specs that they point to.
struct BySpec {
  bool operator()(const BundleSpec* a, const BundleSpec* b) const { return a != b && *a < *b; }
};

void ShareShapes(std::vector<BundleRecord>& records, std::vector<BundleSpec>& shapes);
// Undoes that. False if a record names a shape that is not there.
bool RestoreShapes(std::vector<BundleRecord>& records, std::vector<BundleSpec>& shapes);

}  // namespace rpg
