// The ledger's rules for what is done in Ray: which ids are created, where carriers are placed, and
// which groups and actors are ended.
#include "core/placement/beacons.h"
#include "model/shapes.h"
#include "sim/ledger.h"

namespace rpg::sim {

void Ledger::CheckReuse(const std::string& group_id, const BundleRecord& record) {
  const std::string& id = record.reused_carrier;
  world_.Note("id reused", id);
  if (LiveRow(id) != nullptr || gcs_.Registered(id) || !gcs_.SafeToCreate(id))
    return world_.Fail(id + " was reused before it had gone");
  if (work_.In(id)) return world_.Fail(id + " was reused with work waiting for it");
  heirs_[id] = {group_id, record.index};
}

void Ledger::CheckRenewal(const std::string& old_id, const BundleRecord& before) {
  const Gcs::Native* old = gcs_.Find(old_id);
  if (old == nullptr || gcs_.Registered(old_id) || old->settled || old->node_ids.empty()) {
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

void Ledger::CheckArrival(const std::string& group_id, const BundleRecord& heir, int64_t step_ms) {
  const Table& from = tables_.at(heir.transfer->group_id);
  const Row& source = from.rows.at(heir.transfer->index);
  const std::string id = CarrierOf(from.group.id, source.record);
  if (source.record.state != BundleState::kRemoved) return world_.Fail(id + " is in two groups");
  if (heir.transfer->stage == TransferStage::kArrived) {
    world_.Note("bundle transferred", id);
    if (CarrierOf(group_id, heir) != id || !source.record.released)
      world_.Fail(id + " was not handed on");
    if (work_.In(id)) world_.Fail(id + " was handed on with work in it");
  } else if (heir.transfer->stage == TransferStage::kGivenUp) {
    world_.Note("transfer given up", id);
    const bool due = from.removal_asked ||
                     step_ms - (IsHandedBack(source.record) ? 3000 : 10000) >= source.deadline_ms;
    if (!due || !IsAt(source.record, TransferStage::kEvicted))
      world_.Fail(id + " was given up too soon");
  } else if (!gcs_.Find(id)->lost) {
    world_.Fail("the transfer of " + id + " let go of its room");
  }
}

bool Ledger::Clash(const GroupSettings& settings, const std::string& a,
                   const std::string& b) const {
  const std::string& key = settings.topology_label;
  const auto domain = [&](const std::string& node_id) {
    const Labels& labels = gcs_.raylets().at(node_id).labels;
    return labels.count(key) != 0 ? labels.at(key) : node_id;
  };
  return (IsStrict(settings.strategy) &&
          (a == b) != (settings.strategy == Strategy::kStrictPack)) ||
         (!key.empty() && domain(a) != domain(b));
}

// Whatever Ray does, no table ever shows a broken strategy.
void Ledger::CheckStrategy(const Table& table) {
  if (!IsConstrained(table.group.settings)) return;
  std::multiset<std::string> nodes;
  for (const auto& [record, deadline_ms] : table.rows) {
    if (record.state == BundleState::kRemoved || record.node_ids.empty()) continue;
    const std::string& node_id = record.node_ids[0];
    if (const size_t most = table.group.settings.most_per_node;
        most > 0 && nodes.count(node_id) == most)
      return world_.Fail("the table of " + table.group.id + " has too many on one node");
    if (!nodes.empty() &&
        Clash(table.group.settings, node_id, nodes.count(node_id) ? node_id : *nodes.begin())) {
      return world_.Fail("the table of " + table.group.id + " breaks its strategy");
    }
    nodes.insert(node_id);
  }
}

void Ledger::OnCreate(const std::string& id, const NativeSpec& spec) {
  if (KindOf(id) == IdKind::kCarrier) {
    if (LiveRow(id) == nullptr) world_.Fail(id + " was created for no stored bundle");
  } else if (gcs_.Find(id) != nullptr && !gcs_.Registered(id)) {
    const bool reusable = KindOf(id) == IdKind::kFence || spec.topology_label == kNowhereLabel;
    if (!reusable || !gcs_.SafeToCreate(id)) world_.Fail("the id " + id + " was used twice");
  }
  if (!gcs_.Registered(id)) last_seen_.erase(id);
}

// Ray chooses the node of a carrier that has lost one, and of a displaced gang's that gathers.
bool Ledger::MayBeMisplaced(const Table& table, const BundleRecord& record) const {
  const GroupSettings& settings = table.group.settings;
  const std::string id = CarrierOf(table.group.id, record);
  return IsConstrained(settings) && !gcs_.Pinned(id) &&
         (gcs_.Find(id)->lost || (MovesAsOne(settings) && record.batch == kMovedBatch));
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
  const Table& table = TableOf(id);
  const GroupSettings& settings = table.group.settings;
  // A carrier that no work can reach may be anywhere.
  const auto counts = [&](const Row& each) {
    const std::string its_id = CarrierOf(table.group.id, each.record);
    return each.record.state != BundleState::kRemoved && gcs_.Placed(its_id) &&
           (each.record.node_ids == gcs_.Find(its_id)->node_ids ||
            (each.record.used && !MayBeMisplaced(table, each.record)));
  };
  if (!IsConstrained(settings) || !counts(*row)) return;
  const std::string& key = settings.topology_label;
  if (!key.empty() && labels(nodes[0]).count(key) == 0) return world_.Fail(id + " is in no domain");
  for (const Row& other : table.rows) {
    if (&other == row || !counts(other)) continue;
    const std::string other_id = CarrierOf(table.group.id, other.record);
    if (Clash(settings, nodes[0], gcs_.Find(other_id)->node_ids[0])) {
      return world_.Fail(id + " and " + other_id + " break their group's strategy");
    }
  }
}

void Ledger::OnRemovedByHand(const std::string& id) {
  const auto table = tables_.find(HomeOf(id).first);
  // One that has lost its node since it was last seen is waiting again, and so can be cancelled.
  if (table == tables_.end() || (last_seen_[id] == NativeState::kPlaced && gcs_.Placed(id))) return;
  for (const auto& [record, deadline_ms] : table->second.rows) {
    const bool stands_for_it =
        KindOf(id) == IdKind::kProbe || id == CarrierOf(table->first, record);
    if (stands_for_it && record.state == BundleState::kPending)
      table->second.cancelled.insert(record.batch);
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
  if (last_seen_[id] == NativeState::kParked || last_seen_[id] == NativeState::kQueued) {
    return world_.Note("used carrier lost the race", id);
  }
  if (MayBeMisplaced(TableOf(id), row->record)) {
    if (gcs_.StartsActors(id) && work_.Restarts(id)) world_.Note("restart cut off", id);
    return world_.Note("used carrier broke the strategy", id);
  }
  world_.Fail(id + " was removed although work may be in it");
}

void Ledger::OnReleaseLeak(const std::string& id) {
  if (LiveRow(id) != nullptr && gcs_.Registered(id)) world_.Fail(id + " was released while alive");
}

void Ledger::OnKill(const std::string& actor_id) {
  auto it = work_.actors.find(actor_id);
  if (it == work_.actors.end() || it->second.dead) return;
  const std::string& home = it->second.placement_group_id;
  const Row* row = left_behind_.count(actor_id) != 0 ? nullptr : LiveRow(home);
  if (KindOf(home) != IdKind::kCarrier ||
      (row != nullptr && !IsAt(row->record, TransferStage::kEvicted))) {
    world_.Fail("an actor in " + home + " was killed");
  }
  if (named_actors_.count(actor_id) == 0) world_.Fail(actor_id + " was killed off the record");
  world_.Note("actor killed");
}

}  // namespace rpg::sim
