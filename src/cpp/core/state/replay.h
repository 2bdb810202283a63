// Rebuilds the tables from the journal.
#pragma once

#include "core/state/group.h"

namespace rpg {

// Applies a stored entry, or says what is wrong with it. After an error the tables are unusable.
std::string Replay(const Entry& entry, Context& context, Groups& groups, Cordons& cordons,
                   Queues& queues);

}  // namespace rpg
