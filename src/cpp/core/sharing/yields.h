// What happens to one bundle that gives up its room, and to the bundle that replaces it.
//
// A victim is first only marked. It is then ousted, which starts its drain, or spared. A moved
// bundle has its replacement from the start, and a preempted one gets it with the drain.
#pragma once

#include "core/lifecycle/lifecycle.h"

namespace rpg {

class Yields {
 public:
  Yields(Context& context, Placer& placer, const Usage& usage, Lifecycle& lifecycle)
      : context_(context), placer_(placer), usage_(usage), lifecycle_(lifecycle) {}

  // `member` is of the batch that the room is for.
  void Mark(Group& group, Bundle& bundle, const Home& member);
  void MarkToMove(Group& group, Bundle& bundle, const Home& member, const std::string& to_node_id);
  void MoveByHand(Group& group, Bundle& bundle, Replacing replaces,
                  std::set<std::string> to_node_ids);

  // Leaves a bundle that its owner drains no more than a victim's notice.
  void CutShort(Group& group, Bundle& bundle, const Group& taker);
  // The owner has other plans for it. This takes any bundle.
  void CallOffNodeMove(Group& group, Bundle& bundle);
  // Makes a replacement that still waits a successor, if the old bundle has restartable actors.
  void ConsiderSuccession(Group& group, Bundle& replacement);

  // These take one that is marked or ousted.
  bool AwaitsReplacement(Group& group, const Bundle& bundle) const;
  bool LostReplacement(Group& group, const Bundle& bundle) const;
  bool ReplacementIsDisplaced(Group& group, const Bundle& bundle) const;
  // Whether its owner has had it drain, and for longer than a notice.
  bool Outlasts(const Group& group, const Bundle& bundle) const;
  const Bundle* HeirOf(const Group& group, const Bundle& bundle) const {
    return IsLeaving(bundle.record) ? lifecycle_.drains().PeerOf(group, bundle).second : nullptr;
  }
  // False if its replacement needs its carrier's id.
  bool CanHandOver(const Group& group, const Bundle& bundle) const;
  // Whether it is being handed over although a restartable actor has turned up in it since.
  bool HandsOverActors(Group& group, const Bundle& bundle) const;
  void Oust(Group& group, Bundle& bundle, const Home* heir);
  // Whether the two can be swapped back without ending any work.
  bool CanBeSpared(Group& group, const Bundle& bundle) const;
  // If they cannot, it goes all the same, but its room is for nobody.
  void Spare(Group& group, Bundle& bundle);

  // Takes either end of a move, and ends the move if the other has gone or it was asked for and is
  // ready. Returns the bundle that is moved, if that is still to drain.
  Bundle* FollowMove(Group& group, Bundle& bundle);

 private:
  static Bundle* ReplacementOf(Group& group, const Bundle& bundle);
  bool WantsSuccessor(const Group& group, const Bundle& old, const Replacing& replaces) const;
  bool HasRoom(const Group& group, const Bundle& replacement) const;
  bool HasNoWork(const Group& group, const Bundle& replacement) const;
  void Dismiss(Group& group, Bundle& replacement);
  void EndMove(Group& group, Bundle& replacement);

  Context& context_;
  Placer& placer_;
  const Usage& usage_;
  Lifecycle& lifecycle_;
};

}  // namespace rpg
