#include "sim/client.h"

#include "model/ids.h"

namespace rpg::sim {
namespace {

constexpr int64_t kPatienceMs = 30000;

}  // namespace

Client::Client(World& world, Host& host, Work& work)
    : world_(world),
      host_(host),
      work_(work),
      process_{world.random.Hex(56), world.random.Hex(56)} {
  work_.tasks[process_.worker_id];
  After(1, [this] { Connect(false); });
}

void Client::After(int64_t delay_ms, std::function<void()> action) {
  world_.After(delay_ms, [this, action = std::move(action)] {
    if (alive()) action();
  });
}

const View* Client::FindView(const std::string& group_id) const {
  auto it = followed_.find(group_id);
  return it == followed_.end() ? nullptr : &it->second.view;
}

std::vector<std::string> Client::group_ids() const {
  std::vector<std::string> ids;
  for (const auto& [id, followed] : followed_) ids.push_back(id);
  return ids;
}

// Requests.

void Client::Call(Body body, Then then) {
  Try(std::make_shared<const Body>(std::move(body)), std::move(then), world_.now() + kPatienceMs);
}

void Client::Try(std::shared_ptr<const Body> body, Then then, int64_t give_up_ms) {
  if (world_.now() >= give_up_ms) return then(nullptr);
  const auto on_reply = [this, body, then, give_up_ms](const Reply* reply) {
    if (reply == nullptr || world_.random.Chance(world_.weather.loss)) {
      return After(world_.random.Between(10, 2000), [=] { Try(body, then, give_up_ms); });
    }
    After(world_.Latency(), [this, then, reply = *reply] {
      if (const Update* update = UpdateIn(reply)) Apply(*update);
      then(reply.refusal == Refusal::kNone ? &reply : nullptr);
    });
  };
  // A request that is on its way arrives even if its sender dies.
  world_.After(world_.Latency(), [this, body, on_reply] { host_.Serve(*body, on_reply); });
  if (world_.random.Chance(world_.weather.repeat)) {
    world_.After(world_.Latency(), [this, body] { host_.Serve(*body, [](const Reply*) {}); });
  }
}

void Client::Join(const std::string& group_id, Body body) {
  Call(std::move(body), [this, group_id](const Reply* answer) {
    if (answer == nullptr) {
      // It may have joined all the same, and then drains wait for it.
      GetGroup again;
      again.group_id = group_id;
      again.process = process_;
      return Join(group_id, again);
    }
    followed_.try_emplace(group_id, static_cast<uint32_t>(world_.random.Next()));
    Apply(answer->table->update);
    SendReport(group_id);
    Fetch(group_id);
  });
}

// Events and reports.

void Client::Apply(const Update& update) {
  auto it = followed_.find(update.group.id);
  if (it == followed_.end()) return;
  View& view = it->second.view;
  const uint64_t before = view.group().version;
  const std::vector<uint32_t> lost = view.Apply(update);
  for (uint32_t index : lost) {
    for (const auto& [number, task] : tasks_) {
      if (task.group_id != update.group.id || task.index != index || !task.entry) continue;
      // Now and then a task outlasts its cancellation.
      const bool ends = view.GivesAway(index)
                            ? world_.random.Chance(0.9)
                            : (view.Find(index) == nullptr && view.WasOusted(index)) ||
                                  **task.entry != Aim(update.group.id, index);
      if (ends) After(1, [this, number = number] { EndTask(number); });
    }
  }
  for (const auto& [number, task] : tasks_) {
    if (task.group_id == update.group.id) StartIfPlaced(number);
  }
  if ((view.group().version != before && view.HasDraining()) ||
      (!lost.empty() && world_.random.Chance(0.5)))
    SendReport(update.group.id);
}

Report Client::TakeReport(const std::string& group_id) {
  Followed& followed = followed_.at(group_id);
  return {group_id,
          process_.worker_id,
          ++followed.sequence,
          followed.view.group().version,
          followed.view.Busy(),
          std::exchange(followed.created_actors, {}),
          0,
          0,
          followed.view.ClearVersion()};
}

void Client::SendReport(const std::string& group_id) {
  if (connected_) Send(TakeReport(group_id));
}

void Client::Send(Input input) {
  last_arrival_ms_ = std::max(last_arrival_ms_, world_.now() + world_.Latency());
  world_.After(last_arrival_ms_ - world_.now(), [this, stream = stream_, input = std::move(input)] {
    if (stream == stream_) host_.Step(input);
  });
}

void Client::Connect(bool resumed) {
  if (host_.core() == nullptr) return After(200, [this, resumed] { Connect(resumed); });
  connected_ = true;
  host_run_ = host_.run();
  last_arrival_ms_ = 0;
  host_.Step(StreamChanged{process_.worker_id, true, resumed});
  for (auto& [group_id, followed] : followed_) {
    followed.loads_since = 0;
    SendReport(group_id);
    Fetch(group_id);
  }
}

void Client::BreakStream() {
  if (!std::exchange(connected_, false)) return;
  ++stream_;
  for (auto& [group_id, followed] : followed_) followed.fetching = false;
  // The service may notice only after the next stream has opened.
  world_.After(world_.Latency(), [this, run = host_run_] {
    if (run == host_.run()) host_.Step(StreamChanged{process_.worker_id, false, false});
  });
  After(world_.random.Between(1, 1000), [this] { Connect(true); });
}

void Client::OnPublish(const std::string& group_id) {
  if (followed_.count(group_id) != 0) Fetch(group_id);
}

void Client::Fetch(const std::string& group_id) {
  Followed& followed = followed_.at(group_id);
  followed.stale = true;
  if (!connected_ || std::exchange(followed.fetching, true)) return;
  After(world_.Latency(), [this, group_id, &followed, stream = stream_] {
    if (stream != stream_) return;
    followed.stale = false;
    GetGroup request;
    request.group_id = group_id;
    request.since = followed.view.group().version;
    request.with_loads = true;
    request.loads_since = followed.loads_since;
    request.report.worker_id = process_.worker_id;
    host_.Serve(request, [this, &followed, stream](const Reply* reply) {
      if (reply == nullptr) return;
      After(world_.Latency(), [this, &followed, stream, update = reply->table->update] {
        if (stream != stream_) return;
        Apply(update);
        followed.view.ApplyLoads(update);
        followed.loads_since = update.load_version;
        followed.fetching = false;
        if (followed.stale) Fetch(update.group.id);
      });
    });
  });
}

void Client::Die() {
  BreakStream();
  work_.tasks.erase(process_.worker_id);
  host_.EndProcess(process_.worker_id);
  for (const auto& actor_id : owned_actors_) host_.EndActor(actor_id);
}

// Work.

void Client::Bind(const std::string& group_id, int64_t index, const Resources& need,
                  std::function<void(int64_t)> then) {
  View& view = followed_.at(group_id).view;
  const Binding binding = view.Bind(index, need);
  if (binding.outcome == Outcome::kBound) return then(binding.index);
  if (binding.outcome != Outcome::kBoundUnplaced) return then(-1);
  Call(UseBundle{group_id, binding.index, view.group().version}, [=, &view](const Reply* answer) {
    if (answer == nullptr) {
      Release(group_id, binding.index, need);
      return then(-1);
    }
    view.MarkUsed(binding.index);
    then(binding.index);
  });
}

std::string Client::Aim(const std::string& group_id, uint32_t index) const {
  const BundleRecord* record = FindView(group_id)->Find(index);
  return record == nullptr ? CarrierId(group_id, index) : CarrierOf(group_id, *record);
}

void Client::Release(const std::string& group_id, uint32_t index, const Resources& need) {
  Followed& followed = followed_.at(group_id);
  followed.view.Release(index, need);
  if (followed.view.HasDraining() || !followed.created_actors.empty()) SendReport(group_id);
}

void Client::SubmitTask(const std::string& group_id, int64_t index, const Amounts& amounts) {
  const Resources need = Resources::Requested(amounts);
  Bind(group_id, index, need, [=](int64_t bound) {
    if (bound < 0) return;
    const uint64_t number = ++last_task_;
    tasks_[number] = {std::nullopt, need, group_id, static_cast<uint32_t>(bound)};
    // Most wait at the broker until their bundle is placed.
    if (world_.random.Chance(0.1)) Start(tasks_.at(number));
    StartIfPlaced(number);
    const int64_t longest = world_.random.Pick<int64_t>({20, 500, 5000, 5000, 10000000});
    After(world_.random.Between(1, longest), [=] { EndTask(number); });
  });
}

void Client::Start(Task& task) {
  task.entry = work_.tasks.at(process_.worker_id).insert(Aim(task.group_id, task.index));
}

void Client::StartIfPlaced(uint64_t number) {
  Task& task = tasks_.at(number);
  if (task.entry) return;
  const BundleRecord* record = FindView(task.group_id)->Find(task.index);
  if (record == nullptr) return After(1, [=] { EndTask(number); });
  if (!record->node_ids.empty()) Start(task);
}

void Client::EndTask(uint64_t number) {
  const auto task = tasks_.extract(number);
  if (!task) return;
  if (task.mapped().entry) work_.tasks.at(process_.worker_id).erase(*task.mapped().entry);
  Release(task.mapped().group_id, task.mapped().index, task.mapped().need);
}

void Client::CreateActor(const std::string& group_id, int64_t index, const Amounts& need) {
  if (index != -1) return StartActor(group_id, index, need, {});
  const std::string claim_id = world_.random.Hex(12);
  const uint64_t since = followed_.at(group_id).view.group().version;
  const Report report = TakeReport(group_id);
  ClaimBundle request{group_id, claim_id, since, need, need, report};
  request.may_restart = actors_restart_.value_or(claim_id[0] < '5');
  const Claim claim{claim_id, report.sequence, request.may_restart};
  Call(request, [=](const Reply* answer) {
    if (answer != nullptr) return StartActor(group_id, answer->claim_bundle->index, need, claim);
    followed_.at(group_id).created_actors.push_back({"", 0, {}, claim_id});
    SendReport(group_id);
  });
}

void Client::StartActor(const std::string& group_id, int64_t index, const Amounts& amounts,
                        const Claim& claim) {
  const Resources need = Resources::Requested(amounts);
  Bind(group_id, index, need, [=](int64_t bound) {
    Followed& followed = followed_.at(group_id);
    if (bound < 0) {
      followed.created_actors.push_back({"", 0, {}, claim.id});
      return SendReport(group_id);
    }
    Random& random = world_.random;
    const std::string actor_id = random.Hex(32);
    work_.actors[actor_id] = {
        actor_id, false, Aim(group_id, bound), amounts,
        claim.may_restart.value_or(actors_restart_.value_or(random.Chance(0.3)))};
    if (random.Chance(0.5)) owned_actors_.push_back(actor_id);
    if (!actors_last_ && random.Chance(0.5)) {
      world_.After(random.Between(1, 5000), [this, actor_id] { host_.EndActor(actor_id); });
    }
    followed.created_actors.push_back({actor_id, static_cast<uint32_t>(bound), amounts, claim.id, 0,
                                       work_.actors.at(actor_id).may_restart});
    followed.view.AddActor(bound, need, claim.id.empty() ? followed.sequence + 1 : claim.sequence);
    Release(group_id, bound, need);
  });
}

}  // namespace rpg::sim
