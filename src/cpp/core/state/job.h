// A job that has settings of its own: its groups, and what they add up to.
#pragma once

#include "core/state/queues.h"

namespace rpg {

struct Job {
  // The live ones. The first has the job's settings, and is among the others.
  std::string work_group_id;
  std::set<std::string> group_ids{};
  Amounts limit{};
  // By blocked tasks that keep their bundles. It is not stored: the broker repeats it.
  Resources lent{};
  // As in an Account. The second has all that would be charged if nothing had to wait.
  Resources charged{}, wanted{};

  void Shift(const Resources& resources, const Charge& before, const Charge& after) {
    charged.Add(resources, after.charged - before.charged);
    wanted.Add(resources, (after.charged || after.demand) - (before.charged || before.demand));
  }

  // A resource of `asked` in which `total` is above the limit. Empty if there is none.
  std::string Exceeded(const Resources& asked, const Resources& total) const {
    for (const auto& [name, most] : limit) {
      if (asked.Get(name) > 0 && total.Get(name) - lent.Get(name) > Resources::UnitsIn(most))
        return name;
    }
    return "";
  }
};

}  // namespace rpg
