// Decides when to look at the cluster, and finds what Ray holds of ours that no table owns.
#pragma once

#include "core/placer.h"

namespace rpg {

class Surveyor {
 public:
  Surveyor(Context& context, Cluster& cluster, Natives& natives, Placer& placer)
      : context_(context), cluster_(cluster), natives_(natives), placer_(placer) {}

  // Returns whether the picture is the one that was asked for.
  bool On(const Picture& picture);
  void On(const Failed& failed);
  // The next picture is wanted without delay.
  void Hurry() { hurried_ = true; }
  // A request has changed what waits, so pictures are wanted more often for a while.
  void NoteActivity() { active_ms_ = context_.now_ms; }
  void Advance();
  int64_t NextWake() const;

 private:
  void RetireStrays(const Picture& picture);

  Context& context_;
  Cluster& cluster_;
  Natives& natives_;
  Placer& placer_;
  uint64_t op_ = 0;
  bool hurried_ = true, failed_ = false;
  int64_t asked_ms_ = 0, answered_ms_ = 0, thorough_ms_ = 0, active_ms_ = 0;
  std::map<std::string, int64_t> strays_;  // When each was first seen.
};

}  // namespace rpg
