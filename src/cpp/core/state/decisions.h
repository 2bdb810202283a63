// Says what each change to a bundle's record amounts to, for the history.
#pragma once

#include "core/step/context.h"
#include "model/records.h"

namespace rpg {

// Adds a decision to this step's, if the change is one.
void DecideOnChange(Context& context, const GroupRecord& group, const BundleRecord& before,
                    const BundleRecord& after);

// For actors that turn out to have been in a carrier which their bundle has lost or given up.
Decision& DecideOnEnd(Context& context, const GroupRecord& group, const BundleRecord& record);

inline bool EndsWork(Event event) { return event >= Event::kPreempted && event <= Event::kLost; }

// Those that differ only in their bundles and actors become one.
std::vector<Decision> Merged(std::vector<Decision> decisions);

}  // namespace rpg
