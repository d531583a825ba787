#include <towpath/python/bindings/common.hpp>

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

namespace towpath::python {
namespace {

using bound_relay = process_bound<relay>;
using tensor_list = std::vector<const tensor*>;

template <class Start>
pending_call call(const bound_relay& self, Start start) {
  const auto running = self.get();
  return {process_bound{
      without_gil([&] { return std::make_shared<relay_operation>(start(*running)); })}};
}

std::optional<duration> timeout_of(std::optional<double> time) {
  return time ? std::optional{seconds(*time)} : std::nullopt;
}

pending_call put(const bound_relay& self, const tensor_list& tensors, const nb::bytes& request_id,
                 const std::vector<std::uint32_t>& ranks, std::uint32_t receivers, bool stage,
                 std::optional<double> timeout, claim* kept) {
  const put_options options{
      text_of(request_id), ranks,
      receivers,           stage,
      timeout_of(timeout), kept != nullptr ? std::move(kept->owner) : nullptr};
  return call(self, [&](relay& running) { return running.put_async(views_of(tensors), options); });
}

/// With no destinations, it borrows.
pending_call get(const bound_relay& self, const relay_metadata& metadata,
                 const std::optional<tensor_list>& destinations, const nb::bytes& request_id,
                 std::optional<double> timeout) {
  const get_options options{text_of(request_id), timeout_of(timeout)};
  return call(self, [&](relay& running) {
    return destinations ? running.get_async(metadata, views_of(*destinations), options)
                        : running.borrow_async(metadata, options);
  });
}

/// Waits for up to `first_wait` at once. Going back to Python first would leave a small put's reply
/// to wake the transport's thread.
pending_call get_now(const bound_relay& self, const relay_metadata& metadata,
                     const tensor_list& destinations, const nb::bytes& request_id, double timeout,
                     double first_wait) {
  const get_options options{text_of(request_id), seconds(timeout)};
  return call(self, [&](relay& running) {
    auto started = running.get_async(metadata, views_of(destinations), options);
    started.wait_for(relay_step::ended, seconds(first_wait));
    return started;
  });
}

void bind_options(nb::module_& module) {
  nb::class_<rdma_settings>{module, "RdmaSettings"}
      .def(nb::init<>())
      .def_rw("device", &rdma_settings::device)
      .def_rw("port", &rdma_settings::port)
      .def_rw("gid_index", &rdma_settings::gid_index)
      .def_rw("traffic_class", &rdma_settings::traffic_class)
      .def_rw("service_level", &rdma_settings::service_level)
      .def_rw("pkey_index", &rdma_settings::pkey_index);
  nb::class_<relay_options>{module, "RelayOptions"}
      .def(nb::init<>())
      .def("use_gpu",
           [](relay_options& self, int index) {
             self.device = {device_kind::cuda, index};
           })
      .def("use_rdma",
           [](relay_options& self, const rdma_settings& settings) {
             self.rdma = settings;
             // With a port or a GID that no card can have, a relay does without RDMA and starts.
             self.rdma_port = std::exchange(self.rdma.port, 0);
             self.rdma_gid_index = std::exchange(self.rdma.gid_index, -1);
           })
      .def_rw("credits", &relay_options::credits)
      .def_rw("slot_size_mb", &relay_options::slot_size_mb)
      .def_rw("rank", &relay_options::rank)
      .def_rw("world_size", &relay_options::world_size)
      .def_rw("listen", &relay_options::listen)
      .def_rw("advertise", &relay_options::advertise)
      .def_rw("credentials", &relay_options::credentials)
      .def_rw("socket", &relay_options::socket)
      .def_rw("read_peer_memory", &relay_options::read_peer_memory)
      .def_rw("tls", &relay_options::tls)
      .def_rw("data_port", &relay_options::data_port)
      .def_rw("transport_settings", &relay_options::extra);
}

void bind_metadata(nb::module_& module) {
  nb::class_<relay_metadata>{module, "Metadata"}
      .def("describe", describe)
      .def_ro("secret", &relay_metadata::secret);
  module.def("parse_metadata",
             [](const nb::bytes& text) { return unwrap(relay_metadata::parse(text_of(text))); });
}

} // namespace

nb::dict describe(const relay_metadata& metadata) {
  nb::list tensors;
  for (const auto& each : metadata.tensors) {
    nb::dict tensor;
    tensor["dtype"] = std::string{to_string(each.type)};
    tensor["shape"] = each.shape;
    tensors.append(tensor);
  }
  nb::dict transfer_info;
  transfer_info["size"] = metadata.bytes();
  nb::dict all;
  all["towpath"] = metadata.serialize();
  all["address"] = metadata.address;
  all["transfer_info"] = transfer_info;
  all["tensors"] = tensors;
  return all;
}

void bind_relay(nb::module_& module) {
  bind_options(module);
  bind_metadata(module);
  module.def("create_relay", [](const std::string& name, const relay_options& options) {
    return bound_relay{unwrap(without_gil([&] { return create_relay(name, options); }))};
  });
  nb::class_<bound_relay>{module, "Relay"}
      .def("put", put, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg().none())
      .def("get", get, nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none())
      .def("get_now", get_now, nb::keep_alive<0, 3>())
      .def("allocate",
           [](const bound_relay& self, const std::string& type,
              const std::vector<std::int64_t>& shape, double timeout) {
             return call(self, [&, parsed = unwrap(parse_dtype(type))](relay& running) {
               return running.allocate_async(parsed, shape, seconds(timeout));
             });
           })
      .def("cleanup",
           [](const bound_relay& self, const nb::bytes& request_id) {
             without_gil(
                 [running = self.get(), id = text_of(request_id)] { running->cleanup(id); });
           })
      .def("close",
           [](const bound_relay& self) {
             without_gil([running = self.get()] { running->close({}); });
           })
      .def("explain",
           [](const bound_relay& self, const relay_metadata& metadata) {
             const auto way = unwrap(
                 without_gil([&, running = self.get()] { return running->explain(metadata); }));
             return std::pair{way.transport, way.reasons};
           })
      .def("stats", [](const bound_relay& self) {
        const auto now = without_gil([running = self.get()] { return running->stats(); });
        return std::tuple{now.pool_bytes, now.used_bytes, now.quarantined_bytes, now.operations,
                          now.staging_fallbacks};
      });
}

} // namespace towpath::python
