// What a batch's clearing holds: its victims, its members' aims, and the room that is set aside.
#pragma once

#include "core/sharing/prospects.h"
#include "core/sharing/yields.h"

namespace rpg {

struct Victim {
  Group* group;
  Bundle* bundle;
};

inline bool LacksRoom(Carrier carrier) {
  return carrier == Carrier::kNone || carrier == Carrier::kWaiting || carrier == Carrier::kLeaving;
}

std::vector<Bundle*> MembersOf(const Batch& batch, Group& group);
void NoteAim(Group& group, Bundle& bundle, std::vector<std::string> node_ids);

class Bookings {
 public:
  Bookings(Groups& groups, ClusterCache& cluster, Batches& batches, Openings& openings,
           Prospects& prospects, Yields& yields)
      : groups_(groups),
        cluster_(cluster),
        batches_(batches),
        openings_(openings),
        prospects_(prospects),
        yields_(yields) {}

  // The live ones that still yield to it. It forgets the others.
  std::vector<Victim> VictimsOf(Batch& batch);
  // Sets aside what the members lack, in place of what was set aside before.
  void Book(Batch& batch, Group& group);
  void Unbook(Batch& batch);
  // Heirs keep their aims.
  void Unaim(Batch& batch, Group& group);
  // Spares the victims, and ends the clearing.
  void CallOff(Batch& batch, Group& group);

 private:
  Groups& groups_;
  ClusterCache& cluster_;
  Batches& batches_;
  Openings& openings_;
  Prospects& prospects_;
  Yields& yields_;
};

}  // namespace rpg
