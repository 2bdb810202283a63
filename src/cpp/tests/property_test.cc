// Arbitrary inputs and damaged journals. Most values are drawn from a few plausible ones, since
// pure noise would never get past the first check.
#include <cmath>
#include <limits>

#include "model/validation.h"
#include "sim/describe.h"
#include "sim/world.h"
#include "tests/story.h"

namespace rpg {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr uint64_t kSeeds = 60;
#else
constexpr uint64_t kSeeds = 600;
#endif

class Arbitrary {
 public:
  explicit Arbitrary(uint64_t seed) : random(seed) {}

  int64_t Integer() {
    if (!Odd()) return random.Between(0, 5);
    return random.Pick<int64_t>({-1, 10001, 0x7FFFFFFF, 0xFFFFFFFF, int64_t{1} << 32, kNever,
                                 std::numeric_limits<int64_t>::min()});
  }
  uint32_t Index() { return static_cast<uint32_t>(Integer()); }
  uint64_t Version() { return static_cast<uint64_t>(Integer()); }
  double Amount() {
    if (!Odd()) return random.Pick<double>({1, 1, 2, 0.5});
    return random.Pick<double>({0, -1, 1e-9, 1e14, 1e300, NAN, INFINITY, -INFINITY});
  }
  std::string Text(const std::string& usual) {
    if (!Odd()) return usual;
    return random.Pick<std::string>({"", "!", "in(", "\xff\x80", std::string(1, '\0'), "bundle",
                                     std::string(2000, 'a'), kGroup, CarrierId(kGroup, 1)});
  }
  template <typename Enum>
  Enum Enumerator(int last) {
    return static_cast<Enum>(Odd() ? random.Between(-1, 9) : random.Between(0, last));
  }
  template <typename Make>
  auto Some(Make make) {
    std::vector<decltype(make())> some;
    for (auto i = random.Pick<int>({0, 1, 1, 1, 2, 3}); i > 0; --i) some.push_back(make());
    return some;
  }

  std::string Group() {
    return Text(random.Chance(0.6) ? kGroup : MakeGroupId("ffffffffffff", kJob, Coin()));
  }
  std::string Manager(const std::string& id) {
    return Text(KindOf(id) == IdKind::kAnchor && !IsManaged(id) ? "" : "serve");
  }
  std::string Node() { return Text(NodeId('a' + random.Between(0, 2))); }
  std::string Worker() { return Text(WorkerId('1' + random.Between(0, 1))); }
  std::string Actor() { return Text(ActorId('1' + random.Between(0, 3))); }
  Amounts Need() { return {{Text("CPU"), Amount()}}; }
  Part AnyPart() {
    return {Need(), random.Chance(0.1) ? Labels{{Text("zone"), Text("x")}} : Labels{}};
  }
  BundleSpec Spec() {
    if (random.Chance(0.8)) return {{AnyPart()}};
    return {Some([&] { return AnyPart(); }), Enumerator<Strategy>(3)};
  }
  GroupSettings Settings(const std::string& id) {
    return {Text(""),
            Text(""),
            Text(kJob),
            Enumerator<Strategy>(3),
            Text(Odd() ? "zone" : ""),
            Text(""),
            Manager(id),
            Odd() ? Actor() : ""};
  }
  Report AnyReport() {
    return {Group(), Worker(), Version(), Version(), Some([&] { return Index(); }), Some([&] {
              return ActorCreated{Actor(), Index(), Need(), Text("1")};
            })};
  }

  Body AnyBody() {
    const std::string id = Group(), name = Text(random.Hex(2)), manager = Manager(id);
    const auto specs = Some([&] { return Spec(); });
    const auto indexes = Some([&] { return Integer(); });
    const double drain_s = Coin() ? 0 : Amount();
    switch (random.Between(0, 14)) {
      case 0:
      case 1:
        return CreateGroup{id, Settings(id), specs, {Worker(), Node()}};
      case 2:
      case 3:
      case 4:
        return AddBundles{id, name, manager, Version(), specs};
      case 5:
        return RemoveBundles{id, name, manager, Version(), indexes, drain_s};
      case 6:
        return Resize{id,        name,       manager,
                      Version(), Integer(),  Coin() ? AnyPart() : Part{},
                      drain_s,   AnyReport()};
      case 7:
        return GetGroup{id,     Version(),          Coin(),     Version(), Coin(), Coin(),
                        Coin(), {Worker(), Node()}, AnyReport()};
      case 8:
        return WaitReady{id, Version(), Coin(), indexes, Coin(), Integer(), Coin()};
      case 9:
        return UseBundle{id, Index(), Version()};
      case 10:
        return ClaimBundle{id, name, Version(), Need(), Need(), AnyReport()};
      case 11:
        return Coin() ? Body(Explain{id}) : Body(FindBundle{Text(CarrierId(kGroup, 0))});
      case 12:
      case 13:
        return TransferBundles{id, name, Version(), indexes, Group(), drain_s};
      default:
        return Odd() ? Body(RemoveGroup{id, manager}) : Body(ListGroups{});
    }
  }

  Input AnyNews() {
    switch (random.Between(0, 5)) {
      case 0:
        return AnyReport();
      case 1:
        return StreamChanged{Worker(), Coin(), Coin()};
      case 2:
        return Coin() ? Input(ProcessDied{Worker()}) : Input(DeathsMissed{});
      case 3:
        return Failed{Version()};
      case 4:
        return Abandon{Version(), Group()};
      default:
        return AnyActors(Version());
    }
  }

  // What a confused Ray might answer.
  std::optional<Input> AnswerTo(const Effect& effect) {
    if (auto* create = std::get_if<CreateNative>(&effect)) return Ending(create->op);
    if (auto* await = std::get_if<AwaitNative>(&effect)) return Ending(await->op);
    if (auto* remove = std::get_if<RemoveNative>(&effect)) return Ending(remove->op);
    if (auto* leak = std::get_if<ReleaseLeak>(&effect)) return Ending(leak->op);
    if (auto* read = std::get_if<ReadActors>(&effect)) return AnyActors(read->op);
    if (auto* poll = std::get_if<ReadCluster>(&effect)) return AnyReading(poll->op);
    auto* read = std::get_if<ReadNative>(&effect);
    if (read == nullptr) return std::nullopt;
    if (Odd()) return Ending(read->op);
    const bool anchor = KindOf(read->id) == IdKind::kAnchor;
    return NativeInfo{
        read->op,
        (anchor && !Odd()) || Coin() ? NativeState::kPlaced : Enumerator<NativeState>(5),
        Some([&] { return Node(); }),
        Coin(),
        Text(kJob),
        Coin(),
        Integer()};
  }

  void Damage(std::vector<Entry>& journal) {
    Entry& entry = journal[random.Next() % journal.size()];
    const Entry other = random.Pick(journal);
    if (Odd()) return void(entry = other);
    if (Odd()) return void(entry.compaction = !entry.compaction);
    if (Odd())
      return entry.receipts.push_back({Text("1"), Group(), Integer(), Index(), Index(), {}});
    if (entry.changes.empty()) return;
    Change& change = entry.changes[0];
    BundleRecord spare;
    BundleRecord& record =
        change.bundles.empty() ? spare : change.bundles[random.Next() % change.bundles.size()];
    const std::vector<std::function<void()>> damages{
        [&] { change.group.id = Group(); },
        [&] { change.group.settings = Settings(change.group.id); },
        [&] { change.group.state = Enumerator<GroupState>(2); },
        [&] { change.group.version = Version(); },
        [&] { change.group.next_index = Index(); },
        [&] { change.group.last_spec = Spec(); },
        [&] { change.joined.push_back({Worker(), Node()}); },
        [&] { change.probes_started.push_back(Index()); },
        [&] { change.bundles.clear(); },
        [&] { record.index = Index(); },
        [&] { record.spec = Odd() ? nullptr : std::make_shared<const BundleSpec>(Spec()); },
        [&] { record.state = Enumerator<BundleState>(4); },
        [&] { record.node_ids = Some([&] { return Node(); }); },
        [&] { record.version = Version(); },
        [&] { record.batch = Index(); },
        [&] { record.shape = Index(); },
        [&] { change.shapes.push_back(Spec()); },
        [&] { record.generation = Index(); },
        [&] { record.drain_deadline_ms = Integer(); },
        [&] { record.released = !record.released; },
    };
    random.Pick(damages)();
  }

  sim::Random random;

 private:
  bool Odd() { return random.Chance(0.05); }
  bool Coin() { return random.Chance(0.5); }
  Input Ending(uint64_t op) { return Odd() ? Input(Failed{op}) : Input(Done{op}); }
  ActorList AnyActors(uint64_t op) {
    return {op, Some([&] {
              return ActorInfo{Actor(), Coin(), Text(CarrierId(kGroup, Index())), Need()};
            })};
  }
  ClusterReading AnyReading(uint64_t op) {
    ClusterReading reading{op, {}, Some([&] { return Text(CarrierId(kGroup, Index())); })};
    for (int i = 0; i < 3; ++i) {
      const Amounts room{{"CPU", Amount() * 4}};
      reading.nodes.push_back({Node(), {{Text("zone"), Text("x")}}, room, room, Odd()});
    }
    reading.full = Coin();
    if (reading.full) reading.waiting = Some([&] { return Text(ProbeId(kGroup, Index())); });
    return reading;
  }
};

// Feeds a core arbitrary inputs, and keeps what it stores.
class Ordeal {
 public:
  Ordeal(Arbitrary& any, std::vector<Entry> stored) : journal(std::move(stored)), any_(any) {
    complaint = core_.Load(now_ms_, journal);
  }

  void Run(int steps) {
    sim::Random& random = any_.random;
    for (int i = 0; i < steps && !testing::Test::HasFailure(); ++i) {
      now_ms_ += random.Pick<int64_t>({0, 0, 1, 20, 20, 300});
      if (!answers_.empty() && random.Chance(0.6)) {
        std::swap(answers_[random.Next() % answers_.size()], answers_.back());
        const Input answer = std::move(answers_.back());
        answers_.pop_back();
        Step(answer);
      } else {
        random.Chance(0.2) ? void(Step(any_.AnyNews())) : Ask(any_.AnyBody());
      }
    }
  }

  std::vector<Entry> journal;
  std::string complaint;
  int refusals = 0;

 private:
  std::vector<Effect> Step(const Input& input) {
    std::vector<Effect> effects = core_.Step(now_ms_, input);
    for (const Effect& effect : effects) {
      if (auto* store = std::get_if<Store>(&effect)) journal.push_back(store->entry);
      if (auto answer = any_.AnswerTo(effect)) answers_.push_back(std::move(*answer));
      if (auto* create = std::get_if<CreateNative>(&effect)) {
        for (const Part& part : create->spec.parts) {
          if (KindOf(create->id) == IdKind::kFence) {
            EXPECT_EQ(part.resources, (Amounts{{"nothing", 0}}));
          } else {
            EXPECT_EQ(CheckBundle({{{part.resources, {}}}}, {}), "") << "Ray was sent a bad bundle";
          }
        }
      }
    }
    return effects;
  }

  void Ask(Body body) {
    Step(Tick{});  // So that nothing which is merely due is blamed on the request.
    // A report is heeded whatever becomes of its request, and may end a drain.
    const bool reports =
        std::holds_alternative<Resize>(body) || std::holds_alternative<ClaimBundle>(body);
    const auto before = Tables(reports);
    const Request request{++last_call_, std::move(body)};
    for (const Effect& effect : Step(request)) {
      auto* reply = std::get_if<Reply>(&effect);
      if (reply == nullptr || reply->call != request.call || reply->refusal == Refusal::kNone) {
        continue;
      }
      ++refusals;
      EXPECT_EQ(before, Tables(reports)) << sim::Describe(request) << ": " << reply->message;
      EXPECT_TRUE(!reply->message.empty() && reply->message.size() < 2000) << reply->message;
    }
  }

  std::map<std::string, std::vector<uint64_t>> Tables(bool but_for_drains) const {
    std::map<std::string, std::vector<uint64_t>> tables;
    for (const auto& [id, group] : core_.groups()) {
      auto& table = tables[id] = {group.record().next_index, group.removed()};
      if (!but_for_drains) table.push_back(group.record().version);
      for (uint32_t index : group.WorkingIndexes()) table.push_back(index);
    }
    return tables;
  }

  Arbitrary& any_;
  Core core_{1};
  std::vector<Input> answers_;
  int64_t now_ms_ = 1700000000000;
  uint64_t last_call_ = 0;
};

TEST(ArbitraryInputs, NeverCrashTheCoreOrSpoilItsJournalAndARefusalChangesNothing) {
  uint64_t refusals = 0, entries = 0;
  for (uint64_t seed = 1; seed <= kSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Arbitrary any(seed);
    Ordeal first(any, {});
    EXPECT_NO_THROW(first.Run(400));
    Ordeal second(any, first.journal);
    ASSERT_EQ(second.complaint, "");
    EXPECT_NO_THROW(second.Run(200));
    refusals += first.refusals;
    entries += first.journal.size();
  }
  EXPECT_GT(refusals, 10 * kSeeds);
  EXPECT_GT(entries, 10 * kSeeds);
}

TEST(DamagedJournals, AreRefusedOrSafeToRunOn) {
  uint64_t refused = 0, accepted = 0;
  for (uint64_t seed = 1; seed <= kSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Arbitrary any(seed);
    Ordeal first(any, {});
    first.Run(200);
    for (int i = 0; i < 8 && !first.journal.empty(); ++i) {
      std::vector<Entry> journal = first.journal;
      journal.resize(any.random.Between(1, journal.size()));
      for (auto n = any.random.Between(1, 3); n > 0; --n) any.Damage(journal);
      Ordeal second(any, journal);
      ++(second.complaint.empty() ? accepted : refused);
      if (second.complaint.empty()) {
        EXPECT_NO_THROW(second.Run(60));
      }
    }
  }
  EXPECT_GT(refused, kSeeds);
  EXPECT_GT(accepted, kSeeds);
}

using DamagedJournal = Story;

TEST_F(DamagedJournal, IsRefusedWithTheReason) {
  Begin({{'a', 4}}, {Cpus(1)});
  Remove({0});
  const auto load = [this](auto damage) {
    std::vector<Entry> journal = journal_;
    damage(journal.back().changes.at(0));
    return Core(1).Load(now_ms_, journal);
  };
  EXPECT_EQ(load([](Change&) {}), "");
  EXPECT_PRED2(Has, load([](Change& c) { c.group.version = 1; }), "back in time");
  EXPECT_PRED2(Has, load([](Change& c) { c.group.settings.manager = "x"; }), "have changed");
  EXPECT_PRED2(Has, load([](Change& c) { c.bundles[0].index = 9; }), "never had that index");
  EXPECT_PRED2(Has, load([](Change& c) { c.bundles[0].spec = nullptr; }), "no resources");
  EXPECT_PRED2(Has, load([](Change& c) { c.bundles[0].node_ids = {"x"}; }), "malformed");
  EXPECT_PRED2(Has, load([](Change& c) { c.bundles[0].generation = 8; }), "generation");
  EXPECT_PRED2(Has, load([](Change& c) { c.probes_started = {0}; }), "never started");
}

}  // namespace
}  // namespace rpg
