// Answers the requests that change a table. Each checks all that it needs before it changes
// anything.
#pragma once

#include "core/lifecycle/lifecycle.h"
#include "core/requests/counts.h"
#include "core/requests/limits.h"
#include "core/requests/read_handler.h"
#include "core/sharing/backfill.h"

namespace rpg {

class ResizeHandler {
 public:
  ResizeHandler(Context& context, Groups& groups, Queues& queues, Receipts& receipts,
                const Journal& journal, ClusterCache& cluster, ClusterPoller& poller,
                NativeGroups& natives, Placer& placer, Usage& usage, Lifecycle& lifecycle,
                Candidates& candidates, Yields& yields, Backfill& backfill, ReadHandler& reads)
      : context_(context),
        groups_(groups),
        queues_(queues),
        receipts_(receipts),
        journal_(journal),
        cluster_(cluster),
        poller_(poller),
        natives_(natives),
        placer_(placer),
        batches_(placer.batches()),
        usage_(usage),
        lifecycle_(lifecycle),
        candidates_(candidates),
        yields_(yields),
        backfill_(backfill),
        reads_(reads) {}

  void Handle(uint64_t call, const CreateGroup& request);
  void Handle(uint64_t call, const AddBundles& request);
  void Handle(uint64_t call, const RemoveBundles& request);
  void Handle(uint64_t call, const Resize& request);
  void Handle(uint64_t call, const RemoveGroup& request);
  void Handle(uint64_t call, const TransferBundles& request);
  void Handle(uint64_t call, const MoveBundles& request);
  void Handle(uint64_t call, const Configure& request);
  // Checks a request as the others do, and only says what would come of it.
  void Handle(uint64_t call, const Preview& request);
  bool CanJudge(const Preview&) const { return cluster_.NewerThan(0) && candidates_.Informed(); }
  // Whether it is known where the bundles of the group to transfer to are.
  bool CanJudge(const TransferBundles& request) const;
  // If it is not, this takes the carriers that could yet go anywhere out of Ray's queue.
  void Prepare(const TransferBundles& request);

 private:
  // Whether the call is new. If not, it has been refused or answered as a retry.
  template <typename Resizing>
  bool AdmitRequest(uint64_t call, const Resizing& request);
  // The group to change. Null if the call has been refused, or answered as a retry.
  template <typename Resizing>
  Group* Admit(uint64_t call, const Resizing& request, const std::string& manager);
  Group* AdmitGroup(uint64_t call, const std::string& group_id, const std::string& manager);
  bool AdmitManager(uint64_t call, const Group& group, const std::string& manager);
  bool AdmitGrowth(uint64_t call, const Growth& growth);
  bool AdmitDrain(uint64_t call, double timeout_s);
  bool AdmitBatch(uint64_t call, const Group& group, const std::vector<BundleSpec>& specs);
  std::optional<Difference> AdmitCount(uint64_t call, const Group& group, const Resize& request);
  // The READY bundles that are named, each once. Nothing if the call has been refused.
  std::optional<std::vector<Bundle*>> AdmitReady(uint64_t call, Group& group,
                                                 const std::vector<int64_t>& indexes,
                                                 const std::string& cannot);
  void Acknowledge(uint64_t call, Group& group, Receipt receipt, uint64_t since);
  void Repeat(uint64_t call, const Group* group, const Receipt& receipt, uint64_t since);

  Context& context_;
  Groups& groups_;
  Queues& queues_;
  Receipts& receipts_;
  const Journal& journal_;
  ClusterCache& cluster_;
  ClusterPoller& poller_;
  NativeGroups& natives_;
  Placer& placer_;
  const Batches& batches_;
  Usage& usage_;
  Lifecycle& lifecycle_;
  Candidates& candidates_;
  Yields& yields_;
  Backfill& backfill_;
  ReadHandler& reads_;
};

}  // namespace rpg
