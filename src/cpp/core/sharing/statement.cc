#include "core/sharing/statement.h"

#include <algorithm>

namespace rpg {
namespace {

// Looking whether a node has room takes this many times less than looking for victims on it.
constexpr size_t kGlancesInALook = 50;

// How much of the lack the share makes up for. Each resource counts as one.
double Cover(const Resources& share, const Resources& lack) {
  double cover = 0;
  for (const auto& [name, units] : lack.units()) {
    cover += static_cast<double>(std::min(share.Get(name), units)) / static_cast<double>(units);
  }
  return cover;
}

bool WorstFirst(const Loss& a, const Loss& b) { return b.level < a.level; }

bool LessHarm(const std::vector<Loss>& a, const std::vector<Loss>& b) {
  return std::lexicographical_compare(a.begin(), a.end(), b.begin(), b.end(),
                                      [](auto& x, auto& y) { return x.level < y.level; });
}

}  // namespace

Statement::Statement(const ClusterCache& cluster, const Holdings& holdings,
                     const Preemptor& preemptor, bool may_move)
    : cluster_(cluster),
      holdings_(holdings),
      preemptor_(preemptor),
      may_move_(may_move),
      shapes_(preemptor.demand.bundles.begin(), preemptor.demand.bundles.end()),
      taken_(holdings.all.size()),
      stuck_(holdings.holders.size()),
      lost_(holdings.holders.size()),
      preempted_(holdings.holders.size()) {
  for (const auto& [node_id, more] : preemptor.later) {
    if (const Node* node = cluster.Find(node_id)) Occupy(node - cluster.nodes().data(), more, -1);
  }
  // Room that is counted as taken twice would steer the plan to worse victims on other nodes.
  for (const auto& [node_id, doubtful] : cluster.in_doubt()) {
    const Node* node = cluster.Find(node_id);
    if (node == nullptr) continue;
    Resources overdrawn;
    overdrawn.Add(node->room_soon, -1);
    Occupy(node - cluster.nodes().data(), doubtful.Beyond(doubtful.Beyond(overdrawn.Beyond({}))),
           -1);
  }

  if (holdings.devices == nullptr || holdings.devices->by_node().empty()) return;
  std::map<std::string, bool> only_whole;
  for (const Shape* shape : shapes_) {
    for (const Piece& part : shape->parts) {
      for (const auto& [name, units] : part.resources.units())
        only_whole.try_emplace(name, true).first->second &= units >= Resources::kOne;
    }
  }
  for (const auto& [name, whole] : only_whole) {
    if (whole) whole_devices_.insert(name);
  }
  // What is free of a device that is in use is no part of a whole one.
  for (const auto& [node_id, devices] : holdings.devices->by_node()) {
    const Node* node = cluster.Find(node_id);
    for (const auto& [number, device] : devices) {
      if (node == nullptr || whole_devices_.count(device.resource) == 0) continue;
      const size_t n = node - cluster.nodes().data();
      const auto rest = std::min(Resources::kOne - device.used, RoomOn(n).Get(device.resource));
      if (rest > 0) Occupy(n, Resources::Of(device.resource, rest), 1);
    }
  }
}

const SharedDevices::Device* Statement::DeviceOf(size_t holding) const {
  if (whole_devices_.empty()) return nullptr;
  const Bundle& bundle = *holdings_.all[holding].bundle;
  const uint32_t number =
      holdings_.devices->NumberOf(CarrierOf(*holdings_.HolderOf(holding).group, bundle));
  const auto devices = holdings_.devices->by_node().find(bundle.record.node_ids[0]);
  if (number == 0 || devices == holdings_.devices->by_node().end() ||
      devices->second.count(number) == 0)
    return nullptr;
  const SharedDevices::Device& device = devices->second.at(number);
  return whole_devices_.count(device.resource) != 0 ? &device : nullptr;
}

Resources Statement::FreedBy(size_t holding, bool last) const {
  const std::string& name = DeviceOf(holding)->resource;
  Resources freed = holdings_.all[holding].bundle->shape->whole().resources;
  freed.Add(Resources::Of(name, (last ? Resources::kOne : 0) - freed.Get(name)));
  return freed;
}

const Resources& Statement::RoomOn(size_t node) const {
  const auto it = room_.find(node);
  return it == room_.end() ? cluster_.nodes()[node].room_soon : it->second;
}

void Statement::Occupy(size_t node, const Resources& need, int64_t times) {
  room_.try_emplace(node, cluster_.nodes()[node].room_soon).first->second.Add(need, -times);
}

bool Statement::IsAlike(size_t holding) {
  if (holdings_.all[holding].keeps_id && !preemptor_.only_alike) return false;
  const Shape* shape = holdings_.all[holding].bundle->shape.get();
  const auto [it, is_new] = alike_.try_emplace(shape);
  if (!is_new) return it->second;
  const auto served = [&](const Shape* heir) { return CanServe(*shape, *heir); };
  return it->second = std::any_of(shapes_.begin(), shapes_.end(), served);
}

double Statement::Bulk(size_t holding, const Resources& need) const {
  double bulk = 0;
  for (const auto& [name, units] :
       holdings_.all[holding].bundle->shape->whole().resources.units()) {
    const Resources::Units needed = need.Get(name);
    bulk += needed > 0 ? static_cast<double>(units) / static_cast<double>(needed) : name == "GPU";
  }
  return bulk;
}

bool Statement::HasLarger(size_t node, const Resources& need) const {
  for (size_t holding : holdings_.by_node[node]) {
    const Resources& held = holdings_.all[holding].bundle->shape->whole().resources;
    for (const auto& [name, units] : need.units()) {
      if (!taken_[holding] && held.Get(name) > units) return true;
    }
  }
  return false;
}

// Moving.

// A replacement is placed before any victim goes.
bool Statement::HasRoomNow(size_t node, const Resources& need) const {
  if (!RoomOn(node).Covers(need)) return false;
  const auto moved_in = moved_in_.find(node);
  if (moved_in == moved_in_.end()) return cluster_.nodes()[node].room_soon.Covers(need);
  Resources free = cluster_.nodes()[node].room_soon;
  free.Add(moved_in->second, -1);
  return free.Covers(need);
}

// The best is last: as in the planner, the tightest fit, and off GPU nodes if it needs none.
std::vector<size_t>& Statement::NodesWithRoomFor(const Shape& shape) {
  auto*& known = destinations_by_shape_[&shape];
  if (known != nullptr) return *known;
  const auto [it, is_new] = destinations_.try_emplace(&shape.spec);
  if (is_new) {
    const Piece& piece = shape.whole();
    std::vector<std::tuple<bool, size_t, size_t>> ranked;
    for (size_t n = 0; n < cluster_.nodes().size(); ++n) {
      const Node& node = cluster_.nodes()[n];
      if (node.draining || !Suits(piece, node, node.room_soon)) continue;
      ranked.emplace_back(piece.resources.Get("GPU") == 0 && node.total.Get("GPU") > 0,
                          node.room_soon.TimesCovered(piece.resources, kMostBundles), n);
    }
    work_ += cluster_.nodes().size() / kGlancesInALook;
    std::sort(ranked.rbegin(), ranked.rend());
    for (const auto& each : ranked) it->second.push_back(std::get<2>(each));
  }
  return *(known = &it->second);
}

std::optional<size_t> Statement::Destination(size_t holding, size_t from,
                                             const std::vector<Loss>& others) {
  const Holding& held = holdings_.all[holding];
  const Holder& holder = holdings_.holders[held.holder];
  if (!may_move_ || !holder.movable || stuck_[held.holder]) return std::nullopt;
  // A manager has asked for the time to start another, and this one must not go before that.
  if (held.kept &&
      Policy::NoticeFor(*holder.group, *held.bundle) < NoticeOf(holder.group->record()))
    return std::nullopt;
  const GroupSettings& settings = holder.group->settings();
  const Shape& shape = *held.bundle->shape;
  if (shape.parts.size() > 1 || held.bundle->record.yields || held.overstays ||
      (holder.group == &preemptor_.group && IsConstrained(settings))) {
    return std::nullopt;
  }
  const auto domain = [&](size_t node) {
    const Labels& labels = cluster_.nodes()[node].labels;
    const auto it = labels.find(settings.topology_label);
    return it == labels.end() ? std::nullopt : std::optional<std::string_view>(it->second);
  };
  const bool apart = MostPerNode(settings) > 0;
  std::vector<size_t>& nodes = NodesWithRoomFor(shape);
  // Whether the strategy rules out all these nodes for every bundle of the group.
  bool ruled_out = holder.group->by_spec().size() == 1;
  for (size_t i = nodes.size(); i-- > 0;) {
    const size_t to = nodes[i];
    if (!HasRoomNow(to, shape.whole().resources)) {
      nodes.erase(nodes.begin() + i);
      continue;
    }
    if ((!settings.topology_label.empty() && domain(to) != domain(from)) ||
        (apart && (holder.by_node->count(cluster_.nodes()[to].id) != 0 ||
                   arrivals_.count({held.holder, to}) != 0))) {
      continue;
    }
    ruled_out = false;
    bool allowed = to != from;
    Resources need = shape.whole().resources;
    for (const Loss& other : others) {
      if (other.to != to) continue;
      need.Add(holdings_.all[other.holding].bundle->shape->whole().resources);
      allowed &= !apart || holdings_.all[other.holding].holder != held.holder;
    }
    if (allowed && HasRoomNow(to, need)) return to;
  }
  stuck_[held.holder] = ruled_out;
  return std::nullopt;
}

// Choosing on one node.

void Statement::AddOption(std::vector<Option>& options, size_t holding, std::optional<size_t> node,
                          const Resources& lack) {
  const Holding& held = holdings_.all[holding];
  if (held.taken || taken_[holding] || !MayTouch(held)) return;
  if (node && preemptor_.only_alike && !IsAlike(holding)) return;
  Option option{
      {holding,
       {Level::kPreempted, holdings_.HolderOf(holding).priority, held.busy, held.wait_ms}}};
  option.loss.level.ends_a_jobs_actors = held.has_a_jobs_actors;
  const Shape& shape = *held.bundle->shape;
  if (shape.parts.size() == 1 || !node) {
    option.whole = &shape.whole().resources;
  } else {
    option.other_share =
        FootprintOf(shape, held.bundle->record.node_ids)[cluster_.nodes()[*node].id];
  }
  if ((option.cover = Cover(option.share(), lack)) > 0) options.push_back(std::move(option));
}

// Room elsewhere and a group's spare bundles may not suffice for all. They go to those that help
// most, and then to the idle.
bool Statement::AssignFates(size_t node, std::vector<Option>& options, bool move_the_dearest) {
  const auto most_help = [](const Option& a, const Option& b) {
    return std::tie(b.cover, a.loss.level, b.loss.holding) <
           std::tie(a.cover, b.loss.level, a.loss.holding);
  };
  const auto dearest = [&](const Option& a, const Option& b) {
    const auto key = [&](const Option& each) {
      const size_t holder = holdings_.all[each.loss.holding].holder;
      return std::tuple(holdings_.all[each.loss.holding].kept ||
                            holdings_.holders[holder].spare <= preempted_[holder],
                        each.loss.level, each.cover);
    };
    return key(b) < key(a);
  };
  move_the_dearest ? std::stable_sort(options.begin(), options.end(), dearest)
                   : std::sort(options.begin(), options.end(), most_help);
  std::vector<Loss> moves;
  for (Option& option : options) {
    if (holdings_.all[option.loss.holding].going) {
      option.loss.level = {Level::kGoesAnyway, 0, false, option.loss.level.wait_ms};
    } else if (const auto to = Destination(option.loss.holding, node, moves)) {
      option.loss.level.fate = Level::kMoved;
      option.loss.to = *to;
      moves.push_back(option.loss);
    }
  }
  if (move_the_dearest) std::sort(options.begin(), options.end(), most_help);
  std::map<size_t, int64_t> preempted;
  for (Option& option : options) {
    const size_t holder = holdings_.all[option.loss.holding].holder;
    const int64_t spare = holdings_.holders[holder].spare - preempted_[holder];
    const Holding& held = holdings_.all[option.loss.holding];
    const Group& group = *holdings_.holders[holder].group;
    Level& level = option.loss.level;
    const bool preempts = level.fate == Level::kPreempted;
    level.reclaimed =
        preempts && held.account != nullptr && held.account != preemptor_.group.account();
    if (preempts && !level.reclaimed && !Policy::MayPreempt(preemptor_.group, group, *held.bundle))
      continue;
    option.usable = (!preempts || !held.kept || held.overstays) &&
                    (!UsesASpare(option.loss) || spare >= static_cast<int64_t>(options.size()) ||
                     preempted[holder]++ < spare);
    if (!option.usable && preempts && held.account != nullptr && IsPreemptible(group.record()))
      option.usable = level.below_minimum = true;
  }
  return !moves.empty();
}

// The worst of a device's tenants stands for them all, if all can go.
void Statement::JoinByDevice(std::vector<Option>& options) const {
  std::map<const SharedDevices::Device*, std::vector<Option*>> tenants;
  for (Option& option : options) {
    const SharedDevices::Device* device = option.usable ? DeviceOf(option.loss.holding) : nullptr;
    if (device == nullptr) continue;
    option.whole = nullptr;
    option.other_share = FreedBy(option.loss.holding, /*last=*/false);
    tenants[device].push_back(&option);
  }
  for (auto& [device, all] : tenants) {
    const auto gone = tenants_gone_.find(device);
    if (all.size() + (gone == tenants_gone_.end() ? 0 : gone->second) < device->tenants) continue;
    Option& worst = **std::min_element(
        all.begin(), all.end(), [](auto* a, auto* b) { return WorstFirst(a->loss, b->loss); });
    worst.other_share = FreedBy(worst.loss.holding, /*last=*/true);
    for (Option* other : all) {
      if (other == &worst) continue;
      worst.other_share.Add(other->other_share);
      worst.with.push_back(other->loss);
      other->usable = false;
    }
  }
}

// From the worst level down, it takes only what all the lower ones together could not make up for.
std::optional<std::vector<Loss>> Statement::Choose(std::vector<Option> options, Resources lack) {
  if (!whole_devices_.empty()) JoinByDevice(options);
  options.erase(
      std::remove_if(options.begin(), options.end(), [](auto& each) { return !each.usable; }),
      options.end());
  std::sort(options.begin(), options.end(),
            [](auto& a, auto& b) { return WorstFirst(a.loss, b.loss); });
  Resources lower;
  for (const Option& option : options) lower.Add(option.share());
  if (!lower.Covers(lack)) return std::nullopt;
  std::vector<Loss> losses;
  std::map<size_t, int64_t> lost;
  for (auto first = options.begin(), last = first; first != options.end(); first = last) {
    while (last != options.end() && last->loss.level == first->loss.level)
      lower.Add((last++)->share(), -1);
    while (!lower.Covers(lack)) {
      const Resources rest = lack.Beyond(lower);
      const auto key = [&](const Option& option) {
        const size_t holding = option.loss.holding, holder = holdings_.all[holding].holder;
        return std::tuple(-Cover(option.share(), rest), option.with.size(), Bulk(holding, rest),
                          Owed(holder) + (lost.count(holder) != 0 ? lost.at(holder) : 0),
                          !IsAlike(holding), preempted_[holder] - holdings_.holders[holder].spare,
                          -int64_t{holdings_.all[holding].bundle->record.index}, holding);
      };
      auto best = first;
      auto best_key = key(*best);
      for (auto it = first + 1; it != last; ++it) {
        if (auto each = key(*it); each < best_key) std::tie(best, best_key) = std::pair(it, each);
      }
      std::iter_swap(first, best);
      lack = lack.Beyond(first->share());
      ++lost[holdings_.all[first->loss.holding].holder];
      losses.insert(losses.end(), first->with.begin(), first->with.end());
      losses.push_back((first++)->loss);
    }
  }
  std::stable_sort(losses.begin(), losses.end(), WorstFirst);
  return losses;
}

std::optional<std::vector<Loss>> Statement::Cheapest(size_t node, const Resources& need) {
  if (RoomOn(node).Covers(need)) return std::vector<Loss>{};
  const Resources lack = need.Beyond(RoomOn(node));
  work_ += 1 + holdings_.by_node[node].size() / 20;
  std::optional<std::vector<Loss>> best;
  for (bool move_the_dearest : {false, true}) {
    std::vector<Option> fated;
    fated.reserve(holdings_.by_node[node].size());
    for (size_t holding : holdings_.by_node[node]) AddOption(fated, holding, node, lack);
    const bool some_move = AssignFates(node, fated, move_the_dearest);
    auto losses = ChooseWithinQueues(std::move(fated), lack);
    if (losses && (!best || LessHarm(*losses, *best))) best = std::move(losses);
    if (!some_move || (best && best->front().level.fate != Level::kPreempted)) break;
  }
  return best;
}

// The losses.

void Statement::Shift(const Loss& loss, int sign) {
  const Holding& held = holdings_.all[loss.holding];
  const Shape& shape = *held.bundle->shape;
  for (size_t i = 0; i < shape.parts.size(); ++i) {
    const size_t node = cluster_.Find(held.bundle->record.node_ids[i]) - cluster_.nodes().data();
    if (const SharedDevices::Device* device = DeviceOf(loss.holding)) {
      size_t& gone = tenants_gone_[device];
      Occupy(node, FreedBy(loss.holding, (sign > 0 ? ++gone : gone--) == device->tenants), -sign);
    } else {
      Occupy(node, shape.parts[i].resources, -sign);
    }
  }
  if (loss.level.fate != Level::kMoved) return;
  Occupy(loss.to, shape.whole().resources, sign);
  moved_in_[loss.to].Add(shape.whole().resources, sign);
}

void Statement::Inflict(const Loss& loss) {
  const size_t holder = holdings_.all[loss.holding].holder;
  Shift(loss, 1);
  taken_[loss.holding] = true;
  lost_[holder] += loss.level.fate != Level::kGoesAnyway;
  preempted_[holder] += UsesASpare(loss);
  Deduct(taken_from_, holdings_.all[loss.holding], loss.level);
  if (loss.level.fate == Level::kMoved) arrivals_.emplace(holder, loss.to);
  losses_.push_back(loss);
}

std::vector<Loss> Statement::Needed(const Resources& asked_for) {
  std::stable_sort(losses_.begin(), losses_.end(), WorstFirst);
  std::vector<Loss> needed;
  for (const Loss& loss : losses_) {
    const Bundle& bundle = *holdings_.all[loss.holding].bundle;
    bool spared = true;
    Footprint freed = FootprintOf(*bundle.shape, bundle.record.node_ids);
    if (const SharedDevices::Device* device = DeviceOf(loss.holding))
      freed.begin()->second = FreedBy(loss.holding, tenants_gone_[device] == device->tenants);
    for (const auto& [node_id, share] : freed) {
      const Resources& room = RoomOn(cluster_.Find(node_id) - cluster_.nodes().data());
      spared &= !share.Beyond(room).Overlaps(asked_for);
    }
    spared ? Shift(loss, -1) : needed.push_back(loss);
  }
  return needed;
}

}  // namespace rpg
