// The queues as the stored tables show them, for the rules about them.
#pragma once

#include <set>

#include "sim/fair_shares.h"
#include "sim/ledger.h"

namespace rpg::sim {

double AmountOf(const BundleSpec& spec, const std::string& resource);

class QueueBooks {
 public:
  using Test = Ledger::RowTest;

  QueueBooks(const Ledger& ledger, Resources capacity);

  const Ledger& ledger() const { return ledger_; }
  const std::set<std::string>& named() const { return named_; }
  bool Name(const BundleSpec& spec) const;
  const Queue& SettingsOf(const GroupRecord& group) const;
  double LimitOf(const GroupRecord& group, const std::string& resource) const;
  double NoticeFor(const GroupRecord& group, const BundleSpec& spec) const;
  // These two are of the group's queue. The first adds up its live bundles that pass the test.
  double Sum(const GroupRecord& group, const std::string& resource, const Test& test) const;
  FairShare ShareOf(const GroupRecord& group, const std::string& resource) const;

  bool HasRoom(const GroupRecord& group, const BundleRecord& record) const {
    return !record.node_ids.empty() || IsArriving(record) ||
           ledger_.gcs().Placed(CarrierOf(group.id, record));
  }
  static bool IsOnADrainingNode(const BundleRecord& record) {
    return record.node_draining || (record.cause && record.cause->origin == Origin::kNodeDrain);
  }
  // Whether it is READY, and nothing is under way that would end it.
  static bool Stays(const GroupRecord&, const BundleRecord& record) {
    return record.state == BundleState::kReady && !record.yields && !IsMove(record) &&
           !record.node_draining;
  }

 private:
  const Ledger& ledger_;
  Amounts capacity_;
  std::set<std::string> named_;
};

}  // namespace rpg::sim
