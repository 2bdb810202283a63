#include "sim/host.h"

#include "model/ids.h"
#include "model/shapes.h"
#include "sim/describe.h"

namespace rpg::sim {

void Host::Later(int64_t delay_ms, std::function<void()> action) {
  world_.After(delay_ms, [this, run = run_, action = std::move(action)] {
    if (run == run_) action();
  });
}

void Host::Start() {
  if (!gcs_.up()) return Later(100, [this] { Start(); });
  started_ms = world_.now();
  core_ = std::make_unique<Core>(world_.random.Next(), tuning);
  if (auto why = core_->Load(world_.now(), journal_); !why.empty()) {
    return world_.Fail("the core refused its own journal: " + why);
  }
  Step(Tick{});
}

void Host::Crash() {
  if (core_ == nullptr) return;
  world_.Note("service crashed");
  ++run_;
  core_.reset();
  outbox_.clear();
  latest_read_.clear();
  orphans_.merge(removed_strays_);
  storing_ = false;
  alarm_ms_ = kNever;
  for (auto& [number, call] : std::exchange(calls_, {})) call.callback(nullptr);
  on_crash();
  Later(world_.random.Between(1, world_.random.Pick<int64_t>({5, 300, 3000})), [this] { Start(); });
}

void Host::Serve(Body body, Callback callback) {
  if (core_ == nullptr) return callback(nullptr);
  if (auto* create = std::get_if<CreateGroup>(&body)) {
    if (!gcs_.up()) return callback(nullptr);
    if (gcs_.Registered(create->group_id)) create->settings.job_id = kJob;
  }
  auto request = std::make_shared<const Request>(Request{++last_call_, std::move(body)});
  calls_[request->call] = {request, std::move(callback)};
  Step(*request, request);
}

void Host::AbandonWait() {
  for (const auto& [number, call] : calls_) {
    const auto* wait = std::get_if<WaitReady>(&call.request->body);
    if (wait == nullptr || !idle()) continue;
    const Abandon abandon{number, wait->group_id};
    calls_.erase(abandon.call);
    return Step(abandon);
  }
}

void Host::Step(const Input& input) { Step(input, nullptr); }

void Host::Step(const Input& input, std::shared_ptr<const Request> cause) {
  if (core_ == nullptr) return;
  if (world_.tracing()) world_.Trace("<- " + Describe(input));
  std::vector<Effect> effects = core_->Step(world_.now(), input);
  // A resize may be put off to a later step, so only its answer shows when it was made.
  const auto is_resize = [](const Request& each) {
    return std::holds_alternative<Resize>(each.body) ||
           std::holds_alternative<Configure>(each.body) ||
           std::holds_alternative<TransferBundles>(each.body);
  };
  if (cause && is_resize(*cause)) cause = nullptr;
  for (const Effect& effect : effects) {
    const auto* reply = std::get_if<Reply>(&effect);
    if (reply == nullptr || calls_.count(reply->call) == 0) continue;
    const auto& request = calls_.at(reply->call).request;
    if (is_resize(*request)) cause = request;
    if (request == cause && reply->refusal != Refusal::kNone) cause = nullptr;
  }
  for (Effect& effect : effects)
    outbox_.push_back({std::move(effect), cause, world_.now(), core_->capacity()});
  SetAlarm();
  Drain();
}

void Host::SetAlarm() {
  const int64_t wake_ms = core_->NextWake();
  if (wake_ms <= world_.now()) return world_.Fail("the core left due work undone, and would spin");
  if (wake_ms >= alarm_ms_) return;
  Later((alarm_ms_ = wake_ms) - world_.now(), [this, wake_ms] {
    if (alarm_ms_ != wake_ms) return;
    alarm_ms_ = kNever;
    core_->NextWake() <= world_.now() ? Step(Tick{}) : SetAlarm();
  });
}

void Host::Drain() {
  while (!storing_ && !outbox_.empty()) {
    if (world_.random.Chance(world_.weather.crash)) return Crash();
    if (std::holds_alternative<Store>(outbox_.front().effect)) {
      storing_ = true;
      const bool slow = world_.random.Chance(world_.weather.lateness);
      return Later(world_.random.Between(0, slow ? 300 : 2), [this] { FinishStore(); });
    }
    const Effect effect = std::move(outbox_.front().effect);
    outbox_.pop_front();
    if (world_.tracing()) world_.Trace("-> " + Describe(effect));
    std::visit([this](const auto& each) { Do(each); }, effect);
  }
}

void Host::FinishStore() {
  if (!gcs_.up()) return Later(100, [this] { FinishStore(); });
  Queued queued = std::move(outbox_.front());
  outbox_.pop_front();
  if (world_.tracing()) world_.Trace("-> " + Describe(queued.effect));
  Entry& entry = std::get<Store>(queued.effect).entry;
  Entry whole = entry;
  for (Change& change : whole.changes) {
    if (!change.shapes.empty()) world_.Note("shape shared");
    RestoreShapes(change.bundles, change.shapes);
  }
  ledger_.capacity = queued.capacity;
  ledger_.OnStore(whole, queued.cause.get(), queued.step_ms);
  if (entry.compaction) {
    world_.Note("compaction stored");
    journal_.clear();
  }
  journal_.push_back(std::move(entry));
  storing_ = false;
  Drain();
}

bool Host::Reaches(uint64_t op) {
  if (gcs_.up() && !world_.random.Chance(world_.weather.loss)) return true;
  if (op != 0) Respond(op, Failed{op});
  return false;
}

void Host::Respond(uint64_t op, Input input, const std::string& about) {
  Random& random = world_.random;
  if (random.Chance(world_.weather.loss)) {
    if (op == 0 || random.Chance(0.2)) return;
    input = Failed{op};
  }
  auto deliver = [this, op, input = std::move(input), about] {
    const auto* seen = std::get_if<NativeInfo>(&input);
    if (seen != nullptr && latest_read_[about] == op) ledger_.OnSeen(about, seen->state);
    Step(input);
  };
  if (random.Chance(world_.weather.repeat)) Later(world_.Latency(), deliver);
  Later(world_.Latency(), std::move(deliver));
}

void Host::EndActor(const std::string& actor_id) {
  ActorInfo& actor = work_.actors.at(actor_id);
  if (!std::exchange(actor.dead, true)) Respond(0, ActorList{0, {actor}});
}

void Host::Do(const Reply& reply) {
  auto call = calls_.extract(reply.call);
  if (!call) return world_.Fail("a call was answered twice, or after it was abandoned");
  if (reply.refusal == Refusal::kNone) ledger_.OnAnswer(*call.mapped().request, reply);
  call.mapped().callback(&reply);
}

void Host::Do(const CreateNative& create) {
  if (!Reaches(create.op)) return;
  if (KindOf(create.id) == IdKind::kFence) world_.Note("fence");
  if (KindOf(create.id) == IdKind::kProbe)
    world_.Note(create.spec.topology_label == kNowhereLabel ? "beacon" : "probe");
  ledger_.OnCreate(create.id, create.spec);
  gcs_.Create(create.id, create.spec);
  Respond(create.op, Done{create.op});
}

void Host::Do(const AwaitNative& await) {
  if (!Reaches(await.op)) return;
  gcs_.Await(await.id, [this, op = await.op, run = run_](bool placed) {
    if (run == run_) Respond(op, placed ? Input(Done{op}) : Input(Failed{op}));
  });
}

void Host::Do(const ReadNative& read) {
  latest_read_[read.id] = read.op;
  if (!Reaches(read.op)) return;
  NativeInfo seen = gcs_.Read(read.id);
  seen.op = read.op;
  Respond(read.op, std::move(seen), read.id);
}

void Host::Do(const RemoveNative& remove) {
  if (!Reaches(remove.op)) return;
  if (const auto* native = gcs_.Find(remove.id); native && native->spec.name == kStrayName) {
    world_.Note("stray removed");
    removed_strays_.insert(remove.id);
  }
  ledger_.OnRemove(remove.id);
  gcs_.Remove(remove.id);
  Respond(remove.op, Done{remove.op});
}

void Host::Do(const ReleaseLeak& leak) {
  if (!Reaches(leak.op)) return;
  ledger_.OnReleaseLeak(leak.id);
  gcs_.ReleaseLeak(leak.id, leak.node_ids);
  Respond(leak.op, Done{leak.op});
}

void Host::Do(const ReadCluster& poll) {
  if (!Reaches(poll.op)) return;
  ClusterReading reading = gcs_.Read(poll);
  reading.op = poll.op;
  Respond(poll.op, std::move(reading));
}

void Host::Do(const ReadActors& read) {
  if (!Reaches(read.op)) return;
  ActorList seen{read.op, {}};
  for (const auto& actor_id : read.actor_ids) {
    if (work_.actors.count(actor_id) != 0) seen.actors.push_back(work_.actors.at(actor_id));
  }
  if (read.actor_ids.empty()) {
    for (const auto& [actor_id, actor] : work_.actors) {
      if (!actor.dead) seen.actors.push_back(actor);
    }
  }
  for (ActorInfo& actor : seen.actors) actor.starting = gcs_.StartsActors(actor.placement_group_id);
  Respond(read.op, std::move(seen));
}

void Host::Do(const KillActor& kill) {
  ledger_.OnKill(kill.actor_id);
  if (Reaches(0)) EndActor(kill.actor_id);
}

void Host::Do(const CheckProcesses& check) {
  for (const auto* processes : {&check.disconnected, &check.connected}) {
    for (const Process& process : *processes) {
      if (work_.tasks.count(process.worker_id) == 0 && Reaches(0)) EndProcess(process.worker_id);
    }
  }
}

}  // namespace rpg::sim
