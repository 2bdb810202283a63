#include "sim/gcs.h"

#include <algorithm>
#include <utility>

#include "model/ids.h"
#include "sim/fit.h"

namespace rpg::sim {
namespace {

constexpr int64_t kLongestLagMs = 100;
constexpr uint64_t kGhostTicket = UINT64_MAX;

void Wake(Gcs::Native& native, bool placed) {
  for (const auto& waiter : std::exchange(native.waiters, {})) waiter(placed);
}

}  // namespace

const Gcs::Native* Gcs::Find(const std::string& id) const {
  auto it = natives_.find(id);
  return it == natives_.end() ? nullptr : &it->second;
}

bool Gcs::Registered(const std::string& id) const {
  const Native* native = Find(id);
  return native != nullptr && native->phase != Phase::kRemoved;
}

bool Gcs::Placed(const std::string& id) const {
  const Native* native = Find(id);
  return native != nullptr && native->phase == Phase::kCreated;
}

bool Gcs::Pinned(const std::string& id) const {
  const Labels& selector = natives_.at(id).spec.parts[0].label_selector;
  return selector.count(kNodeIdLabel) != 0 && raylets_.count(selector.at(kNodeIdLabel)) != 0;
}

// The RPCs.

void Gcs::Create(const std::string& id, const NativeSpec& spec) {
  if (spec.job_id != kJob) return world_.Fail("the GCS crashed on the unknown job of " + id);
  if (Registered(id)) return;
  if (Placing(id)) return world_.Fail("the GCS crashed: " + id + " was created during an attempt");
  if (spoiled_.count(id) != 0) return world_.Fail("the GCS crashed on the spoiled id " + id);
  if (Find(id) != nullptr) world_.Note("id created again", id);
  (natives_[id] = {}).spec = spec;
  natives_[id].created_ms = world_.now();
  Enqueue(id);
}

void Gcs::Await(const std::string& id, std::function<void(bool)> waiter) {
  if (!Registered(id) || Placed(id)) return waiter(Placed(id));
  natives_.at(id).waiters.push_back(std::move(waiter));
}

NativeInfo Gcs::Read(const std::string& id) const {
  const Native* native = Find(id);
  if (native == nullptr) return {};
  const NativeState state = native->phase == Phase::kRemoved    ? NativeState::kRemoved
                            : native->phase == Phase::kCreated  ? NativeState::kPlaced
                            : native->parked                    ? NativeState::kParked
                            : native->phase == Phase::kPrepared ? NativeState::kPlacing
                                                                : NativeState::kQueued;
  return {0,
          state,
          native->node_ids,
          native->settled,
          native->spec.job_id,
          native->was_placed,
          native->retry_ms,
          "",
          KindOf(id) == IdKind::kCarrier && state != NativeState::kPlaced ? native->spec.parts
                                                                          : std::vector<Part>{},
          state == NativeState::kPlaced && Pinned(id)};
}

void Gcs::Remove(const std::string& id) {
  if (!Registered(id)) return;
  Native& native = natives_.at(id);
  if (Placing(id)) world_.Note("removed during an attempt", id);
  if (native.phase == Phase::kPrepared) {
    world_.Note("room leaked", id);
    spoiled_.insert(id);
  } else {
    for (const auto& node_id : native.node_ids) Release(id, node_id);
  }
  native.phase = Phase::kRemoved;
  native.ticket = 0;
  infeasible_.erase(id);
  Wake(native, false);
}

void Gcs::ReleaseLeak(const std::string& id, const std::vector<std::string>& node_ids) {
  // A raylet that is told too early takes the commit afterwards, and the leak stays.
  if (Placing(id)) return;
  for (const auto& node_id : node_ids) Release(id, node_id);
}

Backlog Gcs::BacklogAt(int64_t when_ms) const {
  Resources asked;
  if (queued_since_ms_ <= when_ms && when_ms < queued_until_ms_) asked = queued_need_;
  for (const auto& [id, native] : natives_) {
    if (native.phase != Phase::kWaiting || native.created_ms > when_ms) continue;
    if (KindOf(id) != IdKind::kForeign) continue;
    for (const Part& part : native.spec.parts) asked.Add(Resources::Requested(part.resources));
  }
  Backlog backlog;
  for (const auto& [name, units] : asked.units()) backlog.resources.push_back(name);
  return backlog;
}

ClusterReading Gcs::Read(const ReadCluster& poll) {
  const bool hazy = world_.now() < hazy_until_ms_;
  ClusterReading reading;
  for (const auto& [node_id, raylet] : raylets_) {
    if (!raylet.alive || (hazy && world_.random.Chance(0.3))) continue;
    const bool silent = hazy && world_.random.Chance(0.5);
    reading.nodes.push_back({node_id, raylet.labels, raylet.total.ToAmounts(),
                             (silent ? raylet.total : raylet.seen_free).ToAmounts(),
                             raylet.draining});
    if (silent) continue;
    reading.reserved.insert(reading.reserved.end(), raylet.seen_held.begin(),
                            raylet.seen_held.end());
  }
  // The GCS gathers it once a second.
  if (poll.with_backlog) reading.backlog = BacklogAt(world_.now() / 1000 * 1000);
  if (!poll.full) return reading;
  reading.full = true;
  for (const auto& [id, native] : natives_) {
    if (native.phase < Phase::kCreated) reading.waiting.push_back(id);
  }
  return reading;
}

// Placing.

void Gcs::Enqueue(const std::string& id) {
  queue_.emplace_back(id, natives_.at(id).ticket = ++last_ticket_);
  world_.After(0, [this] { StartAttempt(); });
}

void Gcs::Retry(const std::string& id) {
  front_.emplace_back(id, natives_.at(id).ticket = ++last_ticket_);
}

void Gcs::Park(const std::string& id, bool feasible) {
  Native& native = natives_.at(id);
  native.parked = true;
  if (!feasible) return void(infeasible_.insert(id));
  if (native.was_placed) {
    Retry(id);
    world_.Note("queue held up", id);
    front_rests_ = true;
    return world_.After(1000, [this] {
      front_rests_ = false;
      StartAttempt();
    });
  }
  const int64_t longest = std::min<int64_t>(100 * (native.attempts + 1), 1000);
  native.retry_ms = world_.random.Between(longest / 2, longest);
  // No timer runs for it. On a quiet cluster the queue is looked at once a second.
  const int64_t late_ms = world_.random.Chance(0.3) ? world_.random.Between(0, 1000) : 0;
  world_.After(native.retry_ms + late_ms, [this, id, ticket = native.ticket] {
    if (natives_.at(id).ticket == ticket) Enqueue(id);
  });
}

std::optional<std::vector<std::string>> Gcs::Choose(const NativeSpec& spec,
                                                    Resources Raylet::* room) {
  std::vector<OpenNode> open_nodes;
  const auto add_if_open = [&](const Raylet& raylet) {
    if (raylet.alive && !raylet.draining) open_nodes.push_back({&raylet.labels, &(raylet.*room)});
  };
  // A short cut for a pinned group, without which a large run would take hours.
  const Labels& selector = spec.parts[0].label_selector;
  const auto pin = selector.find(kNodeIdLabel);
  if (spec.parts.size() == 1 && pin != selector.end() && raylets_.count(pin->second) != 0) {
    add_if_open(raylets_.at(pin->second));
  } else {
    const auto target = raylets_.find(spec.soft_target_node_id);
    if (target != raylets_.end()) add_if_open(target->second);
    if (open_nodes.empty() || !Fit(spec, open_nodes)) {
      open_nodes.clear();
      for (const auto& [node_id, raylet] : raylets_) add_if_open(raylet);
      // Ray's choice is not the planner's.
      const size_t first = world_.random.Next() % std::max<size_t>(open_nodes.size(), 1);
      std::rotate(open_nodes.begin(), open_nodes.begin() + first, open_nodes.end());
    }
  }
  const auto fit = Fit(spec, open_nodes);
  if (!fit) return std::nullopt;
  std::vector<std::string> node_ids;
  for (size_t n : *fit) node_ids.push_back(open_nodes[n].labels->at(kNodeIdLabel));
  return node_ids;
}

void Gcs::StartAttempt() {
  while (up_ && attempt_.id.empty() && !(front_.empty() && queue_.empty())) {
    if (front_rests_ && !front_.empty()) return;
    auto& next = front_.empty() ? queue_ : front_;
    const auto [id, ticket] = next.front();
    next.pop_front();
    if (auto ghost = ghosts_.find(id); ticket == kGhostTicket && ghost != ghosts_.end()) {
      ghosts_.erase(ghost);
      if (Registered(id)) world_.Fail("the removed " + id + " came back beside the new one");
    }
    Native& native = natives_.at(id);
    if (native.ticket != ticket) continue;
    ++native.attempts;
    native.settled = false;
    auto node_ids = Choose(native.spec, &Raylet::seen_free);
    if (!node_ids) {
      Park(id, Choose(native.spec, &Raylet::total).has_value());
      continue;
    }
    attempt_ = {id, std::move(*node_ids), {}};
    for (size_t i = 0; i < attempt_.node_ids.size(); ++i) {
      attempt_.needs[attempt_.node_ids[i]].Add(
          Resources::Requested(native.spec.parts[i].resources));
    }
    for (const auto& [node_id, need] : attempt_.needs) raylets_.at(node_id).seen_free.Add(need, -1);
    NextPhase(&Gcs::Prepare);
  }
}

void Gcs::NextPhase(void (Gcs::*phase)()) {
  world_.After(world_.random.Between(1, world_.weather.phase_ms), [this, phase, run = run_] {
    if (run != run_) return;
    (this->*phase)();
    StartAttempt();
  });
}

void Gcs::AbortAttempt() {
  for (const auto& [node_id, need] : attempt_.needs) raylets_.at(node_id).seen_free.Add(need);
  attempt_ = {};
}

void Gcs::QueueGhost(const std::string& id) {
  ghosts_.insert(id);
  world_.After(std::max<int64_t>(natives_.at(id).retry_ms * 3 / 2, 100), [this, id, run = run_] {
    if (run != run_) return;
    queue_.emplace_back(id, kGhostTicket);
    StartAttempt();
  });
}

void Gcs::Prepare() {
  const std::string id = attempt_.id;
  if (!Registered(id)) {
    QueueGhost(id);
    return AbortAttempt();
  }
  for (const auto& [node_id, need] : attempt_.needs) {
    const Raylet& raylet = raylets_.at(node_id);
    if (raylet.alive && raylet.free.Covers(need)) continue;
    AbortAttempt();
    return Park(id, true);
  }
  for (const auto& [node_id, need] : attempt_.needs) {
    raylets_.at(node_id).free.Add(need, -1);
    raylets_.at(node_id).held[id].resources.Add(need);
  }
  Native& native = natives_.at(id);
  native.node_ids = attempt_.node_ids;
  native.phase = Phase::kPrepared;
  native.parked = false;
  NextPhase(&Gcs::Commit);
}

void Gcs::Commit() {
  const Attempt attempt = std::exchange(attempt_, {});
  if (!Registered(attempt.id)) return QueueGhost(attempt.id);
  bool whole = true;
  for (const auto& [node_id, need] : attempt.needs) {
    Raylet& raylet = raylets_.at(node_id);
    whole &= raylet.alive;
    if (raylet.alive && !std::exchange(raylet.held.at(attempt.id).committed, true)) {
      raylet.seen_held.insert(attempt.id);
    }
  }
  if (!whole) return Reschedule(attempt.id);
  natives_.at(attempt.id).phase = Phase::kCreated;
  natives_.at(attempt.id).placed_ms = world_.now();
  natives_.at(attempt.id).was_placed = natives_.at(attempt.id).settled = true;
  if (world_.tracing()) world_.Trace("   Ray placed " + attempt.id);
  if (on_placed) on_placed(attempt.id);
  Wake(natives_.at(attempt.id), true);
}

void Gcs::Reschedule(const std::string& id) {
  Native& native = natives_.at(id);
  // A pinned group keeps its surviving parts while it waits in vain. Any other starts afresh.
  const bool pinned = Pinned(id);
  for (const auto& node_id : std::exchange(native.node_ids, {})) {
    if (pinned && raylets_.at(node_id).alive) {
      native.node_ids.push_back(node_id);
    } else {
      Release(id, node_id);
    }
  }
  native.phase = Phase::kWaiting;
  native.lost = true;
  Retry(id);
  world_.After(0, [this] { StartAttempt(); });
}

void Gcs::Release(const std::string& id, const std::string& node_id) {
  Raylet& raylet = raylets_.at(node_id);
  auto holding = raylet.held.extract(id);
  if (!holding) return;
  raylet.free.Add(holding.mapped().resources);
  raylet.known_to_tasks = true;
  StartTasks(node_id);
  world_.After(world_.random.Between(0, kLongestLagMs), [&raylet, id, was = holding.mapped()] {
    raylet.seen_free.Add(was.resources);
    if (was.committed) raylet.seen_held.erase(raylet.seen_held.find(id));
  });
}

// What happens to a cluster.

std::string Gcs::AddNode(const Amounts& total, Labels labels) {
  const std::string node_id = world_.random.Hex(56);
  Raylet& raylet = raylets_[node_id];
  (raylet.labels = std::move(labels))[kNodeIdLabel] = node_id;
  raylet.total = raylet.free = raylet.seen_free = Resources::Requested(total);
  for (const auto& id : std::exchange(infeasible_, {})) Enqueue(id);
  front_rests_ = false;
  world_.After(0, [this] { StartAttempt(); });
  world_.After(world_.random.Between(150, 400), [this, node_id] {
    raylets_.at(node_id).known_to_tasks = true;
    StartTasks(node_id);
  });
  return node_id;
}

void Gcs::KillNode(const std::string& node_id) {
  Raylet& raylet = raylets_.at(node_id);
  raylet.alive = false;
  for (const auto& [id, holding] : std::exchange(raylet.held, {})) {
    if (Placed(id)) Reschedule(id);
  }
}

void Gcs::Occupy(const std::string& node_id, const Resources& need, int64_t duration_ms) {
  Raylet& raylet = raylets_.at(node_id);
  if (!raylet.free.Covers(need)) return;
  const auto shift = [this, &raylet, need](int sign) {
    raylet.free.Add(need, sign);
    world_.After(world_.random.Between(0, kLongestLagMs),
                 [&raylet, need, sign] { raylet.seen_free.Add(need, sign); });
  };
  shift(-1);
  world_.After(duration_ms + kLongestLagMs, [shift] { shift(1); });
}

void Gcs::QueueTasks(const Resources& need, int64_t duration_ms) {
  queued_need_ = need;
  queued_since_ms_ = world_.now();
  queued_until_ms_ = world_.now() + duration_ms;
  for (const auto& [node_id, raylet] : raylets_) StartTasks(node_id);
}

void Gcs::StartTasks(const std::string& node_id) {
  const Raylet& raylet = raylets_.at(node_id);
  while (world_.now() < queued_until_ms_ && raylet.known_to_tasks &&
         raylet.free.Covers(queued_need_)) {
    Occupy(node_id, queued_need_, queued_until_ms_ - world_.now());
  }
}

void Gcs::RemoveByHand(const std::string& id) {
  natives_.at(id).lost = true;
  Remove(id);
}

void Gcs::Restart(int64_t downtime_ms) {
  up_ = false;
  ++run_;
  spoiled_.clear();
  ghosts_.clear();
  for (auto& [id, native] : natives_) Wake(native, false);
  world_.After(downtime_ms, [this] {
    up_ = true;
    hazy_until_ms_ = world_.now() + world_.random.Between(0, 1500);
    if (!attempt_.id.empty()) {
      const Native& native = natives_.at(attempt_.id);
      if (native.phase == Phase::kPrepared) {
        NextPhase(&Gcs::Commit);
      } else if (native.phase == Phase::kRemoved && native.node_ids == attempt_.node_ids) {
        attempt_ = {};
      } else {
        AbortAttempt();
      }
    }
    infeasible_.clear();
    for (auto& [id, native] : natives_) {
      if (native.phase == Phase::kWaiting) Enqueue(id);
      // The raylets are told which groups exist, and drop the rest.
      if (native.phase == Phase::kRemoved) ReleaseLeak(id, native.node_ids);
    }
  });
}

}  // namespace rpg::sim
