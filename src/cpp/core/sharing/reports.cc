#include "core/sharing/reports.h"

#include <algorithm>

namespace rpg {
namespace {

constexpr size_t kMostNamed = 10, kMostForeseenWork = 100000;
constexpr Charge kPreemptibles{true, true, true, false};  // Of a READY one.

// Those of one group that go for one reason are listed together.
class VictimList {
 public:
  void Add(const Group& group, const BundleRecord& record, DrainReason reason, bool busy = false) {
    Victims& alike = lists_[{group.id(), reason}];
    if (alike.indexes.empty())
      alike = {group.id(), NameOf(group.settings()),     group.priority(), {}, reason, 0,
               false,      PartyOf(group.record()).queue};
    alike.indexes.push_back(record.index);
    alike.busy |= busy;
    if (!TakesWork(record.state))
      alike.deadline_ms = std::max(alike.deadline_ms, DeadlineOf(record));
  }

  std::vector<Victims> Take() {
    std::vector<Victims> all;
    for (auto& [key, alike] : lists_) {
      std::sort(alike.indexes.begin(), alike.indexes.end());
      all.push_back(std::move(alike));
    }
    return all;
  }

 private:
  std::map<std::pair<std::string, DrainReason>, Victims> lists_;
};

// Calls `visit` with each part of the group that has room, its node's id, and its bundle.
template <typename Visit>
void EachHeld(const Group& group, const Batches& batches, Visit visit) {
  for (const auto& [index, assignment] : batches.Of(group).assignments) {
    if (assignment.carrier != Carrier::kHeld) continue;
    const Bundle& bundle = group.At(index);
    for (size_t i = 0; i < assignment.node_ids.size(); ++i) {
      visit(bundle.shape->parts[i].resources, assignment.node_ids[i], bundle);
    }
  }
}

Ground GroundOf(const Group& holder, const Resources& held, const Group& group,
                const Entitlement& entitlement, bool all_leave, bool any_offered) {
  if (all_leave) return Ground::kLeaving;
  if (&holder == &group || (IsAJobsOwn(holder.settings()) && holder.job() == group.job()))
    return Ground::kOwn;
  if (!IsPreemptible(holder.record()) && !any_offered) return Ground::kNotPreemptible;
  if (const Account* account = holder.AccountFor(held);
      account != nullptr && account != group.account()) {
    if (!entitlement.Reclaims()) return Ground::kBeyondShare;
    return entitlement.MayReclaimSome(*account, account->allotted, entitlement.need)
               ? Ground::kNotEnough
               : Ground::kWithinShare;
  }
  if (!Policy::Outranks(group, holder)) return Ground::kPriority;
  return !any_offered || Policy::SpareOf(holder) <= 0 ? Ground::kMinBundles : Ground::kNotEnough;
}

std::vector<RoomHolder> HoldersFor(const Bundle& waiting, const Group& group, const Groups& groups,
                                   const ClusterCache& cluster, const Batches& batches) {
  const Resources& need = waiting.shape->whole().resources;
  const auto open = OpenNodes(cluster, group.settings(), batches.Of(group).by_node);
  const Resources all = SumOf(batches.Members(*batches.Of(group, waiting).batch));
  const Entitlement entitlement(group, all, all, {});
  std::set<std::string> nodes;
  Resources taken;
  for (const Node& node : cluster.nodes()) {
    if (node.draining || !open || !open->Matches(node.labels) ||
        !AnyPartSuits(*waiting.shape, node, node.total))
      continue;
    nodes.insert(node.id);
    taken.Add(node.total.Beyond(node.room_now));
  }
  std::vector<std::pair<double, RoomHolder>> ranked;
  const auto note = [&](RoomHolder holder, const Resources& held) {
    double bundles = 0;
    for (const auto& [name, amount] : held.ToAmounts()) {
      if (need.Get(name) == 0) continue;
      holder.resources[name] = amount;
      bundles = std::max(bundles,
                         static_cast<double>(held.Get(name)) / static_cast<double>(need.Get(name)));
    }
    if (bundles > 0) ranked.emplace_back(bundles, std::move(holder));
  };
  for (const auto& [id, holder] : groups) {
    Resources held;
    bool all_leave = true, any_offered = false;
    int64_t deadline_ms = 0;
    EachHeld(holder, batches,
             [&](const Resources& part, const std::string& node_id, const Bundle& bundle) {
               if (nodes.count(node_id) == 0 || !part.Overlaps(need)) return;
               held.Add(part);
               deadline_ms = std::max(deadline_ms, DeadlineOf(bundle.record));
               all_leave &= !TakesWork(bundle.record.state) || bundle.record.yields;
               any_offered |= MayBePreempted(holder.record(), bundle.record.index);
             });
    if (held.empty()) continue;
    taken.Add(held, -1);
    note({id,
          NameOf(holder.settings()),
          holder.priority(),
          {},
          GroundOf(holder, held, group, entitlement, all_leave, any_offered),
          deadline_ms,
          holder.account() != nullptr ? QueueOf(holder.record()) : ""},
         held);
  }
  note({"", "", 0, {}, Ground::kNotResizable}, taken.Beyond({}));
  std::stable_sort(ranked.begin(), ranked.end(),
                   [](auto& a, auto& b) { return a.first > b.first; });
  std::vector<RoomHolder> holders;
  for (size_t i = 0; i < std::min(ranked.size(), kMostNamed); ++i)
    holders.push_back(std::move(ranked[i].second));
  return holders;
}

std::vector<Victims> VictimsFor(const Explanation& explanation, const Group& group,
                                const Groups& groups, const Batches& batches) {
  std::set<Batch*> preempting;
  for (uint32_t index : explanation.indexes)
    preempting.insert(batches.Of(group, group.At(index)).batch);
  VictimList list;
  for (Batch* batch : preempting) {
    for (const Home& home : batch->preemption().victims) {
      const auto of = groups.find(home.group_id);
      if (of == groups.end() || of->second.bundles().count(home.index) == 0) continue;
      const BundleRecord& record = of->second.At(home.index).record;
      if (record.state != BundleState::kRemoved && record.yields)
        list.Add(of->second, record, record.yields->reason);
    }
  }
  return list.Take();
}

// Of the drains that the bundles wait for.
int64_t DeadlineFor(const Explanation& explanation, const Group& group, const Groups& groups) {
  int64_t latest_ms = 0;
  for (const Victims& victims : explanation.victims)
    latest_ms = std::max(latest_ms, victims.deadline_ms == 0 ? kNever : victims.deadline_ms);
  for (uint32_t index : explanation.indexes) {
    if (explanation.obstacle != Obstacle::kTransfer) break;
    const BundleRecord& record = group.At(index).record;
    const auto& from = (record.succeeds ? group : groups.at(record.transfer->group_id)).bundles();
    const auto old = from.find(record.succeeds ? record.succeeds->index : record.transfer->index);
    if (old != from.end()) latest_ms = std::max(latest_ms, DeadlineOf(old->second.record));
  }
  return latest_ms;
}

}  // namespace

void NameNames(std::vector<Explanation>& explanations, const Group& group, const Groups& groups,
               const ClusterCache& cluster, const Batches& batches) {
  size_t named = 0;
  for (Explanation& each : explanations) {
    if (each.obstacle == Obstacle::kClearing) {
      each.victims = VictimsFor(each, group, groups, batches);
    } else if ((each.obstacle == Obstacle::kBusy || each.obstacle == Obstacle::kBatch) &&
               named++ < kMostNamed) {
      each.holders = HoldersFor(group.At(each.indexes[0]), group, groups, cluster, batches);
    }
    each.deadline_ms = DeadlineFor(each, group, groups);
  }
}

void SurveyCluster(SurveyReply& answer, const Groups& groups, const ClusterCache& cluster,
                   const Batches& batches, int64_t now_ms) {
  for (const Node& node : cluster.nodes()) {
    answer.nodes.push_back({node.id,
                            node.total.ToAmounts(),
                            node.room_now.Beyond({}).ToAmounts(),
                            node.draining,
                            {},
                            cluster.cordoned().count(node.id) != 0});
  }
  for (const auto& [id, group] : groups) {
    std::map<std::string, std::pair<Resources, Resources>> shares;
    EachHeld(group, batches,
             [&](const Resources& part, const std::string& node_id, const Bundle& bundle) {
               shares[node_id].first.Add(part);
               if (!TakesWork(bundle.record.state)) shares[node_id].second.Add(part);
             });
    for (const auto& [node_id, share] : shares) {
      const Node* node = cluster.Find(node_id);
      if (node == nullptr) continue;
      answer.nodes[node - cluster.nodes().data()].shares.push_back(
          {id, share.first.ToAmounts(), share.second.ToAmounts()});
    }
  }
  const Shape* lone = nullptr;  // The shape of the last batch, if it had one bundle.
  Resources sum;
  for (const auto& [rank, batch] : batches.all()) {
    if (batch.members.empty()) continue;
    const Group& group = batch.group;
    const Shape* shape =
        batch.members.size() == 1 ? group.At(*batch.members.begin()).shape.get() : nullptr;
    const Queued next{group.id(),      {}, {}, (now_ms - batch.started_ms) / 1000.0, rank.displaced,
                      batch.Preempts()};
    if (std::exchange(lone, shape) != shape || shape == nullptr ||
        answer.queue.back().displaced != next.displaced ||
        answer.queue.back().preempts != next.preempts) {
      answer.queue.push_back(next);
      sum = {};
    }
    for (uint32_t index : batch.members) {
      answer.queue.back().indexes.push_back(index);
      sum.Add(group.At(index).shape->whole().resources);
    }
    answer.queue.back().resources = sum.ToAmounts();
  }
}

void Foresee(PreviewReply& answer, const Group& group, const std::vector<BundleSpec>& specs,
             size_t times, ClusterCache& cluster, Placer& placer, Candidates& candidates,
             Backfill& backfill) {
  std::map<BundleSpec, Shape> shapes;
  BundlesByNode by_node = placer.batches().Of(group).by_node;
  Demand demand{group.settings(), by_node, {}, {}};
  for (const BundleSpec& given : specs) {
    const BundleSpec spec = Normalized(given);
    demand.bundles.push_back(&shapes.try_emplace(spec, spec).first->second);
  }
  Resources need, asked;
  for (const Shape* shape : demand.bundles) need.Add(shape->whole().resources);
  // Its queue's sums are as they would be, until the end.
  Account* account = group.AccountFor(need);
  const Charge wanted{true}, granted{true, true, true, !IsPreemptible(group.record())};
  asked.Add(need, times);
  if (account != nullptr) account->Shift(asked, {}, wanted);
  Rank rank{group.priority(), false, std::numeric_limits<BatchId>::max()};
  if (account != nullptr)
    rank = {rank.priority, false,          rank.id, Entitlement(group, need, need, need).tier,
            INFINITY,      account->number};
  Resources got, given_up;
  const Backfill::Scope kept = backfill.KeepFrom(group, rank, demand.bundles);
  Footprint later = placer.reservations().Surplus(), taken_now;
  const auto take_now = [&](const Footprint& footprint) {
    cluster.Suppose(footprint, -1);
    AddTo(taken_now, footprint);
  };
  VictimList list;
  size_t done = 0;
  for (bool any_free = true; done < times && !specs.empty() && candidates.work < kMostForeseenWork;
       ++done) {
    const Entitlement entitlement(group, need, need, need);
    std::optional<Plan> plan =
        any_free && entitlement.tier != Tier::kBarred ? MakePlan(cluster, demand) : std::nullopt;
    any_free = plan.has_value();
    candidates.work += 1 + cluster.nodes().size() / 50;
    std::optional<Nomination> nomination =
        plan ? Nomination{*plan, {}}
             : candidates.Find(group, demand, entitlement, later, /*may_inherit=*/true);
    if (!nomination) {
      answer.would_wait = (times - std::exchange(done, times)) * specs.size();
      break;
    }
    for (size_t i = 0; i < specs.size(); ++i) {
      for (const auto& node_id : nomination->plan.node_ids[i]) ++by_node[node_id];
      const Footprint footprint = FootprintOf(*demand.bundles[i], nomination->plan.node_ids[i]);
      if (any_free) take_now(footprint);
      for (const auto& [node_id, need] : footprint) later[node_id].Add(need, any_free ? 0 : -1);
    }
    for (const Loss& loss : nomination->losses) {
      Holdings& holdings = candidates.holdings();
      const Bundle& bundle = *holdings.all[loss.holding].bundle;
      const bool moved = loss.level.fate == Level::kMoved;
      holdings.Take(loss.holding, moved, loss.level.below_minimum);
      if (account != nullptr && !moved && holdings.all[loss.holding].account == account) {
        given_up.Add(bundle.shape->whole().resources);
        account->Shift(bundle.shape->whole().resources, kPreemptibles, wanted);
      }
      AddTo(later, FootprintOf(*bundle.shape, bundle.record.node_ids));
      if (moved) take_now(FootprintOf(*bundle.shape, {cluster.nodes()[loss.to].id}));
      if (loss.level.fate == Level::kGoesAnyway) continue;
      list.Add(*holdings.HolderOf(loss.holding).group, bundle.record,
               moved ? DrainReason::kMoved : DrainReason::kPreempted, loss.level.busy);
    }
    got.Add(need);
    if (account != nullptr) account->Shift(need, wanted, granted);
  }
  if (account != nullptr) {
    account->Shift(got, granted, wanted);
    account->Shift(given_up, wanted, kPreemptibles);
    account->Shift(asked, wanted, {});
  }
  answer.unexamined = (times - done) * specs.size();
  answer.victims = list.Take();
  cluster.Suppose(taken_now, 1);
  candidates.Forget();
  candidates.work = 0;
}

}  // namespace rpg
