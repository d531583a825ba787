#include <towpath/python/bindings/arguments.hpp>

#include <towpath/client/experts.hpp>
#include <towpath/core/text.hpp>
#include <towpath/python/bindings/openmp.hpp>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

namespace towpath::python {
namespace {

using bound_experts = process_bound<experts>;
using host_list = std::vector<std::pair<std::string, std::string>>;

/// With no hosts, it embeds a node that has `settings`.
bound_experts open_experts(const host_list& hosts, const setting_list& settings,
                           const nb::bytes& model, const std::string& credentials,
                           const std::string& require, bool tls, double timeout, bool discover,
                           const rdma_settings& rdma) {
  const experts_options options{text_of(model),   credentials, require, tls,
                                seconds(timeout), discover,    rdma};
  const auto node = config_of(settings);
  std::vector<expert_host> listed;
  listed.reserve(hosts.size());
  for (const auto& [address, transport] : hosts)
    listed.push_back({address, transport});
  return bound_experts{std::make_shared<experts>(unwrap(without_gil([&] {
    return listed.empty() ? experts::embed(node, options) : experts::connect(listed, options);
  })))};
}

template <class Action>
auto released(const bound_experts& self, Action action) {
  return unwrap(without_gil([&action, router = self.get()] { return action(*router); }));
}

bool has_signal() {
  if (Py_IsInitialized() == 0)
    return false;
  const auto state = park_if_ended(PyGILState_Ensure);
  const bool interrupted = PyErr_CheckSignals() != 0;
  PyGILState_Release(state);
  return interrupted;
}

/// For a thread that has released the GIL. An exception stays set, for when it has it again.
bool succeeds(nb::handle function) {
  const auto state = park_if_ended(PyGILState_Ensure);
  auto* answer = park_if_ended([&] { return PyObject_CallNoArgs(function.ptr()); });
  const bool succeeded = answer != nullptr;
  Py_XDECREF(answer);
  PyGILState_Release(state);
  return succeeded;
}

experts_proof verify(const bound_experts& self, const nb::bytes& checkpoint,
                     std::uint64_t max_bytes, const std::string& config_changes) {
  auto proof = without_gil([&, router = self.get(), path = text_of(checkpoint)] {
    return router->verify(path, {max_bytes, config_changes, has_signal});
  });
  if (PyErr_Occurred() != nullptr)
    throw nb::python_error{};
  return unwrap(std::move(proof));
}

void forward(const bound_experts& self, nb::handle given_layer, nb::handle given_x,
             nb::handle given_ids, nb::handle given_weights, nb::handle given_out,
             nb::handle timeout, nb::handle traceparent, nb::handle tracestate,
             const std::optional<nb::callable>& meanwhile, bool yield_cores) {
  const auto layer = whole_from("layer", given_layer);
  const auto x = tensor_from("x", given_x, false);
  const auto ids = tensor_from("expert_ids", given_ids, false);
  const auto weights = tensor_from("weights", given_weights, false);
  const auto out = tensor_from("out", given_out, true);
  forward_options options{duration_from("timeout", timeout), has_signal,
                          raw_from("traceparent", traceparent), raw_from("tracestate", tracestate)};
  const caller_context context;
  if (meanwhile)
    options.meanwhile = [&](const std::function<void()>& finish) {
      if (succeeds(*meanwhile))
        yield_cores ? with_openmp_asleep(finish) : finish();
    };
  const auto outcome = without_gil([&, router = self.get()] {
    return router->forward(layer, x.view, ids.view, weights.view, out.view, options);
  });
  if (PyErr_Occurred() != nullptr)
    throw nb::python_error{};
  unwrap(outcome);
}

nb::list describe_hosts(const bound_experts& self) {
  nb::list rows;
  for (const auto& each : self.get()->hosts())
    rows.append(nb::make_tuple(each.address, each.transport, printable(each.problem),
                               printable(each.numerics), each.experts, each.answered, each.late,
                               printable(each.standby)));
  return rows;
}

} // namespace

void bind_experts(nb::module_& module) {
  module.def("open_experts", open_experts);
  nb::class_<experts_proof>{module, "ExpertProof"}
      .def_ro("experts", &experts_proof::experts)
      .def_ro("compared", &experts_proof::compared);
  nb::class_<bound_experts>{module, "Experts"}
      .def("forward", forward, any, any, any, any, any, any, any, any, any, nb::arg())
      .def("verify", verify)
      .def("verify_again",
           [](const bound_experts& self, const experts_proof& proof) {
             released(self, [&](experts& router) { return router.verify(proof); });
           })
      .def("identity",
           [](const bound_experts& self) {
             auto now = self.get()->identity();
             return std::pair{std::move(now.digest), now.stamp};
           })
      .def("missing",
           [](const bound_experts& self) {
             nb::dict layers;
             for (const auto& [layer, ids] : self.get()->missing())
               layers[nb::int_{layer}] = nb::cast(ids);
             return layers;
           })
      .def("hosts", describe_hosts)
      .def("model",
           [](const bound_experts& self) {
             const auto model = self.get()->model();
             return std::tuple{printable(model.name), model.hidden_size, model.experts_a_layer,
                               model.layers};
           })
      .def("counters",
           [](const bound_experts& self) {
             const auto counted = self.get()->counters();
             return std::tuple{counted.calls, counted.retries, counted.hedges,
                               counted.other_numerics_rows};
           })
      .def("select", [](const bound_experts& self, std::uint32_t layer,
                        std::uint32_t expert) { return unwrap(self.get()->select(layer, expert)); })
      .def("add_host",
           [](const bound_experts& self, const std::string& address, const std::string& transport) {
             released(self, [&](experts& router) { return router.add_host({address, transport}); });
           })
      .def("reconnect",
           [](const bound_experts& self, const std::string& address) {
             released(self, [&](experts& router) { return router.reconnect(address); });
           })
      .def("deregister",
           [](const bound_experts& self, const std::string& address) {
             unwrap(self.get()->deregister(address));
           })
      .def("reset",
           [](const bound_experts& self) {
             released(self, [](experts& router) { return router.reset(); });
           })
      .def("close", &bound_experts::reset);
}

} // namespace towpath::python
