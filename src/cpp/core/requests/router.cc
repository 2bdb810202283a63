#include "core/requests/router.h"

#include <algorithm>

namespace rpg {
namespace {

template <typename Body, typename... Kinds>
constexpr bool kIsOneOf = (std::is_same_v<Body, Kinds> || ...);

template <typename... Kinds>
bool Is(const Request& request) {
  return (std::holds_alternative<Kinds>(request.body) || ...);
}

}  // namespace

bool Router::MustWait(const Request& request) const {
  if (!queues_.CanJudge() &&
      (Is<SetQueues, GetJob>(request) ||
       (queues_.AnySet() && Is<ListQueues, Configure, TransferBundles>(request)))) {
    return true;
  }
  if (auto* transfer = std::get_if<TransferBundles>(&request.body))
    return !resizes_.CanJudge(*transfer);
  if (Is<DrainNode>(request)) return !nodes_.CanJudge();
  const std::string* id = nullptr;
  if (auto* preview = std::get_if<Preview>(&request.body)) {
    if (!resizes_.CanJudge(*preview)) return true;
    id = &preview->group_id;
  }
  if (auto* resize = std::get_if<Resize>(&request.body)) id = &resize->group_id;
  if (auto* claim = std::get_if<ClaimBundle>(&request.body)) id = &claim->group_id;
  if (auto* read = std::get_if<GetGroup>(&request.body)) {
    if (read->with_idle || read->with_loads) id = &read->group_id;
  }
  const auto it = id == nullptr ? groups_.end() : groups_.find(*id);
  return it != groups_.end() && !it->second.removed() && !usage_.Informed(it->second);
}

void Router::On(const Request& request) {
  if (MustWait(request)) {
    if (auto* transfer = std::get_if<TransferBundles>(&request.body)) resizes_.Prepare(*transfer);
    return waiting_.push_back(request);
  }
  const Cause cause{Origin::kRequest, IsHex(request.job_id, 8) ? request.job_id : ""};
  std::visit(
      [&](const auto& body) {
        using Kind = std::decay_t<decltype(body)>;
        if constexpr (kIsOneOf<Kind, CreateGroup, AddBundles, RemoveBundles, Resize, RemoveGroup,
                               TransferBundles, MoveBundles, Configure, Preview>) {
          context_.Because(cause, [&] { resizes_.Handle(request.call, body); });
        } else if constexpr (kIsOneOf<Kind, DrainNode, ResumeNode>) {
          context_.Because(cause, [&] { nodes_.Handle(request.call, body); });
        } else if constexpr (kIsOneOf<Kind, SetQueues, ListQueues, TakeUsage>) {
          context_.Because(cause, [&] { queues_.Handle(request.call, body); });
        } else if constexpr (kIsOneOf<Kind, GetJob>) {
          jobs_.Handle(request.call, body);
        } else {
          reads_.Handle(request.call, body);
        }
      },
      request.body);
}

void Router::On(const Abandon& abandon) {
  const auto abandoned = [&](const Request& each) { return each.call == abandon.call; };
  waiting_.erase(std::remove_if(waiting_.begin(), waiting_.end(), abandoned), waiting_.end());
  reads_.On(abandon);
}

void Router::On(const Tick&) {
  // As ever, a step makes at most one change, so that each is an entry of its own.
  bool resized = false;
  for (Request& request : std::exchange(waiting_, {})) {
    const bool resizes = Is<Resize, TransferBundles, DrainNode, Configure, SetQueues>(request);
    if (resizes && !MustWait(request) && std::exchange(resized, true)) {
      waiting_.push_back(std::move(request));
    } else {
      On(request);
    }
  }
}

int64_t Router::NextWake() const {
  const auto waits = [this](const Request& request) { return MustWait(request); };
  return std::all_of(waiting_.begin(), waiting_.end(), waits) ? kNever : context_.now_ms + 1;
}

}  // namespace rpg
