// Compares the search for victims with one that tries everything, on small random clusters.
#include "core/sharing/least_harm.h"

#include <algorithm>

#include "sim/world.h"
#include "tests/story.h"

namespace rpg {
namespace {

constexpr int kNodes = 3, kPriority = 2, kStays = -1, kPreempted = -2;
using Size = std::array<int, 2>;  // GPUs and CPUs.
using Harm = std::vector<Level>;  // The worst first.

struct Tenant {
  int priority, spare;
  Strategy strategy;
};
struct Held {
  int tenant, node;
  Size size;
  bool busy;
};
// Each held bundle stays, is preempted, or is moved to the node of that number.
using Fates = std::vector<int>;

struct Case {
  explicit Case(uint64_t seed) {
    sim::Random random(seed);
    const bool mixed = random.Chance(0.5);
    const auto any_size = [&](int most) {
      return Size{static_cast<int>(random.Between(1, most)),
                  mixed ? static_cast<int>(random.Between(0, 2)) : 0};
    };
    for (Size& each : total) each = {static_cast<int>(random.Between(2, 4)), 4};
    free = total;
    for (int i = 0; i < 3; ++i) {
      tenants.push_back(
          {static_cast<int>(random.Between(0, 2)), random.Pick<int>({0, 1, 2, 9, 9}),
           random.Pick<Strategy>({Strategy::kPack, Strategy::kSpread, Strategy::kSpread,
                                  Strategy::kStrictSpread, Strategy::kStrictPack})});
    }
    for (int i = 0; i < 12 && held.size() < 6; ++i) {
      const Held each{static_cast<int>(random.Between(0, 2)),
                      static_cast<int>(random.Between(0, kNodes - 1)), any_size(2),
                      random.Chance(0.5)};
      if (!Take(free[each.node], each.size)) continue;
      held.push_back(each);
    }
    strategy = static_cast<Strategy>(random.Between(0, 3));
    batch.assign(random.Between(1, 3), any_size(3));
    if (mixed) batch.back() = any_size(2);
  }

  static bool Take(Size& room, const Size& need) {
    if (room[0] < need[0] || room[1] < need[1]) return false;
    room = {room[0] - need[0], room[1] - need[1]};
    return true;
  }

  // The room that those fates leave, if the rules allow them.
  std::optional<std::array<Size, kNodes>> RoomAfter(const Fates& fates) const {
    auto room = free;
    std::array<int, 3> preempted{};
    for (size_t i = 0; i < held.size(); ++i) {
      const Tenant& tenant = tenants[held[i].tenant];
      if (fates[i] == kPreempted &&
          (tenant.priority >= kPriority || ++preempted[held[i].tenant] > tenant.spare))
        return {};
      if (fates[i] < 0) continue;
      if (fates[i] == held[i].node || tenant.strategy == Strategy::kStrictPack ||
          !Take(room[fates[i]], held[i].size))
        return {};
      for (size_t j = 0; j < held.size() && tenant.strategy == Strategy::kStrictSpread; ++j) {
        if (j != i && held[j].tenant == held[i].tenant &&
            (held[j].node == fates[i] || fates[j] == fates[i]))
          return {};
      }
    }
    for (size_t i = 0; i < held.size(); ++i) {
      if (fates[i] != kStays) Take(room[held[i].node], {-held[i].size[0], -held[i].size[1]});
    }
    return room;
  }

  bool Fits(std::array<Size, kNodes> room, const std::vector<int>& nodes) const {
    const size_t distinct = std::set(nodes.begin(), nodes.end()).size();
    bool fits = strategy == Strategy::kStrictPack
                    ? distinct == 1
                    : strategy != Strategy::kStrictSpread || distinct == nodes.size();
    for (size_t i = 0; i < batch.size(); ++i) fits &= Take(room[nodes[i]], batch[i]);
    return fits;
  }

  Harm HarmOf(const Fates& fates) const {
    Harm harm;
    for (size_t i = 0; i < held.size(); ++i) {
      if (fates[i] == kStays) continue;
      harm.push_back({fates[i] < 0 ? Level::kPreempted : Level::kMoved,
                      tenants[held[i].tenant].priority, held[i].busy});
    }
    std::sort(harm.rbegin(), harm.rend());
    return harm;
  }

  std::array<Size, kNodes> total, free;
  std::vector<Tenant> tenants;
  std::vector<Held> held;
  Strategy strategy;
  std::vector<Size> batch;
};

bool Next(std::vector<int>& digits, int least) {
  for (int& digit : digits) {
    if (++digit < kNodes) return true;
    digit = least;
  }
  return false;
}

std::optional<Harm> LeastByTryingAll(const Case& given) {
  std::optional<Harm> least;
  Fates fates(given.held.size(), kPreempted);
  do {
    const auto room = given.RoomAfter(fates);
    if (!room) continue;
    const Harm harm = given.HarmOf(fates);
    if (least && !(harm < *least)) continue;
    std::vector<int> nodes(given.batch.size());
    do {
      if (given.Fits(*room, nodes)) least = harm;
    } while (Next(nodes, 0));
  } while (Next(fates, kPreempted));
  return least;
}

Amounts AmountsOf(const Size& size) { return {{"GPU", size[0]}, {"CPU", size[1]}}; }
BundleSpec SpecOf(const Size& size) { return Normalized({{{AmountsOf(size), {}}}}); }

// Also checks that what it finds is allowed, and works.
std::optional<Harm> LeastByTheSearch(const Case& given) {
  Context context;
  ClusterCache cluster(context);
  ClusterReading reading;
  for (int n = 0; n < kNodes; ++n) {
    reading.nodes.push_back(
        {NodeId('a' + n), {}, AmountsOf(given.total[n]), AmountsOf(given.free[n])});
  }
  cluster.Replace(reading);
  const auto record_of = [](int priority, Strategy strategy) {
    GroupRecord record;
    record.settings.strategy = strategy;
    record.sharing = {priority, true};
    return record;
  };
  Holdings holdings(cluster);
  std::deque<Group> groups;
  std::deque<BundlesByNode> by_node;
  std::vector<size_t> origins;
  for (size_t t = 0; t < given.tenants.size(); ++t) {
    const Tenant& tenant = given.tenants[t];
    Group& group = groups.emplace_back(context, record_of(tenant.priority, tenant.strategy));
    holdings.holders.push_back({&group, &by_node.emplace_back(), tenant.priority, tenant.spare, 0,
                                tenant.strategy != Strategy::kStrictPack});
    for (size_t i = 0; i < given.held.size(); ++i) {
      if (given.held[i].tenant != static_cast<int>(t)) continue;
      Bundle& bundle = group.Append(SpecOf(given.held[i].size), 0);
      bundle.record.node_ids = {NodeId('a' + given.held[i].node)};
      ++by_node.back()[bundle.record.node_ids[0]];
      holdings.Add(cluster, {0, &bundle, given.held[i].busy});
      origins.push_back(i);
    }
  }
  Group group(context, record_of(kPriority, given.strategy));
  Demand demand{group.settings(), by_node.emplace_back(), {}, {}};
  for (const Size& size : given.batch)
    demand.bundles.push_back(group.Append(SpecOf(size), 0).shape.get());
  size_t work = 0;
  const auto nomination = FindLeastHarm(cluster, holdings, {group, demand, {}}, work);
  if (!nomination) return std::nullopt;
  Fates fates(given.held.size(), kStays);
  for (const Loss& loss : nomination->losses) {
    fates[origins[loss.holding]] =
        loss.level.fate == Level::kMoved ? static_cast<int>(loss.to) : kPreempted;
  }
  std::vector<int> nodes;
  for (const auto& node_ids : nomination->plan.node_ids) nodes.push_back(node_ids.at(0)[0] - 'a');
  const auto room = given.RoomAfter(fates);
  EXPECT_TRUE(room && given.Fits(*room, nodes));
  return given.HarmOf(fates);
}

TEST(LeastHarm, IsSoundAndSeldomWorseThanTheOptimum) {
  int solvable = 0, missed = 0, worse = 0, worse_level = 0, extra = 0, most_extra = 0;
  int plain = 0, plain_worse = 0;
  for (uint64_t seed = 1; seed <= 3000; ++seed) {
    SCOPED_TRACE(seed);
    const Case given(seed);
    const auto least = LeastByTryingAll(given), found = LeastByTheSearch(given);
    ASSERT_TRUE(least || !found);
    if (!least || least->empty()) continue;
    ++solvable;
    plain += given.batch.size() == 1;
    plain_worse += given.batch.size() == 1 && found != least;
    missed += !found;
    if (!found || *found == *least) continue;
    ASSERT_LT(*least, *found);
    ++worse;
    worse_level += least->front() < found->front();
    const int more = static_cast<int>(found->size()) - static_cast<int>(least->size());
    extra += more > 0;
    most_extra = std::max(most_extra, more);
  }
  std::printf(
      "Of %d cases that need a victim: %d missed and %d worse (%d of %d with one bundle). "
      "%d have a worse worst victim, and %d more victims, by at most %d.\n",
      solvable, missed, worse, plain_worse, plain, worse_level, extra, most_extra);
  EXPECT_GT(solvable, 1000);
  EXPECT_LT(missed, solvable / 50);
  EXPECT_LT(worse, solvable / 12);
}

}  // namespace
}  // namespace rpg
