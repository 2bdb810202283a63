// Decides which submitters to ask the GCS about. News of a death normally comes unasked, so this
// asks only where there is a reason to, ever less often, and never about many at once.
#pragma once

#include "core/ray/cluster_cache.h"

namespace rpg {

class Liveness {
 public:
  Liveness(Context& context, const ClusterCache& cluster) : context_(context), cluster_(cluster) {}

  void Watch(const Process& process) { watched_.try_emplace(process.worker_id, Watched{process}); }
  void Forget(const std::string& worker_id) { watched_.erase(worker_id); }
  void On(const StreamChanged& stream);
  // Has every process checked once.
  void On(const DeathsMissed&);
  // Called about once a second, with the processes that a drain waits for.
  void Check(const std::set<std::string>& holders);

 private:
  // A stream from a machine that lost power stays open for minutes.
  enum class Reason { kNone, kHoldsADrain, kNoStream, kNoNode };
  struct Watched {
    Process process;
    Reason reason = Reason::kNone;
    bool missed = false;
    int64_t due_ms = kNever, pause_ms = 0;
  };

  Context& context_;
  const ClusterCache& cluster_;
  std::map<std::string, Watched> watched_;
  std::unordered_map<std::string, int> streams_;  // Open ones, by worker id.
};

}  // namespace rpg
