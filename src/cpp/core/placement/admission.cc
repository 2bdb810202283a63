#include "core/placement/admission.h"

#include <algorithm>

#include "core/placement/specs.h"

namespace rpg {
namespace {

// A move takes no more than its queue had, unless the old bundle may go on working for long.
bool IsFreeOfCharge(const Group& group, const BundleRecord& record) {
  return IsMove(record) && TakesWork(record.state) &&
         (record.replaces->node_drains ||
          record.replaces->drain_timeout_s.value_or(0) <= group.account()->settings.max_notice_s);
}

bool NeedsAdmission(const Group& group, const Bundle& bundle, Footing footing) {
  return footing != Footing::kRoom && !IsFreeOfCharge(group, bundle.record) &&
         !ChargeOf(group.record(), bundle.record, footing).charged;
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
  if (queues_.empty()) return;
  Resources capacity;
  for (const Node& node : cluster_.nodes()) {
    if (node.draining) continue;
    capacity.Add(queues_.NamedPartOf(node.room_soon));
    capacity.Add(node.planned);
  }
  const auto count = [&](const std::string& node_id, const Resources& resources) {
    const Node* node = cluster_.Find(node_id);
    sound_ &= node != nullptr;
    if (node != nullptr && !node->draining) capacity.Add(resources);
  };
  for (const auto& [id, group] : groups_) {
    for (const auto& [index, assignment] : batches_.Of(group).assignments) {
      const Bundle& bundle = group.At(index);
      if (assignment.carrier == Carrier::kHeld) {
        for (size_t i = 0; i < assignment.node_ids.size(); ++i)
          count(assignment.node_ids[i], bundle.shape->parts[i].resources);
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
    for (const auto& [node_id, resources] : batch.queue.probe.holds) count(node_id, resources);
  }
  queues_.SetCapacity(queues_.NamedPartOf(capacity).Beyond({}));
  reviewed_version_ = 0;
}

Admission::Applicant Admission::ApplicantFor(Batch& batch) const {
  const Group& group = batch.group;
  Applicant applicant{&batch, false};
  for (const Bundle* member : batches_.Members(batch)) {
    const Resources named = queues_.NamedPartOf(member->shape->whole().resources);
    const BundleRecord& record = member->record;
    const Charge charge = group.ChargeFor(*member);
    applicant.need.Add(named);
    if (!charge.allotted && (!IsMove(record) || record.replaces->node_drains))
      applicant.unallotted.Add(named);
    const Footing footing = member->footing == Footing::kInLine ? Footing::kNone : member->footing;
    if (!NeedsAdmission(group, *member, footing)) continue;
    applicant.asked.Add(named);
    if (charge.charged) applicant.in_line.Add(named);
  }
  applicant.hopeless = !applicant.unallotted.empty() && precedence_.Hopeless(batch);
  return applicant;
}

void Admission::Review() {
  auto& all = batches_.all();
  if (queues_.empty() || all.empty()) return;
  if (std::exchange(reviewed_version_, queues_.version) == queues_.version &&
      all.rbegin()->first.tier != Tier::kUnranked) {
    return;
  }
  std::map<size_t, std::vector<Applicant>> by_queue;
  std::vector<Batch*> others;
  for (auto& [rank, batch] : all) {
    Applicant applicant = ApplicantFor(batch);
    applicant.need.empty()
        ? others.push_back(&batch)
        : by_queue[batch.group.account()->number].push_back(std::move(applicant));
  }
  const auto within_its_queue = [](const Batch* batch) {
    return Rank{batch->rank.priority, batch->rank.displaced, batch->id()};
  };
  for (Batch* batch : others) {
    batch->bar_in_order = {};
    batches_.SetRank(*batch, within_its_queue(batch));
  }
  for (auto& [number, applicants] : by_queue) {
    std::sort(applicants.begin(), applicants.end(), [&](const auto& a, const auto& b) {
      return within_its_queue(a.batch) < within_its_queue(b.batch);
    });
    const Account& account = *applicants[0].batch->group.account();
    BarInOrder(account, applicants);
    RankInOrder(account, applicants, /*alone=*/by_queue.size() == 1);
  }
  precedence_.EndPass();
}

// The limit goes to the batches in their order, but last to those that no node could hold now.
void Admission::BarInOrder(const Account& account, std::vector<Applicant>& applicants) {
  Resources charged = account.charged, fixed = account.fixed;
  for (const Applicant& each : applicants) {
    charged.Add(each.in_line, -1);
    if (!IsPreemptible(each.batch->group.record())) fixed.Add(each.in_line, -1);
  }
  const Resources none;
  Batch* keeper = nullptr;
  for (bool hopeless : {false, true}) {
    for (const Applicant& each : applicants) {
      if (each.hopeless != hopeless) continue;
      Batch& batch = *each.batch;
      const bool is_fixed = !IsPreemptible(batch.group.record());
      Bar bar = BarFor(account, each.asked, charged, is_fixed ? &fixed : nullptr);
      if (bar && keeper == nullptr && !hopeless &&
          !BarFor(account, each.asked, none, is_fixed ? &none : nullptr)) {
        keeper = &batch;
      } else if (!bar && keeper != nullptr && is_fixed &&
                 Policy::Outranks(keeper->group, batch.group) &&
                 each.asked.Get(keeper->bar_in_order.resource) > 0 &&
                 HasTurnToKeep(*keeper, context_)) {
        keeper->keeping.since_ms = std::min(keeper->keeping.since_ms, context_.now_ms);
        bar = {Bar::kKept, keeper->bar_in_order.resource};
      }
      if (bar.kind != batch.bar_in_order.kind) batches_.dirty.insert(batch.rank);
      batch.bar_in_order = bar;
      if (bar) continue;
      charged.Add(each.asked);
      if (is_fixed) fixed.Add(each.asked);
    }
  }
}

// A batch that goes beyond the share leaves it to later ones. If no other queue waits, the shares
// change no order, and are not worked out.
void Admission::RankInOrder(const Account& account, const std::vector<Applicant>& applicants,
                            bool alone) {
  Resources within = account.allotted, all = within;
  std::array<double, 3> excesses{-INFINITY, -INFINITY, -INFINITY};  // By tier. They only grow.
  for (const Applicant& each : applicants) {
    Batch& batch = *each.batch;
    Rank rank = batch.rank;
    rank.queue = account.number;
    rank.tier = batch.bar_in_order ? Tier::kBarred : Tier::kBeyondShare;
    rank.excess = 0;
    if (!batch.bar_in_order && !alone) {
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

bool Admission::Bars(Batch& batch) const {
  batch.bar = {};
  // The default queue's guarantee is not known before the first snapshot.
  if (queues_.empty() || batch.CountUnplaced() == 0 || !cluster_.NewerThan(0)) return false;
  Resources more;
  for (const Bundle* member : batches_.Members(batch, Carrier::kNone)) {
    if (NeedsAdmission(batch.group, *member, Footing::kNone))
      more.Add(member->shape->whole().resources);
  }
  batch.bar = batch.bar_in_order ? batch.bar_in_order : BarFor(batch.group, more);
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
  return {batch.group, SumOf(bundles), unallotted, uncharged, batch.bar_in_order};
}

}  // namespace rpg
