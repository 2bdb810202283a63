// Answers the requests about queues and usage.
#pragma once

#include "core/lifecycle/lifecycle.h"
#include "core/usage/meter.h"

namespace rpg {

// Each says why the queues refuse the request, if they do.
std::string CheckQueueExists(const Queues& queues, const Sharing& sharing);
std::string CheckChangeOfQueue(Queues& queues, const std::vector<Group*>& groups,
                               const Sharing& changes);
std::string CheckTransferToQueue(const Group& from, const Group& to, const Resources& resources);

class QueueHandler : SchedulerPart {
 public:
  QueueHandler(const SchedulerPart& shared, Journal& journal, Admission& admission,
               Lifecycle& lifecycle, Meter& meter)
      : SchedulerPart(shared),
        journal_(journal),
        admission_(admission),
        lifecycle_(lifecycle),
        meter_(meter) {}

  // Whether the capacity is known, on which shares and the default queue's guarantee depend.
  bool CanJudge() const { return cluster_.NewerThan(0); }
  bool AnySet() const { return !queues_.empty(); }
  void Handle(uint64_t call, const SetQueues& request);
  void Handle(uint64_t call, const ListQueues&) { context_.Answer(call, Listing()); }
  void Handle(uint64_t call, const TakeUsage&) { context_.Answer(call, meter_.Take()); }

 private:
  std::string CheckRemovals(const std::vector<Queue>& queues) const;
  void Replace(std::vector<Queue> queues);
  void DecideOnChanges(const std::vector<Queue>& before);
  QueuesReply Listing();

  Journal& journal_;
  Admission& admission_;
  Lifecycle& lifecycle_;
  Meter& meter_;
};

}  // namespace rpg
