#include "core/requests/queue_handler.h"

#include <algorithm>

#include "core/policy/shares.h"
#include "model/text.h"

namespace rpg {

std::string CheckQueueExists(const Queues& queues, const Sharing& sharing) {
  constexpr size_t kMostNamed = 10;
  if (!sharing.queue || queues.Has(*sharing.queue)) return "";
  const std::string why = "There is no queue " + Quoted(*sharing.queue) +
                          ", which the call or RAY_PG_RESIZE_QUEUE names. ";
  if (queues.empty()) return why + "No queues are set: see set_queues().";
  std::string names = Quoted(kDefaultQueue);
  for (size_t i = 0; i < std::min(queues.settings().size(), kMostNamed); ++i) {
    if (const std::string& name = queues.settings()[i].name; name != kDefaultQueue)
      names += ", " + Quoted(name);
  }
  return why + "The queues are " + names +
         (queues.settings().size() > kMostNamed ? " and more." : ".");
}

std::string CheckChangeOfQueue(Queues& queues, const std::vector<Group*>& groups,
                               const Sharing& changes) {
  if (queues.empty()) return "";
  std::map<const Account*, std::pair<Resources, Resources>> sums;
  for (const Group* group : groups) {
    const Account& to = queues.accounts().at(changes.queue.value_or(QueueOf(group->record())));
    const bool stays = &to == group->account(), was_preemptible = IsPreemptible(group->record());
    const bool preemptible = changes.preemptible.value_or(was_preemptible);
    if (stays && (preemptible || !was_preemptible)) continue;
    Resources own;
    for (const auto& [index, bundle] : group->bundles()) {
      if (group->ChargeFor(bundle).charged) own.Add(bundle.shape->whole().resources);
    }
    auto& [charged, fixed] = sums.try_emplace(&to, to.charged, to.fixed).first->second;
    if (stays) charged.Add(own, -1);
    const Bar bar = BarFor(to, own, charged, preemptible ? nullptr : &fixed);
    if (bar && !(stays && bar.kind == Bar::kLimit)) {
      return "Cannot configure a group that has " + Describe(queues.NamedPartOf(own).ToAmounts()) +
             " so: " + InWords(bar, to) + ". Shrink the group first.";
    }
    charged.Add(own);
    if (!preemptible) fixed.Add(own);
  }
  return "";
}

std::string CheckTransferToQueue(const Group& from, const Group& to, const Resources& resources) {
  const Account* account = to.account();
  if (account == nullptr) return "";
  const bool stays = account == from.account();
  const bool becomes_fixed =
      !IsPreemptible(to.record()) && (!stays || IsPreemptible(from.record()));
  const Bar bar =
      BarFor(*account, resources, account->charged, becomes_fixed ? &account->fixed : nullptr);
  return !bar || (stays && bar.kind == Bar::kLimit) ? "" : InWords(bar, *account);
}

std::string QueueHandler::CheckRemovals(const std::vector<Queue>& queues) const {
  std::set<std::string> names{kDefaultQueue};
  for (const Queue& queue : queues) names.insert(queue.name);
  for (const auto& [id, group] : groups_) {
    const std::string queue = QueueOf(group.record()), &name = group.settings().name;
    if (group.removed() || names.count(queue) != 0) continue;
    return "Cannot remove queue " + Quoted(queue) + ": group " +
           (name.empty() ? id.substr(0, 12) : Quoted(name)) +
           " is in it. Remove its groups, or give them another queue.";
  }
  return "";
}

void QueueHandler::Replace(std::vector<Queue> queues) {
  queues_.Replace(std::move(queues));
  for (auto& [id, group] : groups_) group.OpenAccount(queues_);
  admission_.Measure();
}

void QueueHandler::Handle(uint64_t call, const SetQueues& request) {
  std::string why = CheckQueues(request.queues);
  if (why.empty()) why = CheckRemovals(request.queues);
  if (!why.empty()) return context_.Refuse(call, Refusal::kInvalidArgument, why);
  std::vector<Queue> before = queues_.settings(), after = request.queues;
  std::sort(after.begin(), after.end(), [](auto& a, auto& b) { return a.name < b.name; });
  if (after == before) return context_.Answer(call, Listing());
  Replace(std::move(after));
  context_.Answer(call, Listing());
  if (request.dry_run) return Replace(std::move(before));

  journal_.StoreQueues();
  DecideOnChanges(before);
  batches_.Reorder(nullptr);
  batches_.wants_reading = true;
  for (auto& [rank, batch] : batches_.all()) {
    if (batch.Preempts()) batch.preemption().queues_changed = true;
  }
  for (auto& [id, group] : groups_) lifecycle_.drains().HastenVictims(group);
}

void QueueHandler::DecideOnChanges(const std::vector<Queue>& before) {
  std::map<std::string, const Queue*> old;
  for (const Queue& queue : before) old[queue.name] = &queue;
  for (const Queue& queue : queues_.settings()) {
    const auto was = old.extract(queue.name);
    if (!was || !(*was.mapped() == queue))
      context_.Decide(Event::kQueueChanged, {"", "", 0, "", queue.name}).queue = queue;
  }
  for (const auto& [name, queue] : old)
    context_.Decide(Event::kQueueRemoved, {"", "", 0, "", name});
}

QueuesReply QueueHandler::Listing() {
  QueuesReply answer;
  if (queues_.empty()) return answer;
  ShareOut(queues_);
  std::map<const Account*, std::pair<Resources, Resources>> sums;
  for (const auto& [id, group] : groups_) {
    sums[group.account()].first.Add(group.Sum(/*placed=*/true));
    sums[group.account()].second.Add(group.Sum(/*placed=*/false));
  }
  const auto amounts = [&](const Resources& resources) {
    Amounts all = queues_.NamedPartOf(resources).ToAmounts();
    for (const auto& name : queues_.named()) all.try_emplace(name, 0);
    return all;
  };
  answer.capacity = amounts(queues_.capacity());
  for (const auto& [name, account] : queues_.accounts()) {
    const auto& [held, waiting] = sums[&account];
    answer.queues.push_back({account.settings, amounts(account.guarantee), amounts(account.share),
                             amounts(held), amounts(waiting)});
  }
  return answer;
}

}  // namespace rpg
