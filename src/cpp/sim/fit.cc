#include "sim/fit.h"

namespace rpg::sim {
namespace {

class Search {
 public:
  Search(const NativeSpec& spec, const std::vector<OpenNode>& open_nodes)
      : spec_(spec), open_nodes_(open_nodes), patience_(open_nodes.size() > 50 ? 0 : 300) {
    for (const Part& part : spec.parts) {
      needs_.push_back(Resources::Requested(part.resources));
      selectors_.emplace_back(part.label_selector);
    }
  }

  std::optional<std::vector<size_t>> Run() {
    for (size_t n = 0; chosen_.size() < needs_.size();) {
      while (n < open_nodes_.size() && !Admits(n)) ++n;
      const size_t part = chosen_.size();
      if (n < open_nodes_.size()) {
        taken_[n].Add(needs_[part]);
        chosen_.push_back(n);
        // Equal parts are interchangeable, so they need only be tried in one order.
        if (part + 1 == needs_.size() || !(spec_.parts[part] == spec_.parts[part + 1])) n = 0;
      } else {
        if (part == 0 || patience_-- == 0) return std::nullopt;
        n = chosen_.back();
        chosen_.pop_back();
        taken_[n++].Add(needs_[part - 1], -1);
      }
    }
    return chosen_;
  }

 private:
  bool Admits(size_t n) const {
    const size_t part = chosen_.size();
    const Labels& labels = *open_nodes_[n].labels;
    if (!open_nodes_[n].room->Covers(needs_[part]) || !selectors_[part].Matches(labels))
      return false;
    if (spec_.strategy == Strategy::kStrictPack && part > 0 && n != chosen_[0]) return false;
    if (const std::string& key = spec_.topology_label; !key.empty()) {
      if (labels.count(key) == 0) return false;
      if (part > 0 && labels.at(key) != open_nodes_[chosen_[0]].labels->at(key)) return false;
    }
    auto taken = taken_.find(n);
    if (taken == taken_.end() || taken->second.units().empty()) return true;
    Resources all = taken->second;
    all.Add(needs_[part]);
    return spec_.strategy != Strategy::kStrictSpread && open_nodes_[n].room->Covers(all);
  }

  const NativeSpec& spec_;
  const std::vector<OpenNode>& open_nodes_;
  int patience_;
  std::vector<Resources> needs_;
  std::vector<Selector> selectors_;
  std::vector<size_t> chosen_;
  std::map<size_t, Resources> taken_;
};

}  // namespace

std::optional<std::vector<size_t>> Fit(const NativeSpec& spec,
                                       const std::vector<OpenNode>& open_nodes) {
  return Search(spec, open_nodes).Run();
}

}  // namespace rpg::sim
