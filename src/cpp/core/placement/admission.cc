#include "core/placement/admission.h"

#include <algorithm>

#include "core/placement/specs.h"

namespace rpg {
namespace {

// A move that the service makes is not held up by a limit.
bool NeedsAdmission(const Group& group, const Bundle& bundle) {
  const BundleRecord& record = bundle.record;
  const bool is_ours = IsMove(record) && TakesWork(record.state) &&
                       (record.replaces->node_drains || !record.replaces->drain_timeout_s);
  const Charge charge = group.ChargeFor(bundle);
  return !is_ours && (!charge.charged || charge.in_line);
}

// For `asked` on top of those sums. One move at a time may pass them, if the old bundle soon goes.
Bar BarOn(const Batch& batch, const Resources& asked, const Resources& charged,
          const Resources& fixed) {
  const Account& account = *batch.group.account();
  const bool is_fixed = !IsPreemptible(batch.group.record());
  const BundleRecord& first = batch.group.At(*batch.members.begin()).record;
  if (!IsMove(first) || !TakesWork(first.state) ||
      first.replaces->drain_timeout_s > account.settings.max_notice_s)
    return BarFor(account, asked, charged, is_fixed ? &fixed : nullptr);
  const Resources less_fixed = fixed.Beyond(asked);
  return BarFor(account, asked, charged.Beyond(asked), is_fixed ? &less_fixed : nullptr);
}

}  // namespace

Resources SumOf(const std::vector<Bundle*>& bundles) {
  Resources sum;
  for (const Bundle* bundle : bundles) sum.Add(bundle->shape->whole().resources);
  return sum;
}

// What is free, and what resizable groups have.
void Admission::Measure() {
  sound_ = true;
  ShowWithinJobsLimits();
  if (queues_.empty()) return;
  std::vector<Resources> by_node;
  for (const Node& node : cluster_.nodes()) {
    by_node.push_back(node.draining ? Resources() : queues_.NamedPartOf(node.room_soon));
    if (!node.draining) by_node.back().Add(node.planned);
  }
  // What cannot leave a node that drains still counts against its queue's share, and so here too.
  const auto count = [&](const std::string& node_id, const Resources& resources, bool stays) {
    const Node* node = cluster_.Find(node_id);
    sound_ &= node != nullptr;
    if (node != nullptr && (stays || !node->draining))
      by_node[node - cluster_.nodes().data()].Add(resources);
  };
  Resources capacity;
  for (const auto& [id, group] : groups_) {
    for (const auto& [index, assignment] : batches_.Of(group).assignments) {
      const Bundle& bundle = group.At(index);
      if (assignment.carrier == Carrier::kHeld) {
        for (size_t i = 0; i < assignment.node_ids.size(); ++i)
          count(assignment.node_ids[i], bundle.shape->parts[i].resources,
                group.ChargeFor(bundle).allotted);
      } else if (assignment.carrier == Carrier::kLanded ||
                 ((assignment.carrier == Carrier::kCreating ||
                   assignment.carrier == Carrier::kWaiting ||
                   assignment.carrier == Carrier::kUnknown) &&
                  cluster_.reserved().count(CarrierOf(group, bundle)) != 0)) {
        capacity.Add(bundle.shape->whole().resources);
      }
    }
  }
  for (const auto& [rank, batch] : batches_.all()) {
    for (const auto& [node_id, resources] : batch.queue.probe.holds)
      count(node_id, resources, false);
  }
  // Room that has just been given back can be counted twice for a moment.
  for (size_t n = 0; n < by_node.size(); ++n) {
    capacity.Add(by_node[n]);
    capacity.Add(by_node[n].Beyond(cluster_.nodes()[n].total), -1);
  }
  queues_.SetCapacity(queues_.NamedPartOf(capacity).Beyond({}));
  reviewed_version_ = 0;
}

Admission::Applicant Admission::ApplicantFor(Batch& batch) const {
  const Group& group = batch.group;
  Applicant applicant{&batch};
  for (const Bundle* member : batches_.Members(batch)) {
    const Resources named = queues_.NamedPartOf(member->shape->whole().resources);
    const BundleRecord& record = member->record;
    const Charge charge = group.ChargeFor(*member);
    applicant.need.Add(named);
    if (!charge.allotted && (!IsMove(record) || record.replaces->node_drains))
      applicant.unallotted.Add(named);
    if (!NeedsAdmission(group, *member)) continue;
    applicant.asked.Add(named);
    if (charge.charged) applicant.in_line.Add(named);
  }
  applicant.hopeless = !applicant.unallotted.empty() && precedence_.Hopeless(batch);
  return applicant;
}

void Admission::Review() {
  auto& all = batches_.all();
  if (queues_.empty() || all.empty()) return;
  if (reviewed_version_ == queues_.version && all.rbegin()->first.tier != Tier::kUnranked) return;
  // In a crowd, the other queues keep their ranks until the next reading.
  constexpr size_t kCrowd = 100;
  const uint64_t since = all.size() < kCrowd || alone_ ? 0 : reviewed_version_;
  reviewed_version_ = queues_.version;
  std::set<const Account*> unranked;
  for (auto it = all.rbegin(); it != all.rend() && it->first.tier == Tier::kUnranked; ++it)
    unranked.insert(it->second.group.account());
  std::map<size_t, std::vector<Applicant>> by_queue;
  std::vector<Batch*> others;
  for (auto& [rank, batch] : all) {
    const Account* account = batch.group.account();
    if (since != 0 && account != nullptr && account->version <= since &&
        unranked.count(account) == 0)
      continue;
    Applicant applicant = ApplicantFor(batch);
    applicant.need.empty()
        ? others.push_back(&batch)
        : by_queue[batch.group.account()->number].push_back(std::move(applicant));
  }
  const auto within_its_queue = [](const Batch* batch) {
    return Rank{batch->rank.priority, batch->rank.displaced, batch->id()};
  };
  for (Batch* batch : others) {
    batch->quota = {};
    batches_.SetRank(*batch, within_its_queue(batch));
  }
  alone_ = since == 0 && by_queue.size() <= 1;
  for (auto& [number, applicants] : by_queue) {
    std::sort(applicants.begin(), applicants.end(), [&](const auto& a, const auto& b) {
      return within_its_queue(a.batch) < within_its_queue(b.batch);
    });
    const Account& account = *applicants[0].batch->group.account();
    ShareOutTheQuota(account, applicants);
    RankInOrder(account, applicants);
  }
  precedence_.EndPass();
}

// If the queue may not have all that waits, the first to find room get it. Ray must then place none
// by itself.
void Admission::ShareOutTheQuota(const Account& account, std::vector<Applicant>& applicants) {
  const auto is_fixed = [](const Applicant& each) {
    return !IsPreemptible(each.batch->group.record());
  };
  struct Sums {
    Resources charged, fixed;
  } now{account.charged, account.fixed};
  const auto add = [&](Sums& sums, const Applicant& each, const Resources& more, int sign) {
    sums.charged.Add(more, sign);
    if (is_fixed(each)) sums.fixed.Add(more, sign);
  };
  for (const Applicant& each : applicants) add(now, each, each.in_line, -1);
  Sums shown = now, all = now;
  Batch* keeper = nullptr;
  std::string kept;
  for (Applicant& each : applicants) {
    Batch& batch = *each.batch;
    batch.quota = {};
    if (each.asked.empty()) continue;
    Bar bar = BarOn(batch, each.asked, now.charged, now.fixed);
    if (bar && keeper == nullptr && !each.hopeless && !BarOn(batch, each.asked, {}, {})) {
      keeper = &batch;
      kept = bar.resource;
    } else if (!bar && keeper != nullptr && is_fixed(each) && each.asked.Get(kept) > 0 &&
               Policy::Outranks(keeper->group, batch.group) && HasTurnToKeep(*keeper, context_)) {
      keeper->keeping.since_ms = std::min(keeper->keeping.since_ms, context_.now_ms);
      bar = batch.quota.kept = {Bar::kKept, kept};
    }
    if (bar.kind != batch.bar.kind) batches_.dirty.insert(batch.rank);
    if (!(each.barred = static_cast<bool>(bar))) add(all, each, each.asked, 1);
    if (!bar || bar.kind == Bar::kCapacity)
      bar = BarOn(batch, each.asked, shown.charged, shown.fixed);
    if ((batch.quota.shown = !bar || bar.kind == Bar::kCapacity)) add(shown, each, each.asked, 1);
  }
  const auto applies = [](const Applicant& each) { return !each.barred && !each.asked.empty(); };
  const bool several = std::count_if(applicants.begin(), applicants.end(), applies) > 1;
  for (const Applicant& each : applicants) {
    if (!applies(each)) continue;
    add(all, each, each.asked, -1);
    // A move may pass the limit, but not wait in Ray with the quota that another batch needs.
    each.batch->quota.competes = static_cast<bool>(
        several ? BarFor(account, each.asked, all.charged, is_fixed(each) ? &all.fixed : nullptr)
                : BarOn(*each.batch, each.asked, all.charged, all.fixed));
    add(all, each, each.asked, 1);
    if (each.batch->quota.competes && !each.in_line.empty())
      batches_.dirty.insert(each.batch->rank);
  }
}

// A batch that goes beyond the share leaves it to later ones. If no other queue waits, the shares
// change no order, and are not worked out.
void Admission::RankInOrder(const Account& account, const std::vector<Applicant>& applicants) {
  Resources within = account.allotted, all = within;
  std::array<double, 3> excesses{-INFINITY, -INFINITY, -INFINITY};  // By tier. They only grow.
  for (const Applicant& each : applicants) {
    Batch& batch = *each.batch;
    Rank rank = batch.rank;
    rank.queue = account.number;
    rank.tier = each.barred ? Tier::kBarred : Tier::kBeyondShare;
    rank.excess = 0;
    if (!each.barred && !alone_) {
      Resources total = within;
      total.Add(each.unallotted);
      rank.tier = TierOf(account, each.need, total);
      const bool beyond = rank.tier == Tier::kBeyondShare;
      double& excess = excesses[static_cast<int>(rank.tier)];
      rank.excess = excess = std::max(excess, ExcessOf(account, each.need, beyond ? all : within));
      all.Add(each.unallotted);
      if (!beyond && !each.hopeless) within = std::move(total);
    }
    batches_.SetRank(batch, rank);
  }
}

// The first in order are shown to the autoscaler, as far as the limit goes.
void Admission::ShowWithinJobsLimits() {
  std::map<const Job*, Resources> shown;
  for (auto& [rank, batch] : batches_.all()) {
    const Job* job = batch.group.job();
    if (job == nullptr || job->limit.empty()) continue;
    Resources& total = shown.try_emplace(job, job->charged).first->second;
    Resources asked;
    for (const Bundle* member : batches_.Unplaced(batch)) {
      if (!batch.group.ChargeFor(*member).charged && NeedsAdmission(batch.group, *member))
        asked.Add(member->shape->whole().resources);
    }
    total.Add(asked);
    if (!(batch.job_quota.shown = job->Exceeded(asked, total).empty())) total.Add(asked, -1);
  }
}

// While the job wants more than it may have, Ray must place none of it by itself.
bool Admission::BarsForItsJob(Batch& batch) const {
  batch.job_quota.competes = false;
  const Job* job = batch.group.job();
  if (job == nullptr || job->limit.empty()) return false;
  Resources asked, total = job->charged, wanted = job->wanted;
  for (const Bundle* member : batches_.Unplaced(batch)) {
    if (!NeedsAdmission(batch.group, *member)) continue;
    const Resources& resources = member->shape->whole().resources;
    const Charge charge = batch.group.ChargeFor(*member);
    asked.Add(resources);
    if (!charge.in_line) total.Add(resources);
    if (!charge.in_line && !charge.demand) wanted.Add(resources);  // The new end of a move.
  }
  const std::string over = job->Exceeded(asked, total);
  if (!over.empty()) batch.bar = {Bar::kJobLimit, over};
  batch.job_quota.competes = batch.bar || !job->Exceeded(asked, wanted).empty();
  return static_cast<bool>(batch.bar);
}

bool Admission::Bars(Batch& batch) const {
  batch.bar = {};
  if (BarsForItsJob(batch)) return true;
  // The default queue's guarantee is not known before the first reading.
  if (queues_.empty() || batch.CountUnplaced() == 0 || !cluster_.NewerThan(0)) return false;
  if (batch.quota.kept) return static_cast<bool>(batch.bar = batch.quota.kept);
  const Account& account = *batch.group.account();
  Resources asked, charged = account.charged, fixed = account.fixed;
  for (const Bundle* member : batches_.Unplaced(batch)) {
    if (!NeedsAdmission(batch.group, *member)) continue;
    const Resources& resources = member->shape->whole().resources;
    asked.Add(resources);
    if (!batch.group.ChargeFor(*member).in_line) continue;
    charged.Add(resources, -1);
    fixed.Add(resources, -1);
  }
  batch.bar = BarOn(batch, asked, charged, fixed);
  return static_cast<bool>(batch.bar);
}

Entitlement Admission::EntitlementOf(const Batch& batch,
                                     const std::vector<Bundle*>& bundles) const {
  if (queues_.empty()) return {};
  Resources unallotted, uncharged;
  for (const Bundle* bundle : bundles) {
    const Charge charge = batch.group.ChargeFor(*bundle);
    if (!charge.allotted) unallotted.Add(bundle->shape->whole().resources);
    if (!charge.charged) uncharged.Add(bundle->shape->whole().resources);
  }
  return {batch.group, SumOf(batches_.Members(batch)), unallotted, uncharged};
}

}  // namespace rpg
