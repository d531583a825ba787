#include <towpath/python/bindings/arguments.hpp>
#include <towpath/python/bindings/metadata.hpp>
#include <towpath/python/bindings/pending_call.hpp>

#include <towpath/core/gpu/port.hpp>

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

namespace towpath::python {
namespace {

using bound_relay = process_bound<relay>;

/// Starting a put of this size takes less time than another thread would keep the GIL.
constexpr std::uint64_t max_bytes_with_gil = 64 << 10;

python_function python_request{"towpath._relay_arguments", "request"};
python_function python_receivers{"towpath._relay_arguments", "receivers"};
python_function python_loan{"towpath._loans", "keep"};

std::string request_from(nb::handle given) {
  if (auto plain = plain_text(given))
    return std::move(*plain);
  return text_of(nb::bytes{python_request(given)});
}

void set_receivers(put_options& options, nb::handle dst_rank, nb::handle receivers) {
  const auto count = plain_whole(receivers).value_or(0);
  if (dst_rank.is_none() && count != 0)
    options.receivers = count;
  else if (const auto rank = plain_whole(dst_rank); rank && count == 1)
    options.dst_ranks = {*rank};
  else
    std::tie(options.dst_ranks, options.receivers) =
        nb::cast<std::pair<std::vector<std::uint32_t>, std::uint32_t>>(
            python_receivers(dst_rank, receivers));
}

std::optional<duration> timeout_from(nb::handle given) {
  return given.is_none() ? std::nullopt : std::optional{duration_from("timeout", given)};
}

process_bound<relay_operation> bound(relay_operation started) {
  return process_bound{std::make_shared<relay_operation>(std::move(started))};
}

/// With `lends`, receivers may open the memory of tensors on a GPU. With `blocking`, it returns
/// once the put is admitted.
nb::object put(const bound_relay& self, nb::handle given, nb::handle request_id,
               nb::handle dst_rank, nb::handle timeout, nb::handle receivers, nb::handle stage,
               bool lends, bool blocking) {
  auto tensors = tensors_from("tensor", given, false);
  put_options options;
  set_receivers(options, dst_rank, receivers);
  options.stage = flag_from("stage", stage);
  options.request_id = request_from(request_id);
  options.timeout = timeout_from(timeout);
  const auto running = self.get();
  const bool on_gpu =
      std::ranges::any_of(tensors, [](const tensor& each) { return gpu::holds(each.view); });
  if (lends && on_gpu && !options.stage)
    options.keep_alive = std::move(nb::cast<claim&>(python_loan(std::vector{tensors})).owner);
  storage_hold hold{tensors};
  const auto bytes = rough_bytes(tensors);
  const auto start = [&] { return running->put_async(views_of(tensors), options); };
  const caller_context context;
  auto operation =
      bound(on_gpu || options.stage || bytes > max_bytes_with_gil ? without_gil(start) : start());
  auto made = nb::cast(
      pending_call{.tensors = std::move(tensors),
                   .hold = std::move(hold),
                   .operation = std::move(operation),
                   .kind = call_kind::put,
                   .bytes = bytes,
                   .uses_tensors_until = options.stage ? relay_step::admitted : relay_step::ended});
  auto& call = *nb::inst_ptr<pending_call>(made);
  keep_in_flight(call, made);
  if (blocking) {
    block(call, relay_step::admitted);
    check(call);
  }
  return made;
}

std::vector<tensor> destinations_from(nb::handle given, const relay_metadata& metadata) {
  auto tensors = tensors_from("dest_tensor", given, true);
  check_apart_from_put(tensors, metadata.secret);
  return tensors;
}

/// Nothing looks at a get's destinations again, so their views need not be copied.
std::vector<tensor_view> take_views(std::vector<tensor>& tensors) {
  std::vector<tensor_view> views;
  views.reserve(tensors.size());
  for (auto& each : tensors)
    views.push_back(std::move(each.view));
  return views;
}

nb::object start_get(const bound_relay& self, nb::handle described, nb::handle given,
                     nb::handle request_id, nb::handle timeout) {
  const auto metadata = metadata_from(described);
  auto tensors = destinations_from(given, metadata);
  const get_options options{request_from(request_id), timeout_from(timeout)};
  storage_hold hold{tensors};
  const auto bytes = rough_bytes(tensors);
  const caller_context context;
  auto operation = without_gil([&, running = self.get()] {
    return bound(running->get_async(metadata, take_views(tensors), options));
  });
  // Any other failure is not the caller's mistake, so waiting reports it, however soon it came.
  if (const auto outcome = operation.get()->completion().outcome();
      !outcome && outcome.error().code == errc::invalid_argument)
    unwrap(outcome);
  auto made = nb::cast(pending_call{.tensors = std::move(tensors),
                                    .hold = std::move(hold),
                                    .operation = std::move(operation),
                                    .kind = call_kind::get,
                                    .bytes = bytes});
  keep_in_flight(*nb::inst_ptr<pending_call>(made), made);
  return made;
}

void get(const bound_relay& self, nb::handle described, nb::handle given, nb::handle request_id,
         nb::handle timeout) {
  const auto metadata = metadata_from(described);
  auto tensors = destinations_from(given, metadata);
  const get_options options{request_from(request_id), limit_from(timeout), true};
  auto started = [&] {
    const caller_context context;
    // Taking the GIL between these two would leave a reply to wake the transport's thread.
    return without_gil([&, running = self.get()] {
      auto made = running->get_async(metadata, take_views(tensors), options);
      made.wait_for(relay_step::ended, wait_slice);
      return made;
    });
  }();
  if (started.completion().reached(relay_step::ended))
    return unwrap(started.completion().outcome());
  pending_call call{.tensors = std::move(tensors), .operation = bound(std::move(started))};
  block(call, relay_step::ended);
  unwrap(call.operation.get()->completion().outcome());
}

pending_call borrow(const bound_relay& self, nb::handle described, nb::handle request_id,
                    nb::handle timeout) {
  const auto metadata = metadata_from(described);
  const get_options options{request_from(request_id), timeout_from(timeout)};
  return {.operation = without_gil([&, running = self.get()] {
            return bound(running->borrow_async(metadata, options));
          }),
          .kind = call_kind::get,
          .bytes = 0};
}

pending_call allocate(const bound_relay& self, const std::string& type,
                      const std::vector<std::int64_t>& shape, double timeout) {
  const auto parsed = unwrap(parse_dtype(type));
  return {.operation = without_gil([&, running = self.get()] {
            return bound(running->allocate_async(parsed, shape, seconds(timeout)));
          })};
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

} // namespace

void bind_relay(nb::module_& module) {
  bind_options(module);
  module.def("create_relay", [](const std::string& name, const relay_options& options) {
    return bound_relay{unwrap(without_gil([&] { return create_relay(name, options); }))};
  });
  nb::class_<bound_relay>{module, "Relay"}
      .def("put", put, any, any, any, any, any, any, nb::arg(), nb::arg())
      .def("start_get", start_get, any, any, any, any)
      .def("get", get, any, any, any, any)
      .def("borrow", borrow, any, any, any)
      .def("allocate", allocate)
      .def(
          "cleanup",
          [](const bound_relay& self, nb::handle request_id) {
            without_gil(
                [id = request_from(request_id), running = self.get()] { running->cleanup(id); });
            drop_ended();
          },
          any)
      .def("close",
           [](const bound_relay& self) {
             without_gil([running = self.get()] { running->close({}); });
             drop_ended();
           })
      .def(
          "explain",
          [](const bound_relay& self, nb::handle described) {
            const auto metadata = metadata_from(described);
            const auto way = unwrap(
                without_gil([&, running = self.get()] { return running->explain(metadata); }));
            return std::pair{way.transport, way.reasons};
          },
          any)
      .def("stats", [](const bound_relay& self) {
        const auto now = without_gil([running = self.get()] { return running->stats(); });
        return std::tuple{now.pool_bytes, now.used_bytes, now.quarantined_bytes, now.operations,
                          now.staging_fallbacks};
      });
}

} // namespace towpath::python
