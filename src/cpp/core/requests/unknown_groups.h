// Holds reads of groups that no table has. Such a group was removed long ago, or its anchor exists
// and its CreateGroup is still on the way. Only Ray can say which, and a view that has been told
// "removed" believes it for good.
#pragma once

#include <utility>

#include "core/step/context.h"
#include "core/step/inputs.h"

namespace rpg {

class UnknownGroups {
 public:
  using Calls = std::map<uint64_t, GetGroup>;

  explicit UnknownGroups(Context& context) : context_(context) {}

  // Answers the call if the anchor turns out to be gone.
  void Hold(uint64_t call, const GetGroup& request);
  // The group has been created, so its calls are the caller's to answer.
  Calls Take(const std::string& group_id);

  void On(const Abandon& abandon);
  void On(const NativeInfo& seen);
  void On(const Failed& failed);
  void Advance();
  int64_t NextWake() const;

 private:
  struct Lookup {
    Calls calls;
    uint64_t op = 0;
    int64_t due_ms = 0;
  };

  void OnRead(uint64_t op, bool gone);

  Context& context_;
  std::map<std::string, Lookup> lookups_;
};

}  // namespace rpg
