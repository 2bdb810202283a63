// The Python module ray_pg_resize._core.
#include "bindings/convert.h"
#include "core/core.h"
#include "model/shapes.h"
#include "model/validation.h"

namespace rpg::bindings {
namespace {

// Reads a message as the variant's alternative of the same type.
template <typename Variant, size_t kAt = 0>
Variant ReadAlternative(std::string_view type, py::handle message) {
  if constexpr (kAt == std::variant_size_v<Variant>) {
    throw py::type_error("The core takes no " + std::string(type) + " here.");
  } else {
    using Alternative = std::variant_alternative_t<kAt, Variant>;
    if constexpr (!std::is_same_v<Alternative, Request>) {
      if (type == Alternative::kMessage) return Convert<Alternative>::From(message);
    }
    return ReadAlternative<Variant, kAt + 1>(type, message);
  }
}

template <typename Variant>
Variant Read(py::handle message) {
  const auto type = py::type::handle_of(message).attr("__name__").cast<std::string>();
  return ReadAlternative<Variant>(type, message);
}

template <typename Kind>
py::object MessageOf(const Kind& effect) {
  static const py::handle type =
      py::object(py::module_::import("ray_pg_resize.protos.core_pb2").attr(Kind::kMessage))
          .release();
  return type(**Convert<Kind>::To(effect));
}

py::list Step(Core& core, int64_t now_ms, const Input& input) {
  py::list effects;
  for (const Effect& effect : core.Step(now_ms, input)) {
    effects.append(std::visit([](const auto& each) { return MessageOf(each); }, effect));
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
      .def(
          "request",
          [](Core& core, int64_t now_ms, uint64_t call, py::handle body, std::string job_id) {
            return Step(core, now_ms,
                        Request{call, Read<decltype(Request::body)>(body), std::move(job_id)});
          },
          py::arg("now_ms"), py::arg("call"), py::arg("body"), py::arg("job_id") = "")
      .def("tell", [](Core& core, int64_t now_ms,
                      py::handle news) { return Step(core, now_ms, Read<Input>(news)); })
      .def("next_wake_ms", &Core::NextWake);
  module.def("shared_form", [](py::handle stored) {
    auto entry = Convert<Entry>::From(stored);
    for (Change& change : entry.changes) {
      if (change.shapes.empty()) ShareShapes(change.bundles, change.shapes);
    }
    return Convert<Entry>::To(entry);
  });
  module.def("check_batch_bytes", &CheckBatchBytes);
  module.def("check_sharing",
             [](py::handle sharing) { return CheckSharing(Convert<Sharing>::From(sharing)); });
  module.def("check_queues", [](py::handle queues) {
    return CheckQueues(Convert<std::vector<Queue>>::From(queues));
  });
  module.def("check_group", [](py::handle settings, py::handle bundles) {
    const auto checked = Convert<GroupSettings>::From(settings);
    const auto why = CheckSettings(checked);
    return why.empty() ? CheckBundles(Convert<std::vector<BundleSpec>>::From(bundles), checked)
                       : why;
  });
}

}  // namespace rpg::bindings
