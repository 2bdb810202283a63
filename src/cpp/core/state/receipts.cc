#include "core/state/receipts.h"

namespace rpg {
namespace {

// A caller gives up on a request after 30 s.
constexpr int64_t kKeptMs = 60000;

}  // namespace

const Receipt* Receipts::Find(const std::string& group_id, const std::string& request_id) const {
  auto it = receipts_.find(group_id + request_id);
  return it == receipts_.end() ? nullptr : &it->second;
}

void Receipts::Add(Receipt receipt) {
  context_.must_store = true;
  unstored_.push_back(receipt);
  Remember(std::move(receipt));
}

void Receipts::Remember(Receipt receipt) {
  while (!order_.empty() && receipts_.at(order_.front()).at_ms < context_.now_ms - kKeptMs) {
    receipts_.erase(order_.front());
    order_.pop_front();
  }
  const std::string key = receipt.group_id + receipt.request_id;
  if (receipts_.emplace(key, std::move(receipt)).second) order_.push_back(key);
}

std::vector<Receipt> Receipts::All() const {
  std::vector<Receipt> all;
  for (const auto& key : order_) all.push_back(receipts_.at(key));
  return all;
}

}  // namespace rpg
