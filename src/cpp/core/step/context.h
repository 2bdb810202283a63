// What the parts of the core share during a step.
#pragma once

#include <cmath>
#include <limits>
#include <set>
#include <utility>

#include "core/step/effects.h"

namespace rpg {

constexpr int64_t kNever = std::numeric_limits<int64_t>::max();
// An effect with no answer after this long counts as failed. The host's deadlines are shorter.
constexpr int64_t kAnswerTimeoutMs = 15000;

// More than 30 years are for ever.
inline int64_t MsIn(double seconds) {
  return seconds > 1e9 ? kNever : static_cast<int64_t>(std::ceil(seconds * 1000));
}
inline int64_t MsUntil(int64_t deadline_ms, int64_t now_ms) {
  return deadline_ms == kNever ? kNever : deadline_ms - now_ms;
}

// The simulation makes these small, so that its runs reach them.
struct Tuning {
  // How many native groups wait in Ray's queue for bundles. See Line.
  size_t line_length = 100;
  // How long a batch may keep part of its room.
  int64_t gathering_ms = 120000;
  // How long free room is first kept for a batch. See Backfill.
  int64_t keeping_ms = 120000;
  // How many probes may ask for the same. See Probes.
  size_t equal_probes = 4;
  // How many nodes are looked at for victims in one pass over the batches, about.
  size_t looks_in_a_pass = 4000;
  // How many carrier ids a group has let go of before it reuses any. See IdPool.
  size_t ids_before_reuse = 32;
};

struct Context {
  Tuning tuning;
  int64_t now_ms = 0;
  // Names effects, and orders them against each other.
  uint64_t last_op = 0;
  std::vector<Effect> effects;
  // Groups with changes that are not yet stored, and with news for subscribers.
  std::set<std::string> unstored, unpublished;
  // Bundles that yield or move and have had an event, by group id and index.
  std::set<std::pair<std::string, uint32_t>> changed_victims;
  // Whether this step stores before its effects. A service that has been replaced finds out when
  // it stores, so this is also set before anything is destroyed.
  bool must_store = false;

  // For the history: this step's decisions so far, and what they now go back to.
  std::vector<Decision> decisions;
  std::optional<Cause> cause;

  template <typename Action>
  void Because(Cause why, Action action) {
    auto outer = std::exchange(cause, std::move(why));
    action();
    cause = std::move(outer);
  }
  Decision& Decide(Event event, Party group = {}) {
    must_store = true;
    return decisions.emplace_back(
        Decision{event, now_ms, std::move(group), cause.value_or(Cause{})});
  }
  uint64_t NextOp() { return ++last_op; }
  template <typename Body>
  void Answer(uint64_t call, Body body) {
    Reply reply{call};
    Reply::EachField(reply, [&](const char*, auto& field) {
      if constexpr (std::is_same_v<decltype(field), std::optional<Body>&>) field = std::move(body);
    });
    effects.push_back(std::move(reply));
  }
  void Refuse(uint64_t call, Refusal refusal, std::string message) {
    effects.push_back(Reply{call, refusal, std::move(message)});
  }
};

}  // namespace rpg
