#include "core/placement/line.h"

#include <algorithm>

namespace rpg {

bool Line::Admits(uint64_t serial, const Shape* shape, const std::string& group_id,
                  size_t bytes) const {
  const size_t length = context_.tuning.line_length, ordinary = places_.size() - ahead_;
  const bool free =
      Batches::GoesAhead(serial)
          ? ahead_ < 2 * length
          : ordinary < length + (shapes_.find(shape) == shapes_.end() ? length / 2 : 0);
  return free && budget_.Allows(group_id, bytes);
}

void Line::Enter(const std::string& id, uint64_t serial, const Shape* shape, size_t bytes) {
  places_.emplace(id, Place{serial, shape});
  batches_.insert(serial);
  shapes_.insert(shape);
  ahead_ += Batches::GoesAhead(serial);
  budget_.Take(id, bytes);
}

void Line::Leave(const std::string& id) {
  budget_.GiveBack(id);
  const auto place = places_.extract(id);
  if (!place) return;
  batches_.erase(batches_.find(place.mapped().serial));
  shapes_.erase(shapes_.find(place.mapped().shape));
  ahead_ -= Batches::GoesAhead(place.mapped().serial);
}

std::vector<uint64_t> Line::BatchesAfter(uint64_t serial) const {
  std::vector<uint64_t> serials;
  std::unique_copy(batches_.upper_bound(serial), batches_.end(), std::back_inserter(serials));
  return serials;
}

}  // namespace rpg
