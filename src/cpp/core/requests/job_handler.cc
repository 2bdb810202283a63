#include "core/requests/job_handler.h"

#include "core/requests/checks.h"
#include "core/sharing/job_room.h"

namespace rpg {

std::string CheckRole(const Lifecycle& lifecycle, const Groups& groups,
                      const GroupSettings& settings) {
  if (settings.role == Role::kAlone) return "";
  const Job* job = lifecycle.FindJob(settings.job_id);
  if (settings.role == Role::kWork)
    return job == nullptr ? "" : "Job " + settings.job_id + " has its settings already.";
  if (job != nullptr && !groups.at(job->work_group_id).record().closing) return "";
  return "Job " + settings.job_id + " was deleted, and gets no more room.";
}

std::string CheckOwnsLimit(const GroupSettings& settings, const Sharing& sharing) {
  return sharing.limit && settings.role != Role::kWork ? "Invalid limit: only a job has one." : "";
}

std::string CheckTransferToJob(const Group& from, const Group& to, const Resources& resources) {
  if (to.job() == nullptr || to.job() == from.job()) return "";
  Resources total = to.job()->charged;
  total.Add(resources);
  const std::string over = to.job()->Exceeded(resources, total);
  return over.empty() ? "" : InWords(Bar{Bar::kJobLimit, over}, to);
}

// Ray gives each freed worker to whoever is next. A job that kept its bundles from task to task
// would shut out its equals, and higher priorities too unless it is preemptible.
std::vector<std::string> JobHandler::Contested(const Group& work) {
  constexpr size_t kMostLookedAt = 2000;
  const Job& job = *work.job();
  std::set<std::string> names;
  for (const auto& [name, most] : job.limit) {
    if (job.charged.Get(name) > Resources::UnitsIn(most)) names.insert(name);
  }
  size_t looks = 0;
  for (auto& [rank, batch] : batches_.all()) {
    const Group& other = batch.group;
    if (&other == &work) continue;
    if (++looks > kMostLookedAt) break;
    // Between queues the shares decide.
    const bool is_due =
        other.job() == &job || (other.account() == work.account() &&
                                !Policy::Outranks(work, other) && batch.bar.kind != Bar::kJobLimit);
    if (!is_due || batch.CountUnplaced() == 0 || batch.Is<phase::New>() ||
        precedence_.Hopeless(batch))
      continue;
    for (const auto& [name, units] : precedence_.NeedOf(batch).units()) names.insert(name);
  }
  if (const Account* account = work.account()) {
    for (const auto& name : queues_.named()) {
      const auto limit = account->LimitOf(name);
      if ((limit && account->charged.Get(name) > *limit) ||
          (!IsPreemptible(work.record()) &&
           account->fixed.Get(name) > account->guarantee.Get(name)))
        names.insert(name);
    }
  }
  return {names.begin(), names.end()};
}

void JobHandler::AddNotices(GetJobReply& answer, const Group& group) const {
  for (uint32_t index : group.draining()) {
    const Bundle& bundle = group.At(index);
    if (!IsOusted(bundle.record) || bundle.record.node_ids.empty()) continue;
    for (const auto& actor_id : usage_.ActorsIn(group, bundle))
      answer.notices.push_back({actor_id, bundle.record.node_ids[0], DeadlineOf(bundle.record)});
  }
}

void JobHandler::Handle(uint64_t call, const GetJob& request) {
  const Group* work = FindLiveGroup(context_, groups_, call, request.group_id);
  if (work == nullptr) return;
  if (work->settings().role != Role::kWork)
    return context_.Refuse(call, Refusal::kInvalidArgument, "Invalid group_id: it is no job's.");
  if (const double cpus = request.lent_cpus.value_or(-1); cpus >= 0 && cpus < 1e9) {
    const Resources lent = Resources::Requested({{"CPU", cpus}});
    batches_.wants_reading |= lent.Get("CPU") != work->job()->lent.Get("CPU");
    work->job()->lent = lent;
  }
  GetJobReply answer{SharingOf(work->record())};
  Resources held, in_other_groups;
  for (const auto& id : work->job()->group_ids) {
    const Group& group = groups_.at(id);
    held.Add(group.Sum(/*placed=*/true));
    if (request.with_room) AddNotices(answer, group);
    if (&group == work) continue;
    ++answer.other_groups;
    for (const auto& [spec, indexes] : group.by_spec())
      in_other_groups.Add(group.At(*indexes.begin()).shape->whole().resources, indexes.size());
  }
  answer.held = held.ToAmounts();
  answer.in_other_groups = in_other_groups.ToAmounts();
  answer.contested = Contested(*work);
  if (request.with_room) FindRoomForJob(answer, *work, groups_, cluster_, queues_);
  context_.Answer(call, std::move(answer));
}

}  // namespace rpg
