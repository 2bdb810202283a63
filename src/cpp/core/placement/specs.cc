#include "core/placement/specs.h"

namespace rpg {

std::string NativeName(const Group& group, const std::string& role, uint32_t number) {
  const std::string& name = group.settings().name;
  return "rpg/" + (name.empty() ? "" : name + "/") + group.id().substr(0, 12) + "/" + role + "-" +
         std::to_string(number);
}

bool HasModestSelectors(const Shape& shape) {
  constexpr size_t kModestBytes = 4 << 10;
  return shape.shared_weight == 0 || SelectorBytes(shape.spec) <= kModestBytes;
}

NativeSpec MakeCarrier(const ClusterCache& cluster, const Group& group, const Bundle& bundle,
                       const std::vector<std::string>& node_ids) {
  const Shape& shape = *bundle.shape;
  NativeSpec carrier;
  carrier.name = NativeName(group, "bundle", bundle.record.index);
  carrier.job_id = group.settings().job_id;
  if (!IsConstrained(group.settings()) && shape.parts.size() == 1 && HasModestSelectors(shape)) {
    carrier.strategy = Strategy::kStrictPack;
    carrier.soft_target_node_id = node_ids[0];
    Selector selector = shape.parts[0].selector;
    if (!cluster.cordoned().empty()) selector.Narrow(kNodeIdLabel, {true, cluster.cordoned()});
    if (IsMove(bundle.record)) {
      const auto& off = bundle.record.replaces->off_node_ids;
      selector.Narrow(kNodeIdLabel, {true, {off.begin(), off.end()}});
    }
    carrier.parts.push_back({shape.spec.parts[0].resources, selector.Written()});
    return carrier;
  }
  carrier.strategy = shape.spec.strategy;
  for (size_t i = 0; i < shape.parts.size(); ++i) {
    carrier.parts.push_back({shape.spec.parts[i].resources, {{kNodeIdLabel, node_ids[i]}}});
  }
  return carrier;
}

std::optional<NativeSpec> MakeWaiting(const ClusterCache& cluster, const Demand& demand) {
  auto open = OpenNodes(cluster, demand.settings, demand.by_node);
  if (!open) return std::nullopt;
  if (!demand.off.empty()) open->Narrow(kNodeIdLabel, {true, demand.off});
  if (!cluster.cordoned().empty()) open->Narrow(kNodeIdLabel, {true, cluster.cordoned()});
  NativeSpec spec;
  spec.job_id = demand.settings.job_id;
  spec.strategy =
      demand.HasSeveralParts() ? demand.bundles[0]->spec.strategy : demand.settings.strategy;
  if (demand.by_node.empty()) spec.topology_label = demand.settings.topology_label;
  if (spec.strategy == Strategy::kStrictPack) {
    spec.soft_target_node_id = demand.settings.soft_target_node_id;
  }
  std::map<const Shape*, size_t> first_part;
  for (const Shape* shape : demand.bundles) {
    const auto [first, is_new] = first_part.emplace(shape, spec.parts.size());
    for (size_t i = 0; i < shape->parts.size(); ++i) {
      if (!is_new) {
        spec.parts.push_back(spec.parts[first->second + i]);
        continue;
      }
      Selector selector = shape->parts[i].selector;
      selector.Narrow(*open);
      if (!selector.Satisfiable()) return std::nullopt;
      spec.parts.push_back({shape->spec.parts[i].resources, selector.Written()});
    }
  }
  return spec;
}

size_t WaitingBytes(const Demand& demand, size_t more_nodes) {
  constexpr size_t kBytesForANode = 57;
  const bool names_its_nodes =
      IsStrict(demand.settings.strategy) || MostPerNode(demand.settings) > 0;
  const size_t node_bytes = kBytesForANode * (more_nodes + demand.off.size() +
                                              (names_its_nodes ? demand.by_node.size() : 0));
  size_t bytes = 0;
  for (const Shape* shape : demand.bundles) {
    bytes += SelectorBytes(shape->spec) + node_bytes * shape->parts.size();
  }
  return bytes;
}

bool CanServe(const Shape& made_for, const Shape& heir) {
  const auto serves = [](const Part& made, const Part& wanted) {
    return made.resources == wanted.resources &&
           (wanted.label_selector.empty() || made.label_selector == wanted.label_selector);
  };
  const auto &made = made_for.spec.parts, &wanted = heir.spec.parts;
  return made_for.spec.strategy == heir.spec.strategy &&
         std::equal(made.begin(), made.end(), wanted.begin(), wanted.end(), serves);
}

bool SameDemand(const NativeSpec& a, const NativeSpec& b) {
  return a.parts == b.parts && a.strategy == b.strategy && a.topology_label == b.topology_label;
}

}  // namespace rpg
