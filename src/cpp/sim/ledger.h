// The invariants that hold at every step. The ledger keeps its own copy of the stored tables, and
// lets them change only as the request that caused the change asked.
#pragma once

#include <functional>

#include "model/ids.h"
#include "sim/gcs.h"
#include "sim/work.h"

namespace rpg::sim {

// Null if it has none.
const Update* UpdateIn(const Reply& reply);

class Ledger {
 public:
  struct Row {
    BundleRecord record;
    int64_t deadline_ms = 0;  // Of its drain, as asked for.
  };
  struct Table {
    GroupRecord group;
    std::vector<Row> rows;                  // By index.
    std::map<uint32_t, int> pending;        // By batch.
    std::map<BundleSpec, int64_t> working;  // How many bundles take work.
    bool removal_asked = false;
    // The batches that may have been cancelled by the removal of what waited for them in Ray.
    std::set<uint32_t> cancelled;
    // The latest replacement of each bundle that has had one, and what it said of the drain.
    std::map<uint32_t, std::pair<uint32_t, std::optional<double>>> replaced;
    std::set<uint32_t> replacements, successors, given_up_by_owner;
  };

  Ledger(World& world, const Gcs& gcs, const Work& work) : world_(world), gcs_(gcs), work_(work) {}

  // An entry became durable. It came from a step at `step_ms`, whose input may have been a request.
  void OnStore(const Entry& entry, const Request* cause, int64_t step_ms);
  void OnAnswer(const Request& request, const Reply& reply);
  // The service was told this about a native group.
  void OnSeen(const std::string& id, NativeState state) { last_seen_[id] = state; }
  // These are in carrier_rules.cc.
  void OnCreate(const std::string& id, const NativeSpec& spec);
  void OnPlaced(const std::string& id);
  void OnRemove(const std::string& id);
  void OnRemovedByHand(const std::string& id);
  void OnReleaseLeak(const std::string& id);
  void OnKill(const std::string& actor_id);

  const std::map<std::string, Table>& tables() const { return tables_; }
  const std::map<std::string, Cordon>& cordons() const { return cordons_; }
  const Gcs& gcs() const { return gcs_; }
  const std::vector<Queue>& queues() const { return queues_; }
  // The row of a carrier's bundle, unless it is removed, never was, or has another id by now.
  const Row* LiveRow(const std::string& carrier_id) const;

  // These two are in job_rules.cc. The second adds the specs, unless they `are_counted` already, to
  // the job's live bundles that pass the test.
  using RowTest = std::function<bool(const GroupRecord&, const BundleRecord&)>;
  const Table* WorkGroupOf(const GroupRecord& group) const;
  bool ExceedsJobsLimit(const GroupRecord& group, const std::vector<const BundleSpec*>& specs,
                        bool are_counted, const RowTest& counts) const;

  // As the core had measured it, in the step whose entry is stored next. A run settles only if that
  // comes to be right.
  Resources capacity;

 private:
  // What a request may do to a table, and what it did.
  struct Mandate {
    std::string group_id, key;
    const std::vector<BundleSpec>* add = nullptr;
    const RemoveBundles* remove = nullptr;
    const Resize* resize = nullptr;
    const TransferBundles* transfer = nullptr;
    const MoveBundles* move = nullptr;
    double drain_s = 0;
    std::string configured;
    std::optional<double> notice_s;
    int64_t step_ms = 0;
    std::vector<uint32_t> added;
    std::set<BundleSpec> resized;
    bool met_a_cancellation = false;
  };

  static Mandate MandateOf(const Request* request);
  void Apply(const Change& change, bool compaction, Mandate& mandate);
  void Append(Table& table, const BundleRecord& record, Mandate& mandate);
  void CheckEnd(Table& table, Row& row, const BundleRecord& record, Mandate& mandate);
  std::pair<std::string, uint32_t> HomeOf(const std::string& id) const;
  const Table& TableOf(const std::string& id) const { return tables_.at(HomeOf(id).first); }
  void CheckFulfilled(const Table& table, const Mandate& mandate);
  // These are in ousting.cc. The first returns whether the service may end the bundle unasked.
  bool MayEndUnasked(Table& table, Row& row, const BundleRecord& record, int64_t step_ms);
  void ShortenNotice(Row& row, const BundleRecord& record, const Mandate& mandate);
  void CheckOusting(const Table& table, const BundleRecord& victim);
  void CheckSuccession(const Table& table, const BundleRecord& successor);
  bool MayComeBack(const Table& table, const BundleRecord& before, const BundleRecord& record);
  void HastenOnCordonedNode(Row& row, const BundleRecord& record, int64_t step_ms);
  // These are in queue_rules.cc.
  double NoticeFor(const Table& table, const BundleRecord& record) const;
  void HastenForQueues(const Table& table, Row& row, const BundleRecord& record, int64_t step_ms);
  void CheckAdmission(const Table& table, const BundleRecord& record);
  std::string WhyNotReclaimable(const Table& table, const BundleRecord& victim) const;
  bool GuardsMoreThanItsGuarantee(const Table& table, const BundleRecord& victim) const;
  // These are in job_rules.cc.
  void CheckJobsLimit(const Table& table, const BundleRecord& record);
  void CheckOrigin(const Table& table, const BundleRecord& record);
  // These are in history.cc.
  void ExpectDecision(const std::string& group_id, const BundleRecord& before,
                      const BundleRecord& record, int64_t step_ms);
  void CheckDecisions(const Entry& entry);
  // These are in carrier_rules.cc.
  void CheckReuse(const std::string& group_id, const BundleRecord& record);
  void CheckRenewal(const std::string& old_id, const BundleRecord& before);
  void CheckNodes(const std::string& carrier_id, const BundleRecord& record);
  void CheckArrival(const std::string& group_id, const BundleRecord& heir, int64_t step_ms);
  bool MayBeMisplaced(const Table& table, const BundleRecord& record) const;
  void CheckStrategy(const Table& table);
  bool Clash(const GroupSettings& settings, const std::string& a, const std::string& b) const;

  World& world_;
  const Gcs& gcs_;
  const Work& work_;
  std::map<std::string, Table> tables_;
  std::map<std::string, std::vector<uint32_t>> applied_;  // The indexes that each request added.
  std::map<std::string, NativeState> last_seen_;
  std::set<std::string> named_actors_;  // In the history.
  // Those that cannot restart, and so ended with a bundle whose id has passed to a successor.
  std::set<std::string> left_behind_;
  std::map<std::string, Cordon> cordons_;
  std::vector<Queue> queues_;
  // When the queues last changed, or how a group counts in them.
  int64_t unsettled_ms_ = 0, limit_set_ms_ = 0;
  // The group and index that each transferred carrier went to last.
  std::map<std::string, std::pair<std::string, uint32_t>> heirs_;
  // Within one entry: the bundles that have stopped waiting for a transfer.
  std::vector<std::pair<std::string, BundleRecord>> arrivals_;
  // And what the history must have, by group id and index.
  std::set<std::tuple<Event, std::string, uint32_t>> expected_;
  // And those that have been moved or preempted.
  std::vector<std::pair<std::string, BundleRecord>> ousted_;
  // And those that are READY for the first time, other than in a move or a transfer.
  std::vector<std::pair<std::string, BundleRecord>> admitted_;
};

}  // namespace rpg::sim
