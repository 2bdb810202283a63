// Checks that several requests share. One that fails has refused the call.
#pragma once

#include "core/state/group.h"

namespace rpg {

// Null unless the group exists and is not removed.
Group* FindLiveGroup(Context& context, Groups& groups, uint64_t call, const std::string& group_id);
bool AdmitProcess(Context& context, uint64_t call, const Process& process);
void RefuseIndex(Context& context, uint64_t call, Group& group, int64_t index);

}  // namespace rpg
