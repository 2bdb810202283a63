// Chooses bundles for any-bundle actors, because only the service sees every process's actors.
#pragma once

#include "core/usage/actors.h"

namespace rpg {

class Claims {
 public:
  Claims(Context& context, Groups& groups, Loads& loads, Actors& actors)
      : context_(context), groups_(groups), loads_(loads), actors_(actors) {}

  // Advance answers the call: at once, or after waiting a moment for a dying actor to make room.
  void Add(uint64_t call, const ClaimBundle& request);
  void Advance();
  int64_t NextWake() const { return waiting_.empty() ? kNever : waiting_.front().deadline_ms; }

 private:
  struct Claim {
    uint64_t call;
    ClaimBundle request;
    int64_t deadline_ms;
  };

  bool TryAnswer(const Claim& claim);
  // The best bundle that the request allows. One is full if its devices have no room.
  std::optional<Choice> Choose(const Group& group, const ClaimBundle& request);

  Context& context_;
  Groups& groups_;
  Loads& loads_;
  Actors& actors_;
  std::vector<Claim> waiting_;
};

}  // namespace rpg
