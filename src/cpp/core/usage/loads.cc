#include "core/usage/loads.h"

namespace rpg {

const Loads::GroupLoads& Loads::Of(const Group& group) const {
  static const GroupLoads kEmpty;
  auto it = groups_.find(group.id());
  return it == groups_.end() ? kEmpty : it->second;
}

const Load& Loads::Of(const Group& group, uint32_t index) const {
  static const Load kEmpty;
  const auto& bundles = Of(group).bundles;
  auto it = bundles.find(index);
  return it == bundles.end() ? kEmpty : it->second;
}

void Loads::AddTo(Update& update, const Group& group, uint64_t since) const {
  const GroupLoads& loads = Of(group);
  update.load_version = loads.version;
  update.all_loads = since == 0;
  for (auto it = loads.log.upper_bound(since); it != loads.log.end(); ++it) {
    const Load& load = loads.bundles.at(it->second);
    update.loads.push_back(
        {it->second, static_cast<uint32_t>(load.actors.size()), load.held.ToAmounts()});
  }
}

std::vector<Choice> Loads::Rank(const Group& group, const Resources& need,
                                const std::vector<uint32_t>& among) {
  GroupLoads& loads = groups_[group.id()];
  const Update events =
      group.UpdateSince(std::exchange(loads.ranked_version, group.record().version));
  if (events.whole) loads.chooser = Chooser();
  for (const BundleRecord& record : events.bundles) loads.unranked.insert(record.index);
  for (uint32_t index : std::exchange(loads.unranked, {})) {
    loads.chooser.Erase(index);
    auto it = group.bundles().find(index);
    if (it == group.bundles().end() || !TakesWork(it->second.record.state)) continue;
    const Load& load = Of(group, index);
    loads.chooser.Set(index, it->second.shape->parts[0].resources, StartsWork(it->second.record));
    loads.chooser.SetActors(index, load.held, load.actors.size());
    loads.chooser.AddTasks(index, {}, load.busy_submitters);
  }
  constexpr size_t kFirstFew = 64;
  return among.empty() ? loads.chooser.Best(need, kFirstFew, false)
                       : loads.chooser.Among(need, among);
}

void Loads::Publish(const Group& group, uint32_t index) {
  GroupLoads& loads = groups_.at(group.id());
  Load& load = loads.bundles.at(index);
  loads.log.erase(load.version);
  loads.log[load.version = ++loads.version] = index;
  loads.unranked.insert(index);
  context_.unpublished.insert(group.id());
}

void Loads::AddActor(const Group& group, uint32_t index, const std::string& key,
                     const Resources& held) {
  Load& load = groups_[group.id()].bundles[index];
  load.actors.insert(key);
  load.held.Add(held);
  load.devices.Add(key, held);
  load.last_added_ms = context_.now_ms;
  Publish(group, index);
}

void Loads::RenameActor(const Group& group, uint32_t index, const std::string& key,
                        const std::string& new_key) {
  Load& load = groups_[group.id()].bundles[index];
  load.actors.erase(key);
  load.actors.insert(new_key);
  load.devices.Rename(key, new_key);
}

void Loads::RemoveActor(const Group& group, uint32_t index, const std::string& key,
                        const Resources& held) {
  Load& load = groups_[group.id()].bundles[index];
  if (load.actors.erase(key) == 0) return;
  load.held.Add(held, -1);
  load.devices.Remove(key, held);
  Publish(group, index);
  dirty.insert(group.id());
}

void Loads::CountBusySubmitter(const Group& group, uint32_t index, int sign) {
  GroupLoads& loads = groups_[group.id()];
  loads.bundles[index].busy_submitters += sign;
  loads.unranked.insert(index);
}

void Loads::Forget(const Group& group, uint32_t index) {
  GroupLoads& loads = groups_[group.id()];
  if (auto load = loads.bundles.extract(index)) loads.log.erase(load.mapped().version);
  loads.unranked.erase(index);
}

}  // namespace rpg
