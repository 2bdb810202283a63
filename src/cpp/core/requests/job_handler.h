// Answers the requests about jobs.
#pragma once

#include "core/lifecycle/lifecycle.h"

namespace rpg {

// Each says why the job refuses the request, if it does.
std::string CheckRole(const Lifecycle& lifecycle, const Groups& groups,
                      const GroupSettings& settings);
std::string CheckOwnsLimit(const GroupSettings& settings, const Sharing& sharing);
std::string CheckTransferToJob(const Group& from, const Group& to, const Resources& resources);

class JobHandler : SchedulerPart {
 public:
  JobHandler(const SchedulerPart& shared, Precedence& precedence, const Usage& usage)
      : SchedulerPart(shared), precedence_(precedence), usage_(usage) {}

  void Handle(uint64_t call, const GetJob& request);

 private:
  std::vector<std::string> Contested(const Group& work);
  void AddNotices(GetJobReply& answer, const Group& group) const;

  Precedence& precedence_;
  const Usage& usage_;
};

}  // namespace rpg
