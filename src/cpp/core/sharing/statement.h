// A copy of the cluster on which bundles can be moved and preempted, to see what that frees.
#pragma once

#include "core/sharing/holdings.h"

namespace rpg {

// A batch that lacks room.
struct Preemptor {
  const Group& group;
  const Demand& demand;
  // By how much the nodes' room is going to change, whatever becomes of this batch.
  const Footprint& later;
  // Only bundles whose carriers it could take over will do, and none is moved.
  bool only_alike = false;
  Entitlement entitlement{};
};

// What one bundle suffers. Any number of a lower level do less harm than one of a higher.
struct Level {
  enum Fate { kGoesAnyway, kMoved, kPreempted };
  Fate fate = kGoesAnyway;
  int64_t priority = 0;
  bool busy = false;
  int64_t wait_ms = 0;  // At most, until its room is free.
  double excess = 0;    // Of its queue, if that is another than the batch's. See ExcessOf.
  bool reclaimed = false, below_minimum = false, ends_a_jobs_actors = false;

  // One that may never go is the last resort.
  auto Key() const {
    return std::tuple(wait_ms == kNever, fate, !reclaimed, -excess, below_minimum, priority, busy,
                      ends_a_jobs_actors, wait_ms);
  }
  bool operator<(const Level& other) const { return Key() < other.Key(); }
  bool operator==(const Level& other) const { return Key() == other.Key(); }
};

struct Loss {
  size_t holding = 0;
  Level level;
  size_t to = 0;  // The node that it is moved to.
};

// Nodes are positions in the reading.
class Statement {
 public:
  Statement(const ClusterCache& cluster, const Holdings& holdings, const Preemptor& preemptor,
            bool may_move);

  const Resources& RoomOn(size_t node) const;
  void Occupy(size_t node, const Resources& need, int64_t times);
  // The least harm that frees `need` on the node, the worst loss first. Nothing if none does.
  std::optional<std::vector<Loss>> Cheapest(size_t node, const Resources& need);
  // The same for what the batch's queue must give up, on any nodes, besides the losses so far.
  std::optional<std::vector<Loss>> CheapestInItsQueue();
  // Whether a bundle there has more of one of those resources.
  bool HasLarger(size_t node, const Resources& need) const;
  void Inflict(const Loss& loss);
  // Takes back the losses that turn out not to be needed, and returns the others.
  std::vector<Loss> Needed(const Resources& asked_for);

  int64_t Owed(size_t holder) const { return holdings_.holders[holder].owed + lost_[holder]; }
  bool IsAlike(size_t holding);
  // How large the bundle is beside what is needed of it.
  double Bulk(size_t holding, const Resources& need) const;
  size_t work() const { return work_; }

 private:
  struct Option {
    Loss loss;
    Resources other_share{};  // What it frees on the node, if that is not the whole of it.
    const Resources* whole = nullptr;
    double cover = 0;
    bool usable = false;
    std::vector<Loss> with{};  // The others on its device, which is of use only without them all.

    const Resources& share() const { return whole != nullptr ? *whole : other_share; }
  };

  // These four apply the queues, and are in reclaim.cc.
  std::optional<std::vector<Loss>> ChooseWithinQueues(std::vector<Option> options,
                                                      const Resources& lack);
  bool MayTouch(const Holding& held) const;
  // Leaves usable only what the queues let go together. Returns whether that is all.
  bool FitToQueues(std::vector<Option>& options, const Resources& lack, bool largest_first) const;
  static void Deduct(std::map<const Account*, Stock>& taken, const Holding& held,
                     const Level& level);

  // Adds the holding if it would help: with what it frees on that node, or else with all of it.
  void AddOption(std::vector<Option>& options, size_t holding, std::optional<size_t> node,
                 const Resources& lack);
  // Decides which could be moved and which preempted. Returns whether any could be moved.
  bool AssignFates(size_t node, std::vector<Option>& options, bool move_the_dearest);
  // The device that the holding shares, if the batch needs whole ones of that kind.
  const SharedDevices::Device* DeviceOf(size_t holding) const;
  // Of a holding on such a device: all but its fraction, and the whole device if it is `last`
  // there.
  Resources FreedBy(size_t holding, bool last) const;
  void JoinByDevice(std::vector<Option>& options) const;

  std::optional<std::vector<Loss>> Choose(std::vector<Option> options, Resources lack);
  std::optional<size_t> Destination(size_t holding, size_t from, const std::vector<Loss>& others);
  std::vector<size_t>& NodesWithRoomFor(const Shape& shape);
  bool HasRoomNow(size_t node, const Resources& need) const;
  void Shift(const Loss& loss, int sign);
  // Whether its group is a READY bundle short for a while.
  bool UsesASpare(const Loss& loss) const {
    return (loss.level.fate == Level::kPreempted && !holdings_.all[loss.holding].overstays) ||
           (loss.level.fate == Level::kMoved && holdings_.all[loss.holding].keeps_id);
  }

  const ClusterCache& cluster_;
  const Holdings& holdings_;
  const Preemptor& preemptor_;
  const bool may_move_;
  std::set<const Shape*> shapes_;
  std::set<std::string> whole_devices_;  // The resources of which the batch asks for no fraction.
  std::map<const SharedDevices::Device*, size_t> tenants_gone_;
  std::unordered_map<const Shape*, bool> alike_;
  std::unordered_map<size_t, Resources> room_, moved_in_;
  std::vector<bool> taken_, stuck_;               // By holding, and by holder.
  std::vector<int64_t> lost_, preempted_;         // By holder.
  std::set<std::pair<size_t, size_t>> arrivals_;  // The holder and the node of each move.
  std::map<const BundleSpec*, std::vector<size_t>, BySpec> destinations_;
  std::unordered_map<const Shape*, std::vector<size_t>*> destinations_by_shape_;
  std::map<const Account*, Stock> taken_from_;
  std::vector<Loss> losses_;
  size_t work_ = 0;
};

}  // namespace rpg
