#include "core/placement/line.h"

#include <algorithm>

namespace rpg {

Line::Quota Line::QuotaOf(const Place& place) {
  return Batches::GoesAhead(place.serial) ? kDisplaced : place.gathers ? kGathering : kOrdinary;
}

bool Line::Admits(const std::string& group_id, const Place& place) const {
  const Quota quota = QuotaOf(place);
  size_t most = context_.tuning.line_length;
  if (quota == kDisplaced) most *= 2;
  if (quota == kOrdinary && shapes_.find(place.shape) == shapes_.end()) most += most / 2;
  return taken_[quota] < most && budget_.Allows(group_id, place.bytes);
}

void Line::Enter(const std::string& id, const Place& place) {
  places_.emplace(id, place);
  batches_.insert(place.serial);
  shapes_.insert(place.shape);
  ++taken_[QuotaOf(place)];
  budget_.Take(id, place.bytes);
}

void Line::Leave(const std::string& id) {
  budget_.GiveBack(id);
  const auto place = places_.extract(id);
  if (!place) return;
  batches_.erase(batches_.find(place.mapped().serial));
  shapes_.erase(shapes_.find(place.mapped().shape));
  --taken_[QuotaOf(place.mapped())];
}

void Line::Rerank(uint64_t serial, uint64_t renamed) {
  if (batches_.erase(serial) == 0) return;
  for (auto& [id, place] : places_) {
    if (place.serial == serial) batches_.insert(place.serial = renamed);
  }
}

std::vector<uint64_t> Line::BatchesAfter(uint64_t serial) const {
  std::vector<uint64_t> serials;
  std::unique_copy(batches_.upper_bound(serial), batches_.end(), std::back_inserter(serials));
  return serials;
}

}  // namespace rpg
