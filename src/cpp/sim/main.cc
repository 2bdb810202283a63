// simulate [--seeds N] [--first S] [--large | --contests] [--queues] [--jobs] [--trace]
// [--keep-going]
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "sim/simulation.h"

namespace {

// A signal handler can be given nothing, and can build nothing.
char last_words[256];
size_t last_words_size = 0;

void OnCrash(int) { _exit(write(STDOUT_FILENO, last_words, last_words_size) < 0 ? 2 : 1); }

bool ParseNumber(const char* text, uint64_t& number) {
  char* end = nullptr;
  number = std::strtoull(text, &end, 10);
  return *text >= '0' && *text <= '9' && *end == '\0';
}

}  // namespace

int main(int argc, char** argv) {
  uint64_t seeds = 1000, first = 1;
  bool keep_going = false;
  rpg::sim::Options options;
  for (int i = 1; i < argc; ++i) {
    const std::string flag = argv[i];
    if (flag == "--large") {
      options.large = true;
    } else if (flag == "--contests") {
      options.contests = true;
    } else if (flag == "--queues") {
      options.queues = true;
    } else if (flag == "--jobs") {
      options.jobs = true;
    } else if (flag == "--trace") {
      options.trace = true;
    } else if (flag == "--keep-going") {
      keep_going = true;
    } else if ((flag != "--seeds" && flag != "--first") || ++i == argc ||
               !ParseNumber(argv[i], flag == "--seeds" ? seeds : first)) {
      std::fputs(
          "usage: simulate [--seeds N] [--first S] [--large | --contests] [--queues] [--jobs] "
          "[--trace] [--keep-going]\n",
          stderr);
      return 2;
    }
  }
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  for (int signal : {SIGSEGV, SIGABRT, SIGFPE, SIGBUS}) std::signal(signal, OnCrash);

  const auto started = std::chrono::steady_clock::now();
  std::map<std::string, uint64_t> notes;
  uint64_t failures = 0;
  for (uint64_t seed = first; seed - first < seeds; ++seed) {
    const auto verdict = [&](const std::string& why) {
      return "seed " + std::to_string(seed) + " failed " + why +
             "\n  replay: " + rpg::sim::ReplayCommand(seed, options) + "\n";
    };
    last_words_size = verdict("with a crash").copy(last_words, sizeof last_words);
    const rpg::sim::Result result = rpg::sim::Simulate(seed, options);
    for (const auto& [what, count] : result.notes) notes[what] += count;
    if (result.failure.empty()) continue;
    std::fputs(verdict(result.failure).c_str(), stdout);
    if (!keep_going) return 1;
    ++failures;
  }
  for (const auto& [what, count] : notes) {
    std::printf("%12s  %s\n", std::to_string(count).c_str(), what.c_str());
  }
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - started;
  std::printf("%s of %s seeds passed in %.1f s\n", std::to_string(seeds - failures).c_str(),
              std::to_string(seeds).c_str(), took.count());
  const std::string too_often = options.large ? "" : rpg::sim::OverItsCeiling(notes, seeds);
  if (!too_often.empty()) std::printf("This is over its ceiling: %s\n", too_often.c_str());
  return failures == 0 && too_often.empty() ? 0 : 1;
}
