// Lets a test read as a script. Each call tells the core one thing, and returns what the core
// does about it as text, such as "store; reply added 1; create c1 @a".
//
// Carriers are c0, c1, ... (c0' in its next generation), probes p0, p1, ..., and nodes are the
// letters a to f. A rival group's numbers begin at 100.
#pragma once

#include <gtest/gtest.h>

#include "core/core.h"
#include "model/ids.h"

namespace rpg {

using Body = decltype(Request::body);

inline constexpr char kJob[] = "01000000";
inline const std::string kGroup = MakeGroupId("0123456789ab", kJob, false);
inline const std::string kRival = MakeGroupId("ba9876543210", kJob, false);

inline constexpr NativeState kAbsent = NativeState::kAbsent, kPlacing = NativeState::kPlacing,
                             kParked = NativeState::kParked, kPlaced = NativeState::kPlaced,
                             kRemoved = NativeState::kRemoved;

inline std::string NodeId(char letter) { return std::string(56, letter); }
inline std::string WorkerId(char digit) { return std::string(56, digit); }
inline std::string ActorId(char digit) { return std::string(32, digit); }
inline BundleSpec Cpus(double cpus, Labels selector = {}) {
  return {{{{{"CPU", cpus}}, std::move(selector)}}};
}
inline bool Has(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

class Story : public testing::Test {
 protected:
  // Creates the group on nodes with these CPUs, and lets Ray place what fits.
  void Begin(const std::map<char, double>& cpus, const std::vector<BundleSpec>& bundles,
             Strategy strategy = Strategy::kPack);
  void CreateRival(const std::vector<BundleSpec>& bundles, int64_t priority);
  // A new service loads what was stored.
  std::string Restart();

  std::string Tell(const Input& input);
  std::string Ask(Body body);
  std::string Add(const std::vector<BundleSpec>& bundles, const std::string& request_id = "");
  std::string Remove(const std::vector<int64_t>& indexes, double drain_s = 0);
  std::string ResizeTo(int64_t count, Part bundle = {}, Report report = {});
  std::string Join(char worker) { return Join(WorkerId(worker)); }
  std::string Join(const std::string& worker_id, char node = 'a');
  std::string After(int64_t ms);
  // Asks so late that it is answered although Ray has yet to give its verdict on the batch.
  std::string UseUndecided(uint32_t index) {
    now_ms_ += 3000;
    return Ask(UseBundle{kGroup, index});
  }

  // Answers to the latest effect of that name, such as "create c1".
  std::string Done(const std::string& effect);
  std::string Failed(const std::string& effect);
  std::string Seen(const std::string& native, NativeState state, const std::string& nodes = "");
  std::string Recount(const std::vector<ActorInfo>& actors);
  // Answers the poll that is out, or the next one.
  std::string Look();
  // Ray places every carrier that names a live node, parks all else and removes what it is told to.
  void Obey();

  // The state of each live bundle, such as "0:READY@a 1:PENDING".
  std::string Table(const std::string& group_id = kGroup) const;
  const Group& group() const { return core_->groups().at(kGroup); }
  uint64_t version() const { return group().record().version; }

  std::map<char, NodeInfo> nodes_;  // What others leave available.
  std::vector<std::string> strays_;
  Backlog backlog_;
  std::set<std::string> unlisted_;  // Placed, but not yet in their raylet's report.
  bool overwritten_ = false;        // That report came so late that the GCS no longer counts them.
  std::vector<Entry> journal_;
  std::vector<CheckProcesses> checks_;
  Reply reply_;  // The latest.
  std::map<std::string, NativeSpec> specs_;
  GroupSettings settings_;  // For Begin.
  Tuning tuning_;           // For Restart.
  int64_t retry_ms_ = 0;    // For Seen.
  uint64_t last_call_ = 0;
  int64_t now_ms_ = 1700000000000;

 private:
  std::string Note(const Effect& effect);
  std::string Expect(const std::string& verb, const std::string& id, uint64_t op);
  uint64_t TakeOp(const std::string& effect);
  bool ObeyOne();
  bool Fits(const std::string& carrier) { return nodes_.count(nodes_of_[carrier][0]) != 0; }

  std::unique_ptr<Core> core_;
  std::map<std::string, uint64_t> ops_;
  std::map<std::string, std::string> ids_, nodes_of_;
  std::set<std::string> parked_, placed_, once_placed_, removed_;
};

}  // namespace rpg
