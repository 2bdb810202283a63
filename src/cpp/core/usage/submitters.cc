#include "core/usage/submitters.h"

#include <algorithm>

namespace rpg {

const Submitters::GroupReports& Submitters::Of(const std::string& group_id) const {
  static const GroupReports kEmpty;
  auto it = reports_.find(group_id);
  return it == reports_.end() ? kEmpty : it->second;
}

uint64_t Submitters::Heard(const std::string& group_id, const std::string& worker_id) const {
  const auto& by_worker = Of(group_id).by_worker;
  auto it = by_worker.find(worker_id);
  return it == by_worker.end() ? 0 : it->second.sequence;
}

uint64_t Submitters::SeenByAll(const Group& group) const {
  uint64_t version = group.record().version;
  for (const auto& [worker_id, latest] : Of(group.id()).by_worker) {
    version = std::min(version, latest.version);
  }
  return version;
}

uint64_t Submitters::ClearVersion(const Group& group) const {
  uint64_t version = group.record().version;
  for (const auto& [worker_id, latest] : Of(group.id()).by_worker)
    version = std::min(version, latest.clear_version);
  return version;
}

std::vector<DrainHolder> Submitters::Holders(const Group& group) const {
  std::vector<DrainHolder> holders;
  uint64_t newest = 0;
  for (uint32_t index : group.draining()) newest = std::max(newest, group.At(index).record.version);
  if (newest == 0) return holders;
  for (const auto& [worker_id, latest] : Of(group.id()).by_worker) {
    DrainHolder holder{
        latest.version < newest ? HolderKind::kSilence : HolderKind::kTasks, worker_id, {}};
    // No message lists more, and a report can name thousands.
    constexpr size_t kMostIndexesNamed = 100;
    for (uint32_t index : holder.kind == HolderKind::kSilence ? group.draining() : latest.busy) {
      if (group.draining().count(index) == 0) continue;
      const bool holds =
          latest.busy.count(index) || latest.version < group.At(index).record.version;
      if (holds) holder.indexes.push_back(index);
      if (holder.indexes.size() == kMostIndexesNamed) break;
    }
    if (!holder.indexes.empty()) holders.push_back(std::move(holder));
  }
  return holders;
}

WaitingWork Submitters::Waiting(const Group& group) const {
  WaitingWork all;
  for (const auto& [worker_id, latest] : Of(group.id()).by_worker) {
    all.tasks += latest.waiting.tasks;
    all.actors += latest.waiting.actors;
  }
  return all;
}

Submitters::Latest& Submitters::Add(const Group& group, const Process& process) {
  // Its leases outlive it, so what it last reported stands until its successor reports.
  if (process.worker_id != kBrokerId) liveness_.Watch(process);
  groups_of_[process.worker_id].insert(group.id());
  return reports_[group.id()].by_worker[process.worker_id];
}

void Submitters::Join(Group& group, const Process& process) {
  if (process.worker_id.empty() || group.removed()) return;
  if (group.submitters().count(process.worker_id) != 0) return;
  group.Join(process);
  // A newcomer has submitted nothing, and is about to see this version.
  Add(group, process) = {true, 0, group.record().version, {}, {}, group.record().version};
}

void Submitters::Recover(const Group& group) {
  for (const auto& [worker_id, process] : group.submitters()) Add(group, process);
  reports_[group.id()].silent = group.submitters().size();
}

void Submitters::Forget(const std::string& group_id) {
  for (const auto& [worker_id, latest] : Of(group_id).by_worker) {
    auto& groups = groups_of_.at(worker_id);
    groups.erase(group_id);
    if (!groups.empty()) continue;
    groups_of_.erase(worker_id);
    liveness_.Forget(worker_id);
  }
  reports_.erase(group_id);
}

void Submitters::SetBusy(Group& group, Latest& latest, std::set<uint32_t> busy) {
  if (!std::exchange(latest.reported, true)) --reports_.at(group.id()).silent;
  const auto count = [&](uint32_t index, int sign) {
    const bool live = group.FindLive(index) != nullptr;
    if (live) loads_.CountBusySubmitter(group, index, sign);
    return live;
  };
  for (uint32_t index : latest.busy) {
    if (busy.count(index) == 0) count(index, -1);
  }
  for (auto it = busy.begin(); it != busy.end();) {
    it = latest.busy.count(*it) != 0 || count(*it, 1) ? std::next(it) : busy.erase(it);
  }
  latest.busy = std::move(busy);
}

void Submitters::On(const Report& report) {
  if (KindOf(report.group_id) != IdKind::kAnchor) return;
  const uint64_t heard = Heard(report.group_id, report.worker_id);
  actors_.OnCreated(report, heard);
  Group* group = FindGroup(groups_, report.group_id);
  if (group == nullptr || group->submitters().count(report.worker_id) == 0) return;
  if (report.sequence <= heard) return;
  Latest& latest = reports_.at(group->id()).by_worker.at(report.worker_id);
  // Reports travel in requests as well as on the stream. One that was overtaken, or lost, may
  // tell of an actor in a bundle that this one calls idle.
  const bool gap = std::exchange(latest.sequence, report.sequence) + 1 != report.sequence;
  if (gap) actors_.Recount(group->id());
  // The submitter counts its own actors until it learns that they have been heard of.
  if (gap || !report.created_actors.empty()) context_.unpublished.insert(group->id());
  latest.version = std::min(report.version, group->record().version);
  latest.clear_version =
      std::clamp(report.clear_version, latest.clear_version, group->record().version);
  latest.waiting = {report.waiting_tasks, report.waiting_actors};
  SetBusy(*group, latest, {report.busy.begin(), report.busy.end()});
  loads_.dirty.insert(group->id());
}

void Submitters::On(const StreamChanged& stream) {
  liveness_.On(stream);
  auto it = groups_of_.find(stream.worker_id);
  if (it == groups_of_.end() || !stream.resumed) return;
  for (const auto& id : it->second) actors_.Recount(id);
}

void Submitters::On(const ProcessDied& died) {
  const auto groups = groups_of_.extract(died.worker_id);
  if (!groups) return;
  liveness_.Forget(died.worker_id);
  for (const auto& id : groups.mapped()) {
    Group& group = groups_.at(id);
    auto& by_worker = reports_.at(id).by_worker;
    SetBusy(group, by_worker.at(died.worker_id), {});
    by_worker.erase(died.worker_id);
    group.Leave(died.worker_id);
    actors_.Recount(id);  // It may have created a detached actor just before it died.
  }
  actors_.OnSubmitterDied(died.worker_id);
}

}  // namespace rpg
