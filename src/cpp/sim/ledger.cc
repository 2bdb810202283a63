#include "sim/ledger.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "model/shapes.h"

namespace rpg::sim {
namespace {

void Tally(Ledger::Table& table, const BundleRecord& record, int sign) {
  if (record.state == BundleState::kPending) table.pending[record.batch] += sign;
  if (TakesWork(record.state)) table.working[*record.spec] += sign;
}

}  // namespace

const Ledger::Row* Ledger::LiveRow(const std::string& carrier_id) const {
  if (KindOf(carrier_id) != IdKind::kCarrier) return nullptr;
  auto it = tables_.find(GroupOf(carrier_id));
  if (it == tables_.end() || NumberOf(carrier_id) >= it->second.rows.size()) return nullptr;
  const Row& row = it->second.rows[NumberOf(carrier_id)];
  const bool current = row.record.generation == GenerationOf(carrier_id);
  return current && row.record.state != BundleState::kRemoved ? &row : nullptr;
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
  for (const Change& change : entry.changes) Apply(change, entry.snapshot, mandate);
  if (mandate.key.empty()) return;
  CheckFulfilled(tables_[mandate.group_id], mandate);
  applied_[mandate.key] = mandate.added;
}

void Ledger::Apply(const Change& change, bool snapshot, Mandate& mandate) {
  const std::string& id = change.group.id;
  Table& table = tables_[id];
  if (change.group.version < table.group.version) return world_.Fail(id + " went back in time");
  table.group = change.group;
  table.removal_asked |= !gcs_.Registered(id);
  if (table.group.state == GroupState::kRemoved && !table.removal_asked) {
    return world_.Fail(id + " was removed, but nobody asked");
  }
  std::vector<const BundleRecord*> records;
  for (const BundleRecord& record : change.bundles) records.push_back(&record);
  if (snapshot) {
    std::sort(records.begin(), records.end(), [](auto* a, auto* b) { return a->index < b->index; });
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
        (!TakesWork(row.record.state) && record->state < row.record.state)) {
      return world_.Fail("the index of " + carrier_id + " was used again");
    }
    if (record->generation != row.record.generation) CheckRenewal(carrier_id, row.record);
    if (!TakesWork(record->state)) CheckEnd(table, row, *record, mandate);
    if (record->node_ids != row.record.node_ids) CheckNodes(carrier_id, *record);
    if (row.record.state == BundleState::kPending && record->state == BundleState::kReady) {
      finished.insert(row.record.batch);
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
  const bool asked = mandate.resize != nullptr || (mandate.add && position < mandate.add->size() &&
                                                   (*mandate.add)[position] == *record.spec);
  if (!asked || mandate.group_id != table.group.id || record.index != table.rows.size()) {
    return world_.Fail(CarrierId(table.group.id, record.index) + " was added, but nobody asked");
  }
  mandate.added.push_back(record.index);
  mandate.resized.insert(*record.spec);
  BundleRecord fresh = record;
  fresh.state = BundleState::kPending;
  fresh.node_ids.clear();
  table.rows.push_back({fresh, 0});
  Tally(table, fresh, 1);
}

void Ledger::CheckEnd(Table& table, Row& row, const BundleRecord& record, Mandate& mandate) {
  if (row.record.state == BundleState::kRemoved || table.removal_asked) return;
  const std::string carrier_id = CarrierOf(table.group.id, record);
  const bool was_working = TakesWork(row.record.state);
  bool asked = mandate.resize != nullptr && was_working;
  if (mandate.remove != nullptr) {
    const auto& indexes = mandate.remove->indexes;
    asked = std::find(indexes.begin(), indexes.end(), record.index) != indexes.end();
  }
  if (asked && mandate.group_id == table.group.id) {
    const int64_t deadline_ms = std::isinf(mandate.drain_s)
                                    ? std::numeric_limits<int64_t>::max()
                                    : mandate.step_ms + std::llround(mandate.drain_s * 1000);
    row.deadline_ms = was_working ? deadline_ms : std::min(row.deadline_ms, deadline_ms);
    mandate.resized.insert(*row.record.spec);
  } else if (was_working) {
    return world_.Fail("the bundle of " + carrier_id + " was removed, but nobody asked");
  }
  if (record.state != BundleState::kRemoved || mandate.step_ms >= row.deadline_ms) return;
  const Gcs::Native* carrier = gcs_.Find(carrier_id);
  if (carrier != nullptr && carrier->lost) return;
  world_.Note("drain ended early");
  if (work_.In(carrier_id)) world_.Fail("the drain of " + carrier_id + " ended with work in it");
}

void Ledger::CheckRenewal(const std::string& old_id, const BundleRecord& before) {
  const Gcs::Native* old = gcs_.Find(old_id);
  if (old == nullptr || gcs_.Registered(old_id) || old->was_placed || old->node_ids.empty()) {
    return world_.Fail("the id " + old_id + " was given up, but cannot be spoiled");
  }
  world_.Note("id renewed", old_id);
  if (!work_.In(old_id)) return;
  if (!before.used) return world_.Fail("work went to the unused " + old_id);
  world_.Note("work lost with a spoiled id", old_id);
}

void Ledger::CheckNodes(const std::string& carrier_id, const BundleRecord& record) {
  const Gcs::Native* carrier = gcs_.Find(carrier_id);
  const bool lost = carrier != nullptr && carrier->lost;
  if (record.node_ids.empty()) {
    world_.Note("bundle displaced");
    if (!lost) world_.Fail(carrier_id + " was displaced, but had not been lost");
  } else if (!lost && (!gcs_.Placed(carrier_id) || carrier->node_ids != record.node_ids)) {
    world_.Fail(carrier_id + " is not where its table says");
  }
}

void Ledger::CheckFulfilled(const Table& table, const Mandate& mandate) {
  bool fulfilled = mandate.add == nullptr || mandate.add->size() == mandate.added.size();
  if (mandate.remove != nullptr) {
    for (int64_t index : mandate.remove->indexes) {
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

void Ledger::OnAnswer(const Request& request, const Answer& answer) {
  if (const auto* use = std::get_if<UseBundle>(&request.body)) {
    const BundleRecord& record = tables_.at(use->group_id).rows.at(use->index).record;
    if (!record.used) world_.Fail("a use was answered but not stored");
  }
  if (answer.update && answer.update->group.state != GroupState::kRemoved &&
      answer.update->group.version > tables_[answer.update->group.id].group.version) {
    world_.Fail("an event of " + answer.update->group.id + " was published but not stored");
  }
  const std::string key = MandateOf(&request).key;
  if (key.empty()) return;
  auto it = applied_.find(key);
  if (it == applied_.end()) return world_.Fail(key + " was acknowledged but not stored");
  if (!std::holds_alternative<CreateGroup>(request.body) && it->second != answer.added) {
    world_.Fail(key + " was answered with other indexes than it added");
  }
}

void Ledger::OnCreate(const std::string& id) {
  if (KindOf(id) == IdKind::kCarrier) {
    if (LiveRow(id) == nullptr) world_.Fail(id + " was created for no stored bundle");
  } else if (gcs_.Find(id) != nullptr && !gcs_.Registered(id)) {
    world_.Fail("the id " + id + " was used twice");
  }
  if (!gcs_.Registered(id)) last_seen_.erase(id);
}

// Strategies are checked on what Ray has placed, because work may run in a PENDING bundle.
void Ledger::OnPlaced(const std::string& id) {
  const Row* row = LiveRow(id);
  if (row == nullptr) return;
  const auto labels = [&](const std::string& node_id) -> const Labels& {
    return gcs_.raylets().at(node_id).labels;
  };
  const std::vector<std::string>& nodes = gcs_.Find(id)->node_ids;
  const BundleSpec& spec = *row->record.spec;
  for (size_t i = 0; i < spec.parts.size(); ++i) {
    if (!Selector(spec.parts[i].label_selector).Matches(labels(nodes.at(i))) ||
        gcs_.Find(id)->spec.parts[i].resources != spec.parts[i].resources) {
      return world_.Fail(id + " is not what its bundle asked for");
    }
  }
  const Table& table = tables_.at(GroupOf(id));
  const Strategy strategy = table.group.settings.strategy;
  const std::string& key = table.group.settings.topology_label;
  if (!IsStrict(strategy) && key.empty()) return;
  if (!key.empty() && labels(nodes[0]).count(key) == 0) return world_.Fail(id + " is in no domain");
  for (const Row& other : table.rows) {
    if (&other == row || other.record.state == BundleState::kRemoved) continue;
    const std::string other_id = CarrierOf(id, other.record);
    if (!gcs_.Placed(other_id)) continue;
    const std::string& there = gcs_.Find(other_id)->node_ids[0];
    if ((IsStrict(strategy) && (there == nodes[0]) != (strategy == Strategy::kStrictPack)) ||
        (!key.empty() && labels(there).at(key) != labels(nodes[0]).at(key))) {
      return world_.Fail(id + " and " + other_id + " break their group's strategy");
    }
  }
}

void Ledger::OnRemove(const std::string& id) {
  if (!gcs_.Registered(id)) return;
  if (KindOf(id) == IdKind::kForeign) return world_.Fail("someone else's " + id + " was removed");
  if (auto it = tables_.find(id); it != tables_.end() && !it->second.removal_asked) {
    return world_.Fail("the anchor " + id + " was removed, but nobody asked");
  }
  const Row* row = LiveRow(id);
  if (row == nullptr) return;
  if (!row->record.node_ids.empty()) return world_.Fail(id + " was removed from a placed bundle");
  if (!gcs_.Placed(id)) return;
  if (!row->record.used) return world_.Note("carrier given back", id);
  // Ray has no conditional removal, so it can place a group between a read and the removal.
  if (last_seen_[id] == NativeState::kParked) return world_.Note("used carrier lost the race", id);
  world_.Fail(id + " was removed although work may be in it");
}

void Ledger::OnReleaseLeak(const std::string& id) {
  if (LiveRow(id) != nullptr && gcs_.Registered(id)) world_.Fail(id + " was released while alive");
}

void Ledger::OnKill(const std::string& actor_id) {
  auto it = work_.actors.find(actor_id);
  if (it == work_.actors.end() || it->second.dead) return;
  const std::string& home = it->second.placement_group_id;
  if (KindOf(home) != IdKind::kCarrier || LiveRow(home) != nullptr) {
    world_.Fail("an actor in " + home + " was killed");
  }
  world_.Note("actor killed");
}

}  // namespace rpg::sim
