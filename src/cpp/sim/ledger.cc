#include "sim/ledger.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "core/core.h"
#include "model/shapes.h"

namespace rpg::sim {
namespace {

void Tally(Ledger::Table& table, const BundleRecord& record, int sign) {
  if (record.state == BundleState::kPending) table.pending[record.batch] += sign;
  if (TakesWork(record.state) && !IsMove(record)) table.working[*record.spec] += sign;
}

int64_t SizeOf(const Ledger::Table& table) {
  int64_t size = 0;
  for (const auto& [spec, count] : table.working) size += count;
  return size;
}

}  // namespace

const Update* UpdateIn(const Reply& reply) {
  if (reply.table) return &reply.table->update;
  if (reply.claim_bundle) return &reply.claim_bundle->update;
  const auto of = [](const auto& body) { return body && body->update ? &*body->update : nullptr; };
  return reply.change       ? of(reply.change)
         : reply.wait_ready ? of(reply.wait_ready)
                            : of(reply.use_bundle);
}

const Ledger::Row* Ledger::LiveRow(const std::string& carrier_id) const {
  if (KindOf(carrier_id) != IdKind::kCarrier) return nullptr;
  const auto [group_id, index] = HomeOf(carrier_id);
  auto it = tables_.find(group_id);
  if (it == tables_.end() || index >= it->second.rows.size()) return nullptr;
  const Row& row = it->second.rows[index];
  const bool current = CarrierOf(group_id, row.record) == carrier_id;
  return current && row.record.state != BundleState::kRemoved ? &row : nullptr;
}

std::pair<std::string, uint32_t> Ledger::HomeOf(const std::string& id) const {
  const auto heir = heirs_.find(id);
  return heir != heirs_.end() ? heir->second : std::pair(GroupOf(id), NumberOf(id));
}

Ledger::Mandate Ledger::MandateOf(const Request* request) {
  Mandate mandate;
  if (request == nullptr) return mandate;
  const auto name = [&](const std::string& group_id, const std::string& request_id) {
    mandate.group_id = group_id;
    mandate.key = group_id + "/" + request_id;
  };
  if (const auto* create = std::get_if<CreateGroup>(&request->body)) {
    name(create->group_id, "");
    mandate.add = &create->bundles;
  } else if (const auto* add = std::get_if<AddBundles>(&request->body)) {
    name(add->group_id, add->request_id);
    mandate.add = &add->bundles;
  } else if ((mandate.remove = std::get_if<RemoveBundles>(&request->body))) {
    name(mandate.remove->group_id, mandate.remove->request_id);
    mandate.drain_s = mandate.remove->drain_timeout_s;
  } else if ((mandate.resize = std::get_if<Resize>(&request->body))) {
    name(mandate.resize->group_id, mandate.resize->request_id);
    mandate.drain_s = mandate.resize->drain_timeout_s;
  } else if ((mandate.transfer = std::get_if<TransferBundles>(&request->body))) {
    name(mandate.transfer->group_id, mandate.transfer->request_id);
    mandate.drain_s = mandate.transfer->drain_timeout_s;
  } else if ((mandate.move = std::get_if<MoveBundles>(&request->body))) {
    name(mandate.move->group_id, mandate.move->request_id);
  }
  if (const auto* configure = std::get_if<Configure>(&request->body)) {
    mandate.configured = configure->group_id;
    mandate.notice_s = configure->sharing.notice_s;
  }
  return mandate;
}

void Ledger::OnStore(const Entry& entry, const Request* cause, int64_t step_ms) {
  // `cause` was not refused. A repeat of it has no right to change anything.
  Mandate mandate = MandateOf(cause);
  if (applied_.count(mandate.key) != 0) mandate = {};
  mandate.step_ms = step_ms;
  if (const auto* removal = cause ? std::get_if<RemoveGroup>(&cause->body) : nullptr) {
    if (tables_.count(removal->group_id) != 0) tables_.at(removal->group_id).removal_asked = true;
  }
  if (entry.cordons) {
    cordons_.clear();
    for (const Cordon& cordon : entry.cordons->cordons) cordons_[cordon.node_id] = cordon;
  }
  if (entry.queues && !(entry.queues->queues == queues_)) {
    queues_ = entry.queues->queues;
    unsettled_ms_ = step_ms;
  }
  for (const Change& change : entry.changes) {
    const std::string& id = change.group.id;
    const int64_t size = SizeOf(tables_[id]);
    Apply(change, entry.compaction, mandate);
    const bool asked = id == mandate.group_id || tables_[id].removal_asked ||
                       mandate.met_a_cancellation ||
                       (mandate.transfer != nullptr && id == mandate.transfer->to_group_id);
    if (!asked && SizeOf(tables_[id]) != size) world_.Fail(id + " changed its size unasked");
  }
  CheckDecisions(entry);
  for (const auto& [id, victim] : ousted_) CheckOusting(tables_.at(id), victim);
  ousted_.clear();
  for (const auto& [id, record] : std::exchange(admitted_, {})) {
    if (!queues_.empty()) CheckAdmission(tables_.at(id), record);
    CheckJobsLimit(tables_.at(id), record);
  }
  for (const auto& [id, heir] : std::exchange(arrivals_, {})) CheckArrival(id, heir, step_ms);
  for (const Change& change : entry.changes) {
    if (!change.bundles.empty()) CheckStrategy(tables_.at(change.group.id));
  }
  if (mandate.key.empty()) return;
  CheckFulfilled(tables_[mandate.group_id], mandate);
  applied_[mandate.key] = mandate.added;
}

void Ledger::Apply(const Change& change, bool compaction, Mandate& mandate) {
  const std::string& id = change.group.id;
  Table& table = tables_[id];
  if (change.group.version < table.group.version) return world_.Fail(id + " went back in time");
  table.removal_asked |= table.group.state == GroupState::kPending && !table.cancelled.empty() &&
                         (change.group.state == GroupState::kRemoved || change.group.closing);
  if (table.group.version != 0 && (QueueOf(table.group) != QueueOf(change.group) ||
                                   IsPreemptible(table.group) != IsPreemptible(change.group))) {
    unsettled_ms_ = mandate.step_ms;
  }
  const auto limit_of = [](const GroupRecord& group) {
    return SharingOf(group).limit.value_or(JobLimit{}).resources;
  };
  if (table.group.version != 0 && limit_of(table.group) != limit_of(change.group))
    limit_set_ms_ = mandate.step_ms;
  table.group = change.group;
  table.removal_asked |= !gcs_.Registered(id);
  // What is asked of a job is asked of all its groups.
  const Table* work = WorkGroupOf(table.group);
  table.removal_asked |=
      work != nullptr && (work->removal_asked || !gcs_.Registered(work->group.id));
  const bool configured =
      id == mandate.configured || (work != nullptr && work->group.id == mandate.configured);
  if ((table.group.state == GroupState::kRemoved || table.group.closing) && !table.removal_asked) {
    return world_.Fail(id + " was removed, but nobody asked");
  }
  std::vector<const BundleRecord*> records;
  for (const BundleRecord& record : change.bundles) records.push_back(&record);
  if (compaction) {
    std::sort(records.begin(), records.end(), [](auto* a, auto* b) { return a->index < b->index; });
  }
  for (const BundleRecord* record : records) {
    if (!record->replaces ||
        (compaction && record->index < table.rows.size() && !TakesWork(record->state)))
      continue;
    auto& known = table.replaced[record->replaces->index];
    if (record->index >= known.first) known = {record->index, record->replaces->drain_timeout_s};
  }
  std::set<uint32_t> finished;
  for (const BundleRecord* record : records) {
    if (record->index >= table.rows.size()) Append(table, *record, mandate);
    if (!world_.failure().empty()) return;
    Row& row = table.rows[record->index];
    const std::string carrier_id = CarrierOf(id, row.record);
    // A REMOVED bundle gives up large selectors.
    const BundleSpec& had = *row.record.spec;
    const bool brief = record->state == BundleState::kRemoved && LargeSelectorBytes(had) != 0;
    if (!(brief ? WithoutSelectors(had) == *record->spec : had == *record->spec) ||
        (!TakesWork(row.record.state) && record->state < row.record.state &&
         !MayComeBack(table, row.record, *record))) {
      return world_.Fail("the index of " + carrier_id + " was used again");
    }
    if (!compaction) ExpectDecision(id, row.record, *record, mandate.step_ms);
    if (record->succeeds) table.successors.insert(record->index);
    if (record->generation != row.record.generation) CheckRenewal(carrier_id, row.record);
    if (mandate.notice_s && configured) ShortenNotice(row, *record, mandate);
    if (!TakesWork(record->state)) CheckEnd(table, row, *record, mandate);
    const bool arrives = IsAt(row.record, TransferStage::kArriving) && record->transfer &&
                         !IsAt(*record, TransferStage::kArriving);
    if (HasInherited(*record) && record->transfer->group_id == id) {
      if (CarrierOf(id, *record) != carrier_id) CheckSuccession(table, *record);
    } else if (arrives || (HasInherited(*record) && CarrierOf(id, *record) != carrier_id)) {
      arrivals_.emplace_back(id, *record);
      if (HasInherited(*record)) heirs_[CarrierOf(id, *record)] = {id, record->index};
    }
    if (record->node_ids != row.record.node_ids) CheckNodes(CarrierOf(id, *record), *record);
    if (row.record.state == BundleState::kPending && record->state == BundleState::kReady) {
      finished.insert(row.record.batch);
      const bool is_new = table.replacements.count(record->index) == 0
                              ? !record->transfer || !row.record.nominated_nodes.empty()
                              : record->replaces && !IsMove(*record);
      if (is_new) admitted_.emplace_back(id, *record);
    }

    Tally(table, row.record, -1);
    Tally(table, row.record = *record, 1);
  }
  if (table.rows.size() != table.group.next_index) world_.Fail(id + " miscounts its indexes");
  for (uint32_t batch : finished) {
    if (table.pending[batch] != 0) world_.Fail("only part of a batch of " + id + " turned READY");
  }
}

void Ledger::Append(Table& table, const BundleRecord& record, Mandate& mandate) {
  const size_t position = mandate.added.size();
  bool asked = mandate.resize != nullptr || (mandate.add && position < mandate.add->size() &&
                                             (*mandate.add)[position] == *record.spec);
  asked &= mandate.group_id == table.group.id;
  if (const TransferBundles* transfer = mandate.transfer) {
    asked = transfer->to_group_id == table.group.id && position < transfer->indexes.size() &&
            record.transfer && record.transfer->group_id == transfer->group_id &&
            record.transfer->index == transfer->indexes[position];
  }
  const bool by_the_service =
      record.replaces && (!record.replaces->drain_timeout_s || record.replaces->node_drains);
  if (record.replaces) {
    const uint32_t old = record.replaces->index;
    const MoveBundles* move = mandate.move;
    asked = by_the_service ? GivesWay(table.group) || record.replaces->node_drains
                           : move != nullptr && position < move->indexes.size() &&
                                 move->indexes[position] == old;
    asked &= old < table.rows.size() &&
             WithoutSelectors(*table.rows[old].record.spec) == WithoutSelectors(*record.spec);
    if (asked && record.replaces->node_drains) {
      const std::string& node_id = record.replaces->off_node_ids.at(0);
      asked = cordons_.count(node_id) != 0 ||
              (IsPreemptible(table.group) && gcs_.raylets().at(node_id).draining);
      world_.Note(cordons_.count(node_id) != 0 ? "bundle leaves a cordoned node"
                                               : "bundle leaves a draining node");
    }
    table.replacements.insert(record.index);
  }
  if (!asked || record.index != table.rows.size()) {
    return world_.Fail(CarrierId(table.group.id, record.index) + " was added, but nobody asked");
  }
  if (!by_the_service) {
    mandate.added.push_back(record.index);
    mandate.resized.insert(*record.spec);
  }
  if (record.replaces || !record.origin) CheckOrigin(table, record);
  if (!record.reused_carrier.empty()) CheckReuse(table.group.id, record);
  expected_.emplace(Event::kAdded, table.group.id, record.index);
  BundleRecord fresh = record;
  fresh.state = BundleState::kPending;
  fresh.node_ids.clear();
  if (fresh.transfer)
    fresh.transfer = {TransferStage::kArriving, record.transfer->group_id, record.transfer->index};
  fresh.yields.reset();
  table.rows.push_back({fresh, 0});
  Tally(table, fresh, 1);
}

void Ledger::CheckEnd(Table& table, Row& row, const BundleRecord& record, Mandate& mandate) {
  if (row.record.state == BundleState::kRemoved || table.removal_asked) return;
  const std::string carrier_id = CarrierOf(table.group.id, record);
  const bool was_working = TakesWork(row.record.state);
  if (row.record.state == BundleState::kPending && record.state == BundleState::kRemoved &&
      table.cancelled.count(row.record.batch) != 0 && mandate.group_id != table.group.id) {
    mandate.met_a_cancellation = true;
    return world_.Note("bundle cancelled by hand");
  }
  bool asked = mandate.resize != nullptr && was_working && !IsOusted(record);
  if (mandate.remove != nullptr || mandate.transfer != nullptr) {
    const auto& indexes = mandate.remove ? mandate.remove->indexes : mandate.transfer->indexes;
    asked = std::find(indexes.begin(), indexes.end(), record.index) != indexes.end();
  }
  if (asked && mandate.group_id == table.group.id) {
    const int64_t deadline_ms = std::isinf(mandate.drain_s)
                                    ? std::numeric_limits<int64_t>::max()
                                    : mandate.step_ms + std::llround(mandate.drain_s * 1000);
    row.deadline_ms = was_working ? deadline_ms : std::min(row.deadline_ms, deadline_ms);
    if (table.replacements.count(record.index) == 0) mandate.resized.insert(*row.record.spec);
    table.given_up_by_owner.insert(record.index);
  } else if (was_working && !MayEndUnasked(table, row, record, mandate.step_ms)) {
    return world_.Fail("the bundle of " + carrier_id + " was removed, but nobody asked");
  }
  HastenOnCordonedNode(row, record, mandate.step_ms);
  HastenForQueues(table, row, record, mandate.step_ms);
  if (record.state != BundleState::kRemoved || mandate.step_ms >= row.deadline_ms) return;
  const Gcs::Native* carrier = gcs_.Find(carrier_id);
  if (carrier != nullptr && carrier->lost) return;
  world_.Note("drain ended early");
  if (work_.In(carrier_id)) world_.Fail("the drain of " + carrier_id + " ended with work in it");
}

void Ledger::CheckFulfilled(const Table& table, const Mandate& mandate) {
  bool fulfilled = mandate.add == nullptr || mandate.add->size() == mandate.added.size();
  if (mandate.move != nullptr) fulfilled &= mandate.move->indexes.size() == mandate.added.size();
  if (mandate.transfer != nullptr)
    fulfilled &= mandate.transfer->indexes.size() == mandate.added.size();
  if (mandate.remove != nullptr || mandate.transfer != nullptr) {
    for (int64_t index : mandate.remove ? mandate.remove->indexes : mandate.transfer->indexes) {
      fulfilled &= !TakesWork(table.rows.at(index).record.state);
    }
  }
  if (mandate.resize != nullptr) {
    std::set<BundleSpec> shapes = mandate.resized;
    if (!mandate.resize->bundle.resources.empty()) shapes.insert({{mandate.resize->bundle}});
    fulfilled &= shapes.size() <= 1;
    for (const BundleSpec& spec : shapes) {
      auto it = table.working.find(spec);
      fulfilled &= (it == table.working.end() ? 0 : it->second) == mandate.resize->count;
    }
  }
  if (!fulfilled && !table.removal_asked) world_.Fail(mandate.key + " did not do what it asked");
}

void Ledger::OnAnswer(const Request& request, const Reply& reply) {
  const Update* update = UpdateIn(reply);
  if (const auto* use = std::get_if<UseBundle>(&request.body)) {
    const BundleRecord& record = tables_.at(use->group_id).rows.at(use->index).record;
    if (!record.used) world_.Fail("a use was answered but not stored");
  }
  if (update && update->group.state != GroupState::kRemoved &&
      update->group.version > tables_[update->group.id].group.version) {
    world_.Fail("an event of " + update->group.id + " was published but not stored");
  }
  const std::string key = MandateOf(&request).key;
  if (key.empty()) return;
  auto it = applied_.find(key);
  if (it == applied_.end()) return world_.Fail(key + " was acknowledged but not stored");
  if (!std::holds_alternative<CreateGroup>(request.body) && it->second != reply.change->added) {
    world_.Fail(key + " was answered with other indexes than it added");
  }
}

}  // namespace rpg::sim
