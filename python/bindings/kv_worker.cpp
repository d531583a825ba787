#include <towpath/python/bindings/kv_arguments.hpp>
#include <towpath/python/bindings/kv_common.hpp>

#include <towpath/client/kv_worker.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>

#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

namespace towpath::python {
namespace {

using bound_worker = process_bound<kv_worker>;
using pool_fields =
    std::tuple<std::string, std::vector<const tensor*>, std::int64_t, std::string, std::uint32_t>;

struct bound_transfer {
  process_bound<kv_transfer> transfer;
};

std::optional<paged_layout> parse_layout(const std::string& name) {
  std::vector<std::string> known;
  for (const auto layout : all_paged_layouts)
    if (known.emplace_back(to_string(layout)) == name)
      return layout;
  if (!name.empty())
    throw raised{
        fail(errc::not_found, "no layout is named {}; known: {}", quote(name), join(known))};
  return std::nullopt;
}

/// Uses up `connection`, and returns the worker's own view of it.
std::pair<bound_worker, bound_cache> start_worker(bound_cache& connection,
                                                  const std::vector<pool_fields>& described,
                                                  const nb::bytes& group, double timeout) {
  std::vector<kv_pool> pools;
  pools.reserve(described.size());
  for (const auto& [name, tensors, blocks, layout, layer_group] : described)
    pools.push_back({name, views_of(tensors), parse_layout(layout), blocks, nullptr, layer_group});
  const kv_worker_options options{text_of(group), false, seconds(timeout)};
  const auto cache = connection.get();
  connection.reset();
  const auto worker = std::make_shared<kv_worker>(unwrap(
      without_gil([&] { return kv_worker::start(std::move(*cache), std::move(pools), options); })));
  return {bound_worker{worker}, bound_cache{{worker, &worker->cache()}}};
}

pending_call layer_of(const bound_transfer& self, std::size_t layer) {
  const auto transfer = self.transfer.get();
  if (layer >= transfer->layers())
    throw raised{fail(errc::invalid_argument, "there is no layer {}; the model has {}", layer,
                      transfer->layers())};
  const auto completion = std::make_shared<relay_completion>();
  transfer->on_layer(layer, [completion] { completion->end({}); });
  return {.operation = process_bound{std::make_shared<relay_operation>(
              completion, relay_operation::controls{[completion] { completion->end({}); }})}};
}

/// The whole of `KVWorker.transfer`, whose result is the transfer and its call. For states and for
/// GPUs, `adjust` gives other keys and a stream.
nb::tuple start_transfer(const bound_worker& self, nb::handle source, nb::handle destination,
                         nb::handle tokens, nb::handle keys, nb::handle parent,
                         nb::handle src_blocks, nb::handle dst_blocks, nb::handle salt,
                         nb::handle extra, nb::handle by_layer, nb::handle timeout,
                         nb::handle adjust) {
  kv_transfer_order order{optional_text_from("source", source),
                          optional_text_from("destination", destination)};
  const auto named =
      keys.is_none()
          ? token_source(tokens.is_none() ? nb::tuple{} : nb::borrow(tokens), salt, extra)
          : engine_source(keys, parent, salt, extra);
  order.from_blocks = block_ids_from("src_blocks", src_blocks);
  order.to_blocks = block_ids_from("dst_blocks", dst_blocks);
  order.timeout = duration_from("timeout", timeout);
  order.by_layer = flag_from("by_layer", by_layer);
  order.stream = 0;
  if (!adjust.is_none()) {
    const auto made =
        without_gil([&, worker = self.get()] { return named.keys_for(worker->cache()); });
    std::tie(order.keys, order.stream) = nb::cast<std::pair<kv_keys, std::uintptr_t>>(
        call_python(adjust, order.from, order.to, made, named.tokens.size(),
                    std::max(order.from_blocks.size(), order.to_blocks.size())));
  }
  auto transfer = [&] {
    const caller_context context;
    return without_gil([&, worker = self.get()] {
      if (adjust.is_none())
        order.keys = named.keys_for(worker->cache());
      return std::make_shared<kv_transfer>(worker->transfer(order));
    });
  }();
  const auto call = nb::cast(as_call(transfer));
  keep_in_flight(*nb::inst_ptr<pending_call>(call), call);
  return nb::make_tuple(bound_transfer{process_bound{std::move(transfer)}}, call);
}

} // namespace

void bind_kv_worker(nb::module_& module) {
  module.def("start_worker", start_worker);
  nb::class_<bound_transfer>{module, "Transfer"}
      .def("whole", [](const bound_transfer& self) { return as_call(self.transfer.get()); })
      .def("layer", layer_of)
      .def("has_ended", [](const bound_transfer& self) { return self.transfer.get()->done(); })
      .def("layers_done",
           [](const bound_transfer& self) { return self.transfer.get()->layers_done(); });
  nb::class_<bound_worker>{module, "Worker"}
      .def("startup",
           [](const bound_worker& self) {
             return as_call(
                 std::make_shared<operation<std::size_t>>(std::move(self.get()->startup())));
           })
      .def("start_transfer", start_transfer, any, any, any, any, any, any, any, any, any, any, any,
           any)
      .def("transfer",
           [](const bound_worker& self, const std::string& from, const std::string& to,
              const kv_keys& keys, const std::vector<std::int64_t>& from_blocks,
              const std::vector<std::int64_t>& to_blocks, double timeout, bool by_layer,
              std::uintptr_t stream) {
             return without_gil([&, worker = self.get()] {
               return bound_transfer{process_bound{std::make_shared<kv_transfer>(worker->transfer(
                   {from, to, keys, from_blocks, to_blocks, seconds(timeout), by_layer, stream}))}};
             });
           })
      .def("close", &bound_worker::reset);
}

} // namespace towpath::python
