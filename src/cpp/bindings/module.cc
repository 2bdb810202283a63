// The Python module ray_pg_resize._core.
#include "bindings/convert.h"
#include "core/core.h"
#include "model/validation.h"

namespace rpg::bindings {

RPG_FIELDS(Part, resources, label_selector);
RPG_FIELDS(BundleSpec, parts, strategy);
RPG_FIELDS(BundleRecord, index, spec, state, node_ids, node_draining, version, batch, used,
           drain_deadline_ms, released, generation);
RPG_FIELDS(GroupSettings, name, ray_namespace, job_id, strategy, topology_label,
           soft_target_node_id, manager, manager_actor_id);
RPG_FIELDS(GroupRecord, id, settings, state, version, next_index, next_probe, last_spec);
RPG_FIELDS(Process, worker_id, node_id, knows_generations);
RPG_FIELDS(Change, group, bundles, joined, left, probes_started, probes_ended);
RPG_FIELDS(Receipt, request_id, group_id, at_ms, first_added, added_count, removed);
RPG_FIELDS(Entry, snapshot, changes, receipts);
RPG_FIELDS(ActorLoad, index, actors, resources);
RPG_FIELDS(Update, group, snapshot, bundles, loads, load_version, all_loads, heard);

RPG_FIELDS(Birth, actor_id, index, resources, claim_id, sequence);
RPG_FIELDS(Report, group_id, worker_id, sequence, version, busy, births);
RPG_FIELDS(CreateGroup, group_id, settings, bundles, process);
RPG_FIELDS(AddBundles, group_id, request_id, manager, since, bundles);
RPG_FIELDS(RemoveBundles, group_id, request_id, manager, since, indexes, drain_timeout_s);
RPG_FIELDS(Resize, group_id, request_id, manager, since, count, bundle, drain_timeout_s, report);
RPG_FIELDS(RemoveGroup, group_id, manager);
RPG_FIELDS(GetGroup, group_id, since, with_loads, loads_since, with_removed, with_idle,
           wait_for_change, process, report);
RPG_NO_FIELDS(ListGroups);
RPG_FIELDS(WaitReady, group_id, since, named, indexes, counted, min_ready, at_once);
RPG_FIELDS(UseBundle, group_id, index, since);
RPG_FIELDS(ClaimBundle, group_id, request_id, since, to_start, resources, report);
RPG_FIELDS(Explain, group_id);

RPG_NO_FIELDS(Tick);
RPG_FIELDS(Abandon, call, group_id);
RPG_FIELDS(Presence, worker_id, connected, resumed);
RPG_FIELDS(Failed, op);
RPG_FIELDS(Done, op);
RPG_FIELDS(NativeSeen, op, state, node_ids, attempts, job_id, was_placed, retry_ms);
RPG_FIELDS(NodeSeen, id, labels, total, available, draining);
RPG_FIELDS(Picture, op, nodes, reserved, waiting);
RPG_FIELDS(ActorSeen, actor_id, dead, placement_group_id, resources);
RPG_FIELDS(ActorsSeen, op, actors);
RPG_FIELDS(ProcessDied, worker_id);

RPG_FIELDS(GroupSummary, group, bundles_by_state);
RPG_FIELDS(Explanation, indexes, spec, obstacle, text);
RPG_FIELDS(Answer, update, added, removed, idle, ready, index, full, groups, explanations);
RPG_FIELDS(Store, entry);
RPG_FIELDS(Reply, call, refusal, message, answer);
RPG_FIELDS(Publish, group_id);
RPG_FIELDS(NativeSpec, name, job_id, strategy, topology_label, parts);
RPG_FIELDS(CreateNative, op, id, spec);
RPG_FIELDS(AwaitNative, op, id);
RPG_FIELDS(ReadNative, op, id);
RPG_FIELDS(RemoveNative, op, id);
RPG_FIELDS(MendNative, op, id, node_ids);
RPG_FIELDS(Survey, op, thorough);
RPG_FIELDS(ReadActors, op, actor_ids);
RPG_FIELDS(KillActor, actor_id);
RPG_FIELDS(CheckProcess, process);
RPG_FIELDS(Measure, metric, value);

namespace {

// Reads `from` as the variant's alternative that is called `kind`.
template <typename Variant, size_t kAt = 0>
Variant ReadAlternative(const std::string& kind, py::handle from) {
  if constexpr (kAt == std::variant_size_v<Variant>) {
    throw py::value_error("unknown input " + kind);
  } else {
    using Alternative = std::variant_alternative_t<kAt, Variant>;
    if constexpr (!std::is_same_v<Alternative, Request>) {
      if (kind == Fields<Alternative>::kName) return Convert<Alternative>::From(from);
    }
    return ReadAlternative<Variant, kAt + 1>(kind, from);
  }
}

py::list Step(Core& core, int64_t now_ms, const Input& input) {
  py::list effects;
  for (const Effect& effect : core.Step(now_ms, input)) {
    std::visit(
        [&effects](const auto& each) {
          using Kind = std::decay_t<decltype(each)>;
          effects.append(py::make_tuple(Fields<Kind>::kName, Convert<Kind>::To(each)));
        },
        effect);
  }
  return effects;
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  py::class_<Core>(module, "Core")
      .def(py::init<uint64_t>(), py::arg("seed"))
      .def("load",
           [](Core& core, int64_t now_ms, py::handle journal) {
             return core.Load(now_ms, Convert<std::vector<Entry>>::From(journal));
           })
      .def("request",
           [](Core& core, int64_t now_ms, uint64_t call, const std::string& kind, py::handle body) {
             return Step(core, now_ms,
                         Request{call, ReadAlternative<decltype(Request::body)>(kind, body)});
           })
      .def("tell",
           [](Core& core, int64_t now_ms, const std::string& kind, py::handle news) {
             return Step(core, now_ms, ReadAlternative<Input>(kind, news));
           })
      .def("next_wake_ms", &Core::NextWake);
  module.def("check_group", [](py::handle settings, py::handle bundles) {
    const auto checked = Convert<GroupSettings>::From(settings);
    const auto why = CheckSettings(checked);
    return why.empty() ? CheckBundles(Convert<std::vector<BundleSpec>>::From(bundles), checked)
                       : why;
  });
}

}  // namespace rpg::bindings
