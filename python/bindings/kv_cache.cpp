#include <towpath/python/bindings/common.hpp>

#include <towpath/client/kv_cache.hpp>
#include <towpath/core/units.hpp>

#include <nanobind/stl/tuple.h>

#include <cstring>

namespace towpath::python {
namespace {

using bound_cache = process_bound<kv_cache>;
using layer_list = std::vector<std::tuple<std::uint32_t, std::uint32_t, std::uint32_t>>;

kv_model make_model(const nb::bytes& name, const nb::bytes& revision, const std::string& type,
                    std::uint32_t block_tokens, const layer_list& layers) {
  kv_model model{text_of(name), text_of(revision), unwrap(parse_dtype(type)), block_tokens};
  for (const auto& [heads, key_size, value_size] : layers)
    model.layers.push_back({heads, key_size, value_size});
  return model;
}

/// With no address, it embeds a node of `memory`.
bound_cache open_cache(const std::optional<std::string>& address, const std::string& memory,
                       const kv_model& model, const std::string& credentials,
                       const std::string& require, std::uint32_t rank, std::uint32_t world_size) {
  const kv_cache_options options{credentials, require, {rank, world_size}};
  const node_config node{.memory = unwrap(parse_size(memory))};
  return bound_cache{std::make_shared<kv_cache>(unwrap(without_gil([&] {
    return address ? kv_cache::connect(*address, model, options)
                   : kv_cache::embed(node, model, options);
  })))};
}

kv_keys make_keys(const bound_cache& self, const nb::bytes& packed_tokens, const nb::bytes& salt,
                  const std::vector<nb::bytes>& extra) {
  std::vector<token_id> tokens(packed_tokens.size() / sizeof(token_id));
  std::ranges::copy(std::string_view{packed_tokens.c_str(), std::span{tokens}.size_bytes()},
                    reinterpret_cast<char*>(tokens.data()));
  kv_scope scope{text_of(salt)};
  for (const auto& each : extra)
    scope.extra.push_back(text_of(each));
  return unwrap(without_gil([&, cache = self.get()] { return cache->keys(tokens, scope); }));
}

/// Keys and values in turn, with null for a layer that has no values.
kv_tensors tensors_of(const std::vector<const tensor*>& halves) {
  const auto views = views_of(halves);
  std::vector<kv_layer> layers;
  for (std::size_t at = 0; at + 1 < views.size(); at += 2)
    layers.push_back({views[at], views[at + 1]});
  return unwrap(kv_tensors::dense(std::move(layers)));
}

std::size_t count_of(std::size_t blocks) {
  return blocks;
}

std::size_t count_of(const store_counts& counts) {
  return counts.stored;
}

template <class Start>
pending_call call(const bound_cache& self, Start start) {
  const auto started = without_gil(
      [&, cache = self.get()] { return std::make_shared<decltype(start(*cache))>(start(*cache)); });
  const auto completion = std::make_shared<relay_completion>();
  started->on_done([completion] { completion->end({}); });
  return {process_bound{std::make_shared<relay_operation>(
              completion, relay_operation::controls{[started] { started->cancel(); }})},
          [work = started.get()]() -> result<std::size_t> {
            const auto outcome = work->wait();
            return outcome ? result<std::size_t>{count_of(*outcome)} : outcome.error();
          }};
}

} // namespace

void bind_kv_cache(nb::module_& module) {
  const nb::class_<kv_model> model{module, "Model"};
  const nb::class_<kv_keys> keys{module, "Keys"};
  const nb::class_<kv_tensors> tensors{module, "KVTensors"};
  module.def("make_model", make_model);
  module.def("kv_tensors", [](const std::vector<std::optional<const tensor*>>& halves) {
    std::vector<const tensor*> pointers;
    pointers.reserve(halves.size());
    for (const auto& each : halves)
      pointers.push_back(each.value_or(nullptr));
    return tensors_of(pointers);
  });
  module.def("open_cache", open_cache, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg(), nb::arg());
  nb::class_<bound_cache>{module, "Cache"}
      .def("keys", make_keys)
      .def("set_revision",
           [](const bound_cache& self, const nb::bytes& revision) {
             unwrap(self.get()->set_revision(text_of(revision)));
           })
      .def("lookup",
           [](const bound_cache& self, const kv_keys& wanted, double timeout) {
             return call(self, [&](kv_cache& cache) {
               return cache.lookup_async(wanted, seconds(timeout));
             });
           })
      .def("load",
           [](const bound_cache& self, const kv_keys& wanted, const kv_tensors& into,
              double timeout) {
             return call(self, [&](kv_cache& cache) {
               return cache.load_async(wanted, into, seconds(timeout));
             });
           })
      .def("store",
           [](const bound_cache& self, const kv_keys& wanted, const kv_tensors& from,
              double timeout) {
             return call(self, [&](kv_cache& cache) {
               return cache.store_async(wanted, from, seconds(timeout));
             });
           })
      .def("close", &bound_cache::reset);
}

} // namespace towpath::python
