#include "sim/settled.h"

#include <algorithm>

#include "model/ids.h"
#include "model/shapes.h"
#include "sim/fit.h"
#include "sim/settled_queues.h"

namespace rpg::sim {
namespace {

using Table = Ledger::Table;
// What each of a group's probes asks for.
using Demands = std::multiset<std::vector<Amounts>>;

// What waits in Ray's queue, over all groups.
struct RayLine {
  std::map<std::string, Demands> probes;
  size_t in_line = 0, displaced = 0, beacons = 0, gatherers = 0;
  // How many parts of each size beacons show, and how many they should at least.
  std::map<Amounts, size_t> shown, out_of_line;
  // The batches that could stand in line and do not, and how many probes ask for each thing.
  std::vector<std::vector<Amounts>> left_out;
  Demands asked;
  bool tight_fit_left_out = false;
  // The highest priority that waits, and the highest that waits for CPUs alone and could ever fit.
  int64_t highest = INT64_MIN, highest_for_cpus = INT64_MIN;
};

std::vector<Amounts> AmountsOf(const NativeSpec& spec) {
  std::vector<Amounts> amounts;
  for (const Part& part : spec.parts) amounts.push_back(part.resources);
  return amounts;
}

// Where the group's strategy lets another bundle go, given the nodes that it is on.
Selector OpenTo(const Stage& stage, const GroupSettings& settings,
                const std::multiset<std::string>& nodes) {
  Selector open;
  if (nodes.empty()) return open;
  if (IsStrict(settings.strategy)) {
    open.Narrow(kNodeIdLabel,
                {settings.strategy == Strategy::kStrictSpread, {nodes.begin(), nodes.end()}});
  }
  for (const auto& node_id : nodes) {
    if (nodes.count(node_id) == settings.most_per_node)
      open.Narrow(kNodeIdLabel, {true, {node_id}});
  }
  if (const std::string& key = settings.topology_label; !key.empty()) {
    open.Narrow(key, {false, {stage.gcs.raylets().at(*nodes.begin()).labels.at(key)}});
  }
  return open;
}

// The native group that a batch amounts to. Nothing if no node, present or future, could do.
std::optional<NativeSpec> AsNative(const std::vector<const BundleSpec*>& batch,
                                   const GroupSettings& settings, const Selector& open) {
  NativeSpec spec{"", "", settings.strategy, settings.topology_label, {}};
  if (batch.size() == 1 && batch[0]->parts.size() > 1) spec.strategy = batch[0]->strategy;
  for (const BundleSpec* bundle : batch) {
    for (const Part& part : bundle->parts) {
      Selector selector(part.label_selector);
      selector.Narrow(open);
      if (!selector.Satisfiable()) return std::nullopt;
      spec.parts.push_back({part.resources, selector.Written()});
    }
  }
  return spec;
}

bool IsOpen(const Stage& stage, const Gcs::Raylet& raylet) {
  return raylet.alive && !raylet.draining &&
         stage.ledger.cordons().count(raylet.labels.at(kNodeIdLabel)) == 0;
}

// What is free on the open nodes, and what carriers hold there or cannot take off the others.
Resources CapacityOf(const Stage& stage) {
  Resources capacity;
  for (const auto& [node_id, raylet] : stage.gcs.raylets()) {
    if (stage.queues && IsOpen(stage, raylet)) capacity.Add(raylet.free);
  }
  for (const auto& [id, native] : stage.gcs.natives()) {
    if (!stage.queues || !stage.gcs.Placed(id) || stage.ledger.LiveRow(id) == nullptr) continue;
    for (size_t i = 0; i < native.node_ids.size(); ++i) {
      const BundleRecord& record = stage.ledger.LiveRow(id)->record;
      if (IsOpen(stage, stage.gcs.raylets().at(native.node_ids[i])) ||
          !(QueueBooks::IsOnADrainingNode(record) || (IsMove(record) && TakesWork(record.state))))
        capacity.Add(Resources::Requested(native.spec.parts[i].resources));
    }
  }
  return capacity;
}

// Whether preempting one bundle would make room for this one.
bool HasAVictim(const Stage& stage, const QueueBooks& books, const Table& table, const Part& part) {
  const Resources need = Resources::Requested(part.resources);
  const Selector selector(part.label_selector);
  for (const auto& [id, other] : stage.ledger.tables()) {
    const auto ready = [](auto& row) { return row.record.state == BundleState::kReady; };
    if (std::count_if(other.rows.begin(), other.rows.end(), ready) <= MinBundlesOf(other.group))
      continue;
    for (const auto& row : other.rows) {
      if (!ready(row) || row.record.spec->parts.size() > 1 ||
          !MayBePreempted(other.group, row.record.index))
        continue;
      if (QueueOf(other.group) != QueueOf(table.group) && books.Name(*row.record.spec)
              ? !MustReclaim(books, table.group, {{part}}, other.group, *row.record.spec)
              : PriorityOf(other.group) >= PriorityOf(table.group)) {
        continue;
      }
      const Gcs::Raylet& raylet = stage.gcs.raylets().at(row.record.node_ids[0]);
      Resources room = raylet.free;
      room.Add(Resources::Requested(row.record.spec->parts[0].resources));
      if (IsOpen(stage, raylet) && room.Covers(need) && selector.Matches(raylet.labels))
        return true;
    }
  }
  return false;
}

void NoteWhoWaits(const Stage& stage, const Table& table, RayLine& line) {
  const int64_t priority = PriorityOf(table.group);
  std::map<uint32_t, int> sizes;
  for (const auto& [record, deadline_ms] : table.rows) {
    sizes[record.batch] += record.state == BundleState::kPending ||
                           (record.state == BundleState::kDraining && record.node_ids.empty());
  }
  for (const auto& [record, deadline_ms] : table.rows) {
    if (record.state == BundleState::kRemoved || !record.node_ids.empty()) continue;
    if (IsAt(record, TransferStage::kArriving)) continue;
    if (record.succeeds && stage.gcs.Placed(CarrierOf(table.group.id, record))) continue;
    line.highest = std::max(line.highest, priority);
    const bool plain = record.spec->parts == std::vector<Part>{{{{"CPU", 1}}, {}}};
    const auto all = [](auto&, auto&) { return true; };
    if (plain && sizes[record.batch] == 1 &&
        !stage.ledger.ExceedsJobsLimit(table.group, {record.spec.get()}, /*are_counted=*/true,
                                       all) &&
        !IsConstrained(table.group.settings) &&
        IsOpen(stage, stage.gcs.raylets().at(stage.head_id))) {
      line.highest_for_cpus = std::max(line.highest_for_cpus, priority);
    }
  }
}

// Whether more should have been done to get it off a node that is cordoned.
bool ShouldLeave(const Stage& stage, const Table& table, const BundleRecord& record,
                 const std::string& node_id) {
  const auto cordon = stage.ledger.cordons().find(node_id);
  if (cordon == stage.ledger.cordons().end()) return false;
  if (record.state == BundleState::kDraining)
    return !std::isinf(cordon->second.drain_timeout_s.value_or(INFINITY));
  return !record.yields && table.group.settings.strategy != Strategy::kStrictPack;
}

// A lone bundle needs no place in line while no one else's work is queued for what it asks for,
// unless its group is just what a native one would be, or a beacon cannot stand for it.
bool MayStayOutOfLine(const Stage& stage, const Table& table, const NativeSpec& spec) {
  const auto is_live = [](auto& row) { return row.record.state != BundleState::kRemoved; };
  const auto asked = [&](auto& name) { return spec.parts[0].resources.count(name) != 0; };
  const std::vector<std::string> backlog = stage.gcs.BacklogAt(stage.world.now()).resources;
  return spec.parts.size() == 1 && table.group.settings.strategy != Strategy::kStrictPack &&
         std::none_of(backlog.begin(), backlog.end(), asked) &&
         (IsConstrained(table.group.settings) ||
          std::count_if(table.rows.begin(), table.rows.end(), is_live) > 1);
}

std::string CheckPlacement(const Stage& stage, const QueueBooks& books, const Table& table,
                           RayLine& line) {
  const GroupSettings& settings = table.group.settings;
  const bool as_one =
      settings.strategy == Strategy::kStrictPack || !settings.topology_label.empty();
  std::multiset<std::string> nodes;
  std::map<int64_t, std::vector<const BundleSpec*>> batches;
  std::map<int64_t, size_t> sizes, standing;
  std::map<int64_t, const BundleRecord*> firsts;
  for (const auto& [record, deadline_ms] : table.rows) {
    if (record.state == BundleState::kRemoved) continue;
    if (!record.nominated_nodes.empty() || (record.yields && !record.yields->group_id.empty()) ||
        (IsMove(record) && TakesWork(record.state) &&
         (!record.replaces->drain_timeout_s || !record.node_ids.empty()))) {
      return "room is still being made with bundle " + std::to_string(record.index);
    }
    if (IsAt(record, TransferStage::kArriving)) {
      const Table& from = stage.ledger.tables().at(record.transfer->group_id);
      const BundleRecord& source = from.rows.at(record.transfer->index).record;
      if (source.state != BundleState::kDraining)
        return "a bundle waits for one that is not draining";
      nodes.insert(source.node_ids[0]);
      continue;
    }
    const std::string id = CarrierOf(table.group.id, record);
    const Gcs::Native* carrier = stage.gcs.Find(id);
    const bool placed = stage.gcs.Placed(id);
    if (placed) nodes.insert(carrier->node_ids.begin(), carrier->node_ids.end());
    const auto waits = [&, index = record.index](const Client& client) {
      return client.alive() && client.WaitsAtTheBroker(table.group.id, index);
    };
    if (record.state == BundleState::kDraining &&
        (deadline_ms <= stage.world.now() ||
         !(stage.work.In(id) || std::any_of(stage.clients.begin(), stage.clients.end(), waits)))) {
      return "the drain of " + id + " should have ended";
    }
    if (!record.node_ids.empty()) {
      if (!placed || carrier->node_ids != record.node_ids) return id + " is lost";
      for (const auto& node_id : record.node_ids) {
        if (stage.gcs.raylets().at(node_id).draining && !record.node_draining) {
          return id + " was not told that its node is draining";
        }
        if (ShouldLeave(stage, table, record, node_id)) return id + " stays on a cordoned node";
      }
      continue;
    }
    if (record.succeeds &&
        table.rows.at(record.succeeds->index).record.state == BundleState::kRemoved)
      return "a successor waits for a bundle that has gone";
    if (placed && record.succeeds) continue;
    if (placed && !record.used) return "a waiting batch holds " + id;
    const bool alone = record.batch == kMovedBatch && !as_one;
    const int64_t key = alone ? -1 - int64_t{record.index} : record.batch;
    auto& batch = batches[key];
    ++sizes[key];
    firsts.try_emplace(key, &record);
    if (!placed) batch.push_back(record.spec.get());
    if (!placed && stage.gcs.Registered(id)) {
      ++standing[key];
      // An heir that has given its carrier back waits with its batch, like any other bundle.
      const bool ahead = record.batch == kMovedBatch ||
                         (record.transfer && !IsAt(record, TransferStage::kArrived));
      ++(ahead ? line.displaced : line.in_line);
    }
  }
  if (table.group.state == GroupState::kPending && batches.empty()) return "it is still PENDING";

  std::vector<OpenNode> open_nodes;
  for (const auto& [node_id, raylet] : stage.gcs.raylets()) {
    if (IsOpen(stage, raylet)) open_nodes.push_back({&raylet.labels, &raylet.free});
  }
  const Selector open = OpenTo(stage, settings, nodes);
  Demands& probes = line.probes[table.group.id];
  const bool may_clash = MostPerNode(settings) > 0 || (as_one && nodes.empty());
  for (const auto& [key, batch] : batches) {
    if (batch.empty()) return "a batch has all its carriers, but is not READY";
    // Displaced bundles choose the group's next node or domain before newer ones may.
    if (nodes.empty() && key != kMovedBatch && batches.count(kMovedBatch) != 0) continue;
    Selector allowed = open;
    for (const auto& [node_id, cordon] : stage.ledger.cordons())
      allowed.Narrow(kNodeIdLabel, {true, {node_id}});
    if (key >= 0 && key != kMovedBatch && IsMove(table.rows[key].record)) {
      const auto& off = table.rows[key].record.replaces->off_node_ids;
      allowed.Narrow(kNodeIdLabel, {true, {off.begin(), off.end()}});
    }
    const auto spec = AsNative(batch, settings, allowed);
    if (!spec) continue;
    const BundleRecord& first = *firsts.at(key);
    const Quota quota = QuotaFor(books, table.group, first, batch);
    const bool outranked = PriorityOf(table.group) < line.highest || quota.may_be_outranked;
    const bool in_rays_queue =
        standing[key] > 0 || (sizes[key] > 1 && probes.count(AmountsOf(*spec)) != 0);
    if (quota.barred && standing[key] > 0)
      return "batch " + std::to_string(key) + " could take more than its queue may have";
    if (PriorityOf(table.group) < line.highest_for_cpus && in_rays_queue && books.named().empty() &&
        spec->parts[0].resources.count("CPU")) {
      return "batch " + std::to_string(key) + " waits in Ray beside a higher priority";
    }
    const bool may_preempt = key < 0 || key == kMovedBatch ||
                             !(IsMove(table.rows[key].record) || table.rows[key].record.succeeds);
    const bool rests = table.group.rest && table.group.rest->until_ms > stage.world.now();
    if (spec->parts.size() == 1 && settings.topology_label.empty() && !rests && may_preempt &&
        !quota.may_be_barred && HasAVictim(stage, books, table, spec->parts[0])) {
      return "batch " + std::to_string(key) + " could preempt, but waits";
    }
    // The planner can miss a tight fit of mixed shapes, which then takes a place in line.
    const auto differs = [&](const Part& part) { return !(part == spec->parts[0]); };
    const bool needs_a_place = standing[key] == 0 && probes.count(AmountsOf(*spec)) == 0 &&
                               std::any_of(spec->parts.begin(), spec->parts.end(), differs);
    if (!quota.may_be_barred && Fit(*spec, open_nodes)) {
      if (!needs_a_place) return "batch " + std::to_string(key) + " fits, but waits";
      line.tight_fit_left_out |= !outranked;
    }
    if (standing[key] > 0) {
      line.gatherers += sizes[key] > 1;
    } else if (auto probe = probes.find(AmountsOf(*spec));
               sizes[key] > 1 && probe != probes.end()) {
      line.asked.insert(probes.extract(probe));
    } else {
      if (!may_clash && !outranked && key >= 0 && key != kMovedBatch &&
          !table.rows[key].record.transfer &&
          !(sizes[key] == 1 && !IsMove(table.rows[key].record) &&
            MayStayOutOfLine(stage, table, *spec))) {
        line.left_out.push_back(AmountsOf(*spec));
      }
      if (IsConstrained(settings) || quota.is_short) continue;
      for (const Part& part : spec->parts) ++line.out_of_line[part.resources];
    }
  }
  if (table.group.closing && table.group.state != GroupState::kRemoved)
    return "it is still closing";
  return probes.empty() ? "" : "it has a probe for no batch";
}

std::string CheckLine(const RayLine& line, const Tuning& tuning) {
  const size_t length = tuning.line_length;
  if (line.gatherers > 1) return "two batches gather";
  if (line.in_line + line.displaced > length * 9 / 2 || line.beacons > 50)
    return "too many wait in Ray";
  if (line.tight_fit_left_out && line.in_line < length) return "a batch fits, but waits";
  for (const auto& demand : line.left_out) {
    if (line.in_line < length && line.asked.count(demand) < tuning.equal_probes) {
      return "a batch has no place in a line that is not full";
    }
  }
  for (const auto& [amounts, count] : line.out_of_line) {
    const auto shown = line.shown.find(amounts);
    if (line.beacons < 50 && (shown == line.shown.end() || shown->second < count)) {
      return "the autoscaler cannot see all that waits";
    }
  }
  return "";
}

bool SameRecord(const BundleRecord* copy, const BundleRecord& record) {
  if (copy == nullptr) return record.state == BundleState::kRemoved;
  return copy->state == record.state && copy->version == record.version &&
         copy->node_ids == record.node_ids && copy->node_draining == record.node_draining &&
         copy->generation == record.generation &&
         (*copy->spec == *record.spec ||
          (LargeSelectorBytes(*record.spec) > 0 && *copy->spec == WithoutSelectors(*record.spec)));
}

std::string CheckCopies(const Stage& stage, const Table& table) {
  std::map<std::string, uint32_t> actors;
  for (const auto& [id, actor] : stage.work.actors) actors[actor.placement_group_id] += !actor.dead;
  for (const Client& client : stage.clients) {
    const View* view = client.alive() ? client.FindView(table.group.id) : nullptr;
    if (view == nullptr) continue;
    bool same = view->group().state == table.group.state;
    for (const auto& row : table.rows) same &= SameRecord(view->Find(row.record.index), row.record);
    if (!same) return "a view differs from the table";
    for (uint32_t index : view->Indexes(true)) {
      if (view->ActorsIn(index) != actors[CarrierOf(table.group.id, *view->Find(index))]) {
        return "a view miscounts the actors of bundle " + std::to_string(index);
      }
    }
  }
  const auto group = stage.host.core()->groups().find(table.group.id);
  if (group == stage.host.core()->groups().end()) return "the core has forgotten it";
  const auto& bundles = group->second.bundles();
  for (const auto& row : table.rows) {
    const auto it = bundles.find(row.record.index);
    if (!SameRecord(it == bundles.end() ? nullptr : &it->second.record, row.record)) {
      return "the core's table differs from the stored one";
    }
    if (row.record.state == BundleState::kRemoved && !row.record.released) {
      return "bundle " + std::to_string(row.record.index) + " was never released";
    }
  }
  return group->second.probes().size() > table.rows.size() + 50 ? "it remembers dead probes" : "";
}

bool MayWait(const Table& table, const WaitReady& wait) {
  if (table.group.state == GroupState::kRemoved) return false;
  int64_t ready = 0, waiting = 0;
  for (const auto& [record, deadline_ms] : table.rows) {
    if (wait.named && !std::count(wait.indexes.begin(), wait.indexes.end(), record.index)) continue;
    if (TakesWork(record.state)) ++(record.state == BundleState::kReady ? ready : waiting);
  }
  if (!wait.counted) return waiting > 0;
  return ready < wait.min_ready && (!wait.named || ready + waiting >= wait.min_ready);
}

std::string CheckLeftovers(const Stage& stage, RayLine& line) {
  const auto& tables = stage.ledger.tables();
  for (const auto& [id, native] : stage.gcs.natives()) {
    const IdKind kind = KindOf(id);
    if (native.phase == Gcs::Phase::kRemoved || kind == IdKind::kForeign) continue;
    const auto table = tables.find(GroupOf(id));
    if (kind == IdKind::kCarrier
            ? stage.ledger.LiveRow(id) == nullptr
            : table == tables.end() || table->second.group.state == GroupState::kRemoved) {
      return id + " was left behind";
    }
    for (const auto& [node_id, cordon] : stage.ledger.cordons()) {
      if (kind != IdKind::kAnchor && native.phase == Gcs::Phase::kWaiting &&
          Selector(native.spec.parts[0].label_selector)
              .Matches(stage.gcs.raylets().at(node_id).labels)) {
        return id + " could go to a cordoned node";
      }
    }
    if (kind != IdKind::kProbe) continue;
    if (native.phase != Gcs::Phase::kWaiting) return "the probe " + id + " holds room";
    if (native.spec.topology_label == kNowhereLabel) {
      ++line.beacons;
      for (const Part& part : native.spec.parts) ++line.shown[part.resources];
    } else {
      ++line.in_line;
      line.probes[table->first].insert(AmountsOf(native.spec));
    }
  }
  for (const auto& [node_id, raylet] : stage.gcs.raylets()) {
    for (const auto& [id, holding] : raylet.held) {
      if (!stage.gcs.Registered(id) && stage.host.orphans().count(id) == 0) {
        return "the room of " + id + " has leaked";
      }
    }
  }
  for (const auto& [worker_id, carriers] : stage.work.tasks) {
    for (const auto& id : carriers) {
      const BundleRecord& record = tables.at(GroupOf(id)).rows.at(NumberOf(id)).record;
      if (record.state != BundleState::kRemoved && record.generation != GenerationOf(id)) {
        return "a task waits for the spoiled " + id;
      }
    }
  }
  for (const auto& [actor_id, actor] : stage.work.actors) {
    const std::string& home = actor.placement_group_id;
    if (!actor.dead && KindOf(home) == IdKind::kCarrier && stage.ledger.LiveRow(home) == nullptr) {
      return "the actor " + actor_id + " outlives " + home;
    }
  }
  return "";
}

}  // namespace

std::string Unsettled(const Stage& stage) {
  if (stage.host.core() == nullptr) return "the service is down";
  const auto& tables = stage.ledger.tables();
  for (const auto& [number, call] : stage.host.calls()) {
    const auto* wait = std::get_if<WaitReady>(&call.request->body);
    if (const auto* use = std::get_if<UseBundle>(&call.request->body)) {
      const BundleRecord& record = tables.at(use->group_id).rows.at(use->index).record;
      if (record.state == BundleState::kPending && AwaitsCarrier(record)) continue;
    }
    if (wait == nullptr || tables.count(wait->group_id) == 0 ||
        !MayWait(tables.at(wait->group_id), *wait)) {
      return "call " + std::to_string(number) + " is not answered";
    }
  }
  RayLine line;
  if (auto why = CheckLeftovers(stage, line); !why.empty()) return why;
  const Resources capacity = CapacityOf(stage);
  const QueueBooks books(stage.ledger, capacity);
  for (const auto& name : books.named()) {
    if (stage.host.core()->capacity().Get(name) != capacity.Get(name))
      return "the core is wrong about the capacity";
  }
  for (const auto& [id, table] : tables) NoteWhoWaits(stage, table, line);
  for (const auto& [id, table] : tables) {
    std::string why = CheckPlacement(stage, books, table, line);
    if (why.empty()) why = CheckCopies(stage, table);
    if (table.group.state != GroupState::kRemoved && !stage.gcs.Registered(id)) {
      why = "it outlives its anchor";
    }
    if (!why.empty()) return "group " + id + ": " + why;
  }
  return CheckLine(line, stage.host.tuning);
}

}  // namespace rpg::sim
