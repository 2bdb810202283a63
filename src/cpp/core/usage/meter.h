// Adds up what each group holds over time, from a look about once a second.
#pragma once

#include "core/usage/usage.h"

namespace rpg {

class Meter {
 public:
  Meter(const Context& context, const Groups& groups, const Usage& usage)
      : context_(context), groups_(groups), usage_(usage) {}

  void OnReading();
  // The usage since this was last called.
  UsageRecord Take();

 private:
  // Counts what is held now as held since the last look.
  void Look();
  Resources IdleIn(const Group& group) const;

  const Context& context_;
  const Groups& groups_;
  const Usage& usage_;
  int64_t looked_ms_ = kNever;
  std::map<std::tuple<std::string, std::string, std::string>, UsageRow> rows_;
};

}  // namespace rpg
