// What every part of a simulation shares: the dice, the clock and the verdict.
#pragma once

#include <cstdint>
#include <cstdio>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace rpg::sim {

// SplitMix64. The standard distributions differ between libraries, and a seed must replay anywhere.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t Next() {
    uint64_t z = state_ += 0x9E3779B97F4A7C15;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
    return z ^ (z >> 31);
  }
  int64_t Between(int64_t least, int64_t most) { return least + Next() % (most - least + 1); }
  bool Chance(double p) { return static_cast<double>(Next() >> 11) * 0x1p-53 < p; }
  template <typename T>
  T Pick(const std::vector<T>& options) {
    return options[Next() % options.size()];
  }
  std::string Hex(size_t digits) {
    std::string text(digits, '0');
    for (char& c : text) c = "0123456789abcdef"[Next() & 15];
    return text;
  }

 private:
  uint64_t state_;
};

// How unkind a run is. Each seed draws its own, since some bugs hide when every fault is on.
struct Weather {
  double crash = 0;  // Before each effect.
  double loss = 0, repeat = 0, lateness = 0;
  int64_t latency_ms = 2;
  int64_t phase_ms = 2;  // The longest that the GCS spends on preparing, or on committing.
};

class World {
 public:
  World(uint64_t seed, bool tracing) : random(seed), tracing_(tracing) {}

  int64_t now() const { return now_ms_; }
  void After(int64_t delay_ms, std::function<void()> action) {
    agenda_.emplace(now_ms_ + delay_ms, std::move(action));
  }
  void RunFor(int64_t duration_ms) {
    const int64_t end_ms = now_ms_ + duration_ms;
    while (failure_.empty() && !agenda_.empty() && agenda_.begin()->first <= end_ms) {
      auto next = agenda_.extract(agenda_.begin());
      now_ms_ = next.key();
      next.mapped()();
    }
    if (failure_.empty()) now_ms_ = end_ms;
  }

  // How long a message takes.
  int64_t Latency() {
    if (!random.Chance(weather.lateness)) return random.Between(1, weather.latency_ms);
    return random.Between(1, random.Pick<int64_t>({50, 50, 500, 500, 3000, 20000}));
  }

  // Ends the run. The first reason stands.
  void Fail(const std::string& why) {
    if (failure_.empty()) failure_ = "at " + std::to_string(now_ms_ - kStartMs) + " ms: " + why;
  }
  const std::string& failure() const { return failure_; }

  // Counts something rare, so that a test can tell that runs still reach it.
  void Note(const char* what, const std::string& detail = "") {
    ++notes[what];
    if (tracing_) Trace(std::string("** ") + what + " " + detail);
  }
  bool tracing() const { return tracing_; }
  void Trace(const std::string& line) const {
    std::printf("%7lld %s\n", static_cast<long long>(now_ms_ - kStartMs), line.c_str());
  }

  Random random;
  Weather weather;
  std::map<std::string, uint64_t> notes;

 private:
  static constexpr int64_t kStartMs = 1700000000000;

  bool tracing_;
  int64_t now_ms_ = kStartMs;
  std::multimap<int64_t, std::function<void()>> agenda_;
  std::string failure_;
};

}  // namespace rpg::sim
