// A user's process: it retries requests, follows groups with real views, and binds work.
#pragma once

#include "sim/host.h"
#include "view/view.h"

namespace rpg::sim {

class Client {
 public:
  using Then = std::function<void(const Reply*)>;  // Null if refused, or never answered.

  Client(World& world, Host& host, Work& work);

  bool alive() const { return work_.tasks.count(process_.worker_id) != 0; }
  const Process& process() const { return process_; }
  // Null until the process has joined the group.
  const View* FindView(const std::string& group_id) const;
  std::vector<std::string> group_ids() const;

  // Repeats the request until it is answered, for at most 30 s, and applies the answer's update.
  void Call(Body body, Then then = [](const Reply*) {});
  // For a CreateGroup or GetGroup that names this process.
  void Join(const std::string& group_id, Body body);
  // The next report, which takes the created_actors that no report has carried yet.
  Report TakeReport(const std::string& group_id);
  void SubmitTask(const std::string& group_id, int64_t index, const Amounts& need);
  void CreateActor(const std::string& group_id, int64_t index, const Amounts& need);
  // Whether it has a task for the bundle that Ray has yet to get.
  bool WaitsAtTheBroker(const std::string& group_id, uint32_t index) const {
    return std::any_of(tasks_.begin(), tasks_.end(), [&](const auto& each) {
      return !each.second.entry && each.second.group_id == group_id && each.second.index == index;
    });
  }
  // From now on its actors end only if they are killed.
  void MakeActorsLast(bool restart) {
    actors_last_ = true;
    actors_restart_ = restart;
  }

  void OnPublish(const std::string& group_id);
  void BreakStream();
  void Die();

 private:
  struct Claim {
    std::string id;
    uint64_t sequence = 0;  // Of the report that went with it.
    std::optional<bool> may_restart{};
  };
  struct Task {
    std::optional<std::multiset<std::string>::iterator> entry;  // In `work_`, once Ray has it.
    Resources need;
    std::string group_id;
    uint32_t index = 0;
  };
  struct Followed {
    explicit Followed(uint32_t salt) : view(salt) {}
    View view;
    uint64_t sequence = 0, loads_since = 0;
    std::vector<ActorCreated> created_actors;
    bool fetching = false, stale = false;
  };

  void After(int64_t delay_ms, std::function<void()> action);
  void Try(std::shared_ptr<const Body> body, Then then, int64_t give_up_ms);
  void Apply(const Update& update);
  void Connect(bool resumed);
  // Inputs on one stream arrive in order, or are lost with it.
  void Send(Input input);
  void SendReport(const std::string& group_id);
  void Fetch(const std::string& group_id);
  // Calls `then` with the index once work may be sent there, or with -1.
  void Bind(const std::string& group_id, int64_t index, const Resources& need,
            std::function<void(int64_t)> then);
  // Where work for the bundle is sent.
  std::string Aim(const std::string& group_id, uint32_t index) const;
  void Release(const std::string& group_id, uint32_t index, const Resources& need);
  void Start(Task& task);
  void StartIfPlaced(uint64_t number);
  void EndTask(uint64_t number);
  void StartActor(const std::string& group_id, int64_t index, const Amounts& need,
                  const Claim& claim);

  World& world_;
  Host& host_;
  Work& work_;
  Process process_;
  std::map<std::string, Followed> followed_;
  std::map<uint64_t, Task> tasks_;
  std::vector<std::string> owned_actors_;
  std::optional<bool> actors_restart_;
  bool connected_ = false, actors_last_ = false;
  uint64_t stream_ = 0, host_run_ = 0, last_task_ = 0;
  int64_t last_arrival_ms_ = 0;
};

}  // namespace rpg::sim
