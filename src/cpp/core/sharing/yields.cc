#include "core/sharing/yields.h"

#include "core/sharing/holdings.h"

namespace rpg {
namespace {

void NoteYield(Group& group, Bundle& bundle, Yield yields) {
  BundleRecord record = bundle.record;
  record.yields = std::move(yields);
  group.Note(bundle, std::move(record));
}

}  // namespace

Bundle* Yields::ReplacementOf(Group& group, const Bundle& bundle) {
  const auto& yields = bundle.record.yields;
  Bundle* other = yields && yields->replacement ? group.Find(*yields->replacement) : nullptr;
  return other != nullptr && TakesWork(other->record.state) ? other : nullptr;
}

bool Yields::WantsSuccessor(const Group& group, const Bundle& old,
                            const Replacing& replaces) const {
  // Its actors would never be ended, and nothing could start in the replacement meanwhile.
  const bool endless =
      MsIn(replaces.drain_timeout_s.value_or(Policy::NoticeFor(group, old))) == kNever;
  const bool ends_with_its_node = replaces.node_drains && old.record.node_draining;
  return (!endless || ends_with_its_node) && !IsLeaving(old.record) &&
         usage_.KeepsActors(group, old);
}

void Yields::ConsiderSuccession(Group& group, Bundle& replacement) {
  BundleRecord record = replacement.record;
  if (record.succeeds || record.state != BundleState::kPending || record.used || record.transfer ||
      !record.nominated_nodes.empty() || !record.replaces) {
    return;
  }
  const Bundle* old = group.FindLive(record.replaces->index);
  if (old == nullptr || ReplacementOf(group, *old) != &replacement ||
      group.SuccessorOf(old->record.index) || !WantsSuccessor(group, *old, *record.replaces)) {
    return;
  }
  record.succeeds = {old->record.index, CarrierOf(group, *old)};
  group.Publish(replacement, std::move(record));
}

bool Yields::CanHandOver(const Group& group, const Bundle& bundle) const {
  return !group.SuccessorOf(bundle.record.index) &&
         !(TakesWork(bundle.record.state) && WantsSuccessor(group, bundle, {}));
}

bool Yields::HandsOverActors(Group& group, const Bundle& bundle) const {
  const BundleRecord& record = bundle.record;
  return IsAt(record, TransferStage::kLeaving) &&
         record.yields->reason == DrainReason::kPreempted && record.drain_deadline_ms != kNever &&
         usage_.KeepsActors(group, bundle) && CanBeSpared(group, bundle);
}

void Yields::Mark(Group& group, Bundle& bundle, const Home& member) {
  const bool going = !TakesWork(bundle.record.state);
  Yield yields = bundle.record.yields.value_or(
      Yield{going ? DrainReason::kRequested : DrainReason::kPreempted});
  if (MovesByHand(group, bundle)) yields.reason = DrainReason::kPreempted;
  yields.group_id = member.group_id;
  yields.index = member.index;
  NoteYield(group, bundle, std::move(yields));
}

void Yields::MarkToMove(Group& group, Bundle& bundle, const Home& member,
                        const std::string& to_node_id) {
  Bundle& replacement = lifecycle_.AddReplacement(group, bundle.shape->spec,
                                                  {bundle.record.index, bundle.record.node_ids});
  placer_.carriers().Plan(group, replacement, {to_node_id});
  NoteYield(group, bundle,
            {DrainReason::kMoved, member.group_id, member.index, replacement.record.index});
  ConsiderSuccession(group, replacement);
}

void Yields::CutShort(Group& group, Bundle& bundle, const Group& taker) {
  lifecycle_.drains().Hasten(group, bundle, Policy::NoticeFor(group, bundle), &taker);
}

void Yields::CallOffNodeMove(Group& group, Bundle& bundle) {
  if (!LeavesItsNode(group, bundle)) return;
  Bundle& replacement = *ReplacementOf(group, bundle);
  placer_.carriers().EndSuccession(group, bundle.record.index);
  lifecycle_.drains().Excuse(group, bundle, /*stays=*/true);
  Dismiss(group, replacement);
}

void Yields::MoveByHand(Group& group, Bundle& bundle, Replacing replaces,
                        std::set<std::string> to_node_ids) {
  const Bundle& replacement =
      lifecycle_.AddReplacement(group, bundle.shape->spec, std::move(replaces));
  placer_.batches().Of(group, replacement).batch->first_choice = std::move(to_node_ids);
  NoteYield(group, bundle, {DrainReason::kMoved, "", 0, replacement.record.index});
}

bool Yields::AwaitsReplacement(Group& group, const Bundle& bundle) const {
  if (!TakesWork(bundle.record.state) || bundle.record.yields->reason != DrainReason::kMoved)
    return false;
  const Bundle* replacement = ReplacementOf(group, bundle);
  return replacement == nullptr || !HasRoom(group, *replacement);
}

bool Yields::HasRoom(const Group& group, const Bundle& replacement) const {
  return replacement.record.state == BundleState::kReady ||
         (replacement.record.succeeds &&
          placer_.batches().Of(group, replacement).carrier == Carrier::kHeld);
}

bool Yields::LostReplacement(Group& group, const Bundle& bundle) const {
  return bundle.record.yields->reason == DrainReason::kMoved &&
         ReplacementOf(group, bundle) == nullptr;
}

bool Yields::ReplacementIsDisplaced(Group& group, const Bundle& bundle) const {
  const Bundle* replacement = ReplacementOf(group, bundle);
  return bundle.record.yields->reason == DrainReason::kMoved && replacement != nullptr &&
         replacement->record.state == BundleState::kRescheduling;
}

bool Yields::Outlasts(const Group& group, const Bundle& bundle) const {
  return bundle.record.yields->reason == DrainReason::kRequested && !IsLeaving(bundle.record) &&
         bundle.record.drain_deadline_ms >
             lifecycle_.drains().DeadlineIn(Policy::NoticeFor(group, bundle));
}

void Yields::EndMove(Group& group, Bundle& replacement) {
  BundleRecord record = replacement.record;
  record.replaces.reset();
  group.Note(replacement, std::move(record));
}

void Yields::Oust(Group& group, Bundle& bundle, const Home* heir) {
  Yield yields = *bundle.record.yields;
  double drain_s = Policy::NoticeFor(group, bundle);
  if (TakesWork(bundle.record.state) && yields.reason == DrainReason::kMoved) {
    Bundle& replacement = *ReplacementOf(group, bundle);
    if (const auto& asked = replacement.record.replaces->drain_timeout_s) {
      drain_s = *asked;
      yields.replacement.reset();
    }
    EndMove(group, replacement);
  } else if (TakesWork(bundle.record.state)) {
    if (MovesByHand(group, bundle)) {
      Bundle& replacement = *group.Find(*std::exchange(yields.replacement, {}));
      BundleRecord record = replacement.record;
      record.replaces.reset();
      // A successor that replaces nothing keeps its place in the quota, and this one has none yet.
      if (record.succeeds && !HasRoom(group, replacement)) record.replaces = {bundle.record.index};
      group.Note(replacement, std::move(record));
    } else {
      yields.replacement =
          lifecycle_.AddReplacement(group, bundle.shape->spec, {bundle.record.index}).record.index;
    }
  }
  if (heir != nullptr) placer_.carriers().EndSuccession(group, bundle.record.index);
  lifecycle_.drains().Oust(group, bundle, std::move(yields), drain_s, heir);
  if (Bundle* replacement = ReplacementOf(group, bundle)) ConsiderSuccession(group, *replacement);
}

bool Yields::HasNoWork(const Group& group, const Bundle& replacement) const {
  const BundleRecord& record = replacement.record;
  return (record.state == BundleState::kPending && !record.used) ||
         (usage_.Informed(group) && usage_.LooksIdle(group, replacement));
}

bool Yields::CanBeSpared(Group& group, const Bundle& bundle) const {
  const Bundle* replacement = ReplacementOf(group, bundle);
  if (replacement == nullptr) return TakesWork(bundle.record.state);
  return bundle.record.yields->reason != DrainReason::kRequested &&
         !IsAt(bundle.record, TransferStage::kEvicted) && !replacement->record.yields &&
         HasNoWork(group, *replacement);
}

// It is drained, in case work is on its way there.
void Yields::Dismiss(Group& group, Bundle& replacement) {
  lifecycle_.drains().Shrink(group, {replacement.record.index},
                             Policy::NoticeFor(group, replacement));
  context_.changed_victims.emplace(group.id(), replacement.record.index);
}

void Yields::Spare(Group& group, Bundle& bundle) {
  Bundle* replacement = ReplacementOf(group, bundle);
  const bool stays = CanBeSpared(group, bundle);
  if (TakesWork(bundle.record.state) && (!stays || MovesByHand(group, bundle))) {
    // If its replacement has work, the move goes on as one that was asked for.
    BundleRecord record = replacement->record;
    record.replaces->drain_timeout_s =
        record.replaces->drain_timeout_s.value_or(Policy::NoticeFor(group, bundle));
    group.Note(*replacement, std::move(record));
    NoteYield(group, bundle, {DrainReason::kMoved, "", 0, replacement->record.index});
    context_.changed_victims.emplace(group.id(), bundle.record.index);
    return;
  }
  lifecycle_.drains().Excuse(group, bundle, stays);
  if (stays && replacement != nullptr) Dismiss(group, *replacement);
}

Bundle* Yields::FollowMove(Group& group, Bundle& bundle) {
  Bundle* replacement = IsMove(bundle.record) ? &bundle : ReplacementOf(group, bundle);
  if (replacement == nullptr || !IsMove(replacement->record)) return nullptr;
  Bundle* old = group.FindLive(replacement->record.replaces->index);
  const bool by_hand = replacement->record.replaces->drain_timeout_s.has_value();
  const bool old_stays = old != nullptr && TakesWork(old->record.state) && old->record.yields &&
                         old->record.yields->replacement == replacement->record.index;
  if (!TakesWork(replacement->record.state)) {
    if (old_stays && by_hand) lifecycle_.drains().Excuse(group, *old, /*stays=*/true);
  } else if (!old_stays) {
    const bool was_asked_for = by_hand && !replacement->record.replaces->node_drains;
    EndMove(group, *replacement);
    if (!was_asked_for && HasNoWork(group, *replacement)) Dismiss(group, *replacement);
  } else if (by_hand && old->record.state != BundleState::kReady &&
             HasNoWork(group, *replacement) &&
             (replacement->record.succeeds || replacement->record.replaces->node_drains)) {
    Dismiss(group, *replacement);  // The old one has lost its node, and returns as any other does.
  } else if (by_hand && HasRoom(group, *replacement)) {
    NoteYield(group, *old, {DrainReason::kMoved, "", 0, replacement->record.index});
    Oust(group, *old, nullptr);
  }
  return old_stays && !by_hand ? old : nullptr;
}

}  // namespace rpg
