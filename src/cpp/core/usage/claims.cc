#include "core/usage/claims.h"

#include "model/text.h"

namespace rpg {
namespace {

// ray.kill() returns before the GCS knows that the actor is dead.
constexpr int64_t kPatienceMs = 500;

}  // namespace

void Claims::Add(uint64_t call, const ClaimBundle& request) {
  waiting_.push_back({call, request, context_.now_ms + kPatienceMs});
}

void Claims::Advance() {
  for (auto& claim : std::exchange(waiting_, {})) {
    if (!TryAnswer(claim)) waiting_.push_back(std::move(claim));
  }
}

bool Claims::TryAnswer(const Claim& claim) {
  const ClaimBundle& request = claim.request;
  Group* group = FindGroup(groups_, request.group_id);
  if (group == nullptr || group->removed()) {
    context_.Refuse(claim.call, Refusal::kGroupRemoved, "The placement group was removed.");
    return true;
  }
  // Its answer was lost, so nothing was created on the strength of it.
  actors_.DropClaim(request.request_id);
  const auto choice = loads_.Choose(*group, Resources::Requested(request.to_start));
  if (!choice) {
    context_.Refuse(
        claim.call, Refusal::kInvalidArgument,
        "No bundle of the group is large enough for " + Describe(request.to_start) + ".");
    return true;
  }
  if (choice->room == Room::kFull && context_.now_ms < claim.deadline_ms) return false;
  actors_.Claim(request, choice->index);
  Answer answer;
  answer.update = group->UpdateSince(request.since);
  answer.index = choice->index;
  answer.full = choice->room == Room::kFull;
  context_.Answer(claim.call, std::move(answer));
  return true;
}

}  // namespace rpg
