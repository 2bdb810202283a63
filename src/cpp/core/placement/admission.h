// Applies the queues and the jobs' limits to the batches that wait: it ranks them, and bars those
// that a queue or a job may not have.
#pragma once

#include "core/placement/precedence.h"

namespace rpg {

// What the bundles ask for, whatever they have already.
Resources SumOf(const std::vector<Bundle*>& bundles);

class Admission : SchedulerPart {
 public:
  Admission(const SchedulerPart& shared, Precedence& precedence)
      : SchedulerPart(shared), precedence_(precedence) {}

  // Measures the capacity, after a reading or a change of the queues.
  void Measure();
  // False while bundles count as held on a node that has gone, which makes their queues look rich.
  bool AreSharesSound() const { return sound_; }
  // Ranks all the batches anew, if anything has happened that could change their order.
  void Review();
  // Sets the batch's bar, and returns whether it has one.
  bool Bars(Batch& batch) const;
  // Of the whole batch, to room for those of its members.
  Entitlement EntitlementOf(const Batch& batch, const std::vector<Bundle*>& bundles) const;

 private:
  struct Applicant {
    Batch* batch;
    // Of the named resources: all, what has no room, and what its queue has yet to let it have.
    Resources need{}, unallotted{}, asked{};
    Resources in_line{};  // The part of `asked` that is charged, because Ray could place it.
    bool hopeless = false, barred = false;
  };

  Applicant ApplicantFor(Batch& batch) const;
  bool BarsForItsJob(Batch& batch) const;
  void ShowWithinJobsLimits();
  void ShareOutTheQuota(const Account& account, std::vector<Applicant>& applicants);
  void RankInOrder(const Account& account, const std::vector<Applicant>& applicants);

  Precedence& precedence_;
  uint64_t reviewed_version_ = 0;
  bool sound_ = true, alone_ = false;
};

}  // namespace rpg
