#include "core/requests/checks.h"

#include "model/text.h"

namespace rpg {

Group* FindLiveGroup(Context& context, Groups& groups, uint64_t call, const std::string& group_id) {
  Group* group = FindGroup(groups, group_id);
  if (group != nullptr && !group->removed() && !group->record().closing) return group;
  if (KindOf(group_id) == IdKind::kAnchor) {
    context.Refuse(call, Refusal::kGroupRemoved,
                   "The placement group " + group_id + " was removed. Create another.");
  } else {
    context.Refuse(call, Refusal::kInvalidArgument, "Invalid group_id " + Quoted(group_id) + ".");
  }
  return nullptr;
}

bool AdmitProcess(Context& context, uint64_t call, const Process& process) {
  if (process.worker_id.empty() || (IsHex(process.worker_id, 56) && IsHex(process.node_id, 56))) {
    return true;
  }
  context.Refuse(call, Refusal::kInvalidArgument, "Invalid process: its ids must be in hex.");
  return false;
}

void RefuseIndex(Context& context, uint64_t call, Group& group, int64_t index) {
  context.Refuse(call, Refusal::kInvalidIndex,
                 InvalidIndex(index, group.record().next_index, group.FindLive(index) != nullptr,
                              group.WorkingIndexes()));
}

}  // namespace rpg
