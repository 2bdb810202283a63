// The ledger's rules for jobs.
#include "sim/queue_books.h"

namespace rpg::sim {

const Ledger::Table* Ledger::WorkGroupOf(const GroupRecord& group) const {
  if (group.settings.role == Role::kAlone) return nullptr;
  for (const auto& [id, table] : tables_) {
    if (table.group.settings.role == Role::kWork) return &table;
  }
  return nullptr;
}

bool Ledger::ExceedsJobsLimit(const GroupRecord& group, const std::vector<const BundleSpec*>& specs,
                              bool are_counted, const RowTest& counts) const {
  const Table* work = WorkGroupOf(group);
  if (work == nullptr) return false;
  const JobLimit limit = SharingOf(work->group).limit.value_or(JobLimit{});
  for (const auto& [name, most] : limit.resources) {
    double need = 0, sum = 0;
    for (const BundleSpec* spec : specs) need += AmountOf(*spec, name);
    for (const auto& [id, table] : tables_) {
      for (const auto& [record, deadline_ms] : table.rows) {
        if (table.group.settings.role != Role::kAlone && record.state != BundleState::kRemoved &&
            counts(table.group, record))
          sum += AmountOf(*record.spec, name);
      }
    }
    if (need > 0 && sum + (are_counted ? 0 : need) > most + kSlip) return true;
  }
  return false;
}

// What was admitted under another limit may still arrive.
void Ledger::CheckJobsLimit(const Table& table, const BundleRecord& record) {
  if (record.added_ms <= limit_set_ms_ || WorkGroupOf(table.group) == nullptr) return;
  world_.Note("job's bundle admitted");
  if (ExceedsJobsLimit(table.group, {record.spec.get()}, /*are_counted=*/true, QueueBooks::Stays))
    world_.Fail(table.group.id + " took its job above its limit");
}

void Ledger::CheckOrigin(const Table& table, const BundleRecord& record) {
  const bool stands_in = record.replaces && table.group.settings.role == Role::kFixed;
  const uint32_t origin =
      stands_in ? OriginOf(table.rows.at(record.replaces->index).record) : record.index;
  if (OriginOf(record) != origin) world_.Fail(table.group.id + " lost track of an index");
  if (stands_in) world_.Note("bundle back under its old index");
}

}  // namespace rpg::sim
