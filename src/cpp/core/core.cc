#include "core/core.h"

#include <algorithm>

namespace rpg {

std::string Core::Load(int64_t now_ms, const std::vector<Entry>& journal) {
  context_.now_ms = now_ms;
  if (auto why = journal_.Load(journal); !why.empty()) return why;
  lifecycle_.Recover();
  preemptions_.Recover();
  node_drains_.Recover();
  return "";
}

std::vector<Effect> Core::Step(int64_t now_ms, const Input& input) {
  context_.now_ms = std::max(context_.now_ms, now_ms);
  std::visit([this](const auto& each) { On(each); }, input);
  Settle();
  usage_.actors().NameEnded();

  std::vector<Effect> effects;
  if (auto entry = journal_.TakeEntry()) effects.push_back(Store{std::move(*entry)});
  for (auto& effect : std::exchange(context_.effects, {})) effects.push_back(std::move(effect));
  for (const auto& id : std::exchange(context_.unpublished, {})) {
    effects.push_back(Publish{id, groups_.at(id).record().version});
  }
  return effects;
}

int64_t Core::NextWake() const {
  return std::min({lifecycle_.drains().NextWake(), router_.NextWake(), natives_.NextWake(),
                   usage_.NextWake(), poller_.NextWake(placer_.urgency()), unknown_.NextWake()});
}

void Core::On(const Failed& failed) {
  natives_.On(failed);
  poller_.On(failed);
  usage_.actors().On(failed);
  unknown_.On(failed);
}

void Core::On(const NativeInfo& info) {
  natives_.On(info);
  unknown_.On(info);
}

void Core::On(const ActorList& list) {
  lifecycle_.AddForTheRevived(list);
  usage_.actors().On(list);
  lifecycle_.On(list);
}

void Core::On(const ClusterReading& reading) {
  if (!poller_.On(reading)) return;
  natives_.Compare(reading, cluster_.reserved());
  strays_.On(reading);
  cycle_.OnReading();
  node_drains_.OnReading();
  meter_.OnReading();
  if (reading.full) lifecycle_.CheckManagers();
  reads_.MarkAllDirty();
  lifecycle_.ForgetOldGroups([this](const std::string& id) { return reads_.Holds(id); });
}

void Core::Settle() {
  // Events come first, so that no id is created between its going and the news that it is spoiled.
  bool again = false;
  do {
    for (const NativeEvent& event : natives_.TakeEvents()) {
      reads_.MarkDirty(homes_.Of(event.id).group_id);
      Group* anchored = FindGroup(groups_, event.id);
      if (anchored != nullptr && event.kind == NativeEvent::kGone)
        lifecycle_.OnOwnerGone(*anchored);
      if (KindOf(event.id) != IdKind::kAnchor) placer_.On(event);
    }
    lifecycle_.FollowCarriers();
    usage_.Advance();
    lifecycle_.EndDrains();
    again = !context_.changed_victims.empty();
    cycle_.Run();
    again |= !context_.changed_victims.empty() || natives_.HasEvents() ||
             lifecycle_.drains().NextWake() <= context_.now_ms;
    // Nothing goes to Ray while this step may yet change its mind.
    if (!again) natives_.Advance();
  } while (natives_.HasEvents() || again);
  reads_.Advance();
  poller_.Advance(placer_.urgency());
  unknown_.Advance();
}

}  // namespace rpg
