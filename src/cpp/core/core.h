// The service's state machine. It has no clock, thread or I/O: the host passes in one input and
// the time, and gets back what to do.
//
// The host's side of the contract:
//  - Call Load once, before the first Step.
//  - Carry out effects in order, except that a Store holds back everything after it until it is
//    durable. The others need only be started in order.
//  - Never pass a time that is earlier than the last. It is wall-clock time, because a drain's
//    deadline outlives the process.
//  - Call Step, with Tick if nothing else has happened, no later than NextWake.
//  - If a Store finds that another service has taken over, stop.
#pragma once

#include "core/ray/stray_cleaner.h"
#include "core/requests/router.h"
#include "core/scheduler/cycle.h"

namespace rpg {

class Core {
 public:
  // `seed` must differ between runs.
  explicit Core(uint64_t seed, Tuning tuning = {}) : natives_(context_, seed) {
    context_.tuning = tuning;
  }
  Core(const Core&) = delete;
  Core& operator=(const Core&) = delete;

  // Takes the journal, oldest entry first. Returns what is wrong with it, if anything is, and
  // then the core must not be used.
  std::string Load(int64_t now_ms, const std::vector<Entry>& journal);
  std::vector<Effect> Step(int64_t now_ms, const Input& input);
  int64_t NextWake() const;

  const Groups& groups() const { return groups_; }
  const Resources& capacity() const { return queues_.capacity(); }

 private:
  // Each passes an input to the parts that it concerns.
  void On(const Tick& tick) { router_.On(tick); }
  void On(const Request& request) { router_.On(request); }
  void On(const Abandon& abandon) { router_.On(abandon); }
  void On(const Report& report) { usage_.submitters().On(report); }
  void On(const StreamChanged& stream) { usage_.submitters().On(stream); }
  void On(const ProcessDied& died) { usage_.submitters().On(died); }
  void On(const DeathsMissed& missed) { usage_.On(missed); }
  void On(const Done& done) { natives_.On(done); }
  void On(const Failed& failed);
  void On(const NativeInfo& info);
  void On(const ClusterReading& reading);
  void On(const ActorList& list);
  // Has every part act on what is now true, until none has more to do.
  void Settle();

  // Each part uses only parts that are listed before it. docs/architecture.md has a map.
  Context context_;
  Queues queues_;
  Groups groups_;
  Cordons cordons_;
  Homes homes_;
  Receipts receipts_{context_};
  Journal journal_{context_, groups_, receipts_, cordons_, queues_};
  ClusterCache cluster_{context_};
  ClusterPoller poller_{context_, cluster_};
  NativeGroups natives_;
  StrayCleaner strays_{context_, natives_};
  Batches batches_{context_};
  const SchedulerPart shared_{context_, groups_, cluster_, natives_, batches_, queues_};
  Placer placer_{shared_, homes_};
  Usage usage_{context_, groups_, homes_, cluster_};
  Meter meter_{context_, groups_, usage_};
  Lifecycle lifecycle_{context_, groups_, queues_, journal_, natives_, placer_, usage_};
  Candidates candidates_{shared_, placer_.reservations(), usage_};
  Yields yields_{context_, placer_, usage_, lifecycle_};
  Preemptions preemptions_{shared_, placer_, candidates_, yields_};
  Backfill backfill_{shared_};
  Cycle cycle_{shared_, placer_, candidates_, preemptions_, yields_, backfill_, usage_.actors()};
  NodeDrains node_drains_{shared_, cordons_, journal_, usage_, lifecycle_, yields_};
  UnknownGroups unknown_{context_};
  ReadHandler reads_{context_, groups_,  homes_, cluster_,     poller_,
                     natives_, batches_, usage_, preemptions_, unknown_};
  ResizeHandler resizes_{context_,   groups_,     queues_,  receipts_, journal_,
                         cluster_,   poller_,     natives_, placer_,   usage_,
                         lifecycle_, candidates_, yields_,  backfill_, reads_};
  QueueHandler queue_handler_{shared_, journal_, placer_.admission(), lifecycle_, meter_};
  JobHandler job_handler_{shared_, placer_.precedence(), usage_};
  Router router_{context_, groups_,      usage_,         reads_,
                 resizes_, node_drains_, queue_handler_, job_handler_};
};

}  // namespace rpg
