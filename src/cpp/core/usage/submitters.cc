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

void Submitters::Join(Group& group, const Process& process) {
  if (process.worker_id.empty() || group.removed()) return;
  group.Join(process);
  // A newcomer has submitted nothing, and is about to see this version.
  reports_[group.id()].by_worker.emplace(process.worker_id,
                                         Latest{true, 0, group.record().version, {}});
}

void Submitters::Recover(const Group& group) {
  GroupReports& reports = reports_[group.id()];
  for (const auto& [worker_id, process] : group.submitters()) reports.by_worker[worker_id];
  reports.silent = reports.by_worker.size();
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
  SetBusy(*group, latest, {report.busy.begin(), report.busy.end()});
  loads_.dirty.insert(group->id());
}

void Submitters::On(const StreamChanged& stream) {
  if ((streams_[stream.worker_id] += stream.connected ? 1 : -1) <= 0) {
    streams_.erase(stream.worker_id);
  }
  if (!stream.resumed) return;
  for (auto& [id, group] : groups_) {
    if (group.submitters().count(stream.worker_id) != 0) actors_.Recount(id);
  }
}

void Submitters::On(const ProcessDied& died) {
  for (auto& [id, group] : groups_) {
    if (group.submitters().count(died.worker_id) == 0) continue;
    auto& by_worker = reports_.at(id).by_worker;
    SetBusy(group, by_worker.at(died.worker_id), {});
    by_worker.erase(died.worker_id);
    group.Leave(died.worker_id);
    actors_.Recount(id);  // It may have created a detached actor just before it died.
  }
  actors_.OnSubmitterDied(died.worker_id);
}

void Submitters::CheckLiveness() {
  std::map<std::string, Process> suspects;
  for (auto& [id, group] : groups_) {
    for (const auto& [worker_id, process] : group.submitters()) {
      // A stream from a machine that lost power stays open for minutes.
      if (streams_.count(worker_id) == 0 || !group.draining().empty()) {
        suspects[worker_id] = process;
      }
    }
  }
  for (const auto& [worker_id, process] : suspects) {
    context_.effects.push_back(CheckProcess{process});
  }
}

}  // namespace rpg
