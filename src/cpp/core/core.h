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

#include "core/occupancy.h"
#include "core/strangers.h"
#include "core/surveyor.h"

namespace rpg {

class Core {
 public:
  // `seed` must differ between runs.
  explicit Core(uint64_t seed) : natives_(context_, seed) {}
  Core(const Core&) = delete;
  Core& operator=(const Core&) = delete;

  // Takes the journal, oldest entry first. Returns what is wrong with it, if anything is, and
  // then the core must not be used.
  std::string Load(int64_t now_ms, const std::vector<Entry>& journal);
  std::vector<Effect> Step(int64_t now_ms, const Input& input);
  int64_t NextWake() const;

  const Groups& groups() const { return groups_; }

 private:
  struct Held {
    uint64_t call;
    std::variant<GetGroup, WaitReady, UseBundle, RemoveGroup, Explain> request;
    uint64_t since_op = 0;
  };

  // Requests that change a table, in resizing.cc.
  void Handle(uint64_t call, const CreateGroup& request);
  void Handle(uint64_t call, const AddBundles& request);
  void Handle(uint64_t call, const RemoveBundles& request);
  void Handle(uint64_t call, const Resize& request);
  void Handle(uint64_t call, const RemoveGroup& request);
  template <typename Resizing>
  Group* Admit(uint64_t call, const Resizing& request);
  bool AdmitManager(uint64_t call, const Group& group, const std::string& manager);
  bool AdmitGrowth(uint64_t call, const Group& group, size_t count);
  bool AdmitDrain(uint64_t call, double timeout_s);
  void AddBatch(Group& group, const std::vector<BundleSpec>& specs);
  std::vector<uint32_t> ChooseSurplus(Group& group, const std::set<uint32_t>& indexes,
                                      size_t count);
  std::vector<uint32_t> Shrink(Group& group, const std::vector<uint32_t>& indexes, double drain_s);
  void RemoveNow(Group& group, Bundle& bundle);
  void Dissolve(Group& group);
  void Acknowledge(uint64_t call, Group& group, Receipt receipt, uint64_t since);
  void Repeat(uint64_t call, const Group* group, const Receipt& receipt, uint64_t since);

  // Requests that read or wait, in reading.cc. Serve returns false to be tried again later.
  void Handle(uint64_t call, const GetGroup& request);
  void Handle(uint64_t call, const ListGroups& request);
  void Handle(uint64_t call, const WaitReady& request);
  void Handle(uint64_t call, const UseBundle& request);
  void Handle(uint64_t call, const ClaimBundle& request);
  void Handle(uint64_t call, const Explain& request);
  void Hold(const std::string& group_id, Held held);
  void ServeHeld(const std::string& group_id);
  bool Serve(const Held& held, Group& group, const GetGroup& request);
  bool Serve(const Held& held, Group& group, const WaitReady& request);
  bool Serve(const Held& held, Group& group, const UseBundle& request);
  bool Serve(const Held& held, Group& group, const RemoveGroup& request);
  bool Serve(const Held& held, Group& group, const Explain& request);
  Group* FindLiveGroup(uint64_t call, const std::string& group_id);
  bool AdmitProcess(uint64_t call, const Process& process);
  void RefuseIndex(uint64_t call, Group& group, int64_t index);

  // The step itself, in core.cc.
  void On(const Tick&);
  void On(const Request& request);
  void On(const Abandon& abandon);
  void On(const Failed& failed);
  void On(const Picture& picture);
  void On(const Done& done) { natives_.On(done); }
  void On(const NativeSeen& seen);
  void On(const ActorsSeen& seen);
  template <typename News>
  void On(const News& news) {
    occupancy_.On(news);
  }
  bool MustWait(const Request& request) const;
  void Anchor(const Group& group);
  void Settle();
  void EndDrains();
  void ForgetOldGroups();
  void Remember(Receipt receipt);
  Entry TakeEntry();

  Context context_;
  Groups groups_;
  Cluster cluster_{context_};
  Natives natives_;
  Placer placer_{context_, groups_, cluster_, natives_};
  Occupancy occupancy_{context_, groups_};
  Surveyor surveyor_{context_, cluster_, natives_, placer_};
  Strangers strangers_{context_};

  // Requests whose answers depend on where work is, while a new service does not know.
  std::vector<Request> early_;
  std::map<std::string, std::vector<Held>> held_;
  std::set<std::string> touched_;  // Groups whose held requests may now have an answer.
  std::set<std::tuple<int64_t, std::string, uint32_t>> drain_deadlines_;
  std::multimap<std::string, std::string> managed_;  // Live groups, by their manager's actor.
  std::deque<std::string> removed_groups_;
  // Removed groups that only the journal still has. One created again would make it unreadable.
  std::set<std::string> forgotten_;
  std::unordered_map<std::string, Receipt> receipts_;  // By group id and request id.
  std::deque<std::string> receipt_order_;
  std::vector<Receipt> unstored_receipts_;
  // In records: the size of the last snapshot, and of the journal since.
  size_t snapshot_size_ = 0, journal_size_ = 0;
  int64_t stored_ms_ = 0;
};

}  // namespace rpg
