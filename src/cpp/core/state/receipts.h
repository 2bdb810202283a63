// What recent requests did, so that a retry gets the same answer and does nothing.
#pragma once

#include <deque>
#include <unordered_map>
#include <utility>

#include "core/step/context.h"

namespace rpg {

class Receipts {
 public:
  explicit Receipts(Context& context) : context_(context) {}

  // Null unless the request was applied within the last minute or so.
  const Receipt* Find(const std::string& group_id, const std::string& request_id) const;
  // Has this step store it.
  void Add(Receipt receipt);
  // For one that is stored already.
  void Remember(Receipt receipt);

  std::vector<Receipt> TakeUnstored() { return std::exchange(unstored_, {}); }
  // Oldest first.
  std::vector<Receipt> All() const;

 private:
  Context& context_;
  std::unordered_map<std::string, Receipt> receipts_;  // By group id and request id.
  std::deque<std::string> order_;
  std::vector<Receipt> unstored_;
};

}  // namespace rpg
