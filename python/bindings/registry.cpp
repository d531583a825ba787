#include <towpath/python/bindings/arguments.hpp>

#include <towpath/client/backends.hpp>
#include <towpath/core/gpu/unprobed.hpp>
#include <towpath/node/config/plugins.hpp>

#include <nanobind/stl/map.h>
#include <nanobind/stl/tuple.h>

namespace towpath::python {
namespace {

template <class Values>
std::vector<std::string> names_of(const Values& values) {
  std::vector<std::string> names;
  names.reserve(values.size());
  for (const auto each : values)
    names.emplace_back(to_string(each));
  return names;
}

nb::list list_backends(bool probe_gpus) {
  const gpu::scoped_unprobed scope{!probe_gpus};
  nb::list rows;
  for (const auto& each : backends().list())
    rows.append(nb::make_tuple(each.kind, each.name, each.available, each.reason, each.priority,
                               each.capabilities, each.operations));
  return rows;
}

nb::dict constraints_of(const std::string& kind, const std::string& name,
                        const std::string& operation) {
  const auto needs = unwrap(backends().constraints(kind, name, operation));
  nb::dict tensors;
  for (const auto& [argument, wanted] : needs.tensors) {
    nb::list dimensions;
    for (const auto& rule : wanted.dimensions)
      dimensions.append(
          nb::cast(std::map<std::string, std::int64_t>{{"axis", rule.axis},
                                                       {"multiple_of", rule.multiple_of},
                                                       {"least", rule.least},
                                                       {"most", rule.most}}));
    nb::dict described;
    described["dtypes"] = names_of(wanted.dtypes);
    described["devices"] = names_of(wanted.devices);
    described["rank"] = wanted.rank;
    described["dimensions"] = dimensions;
    tensors[argument.c_str()] = described;
  }
  nb::dict all;
  all["tensors"] = tensors;
  all["cpu_features"] = names_of(needs.cpu_features);
  all["least_compute_capability"] = needs.least_compute_capability;
  all["has_rule"] = static_cast<bool>(needs.rule);
  return all;
}

/// With an empty name, any backend may serve. `on_cuda` describes the argument "device".
std::string select_backend(const std::string& kind, const std::string& name,
                           const std::string& operation,
                           const std::map<std::string, const tensor*>& tensors, bool on_cuda) {
  backend_call call{kind, operation};
  for (const auto& [argument, given] : tensors)
    call.tensors.emplace(argument, given->view);
  call.tensors.emplace("device",
                       tensor_view{.device = {on_cuda ? device_kind::cuda : device_kind::cpu}});
  return unwrap(backends().select(call, backend_choice::current_or(kind, name)))->name;
}

nb::object in_caller_context(const nb::callable& work) {
  const caller_context context;
  return call_python(work);
}

} // namespace

void bind_registry(nb::module_& module) {
  module.def("list_backends", list_backends);
  module.attr("GPU_NOT_PROBED") = gpu::scoped_unprobed::reason;
  module.def("load_plugin", [](const std::string& path) { unwrap(load_plugin(path)); });
  module.def("constraints", constraints_of);
  module.def("select_backend", select_backend);
  module.def("in_caller_context", in_caller_context);
  module.def("add_relay_type", [](const std::string& name, int priority) {
    unwrap(backends().add(
        {.kind = "relay", .name = name, .priority = priority, .operations = {{"create", {}}}}));
  });
  module.def("set_enabled", [](const std::string& kind, const std::string& name, bool enabled) {
    unwrap(backends().set_enabled(kind, name, enabled));
  });
  module.def("set_unavailable",
             [](const std::string& kind, const std::string& name, const std::string& reason) {
               unwrap(backends().set_unavailable(kind, name, reason));
             });
  module.def("set_priority", [](const std::string& kind, const std::vector<std::string>& names) {
    unwrap(backends().set_priority(kind, names));
  });
}

} // namespace towpath::python
