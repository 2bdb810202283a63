#include "core/placement/beacons.h"

#include <algorithm>

#include "core/placement/specs.h"

namespace rpg {
namespace {

// Replacing one takes several calls to the GCS.
constexpr int64_t kUpdateEveryMs = 250;
// Two of the autoscaler's rounds, which by default are 5 s apart.
constexpr int64_t kTogetherMs = 12000;
constexpr size_t kMostBeacons = 50, kLargestBeacon = 2048, kMostSpareIds = 500;

Strategy ShownAs(const GroupSettings& settings) {
  return MostPerNode(settings) > 0 ? Strategy::kStrictSpread : settings.strategy;
}

}  // namespace

bool Beacons::CanShow(const Demand& demand) const {
  return beacons_.size() < kMostBeacons && !demand.HasSeveralParts() && demand.off.empty() &&
         demand.settings.strategy != Strategy::kStrictPack;
}

bool Beacons::HasWaitingCarrier(const Group& group, const Shape& shape) const {
  const auto& waiting = batches_.Of(group).waiting;
  return !waiting.empty() && group.At(waiting.begin()->first).shape.get() == &shape;
}

// Bundles that must be apart get their nodes together only from one beacon. But a cap can refuse
// that whole, so one bundle is also shown alone, unless its carrier waits. The autoscaler puts that
// one on a node that it adds for the others if it can, and then they must ask for one more.
void Beacons::Spread(Need& need, const Shape& shape) const {
  need.one_alone = !HasWaitingCarrier(*need.group, shape);
  if (MostOnANode(shape, 2) != 1 && need.count > need.one_alone) ++need.count;
  // Each names all the group's nodes. Those past its share, which the waiting carrier also counts
  // against, are shown once the first have been placed.
  const size_t affordable = ProbeBudget::kShare / std::max<size_t>(need.bytes_each, 1);
  need.count = std::min(need.count, std::max<size_t>(affordable, 2) - 1);
}

size_t Beacons::MostOnANode(const Shape& shape, size_t enough) const {
  size_t most = 0;
  for (auto node = cluster_.nodes().begin(); node != cluster_.nodes().end() && most < enough;
       ++node) {
    if (!shape.whole().selector.Matches(node->labels)) continue;
    most = std::max(most, node->total.TimesCovered(shape.whole().resources, enough));
  }
  return most;
}

std::vector<Beacons::Need> Beacons::Needs() const {
  std::vector<std::pair<Group*, const Shape*>> oldest_first;
  std::map<const Shape*, size_t> counts, recent;
  for (const auto& [rank, batch] : batches_.all()) {
    if (!batch.queue.unshown) continue;
    for (const Bundle* bundle : batches_.Members(batch)) {
      const Carrier carrier = batches_.Of(batch.group, *bundle).carrier;
      if (carrier != Carrier::kNone && carrier != Carrier::kLeaving) continue;
      if (counts[bundle->shape.get()]++ == 0)
        oldest_first.emplace_back(&batch.group, bundle->shape.get());
      recent[bundle->shape.get()] += context_.now_ms - batch.started_ms < kTogetherMs;
    }
  }
  std::vector<Need> needs;
  std::map<Kind, size_t> positions;
  for (const auto& [group, shape] : oldest_first) {
    const Demand demand{group->settings(), batches_.Of(*group).by_node, {shape}, {}};
    const Strategy strategy = ShownAs(demand.settings);
    // No new node would help it.
    if (strategy == Strategy::kStrictPack && !demand.by_node.empty()) continue;
    auto spec = MakeWaiting(cluster_, demand);
    if (!spec) continue;
    Kind kind{std::move(spec->parts),
              IsStrict(strategy) && shape->parts.size() == 1 ? group->id() : ""};
    if (needs.size() == kMostBeacons && positions.count(kind) == 0) continue;
    const auto [it, is_new] = positions.try_emplace(kind, needs.size());
    if (is_new)
      needs.push_back(
          {std::move(kind), group, 0, WaitingBytes(demand, cluster_.cordoned().size())});
    // Under a limit for each node, one bundle stands for all that its node would get.
    const size_t most = std::max<size_t>(MostOnANode(*shape, demand.settings.most_per_node), 1);
    const bool one_waits = HasWaitingCarrier(*group, *shape);
    Need& need = needs[it->second];
    need.count += (counts.at(shape) + (one_waits ? 0 : most - 1)) / most;
    const bool affordable = need.count * need.bytes_each <= ProbeBudget::kShare / 2;
    if (need.kind.second.empty() && most == 1 && affordable) need.together += recent.at(shape);
    if (strategy == Strategy::kStrictSpread && shape->parts.size() == 1) Spread(need, *shape);
  }
  return needs;
}

void Beacons::EndPass(bool over_all_batches) {
  if (stale_ || (over_all_batches && context_.now_ms - updated_ms_ >= kUpdateEveryMs)) Update();
}

void Beacons::Update() {
  updated_ms_ = context_.now_ms;
  stale_ = false;
  std::vector<Need> needs = Needs();
  // Every kind gets its first beacon before any gets its second.
  std::vector<std::pair<const Need*, size_t>> wanted;
  for (size_t round = 0; round < kMostBeacons; ++round) {
    for (Need& need : needs) {
      if (need.count == 0 || wanted.size() == kMostBeacons) continue;
      const bool in_pieces = need.kind.second.empty() || std::exchange(need.one_alone, false);
      const size_t size = need.together > 0 ? std::exchange(need.together, 0)
                                            : std::exchange(need.piece, 2 * need.piece);
      const size_t count = in_pieces ? std::min({need.count, size, kLargestBeacon}) : need.count;
      wanted.emplace_back(&need, count);
      need.count -= count;
    }
  }

  bool any_leaving = false;
  for (auto& [id, beacon] : beacons_) {
    const auto same =
        std::find_if(wanted.begin(), wanted.end(), [&, &b = beacon](const auto& each) {
          return each.second == b.count && each.first->kind == b.kind;
        });
    if (!beacon.leaving && same != wanted.end() && !groups_.at(GroupOf(id)).removed()) {
      wanted.erase(same);
      continue;
    }
    if (!std::exchange(beacon.leaving, true)) natives_.Retire(id);
    any_leaving = true;
  }
  // Until those have gone, the autoscaler would count some bundles twice.
  if (any_leaving) return;
  for (const auto& [need, count] : wanted) Start(*need, count);
}

void Beacons::Start(const Need& need, size_t count) {
  if (!budget_.Allows(need.group->id(), count * need.bytes_each)) return;
  const auto& [parts, strict_group_id] = need.kind;
  NativeSpec spec;
  spec.strategy = strict_group_id.empty() ? Strategy::kPack : ShownAs(need.group->settings());
  spec.topology_label = kNowhereLabel;
  for (size_t i = 0; i < count; ++i)
    spec.parts.insert(spec.parts.end(), parts.begin(), parts.end());
  std::optional<uint32_t> again;
  const auto spare = std::find_if(spare_ids_.begin(), spare_ids_.end(), [&](const auto& each) {
    return each.second == (count > 1) && GroupOf(each.first) == need.group->id();
  });
  if (spare != spare_ids_.end()) {
    again = NumberOf(spare->first);
    spare_ids_.erase(spare);
  }
  const std::string id =
      StartProbe(*need.group, natives_, count > 1 ? "beacon-of-many" : "beacon", spec, again);
  budget_.Take(id, count * need.bytes_each);
  beacons_[id] = {need.kind, count};
  natives_.CreateToWait(id, std::move(spec));
}

void Beacons::On(const NativeEvent& event) {
  auto it = beacons_.find(event.id);
  if (it == beacons_.end()) return;
  if (event.kind == NativeEvent::kGone) {
    if (event.reusable && !it->second.placed)
      spare_ids_.emplace_back(event.id, it->second.count > 1);
    if (spare_ids_.size() > kMostSpareIds) spare_ids_.pop_front();
    beacons_.erase(it);
    if (event.cancelled) {
      for (auto& [rank, batch] : batches_.all()) batch.queue.wanted_in_line |= batch.queue.unshown;
    }
    const auto leaving = [](const auto& each) { return each.second.leaving; };
    if (std::none_of(beacons_.begin(), beacons_.end(), leaving)) {
      updated_ms_ = 0;
      batches_.wants_reading = true;
    }
  } else if (event.kind == NativeEvent::kPlaced) {
    it->second.placed = true;  // Someone has given a node that label.
    if (!std::exchange(it->second.leaving, true)) natives_.Retire(event.id);
  }
}

}  // namespace rpg
