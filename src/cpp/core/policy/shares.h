// Works out each queue's share of the capacity.
#pragma once

#include "core/state/queues.h"

namespace rpg {

// Of each named resource, a queue first gets its demand up to its guarantee, in proportion to the
// guarantees if the capacity is short. The rest goes to the higher priorities first, and among
// equals by weight. This does nothing if the shares are current.
void ShareOut(Queues& queues);

}  // namespace rpg
