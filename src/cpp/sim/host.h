// The process around the core. It carries out effects in order, a Store holding back the rest,
// over a network that loses, repeats and delays replies. It can crash between any two effects.
#pragma once

#include <memory>

#include "core/core.h"
#include "sim/ledger.h"

namespace rpg::sim {

using Body = decltype(Request::body);

class Host {
 public:
  // Null means that the connection broke.
  using Callback = std::function<void(const Reply*)>;
  struct Call {
    std::shared_ptr<const Request> request;
    Callback callback;
  };

  Host(World& world, Gcs& gcs, Work& work, Ledger& ledger)
      : world_(world), gcs_(gcs), work_(work), ledger_(ledger) {}

  void Start();
  void Crash();
  // Null while the service is down.
  const Core* core() const { return core_.get(); }
  // Changes with every crash.
  uint64_t run() const { return run_; }

  // A request or another input has arrived.
  void Serve(Body body, Callback callback);
  void Step(const Input& input);
  void EndProcess(const std::string& worker_id) { Respond(0, ProcessDied{worker_id}); }
  void EndActor(const std::string& actor_id);
  // The caller of a WaitReady goes away, if there is one.
  void AbandonWait();

  const std::map<uint64_t, Call>& calls() const { return calls_; }
  bool idle() const { return outbox_.empty(); }
  // Groups that no table owns, and that a crashed service had been removing. Nothing stored names
  // them, so no later service can know that they have leaked.
  const std::set<std::string>& orphans() const { return orphans_; }

  std::function<void(const std::string& group_id)> on_publish;
  std::function<void()> on_crash;
  Tuning tuning;
  int64_t started_ms = 0;

 private:
  struct Queued {
    Effect effect;
    std::shared_ptr<const Request> cause;
    int64_t step_ms;
    Resources capacity;
  };

  void Step(const Input& input, std::shared_ptr<const Request> cause);
  void Later(int64_t delay_ms, std::function<void()> action);
  void SetAlarm();
  void Drain();
  void FinishStore();
  // Whether a request reaches the GCS.
  bool Reaches(uint64_t op);
  void Respond(uint64_t op, Input input, const std::string& about = "");

  void Do(const Store&) {}
  void Do(const Publish& publish) { on_publish(publish.group_id); }
  void Do(const Reply& reply);
  void Do(const CreateNative& create);
  void Do(const AwaitNative& await);
  void Do(const ReadNative& read);
  void Do(const RemoveNative& remove);
  void Do(const ReleaseLeak& leak);
  void Do(const ReadCluster& poll);
  void Do(const ReadActors& read);
  void Do(const KillActor& kill);
  void Do(const CheckProcesses& check);

  World& world_;
  Gcs& gcs_;
  Work& work_;
  Ledger& ledger_;
  std::unique_ptr<Core> core_;
  std::vector<Entry> journal_;
  std::deque<Queued> outbox_;
  bool storing_ = false;
  std::map<uint64_t, Call> calls_;
  std::map<std::string, uint64_t> latest_read_;
  std::set<std::string> removed_strays_, orphans_;
  uint64_t run_ = 0, last_call_ = 0;
  int64_t alarm_ms_ = kNever;
};

}  // namespace rpg::sim
